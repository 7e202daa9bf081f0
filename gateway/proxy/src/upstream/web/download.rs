//! The body of a web back end's response, and what its request holds until that has ended.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use gateway_transport::body::Relay;
use gateway_transport::quota::Quota;
use gateway_transport::{WebBody, WebConnection};
use http_body::Frame;
use tidegate_rpc::Reason;
use tokio::time::{Instant, Sleep, sleep_until};
use tonic::Status;

use super::upload::Upload;
use crate::upstream::backend::Permit;
use crate::upstream::load::Load;

pub(super) struct Held {
    pub(super) connection: WebConnection,
    /// The server has surely read the whole request, so no rest of it can be taken for another.
    pub(super) is_clean: bool,
    pub(super) load: Load,
    pub(super) upload: Option<Upload>,
    pub(super) _permit: Permit,
}

impl Held {
    /// The response has ended well, so the connection can take another request.
    pub(super) fn release(self) {
        if self.is_clean && !self.connection.is_http2() {
            self.load.replica.web_pools.here().keep(self.connection);
        }
    }
}

pub(super) struct Download {
    body: WebBody,
    held: Option<Held>,
    /// That of the route's `timeout`.
    end: Option<Instant>,
    /// Made at the first wait after a frame.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Download {
    pub(super) fn new(body: WebBody, held: Held, end: Option<Instant>) -> Self {
        Self { body, held: Some(held), end, timer: None }
    }

    /// Ready once nothing has moved either way for too long, or the route's time is up.
    fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<Status> {
        let Some(held) = &self.held else { return Poll::Pending };
        let limit = held.load.replica.context.config.load().idle_timeout.get();
        let expiry = |moved: Instant| self.end.map_or(moved + limit, |end| end.min(moved + limit));
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(expiry(Instant::now()))));
        loop {
            ready!(timer.as_mut().poll(cx));
            match held.upload.as_ref().and_then(Upload::last_moved).map(expiry) {
                Some(later) if later > Instant::now() => timer.as_mut().reset(later),
                _ => return Poll::Ready(timed_out()),
            }
        }
    }
}

fn timed_out() -> Status {
    Reason::BackendTimeout.error("the response has passed its back end's idle_timeout, or its route's timeout")
}

impl Relay for Download {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.end.is_some_and(|end| end <= Instant::now()) {
            return Poll::Ready(Some(Err(timed_out())));
        }
        let Poll::Ready(frame) = self.body.poll_frame(cx) else { return self.poll_expired(cx).map(Err).map(Some) };
        self.timer = None;
        let frame = frame.transpose().map_err(|cause| {
            let of_caller = self.held.take().and_then(|held| held.upload?.fault());
            of_caller.unwrap_or_else(|| Reason::ConnectionLost.error(format!("the response broke off: {cause}")))
        })?;
        if (frame.as_ref().is_none_or(Frame::is_trailers) || self.body.is_end_stream())
            && let Some(held) = self.held.take()
        {
            held.release();
        }
        Poll::Ready(frame.map(Ok))
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>, _: &Arc<Quota>) -> Result<(), Status> {
        if let Poll::Ready(expired) = self.poll_expired(cx) { Err(expired) } else { Ok(()) }
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_none() && self.body.is_end_stream()
    }
}
