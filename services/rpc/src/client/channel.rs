//! The transport that generated clients call through.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::AUTHORIZATION;
use parking_lot::Mutex;
use tonic::Status;
use tower::{Service, ServiceBuilder, ServiceExt};

use super::call::{Call, Options, WaitingFor};
use super::connection::Attempt;
use super::replicas::Replicas;
use super::retry::{self, Sending};
use crate::deadline::{Deadline, DeadlineLayer, Expiry, INHERITED};
use crate::stage::Next;
use crate::version::{self, VERSION, VersionLayer};
use crate::{Address, Class, Peers, Request, Response, trace};

/// Calls to one service. It adds the token, version and trace context, enforces the deadline, follows the leader and retries.
///
/// A call is sent again when it provably never ran. Otherwise it is repeated, under a budget, only if its method has an
/// `idempotency_level` or it is marked [`Idempotent`]. Clones share what they learn about the leader.
#[derive(Clone)]
pub struct Channel {
    replicas: Arc<Replicas>,
    options: Options,
}

impl Channel {
    pub(super) fn new(peers: Peers, service: &'static str, addresses: Vec<Address>) -> Self {
        Self { replicas: Arc::new(Replicas::new(peers, service, addresses)), options: Options::default() }
    }

    /// Uses the connections of `class`.
    pub fn class(self, class: Class) -> Self {
        Self { options: Options { class, ..self.options }, ..self }
    }

    /// Limits each call, with its retries and its whole stream. An earlier deadline of the call's own still holds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { options: Options { timeout: Some(timeout), ..self.options }, ..self }
    }

    /// Waits for a reachable peer and a leader until the deadline. Otherwise a call fails at once when no address can
    /// be reached, and after a few seconds when there is no leader.
    pub fn wait_for_ready(self) -> Self {
        Self { options: Options { wait_for_ready: true, ..self.options }, ..self }
    }

    /// Passes on another caller's requests, with that caller's token and version in place of ours.
    #[doc(hidden)]
    pub fn forwarding(self) -> Self {
        Self { options: Options { forwarding: true, ..self.options }, ..self }
    }

    /// Never repeats a call that may have run, for a caller that does so itself. It still finds the leader.
    #[doc(hidden)]
    pub fn without_repeats(self) -> Self {
        Self { options: Options { without_repeats: true, ..self.options }, ..self }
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
        Box::pin(stack().oneshot(Call {
            request,
            replicas: self.replicas.clone(),
            options: self.options,
            timing: None,
        }))
    }
}

/// The life of a call that a role or a client makes, from the outside in.
fn stack() -> impl Next<Call, Response> {
    ServiceBuilder::new()
        .map_request(identify)
        .layer(VersionLayer::new(offer_version))
        // Outside the retries, so that one deadline covers them all.
        .layer(DeadlineLayer::new(begin_deadline))
        .layer(retry::layer())
        .service_fn(send_once)
}

fn identify(mut call: Call) -> Call {
    if !call.options.forwarding
        && let Some(token) = call.replicas.peers.token()
    {
        call.request.headers_mut().insert(AUTHORIZATION, token.header());
    }
    trace::Context::current().write(call.request.headers_mut());
    call
}

fn offer_version(call: &mut Call) -> Result<Option<u32>, Status> {
    if !call.options.forwarding {
        call.request.headers_mut().entry(VERSION).or_insert(version::offered(call.replicas.service).into());
    }
    // The peer names its choice in the answer.
    Ok(None)
}

/// The earliest holds: the call's own deadline, its channel's, or that of the call on whose behalf it is made.
fn begin_deadline(call: &mut Call) -> Result<Option<Expiry<impl Fn() -> Status + use<>>>, Status> {
    let own = Deadline::from_headers(call.request.headers())?;
    let limits = [own, call.options.timeout.map(Deadline::after), INHERITED.try_get().ok()];
    let Some(deadline) = limits.into_iter().flatten().min_by_key(|deadline| deadline.at()) else { return Ok(None) };
    let (uri, waiting_for) = (call.request.uri().clone(), Arc::<Mutex<WaitingFor>>::default());
    call.timing = Some((deadline, waiting_for.clone()));
    Ok(Some(Expiry::new(deadline, move || deadline.expired(uri.path(), waiting_for.lock()))))
}

/// Dials and shakes hands, if no earlier call has.
async fn send_once(Sending { request, replicas, address, class }: Sending) -> Result<Attempt, Status> {
    Ok(replicas.peers.attempt(&address, class, replicas.service, request).await)
}
