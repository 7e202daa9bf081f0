//! The types that a stored message was encoded by: which to store with it, and which to read it by.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gateway_transcode::schema::{Compatibility, Method};
use gateway_transcode::{AnsweredBy, knowing_details, own_details};
use tidegate_proto::tasks::v1::Reply;
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::intake::Intake;
use crate::state::State;

/// For a reply from a process that did not say its schema. No types are saved under it, so none misreads the reply.
pub(super) const UNKNOWN: u64 = u64::MAX;
/// An answer is worth more than the types to show it by, so it waits only so long to have those saved.
const ANSWER_WAIT: Duration = Duration::from_millis(400);
/// A reply that is stored without its types never has JSON, so it waits longer for them than a plain one.
const TRIES_FOR_TYPES: usize = 3;

/// The method that reads all of a `reply`, unless its replier is slow to describe a type that it holds.
pub(super) async fn method_of_reply(
    state: &State,
    replier: &AnsweredBy,
    reply: &Bytes,
    patience: Duration,
) -> Option<Arc<Method>> {
    if !replier.method.holds_any() {
        return Some(replier.method.clone());
    }
    let transcoder = state.transcoder.load_full();
    let learning = async {
        for _ in 0..TRIES_FOR_TYPES {
            if let Some(method) = transcoder.knowing_types_in_reply(replier, reply.clone()).await {
                return Some(method);
            }
        }
        None
    };
    timeout(patience.max(ANSWER_WAIT), Box::pin(learning)).await.ok()?
}

/// The same for a caller's own bytes. A durable call is taken while its back end is down, so it may stay `method`.
pub(super) async fn method_of_request(state: &State, method: Arc<Method>, request: &Bytes) -> Arc<Method> {
    if !method.holds_any() {
        return method;
    }
    let transcoder = state.transcoder.load_full();
    let learning = Box::pin(transcoder.knowing_types_in_request(&method, request.clone()));
    timeout(ANSWER_WAIT, learning).await.ok().flatten().unwrap_or(method)
}

/// The revision to store with an `error`. It is 0 unless that has details of the back end's own types.
pub(super) async fn of_error(intake: &Intake, replier: Option<&AnsweredBy>, error: &Status, patience: Duration) -> u64 {
    if own_details(error).is_empty() {
        return 0;
    }
    let Some(AnsweredBy { method, describer: Some(process) }) = replier else { return UNKNOWN };
    let learnt = timeout(patience.max(ANSWER_WAIT), Box::pin(knowing_details(&**process, method, error))).await;
    keep_soon(intake, &Arc::new(learnt.as_ref().unwrap_or(method).for_errors())).await
}

pub(super) async fn keep_soon(intake: &Intake, method: &Arc<Method>) -> u64 {
    let kept = timeout(ANSWER_WAIT, intake.keep_revision(method)).await;
    kept.ok().and_then(Result::ok).unwrap_or_else(|| method.revision())
}

/// The method at `path`, with types that have every field of a request's `revision`. `None` if no such types are known.
///
/// The present ones are preferred, since a caller may have been ahead of its back end. They also serve for a message
/// that was stored with no revision.
pub(super) async fn method_of(state: &State, path: &str, revision: u64) -> Result<Option<Arc<Method>>, Status> {
    let present = || state.schemas.current().method(path).cloned();
    let Some(own) = method_as_stored(state, path, revision).await? else { return Ok(None) };
    Ok(present().filter(|present| own.read_by(present) == Compatibility::Full).or(Some(own)))
}

/// What reads a stored reply. It gets no types but its own, unless it was stored with no revision.
pub(super) async fn replier_of(state: &State, path: &str, revision: u64) -> Result<Option<AnsweredBy>, Status> {
    let describer = (revision == 0).then(|| Arc::new(state.schemas.clone()) as _);
    Ok(method_as_stored(state, path, revision).await?.map(|method| AnsweredBy { method, describer }))
}

/// The method at `path` with the very types of `revision`, if those are known.
async fn method_as_stored(state: &State, path: &str, revision: u64) -> Result<Option<Arc<Method>>, Status> {
    let schemas = state.schemas.when(|known| revision != 0 || known.method(path).is_some()).await;
    let present = schemas.method(path).filter(|present| revision == 0 || present.revision() == revision);
    if present.is_some() || matches!(revision, 0 | UNKNOWN) {
        return Ok(present.cloned());
    }
    let stored = Box::pin(state.require_intake()?.load_revision(revision)).await?;
    Ok(stored.and_then(|schema| schema.method(path).cloned()))
}

/// The JSON of a successful `reply` from the method at `path`, if it has any.
pub(super) async fn reply_as_value(
    state: &State,
    path: &str,
    reply: &Reply,
) -> Result<Option<prost_types::Value>, Status> {
    if reply.code != i32::from(Code::Ok) {
        return Ok(None);
    }
    let Some(replier) = replier_of(state, path, reply.revision).await? else { return Ok(None) };
    Ok(state.transcoder.load_full().reply_as_value(&replier, reply.body.clone()).await)
}
