//! The life of a call that goes to a back end. [`send`] lists its layers in order.

mod mirror;
#[cfg(test)]
mod tests;

use futures_util::TryFutureExt;
use gateway_transport::body::Body;
use gateway_transport::metadata::CALLER;
use http::{Request, Response};
use tidegate_rpc::deadline::{Deadline, DeadlineLayer};
use tidegate_rpc::stage::{Next, stage};
use tidegate_rpc::version::{self, VersionLayer};
use tonic::Status;
use tower::{ServiceBuilder, ServiceExt};

use crate::edits::{edit_request, edit_response};
use crate::routing::{Forward, Snapshot};
use crate::upstream::{self, Call, retry};

/// Sends a call, whether a caller's or a delivery. Dropping the future, or the body of the answer, cancels it.
///
/// The layers keep no state, since all that they need is in the call. So building them costs nothing.
pub fn send(call: Box<Call>) -> impl Future<Output = Result<Response<Body>, Status>> + Send {
    ServiceBuilder::new()
        .layer(VersionLayer::new(|call: &mut Box<Call>| Ok(tell_version(call))))
        .layer(stage(apply_route))
        // After the route's edits, so that the copy is what the back end gets.
        .layer(stage(mirror::send_a_copy))
        // Outside the queue and the retries, so that one deadline covers them all.
        .layer(DeadlineLayer::new(|call: &mut Box<Call>| Ok(upstream::begin_deadline(call))))
        // Outside the retries, so that a call holds one place however many attempts it makes.
        .layer(stage(upstream::hold_a_place))
        .layer(retry::layer())
        .service_fn(upstream::balance)
        .oneshot(call)
}

/// The call for what `decide` has let through. It does not keep `snapshot` alive.
pub fn call_of(decided: Forward, snapshot: &Snapshot, request: Request<Body>, deadline: Option<Deadline>) -> Box<Call> {
    let Forward { route, choice, version, caller, .. } = decided;
    let mut call = Call::new(request, choice.backend.clone(), route.clone(), deadline);
    call.version = version;
    call.caller = caller.map(Into::into);
    call.idempotent = choice.idempotent;
    call.single_reply = choice.streams.is_some_and(|(_, server_streaming)| !server_streaming);
    if let Some(mirror) = &route.mirror
        && mirror.percent.is_none_or(|percent| fastrand::f64() * 100.0 < percent)
    {
        call.mirror = snapshot.backend(&mirror.backend).cloned();
    }
    call
}

/// `decide` has chosen the version already, since the choice of a back end depends on it.
fn tell_version(call: &mut Call) -> Option<u32> {
    version::announce(call.request.headers_mut(), call.version);
    call.version
}

/// The layer for a route's timeout, and its edits of the metadata each way.
fn apply_route(
    mut call: Box<Call>,
    mut next: impl Next<Box<Call>, Response<Body>>,
) -> impl Future<Output = Result<Response<Body>, Status>> {
    edit_request(call.request.headers_mut(), &call.route);
    if let Some(caller) = call.caller.take() {
        call.request.headers_mut().insert(CALLER, caller);
    }
    if let Some(limit) = call.route.timeout.map(|timeout| Deadline::after(timeout.get())) {
        call.deadline = call.deadline.filter(|deadline| deadline.at() < limit.at()).or(Some(limit));
    }
    let has_edits = !call.route.remove_response_metadata.is_empty() || !call.route.set_response_metadata.is_empty();
    let route = has_edits.then(|| call.route.clone());
    next.call(call).map_ok(move |mut response| {
        if let Some(route) = route {
            edit_response(response.headers_mut(), &route);
        }
        response
    })
}
