//! Finds the types to read a stored message by.

use std::sync::Arc;

use gateway_transcode::schema::{Compatibility, Method};
use tidegate_proto::tasks::v1::Reply;
use tonic::{Code, Status};

use crate::state::State;

/// The method at `path`, with types that have every field of `revision`. `None` if no such types are known.
///
/// The present ones are preferred, since a caller may have been ahead of its back end. They also serve for a message
/// that was stored with no revision.
pub(super) async fn method_of(state: &State, path: &str, revision: u64) -> Result<Option<Arc<Method>>, Status> {
    let schemas = state.schemas.when(|known| revision != 0 || known.method(path).is_some()).await;
    let present = schemas.method(path).cloned();
    if revision == 0 || present.as_ref().is_some_and(|present| present.revision() == revision) {
        return Ok(present);
    }
    let stored = Box::pin(state.require_intake()?.load_revision(revision)).await?;
    let Some(own) = stored.and_then(|schema| schema.method(path).cloned()) else { return Ok(None) };
    Ok(present.filter(|present| own.read_by(present) == Compatibility::Full).or(Some(own)))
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
    let Some(method) = method_of(state, path, reply.revision).await? else { return Ok(None) };
    Ok(state.transcoder.load_full().reply_as_value(&method, reply.body.clone()).await)
}
