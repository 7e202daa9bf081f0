//! Serves a caller's HTTP/2 connection. Its calls run inside its task, so that their frames leave in one write.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use h2::RecvStream;
use h2::server::{Builder, Connection, SendResponse};
use http::header::CONTENT_LENGTH;
use http::{Method, Request, Response};
use http_body::Body as _;
use tidegate_rpc::stage::boxed;
use tidegate_rpc::{Reason, status};
use tokio::time::{Instant, timeout};
use tonic::Status;

use super::buffer::Payload;
use super::heads::Timed;
use super::keepalive::Keepalive;
use super::{
    CONNECTION_WINDOW, Incoming, METADATA_CEILING, Outgoing, SEND_BUFFER, STREAM_WINDOW, ServerSettings, Wire, requests,
};
use crate::body::Body;
use crate::metadata::is_grpc;

/// A call that is cancelled sooner than this, and before any answer, was not worth starting.
const HASTY: Duration = Duration::from_millis(100);
const HASTY_BURST: f64 = 8192.0;
const HASTY_PER_SECOND: f64 = 1000.0;
/// The most streams that may be reset before they have even been looked at.
const MAX_UNSEEN_RESETS: usize = 1024;
/// In `h2`'s measure of unread small frames: about a quarter of a million of them.
const SMALL_FRAME_BUDGET: usize = 64 << 20;
/// How long the last statuses may take to leave.
const FAREWELL: Duration = Duration::from_millis(500);

pub(super) async fn serve<A, F>(wire: &Wire, settings: &ServerSettings, answer: A)
where
    A: Fn(Request<Body>) -> F,
    F: Future<Output = Response<Body>>,
{
    let (closing, has_promise) = (AtomicBool::new(false), AtomicBool::new(false));
    // Both are boxed, so that an idle connection pays for neither. Even an empty `FuturesUnordered` has room for one.
    let start = |request, respond| boxed(|| call(&answer, request, respond, settings, &closing));
    let Some(mut session) = Box::pin(Session::open(wire, &has_promise, settings)).await else { return };
    // A token of its own, because polling one takes its lock.
    let retire = settings.retire.child_token();
    tokio::select! {
        biased;
        () = poll_fn(|cx| session.poll(cx, &start)) => return,
        () = retire.cancelled() => session.connection.graceful_shutdown(),
    }
    if settings.close.run_until_cancelled(poll_fn(|cx| session.poll(cx, &start))).await.is_some() {
        return;
    }
    closing.store(true, Relaxed);
    let mut calls = std::mem::take(&mut session.calls);
    for call in Pin::new(&mut calls).iter_pin_mut() {
        call.await;
    }
    drop(calls);
    let _ = timeout(FAREWELL, poll_fn(|cx| session.poll(cx, &start))).await;
}

struct Session<'a, C> {
    connection: Connection<Timed<'a, Wire>, Payload>,
    wire: &'a Wire,
    has_promise: &'a AtomicBool,
    calls: FuturesUnordered<C>,
    keepalive: Keepalive,
    resets: RapidResetLimiter,
}

impl<'a, C: Future<Output = Ended>> Session<'a, C> {
    async fn open(wire: &'a Wire, has_promise: &'a AtomicBool, settings: &ServerSettings) -> Option<Self> {
        let handshake = Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_concurrent_streams(settings.max_streams)
            .max_header_list_size(METADATA_CEILING)
            .max_send_buffer_size(SEND_BUFFER)
            .max_pending_accept_reset_streams(MAX_UNSEEN_RESETS)
            // `h2` counts these over a connection's whole life, so an honest caller would reach any limit in the end.
            .max_local_error_reset_streams(None)
            .data_frame_budget(SMALL_FRAME_BUDGET)
            .handshake(Timed::new(wire.flushed_by_driver(), settings.head_limit, has_promise));
        let greeting = settings.close.run_until_cancelled(timeout(settings.greeting_limit, handshake));
        let mut connection = greeting.await?.ok()?.ok()?;
        Some(Self {
            keepalive: Keepalive::new(settings.pings, connection.ping_pong()),
            connection,
            wire,
            has_promise,
            calls: FuturesUnordered::new(),
            resets: RapidResetLimiter { left: HASTY_BURST, at: Instant::now() },
        })
    }

    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        start: &impl Fn(Request<RecvStream>, SendResponse<Payload>) -> C,
    ) -> Poll<()> {
        let mut has_work = true;
        while std::mem::take(&mut has_work) {
            while let Poll::Ready(Some(ended)) = self.calls.poll_next_unpin(cx) {
                if ended == Ended::Hastily && !self.resets.spend(Instant::now()) {
                    self.connection.abrupt_shutdown(h2::Reason::ENHANCE_YOUR_CALM);
                }
            }
            while let Poll::Ready(next) = self.connection.poll_accept(cx) {
                let Some(Ok((request, respond))) = next else { return Poll::Ready(()) };
                self.calls.push(start(request, respond));
                has_work = true;
            }
            // `h2` would object only once the promise's headers are complete.
            if self.has_promise.load(Relaxed) {
                self.has_promise.store(false, Relaxed);
                self.connection.abrupt_shutdown(h2::Reason::PROTOCOL_ERROR);
                has_work = true;
            }
        }
        self.wire.send(cx);
        self.keepalive.poll_dead(cx, self.wire, true)
    }
}

/// How many more hasty cancellations a connection may make.
struct RapidResetLimiter {
    left: f64,
    at: Instant,
}

impl RapidResetLimiter {
    fn spend(&mut self, now: Instant) -> bool {
        self.left = (self.left + (now - self.at).as_secs_f64() * HASTY_PER_SECOND).min(HASTY_BURST) - 1.0;
        self.at = now;
        self.left >= 0.0
    }
}

#[derive(PartialEq)]
enum Ended {
    Normally,
    Hastily,
}

/// Once `closing` is set, it ends at its next poll.
async fn call<F: Future<Output = Response<Body>>>(
    answer: &impl Fn(Request<Body>) -> F,
    request: Request<RecvStream>,
    mut respond: SendResponse<Payload>,
    settings: &ServerSettings,
    closing: &AtomicBool,
) -> Ended {
    if let Some(fault) = requests::fault(&request) {
        tracing::debug!(path = request.uri().path(), "reset a malformed request: {fault}");
        respond.send_reset(h2::Reason::PROTOCOL_ERROR);
        return Ended::Normally;
    }
    let (started, grpc, is_head) = (Instant::now(), is_grpc(request.headers()), request.method() == Method::HEAD);
    let response = {
        let mut response = pin!(async {
            let mut request = request.map(Incoming::new);
            if !grpc && requests::has_small_body(request.headers()) {
                requests::until_sent(request.body_mut()).await;
            }
            answer(request.map(Body::relayed)).await
        });
        poll_fn(|cx| match respond.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending if closing.load(Relaxed) => Poll::Ready(grpc.then(|| status::response(&shutting_down()))),
            Poll::Pending => match unless_it_panics(|| response.as_mut().poll(cx)) {
                Ok(response) => response.map(Some),
                Err(fault) => Poll::Ready(Some(faulty(&fault, grpc))),
            },
        })
        .await
    };
    let Some((mut head, mut body)) = response.map(Response::into_parts) else {
        return if started.elapsed() < HASTY { Ended::Hastily } else { Ended::Normally };
    };
    if is_head && let Some(length) = std::mem::take(&mut body).size_hint().exact().filter(|length| *length > 0) {
        head.headers.insert(CONTENT_LENGTH, length.into());
    }
    let ended = body.is_end_stream();
    if let Ok(stream) = respond.send_response(Response::from_parts(head, ()), ended)
        && !ended
    {
        let mut download = Download { body, outgoing: Outgoing::new(stream, None), waiting: None };
        let sent = poll_fn(|cx| {
            if closing.load(Relaxed) {
                Err(shutting_down()).into()
            } else {
                unless_it_panics(|| download.poll(cx, settings))?
            }
        });
        match sent.await {
            Ok(()) => {}
            Err(status) if grpc => drop(download.outgoing.finish(Some(status::trailers(&status)))),
            Err(_) => download.outgoing.fail(),
        }
    }
    Ended::Normally
}

/// The calls of a connection share its task, so a panic in one would otherwise end them all.
fn unless_it_panics<T>(step: impl FnOnce() -> T) -> Result<T, Status> {
    catch_unwind(AssertUnwindSafe(step))
        .map_err(|_| Reason::GatewayFault.error("the gateway met a bug in this call, which may have run; see its log"))
}

fn faulty(fault: &Status, grpc: bool) -> Response<Body> {
    if grpc { status::response(fault) } else { tidegate_rpc::error_page(fault).map(Body::from) }
}

pub fn shutting_down() -> Status {
    Reason::ShuttingDown.error("the gateway stopped before this call ended; call again")
}

/// A response body on its way to the caller.
struct Download {
    body: Body,
    outgoing: Outgoing,
    waiting: Option<Bytes>,
}

impl Download {
    /// Ready when the body has been sent, or the caller has left.
    fn poll(&mut self, cx: &mut Context<'_>, settings: &ServerSettings) -> Poll<Result<(), Status>> {
        loop {
            if let Some(data) = &self.waiting {
                let last = self.body.is_end_stream();
                match self.outgoing.poll_send(cx, data, last) {
                    Poll::Ready(Ok(())) if !last => self.waiting = None,
                    Poll::Ready(_) => return Poll::Ready(Ok(())),
                    Poll::Pending => {
                        self.body.poll_stalled(cx, &settings.buffered)?;
                        return Poll::Pending;
                    }
                }
            }
            let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
                return self.outgoing.poll_closed(cx).map(Ok);
            };
            let trailers = match frame.transpose()?.map(|frame| frame.into_data()) {
                Some(Ok(data)) => {
                    self.waiting = Some(data);
                    continue;
                }
                Some(Err(frame)) => frame.into_trailers().ok(),
                None => None,
            };
            let _ = self.outgoing.finish(trailers);
            return Poll::Ready(Ok(()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_covers_a_burst_and_a_steady_trickle_but_not_a_flood() {
        let start = Instant::now();
        let mut resets = RapidResetLimiter { left: HASTY_BURST, at: start };
        assert!((0..5000).all(|_| resets.spend(start)));
        assert!((1..100_000).all(|tick| resets.spend(start + Duration::from_millis(2 * tick))));
        let now = resets.at;
        assert!(!(0..10_000).all(|_| resets.spend(now)));
    }
}
