//! Carries a WebSocket's bytes both ways. It holds a buffer only while bytes wait, so an idle one costs little.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderValue, Response, StatusCode};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep_until};

use super::Wire;
use crate::body::Body;

/// How long one side may go on after the other has closed. A WebSocket has no use for half a connection.
const HALF_OPEN: Duration = Duration::from_secs(5);

/// In the extensions of an HTTP/1.1 request that asks to become a WebSocket.
#[derive(Clone, Copy)]
pub struct WantsWebSocket;

/// A back end's connection, once it has agreed to a WebSocket.
pub struct Tunnel {
    backend: Wire,
    /// What it sent right behind its response.
    early: Bytes,
    idle_limit: Duration,
    end: Option<Instant>,
    held: Vec<Box<dyn Send + Sync>>,
}

/// Extensions must be `Clone` and `Sync`.
#[derive(Clone)]
struct Offered(Arc<Mutex<Option<Tunnel>>>);

impl Tunnel {
    pub(super) fn new(backend: Wire, early: &[u8], idle_limit: Duration, end: Option<Instant>) -> Self {
        Self { backend, early: Bytes::copy_from_slice(early), idle_limit, end, held: Vec::new() }
    }

    /// Makes the caller's connection become this tunnel once `response` has been sent.
    pub fn attach(self, response: &mut Response<Body>) {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
        response.headers_mut().insert(UPGRADE, HeaderValue::from_static("websocket"));
        response.extensions_mut().insert(Offered(Arc::new(Mutex::new(Some(self)))));
    }

    /// Keeps `value` until the tunnel of `response` closes. With no tunnel it is dropped now.
    pub fn hold(response: &Response<Body>, value: impl Send + Sync + 'static) {
        if let Some(Offered(offered)) = response.extensions().get()
            && let Some(tunnel) = &mut *offered.lock()
        {
            tunnel.held.push(Box::new(value));
        }
    }

    pub(super) fn take_from(response: &mut Response<Body>) -> Option<Self> {
        (response.status() == StatusCode::SWITCHING_PROTOCOLS).then_some(())?;
        response.extensions_mut().remove::<Offered>()?.0.lock().take()
    }

    /// `early` is what the caller sent right behind its request.
    pub(super) async fn run(&self, caller: &Wire, early: Bytes) {
        let mut up = pin!(carry(caller, &self.backend, &early));
        let mut down = pin!(carry(&self.backend, caller, &self.early));
        let expiry = || {
            let idle = caller.last_read().max(self.backend.last_read()) + self.idle_limit;
            self.end.map_or(idle, |end| end.min(idle))
        };
        let expired = async {
            while expiry() > Instant::now() {
                sleep_until(expiry()).await;
            }
        };
        let rest = tokio::select! {
            biased;
            closed = &mut up => closed.map(|()| down),
            closed = &mut down => closed.map(|()| up),
            () = expired => return,
        };
        if let Ok(rest) = rest {
            let _ = Box::pin(tokio::time::timeout(HALF_OPEN, rest)).await;
        }
    }
}

/// Passes on `early` and all that follows it, and then the end.
async fn carry(from: &Wire, to: &Wire, early: &[u8]) -> io::Result<()> {
    let mut writer = to.clone();
    writer.write_all(early).await?;
    poll_fn(|cx| {
        while std::task::ready!(from.poll_pass_to(to, cx))? > 0 {}
        Poll::Ready(io::Result::Ok(()))
    })
    .await?;
    writer.shutdown().await
}
