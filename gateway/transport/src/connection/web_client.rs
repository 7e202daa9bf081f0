//! A connection to a web back end.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::Either;
use http::{Request, Response};
use http_body::{Body as _, Frame};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tidegate_rpc::{Stream, retry, status};
use tokio::time::Instant;

use super::early_answer::ReadsOn;
use super::{CONNECTION_WINDOW, METADATA_CEILING, Pings, STREAM_WINDOW, Tunnel, Wire};
use crate::body::Body;

/// The least that RFC 9113 recommends a server to allow.
const MAX_STREAMS: usize = 100;
/// The most of a response's head. It also bounds what waits for a slow caller.
const MAX_BUFFER: usize = 128 << 10;

pub struct WebConnection(Sender);

enum Sender {
    Http1(http1::SendRequest<Body>),
    /// Each holder of the `Arc` but one is a request.
    Http2(http2::SendRequest<Body>, Arc<()>),
}

/// Why a request got no response.
pub struct NoResponse {
    /// The request, if none of it was sent.
    pub unsent: Option<Request<Body>>,
    /// It was not sent, or the server has promised that it did nothing with it.
    pub never_ran: bool,
    pub cause: String,
}

impl WebConnection {
    pub async fn http1(stream: Stream) -> io::Result<Self> {
        let handshake = http1::Builder::new()
            .max_buf_size(MAX_BUFFER)
            .title_case_headers(true)
            .handshake(TokioIo::new(ReadsOn(stream)));
        let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection.with_upgrades());
        sender.ready().await.map_err(io::Error::other)?;
        Ok(Self(Sender::Http1(sender)))
    }

    pub async fn http2(stream: Stream, pings: Pings) -> io::Result<Self> {
        let handshake = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .initial_stream_window_size(STREAM_WINDOW / 4)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(METADATA_CEILING)
            .keep_alive_interval(pings.interval)
            .keep_alive_timeout(pings.timeout)
            .handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self(Sender::Http2(sender, Arc::default())))
    }

    pub fn is_http2(&self) -> bool {
        matches!(self.0, Sender::Http2(..))
    }

    /// Whether it takes a request now.
    pub fn is_ready(&self) -> bool {
        match &self.0 {
            Sender::Http1(sender) => sender.is_ready(),
            Sender::Http2(sender, holders) => !sender.is_closed() && Arc::strong_count(holders) <= MAX_STREAMS,
        }
    }

    pub fn is_closed(&self) -> bool {
        match &self.0 {
            Sender::Http1(sender) => sender.is_closed(),
            Sender::Http2(sender, _) => sender.is_closed(),
        }
    }

    /// A handle for one more request beside the others, which only HTTP/2 has.
    pub fn share(&self) -> Option<Self> {
        let Sender::Http2(sender, holders) = &self.0 else { return None };
        Some(Self(Sender::Http2(sender.clone(), holders.clone())))
    }

    pub async fn send(&mut self, request: Request<Body>) -> Result<Response<WebBody>, NoResponse> {
        let sent = match &mut self.0 {
            Sender::Http1(sender) => Either::Left(sender.try_send_request(request)),
            Sender::Http2(sender, _) => Either::Right(sender.try_send_request(request)),
        };
        sent.await.map(|response| response.map(WebBody)).map_err(|mut failure| {
            let (unsent, error) = (failure.take_message(), failure.into_error());
            let of_http2 = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
            let never_ran = unsent.is_some() || of_http2.is_some_and(retry::is_refusal);
            NoResponse { unsent, never_ran, cause: status::root_cause(&error).to_string() }
        })
    }
}

/// The body of a web back end's response.
pub struct WebBody(hyper::body::Incoming);

impl WebBody {
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, String>>> {
        Pin::new(&mut self.0).poll_frame(cx).map_err(|error| status::root_cause(&error).to_string())
    }

    pub fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    /// The connection of a response with the status 101. It closes once it has been idle for `idle_limit`, or at `end`.
    pub async fn tunnel(response: &mut Response<Self>, idle_limit: Duration, end: Option<Instant>) -> Option<Tunnel> {
        let parts = hyper::upgrade::on(response).await.ok()?.downcast::<TokioIo<ReadsOn>>().ok()?;
        Some(Tunnel::new(Wire::new(parts.io.into_inner().0), &parts.read_buf, idle_limit, end))
    }
}
