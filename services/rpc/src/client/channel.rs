//! The transport that generated clients call through.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::AUTHORIZATION;
use parking_lot::Mutex;
use tokio::time::sleep_until;
use tonic::Status;
use tower::Service;

use super::retry::{Call, Replicas};
use crate::body::interruptible;
use crate::deadline::{Deadline, INHERITED};
use crate::version::{self, VERSION};
use crate::{Address, Class, Peers, Request, Response, trace};

/// A request extension that allows a retry although the call may have run, because it carries a request id.
#[derive(Clone, Copy, Debug)]
pub struct Idempotent;

/// Calls to one service. It adds the token, version and trace context, enforces the deadline, follows the leader and retries.
///
/// A call is sent again when it provably never ran. Otherwise it is repeated, under a budget, only if its method has an
/// `idempotency_level` or it is marked [`Idempotent`]. Clones share what they learn about the leader.
#[derive(Clone)]
pub struct Channel {
    pub(super) replicas: Arc<Replicas>,
    pub(super) class: Class,
    pub(super) wait_for_ready: bool,
    timeout: Option<Duration>,
    forwarding: bool,
}

impl Channel {
    pub(super) fn new(peers: Peers, service: &'static str, addresses: Vec<Address>) -> Self {
        let replicas = Arc::new(Replicas::new(peers, service, addresses));
        Self { replicas, class: Class::default(), wait_for_ready: false, timeout: None, forwarding: false }
    }

    /// Uses the connections of `class`.
    pub fn class(self, class: Class) -> Self {
        Self { class, ..self }
    }

    /// Limits each call, with its retries and its whole stream. An earlier deadline of the call's own still holds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Waits for a reachable peer and a leader until the deadline. Otherwise a call fails at once when no address can
    /// be reached, and after a few seconds when there is no leader.
    pub fn wait_for_ready(self) -> Self {
        Self { wait_for_ready: true, ..self }
    }

    /// Passes on another caller's requests, with that caller's token and version in place of ours.
    #[doc(hidden)]
    pub fn forwarding(self) -> Self {
        Self { forwarding: true, ..self }
    }

    fn identify(&self, request: &mut Request) {
        let headers = request.headers_mut();
        if let Some(token) = self.replicas.peers.token() {
            headers.insert(AUTHORIZATION, token.header());
        }
        // Only the newest, since an older peer would ignore the fields that it does not know.
        headers.entry(VERSION).or_insert(version::served(self.replicas.service).max().into());
    }

    async fn send(self, mut request: Request) -> Result<Response, Status> {
        if !self.forwarding {
            self.identify(&mut request);
        }
        trace::Context::current().write(request.headers_mut());
        let limits =
            [Deadline::from_headers(request.headers())?, self.timeout.map(Deadline::after), INHERITED.try_get().ok()];
        let deadline = limits.into_iter().flatten().min_by_key(|deadline| deadline.at());
        let call = Call { channel: self, deadline, waiting_for: Arc::new(Mutex::default()) };
        let Some(deadline) = deadline else { return call.run(request).await };

        let (uri, waiting_for) = (request.uri().clone(), call.waiting_for.clone());
        let expiry = async move {
            sleep_until(deadline.at()).await;
            deadline.expired(uri.path(), waiting_for.lock())
        };
        interruptible(pin!(call.run(request)), expiry).await
    }
}

impl Service<Request> for Channel {
    type Response = Response;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request) -> Self::Future {
        Box::pin(self.clone().send(request))
    }
}
