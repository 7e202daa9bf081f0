//! Lets a call join the first with its key, though its bytes differ.

use std::sync::Arc;

use gateway_transcode::recode;
use gateway_transcode::schema::Method;
use tidegate_proto::internal::calls::v1::{FetchKeyedBodyRequest, FetchKeyedBodyResponse, SubmitCallRequest};
use tidegate_rpc::Reason;
use tonic::Status;

use super::revisions;
use super::same_message::same_message;
use crate::intake::{Intake, as_outage};
use crate::state::State;

/// If the key was first used with the same message in other bytes, puts those bytes in `request`, so that it joins.
pub(super) async fn adopt_first_encoding(
    state: &State,
    method: Option<Arc<Method>>,
    request: &mut SubmitCallRequest,
) -> Result<bool, Status> {
    let Some(input) = method.and_then(|method| method.input().cloned()) else { return Ok(false) };
    let FetchKeyedBodyResponse { body, revision, is_converted } = first_body(state.require_intake()?, request).await?;
    // A key that has just been forgotten is free again.
    let (Some(first), Some(call)) = (body, &mut request.call) else { return Ok(true) };
    let unknown = || {
        Reason::KeyReused.error(
            "this idempotency-key has a call, whose request cannot be compared with this one since its types are no \
             longer known; look that call up before you use another key",
        )
    };
    // As the resource manager does, it takes two callers' own bytes for those of one schema.
    let context = request.destination.as_mut().and_then(|it| it.context.as_mut());
    let earlier = match context.filter(|own| revision != 0 && (is_converted || own.is_converted)) {
        Some(context) => {
            (context.revision, context.is_converted) = (revision, is_converted);
            Some(revisions::method_of(state, &call.method, revision).await?.ok_or_else(unknown)?)
        }
        None => None,
    };
    let repeat = std::mem::replace(&mut call.body, first.clone());
    let size = first.len() + repeat.len();
    let compare = move || {
        let first = match earlier.as_ref().and_then(|method| method.input()).filter(|it| **it != input) {
            Some(earlier) => recode(first, earlier, &input, &|_| true),
            None => Ok(first),
        };
        first.is_ok_and(|first| same_message(&input, [first, repeat]))
    };
    Ok(gateway_transcode::convert(size, compare).await)
}

/// The request that the key of `request` was first used with, if it has been used.
pub(super) async fn first_body(intake: &Intake, request: &SubmitCallRequest) -> Result<FetchKeyedBodyResponse, Status> {
    let key = FetchKeyedBodyRequest {
        caller: request.caller.clone(),
        method: request.call.as_ref().map(|call| call.method.clone()).unwrap_or_default(),
        idempotency_key: request.idempotency_key.clone(),
        key_scope: request.key_scope.clone(),
    };
    Ok(intake.client().fetch_keyed_body(key).await.map_err(as_outage)?.into_inner())
}
