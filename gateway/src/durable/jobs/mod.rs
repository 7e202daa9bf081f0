//! `SubmitJob` and `CheckJob` for a job that has calls, each of which is routed and checked as a durable call is.

mod bodies;
mod routing;

use std::sync::Arc;

use gateway_transport::body::Body;
use gateway_transport::{envelope, metadata};
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request};
use prost::Message;
use tidegate_proto::internal::calls::v1::SubmitCheckedJobRequest;
use tidegate_proto::tasks::v1::{CheckJobResponse, Dependencies, Reply, SubmitJobRequest, SubmitJobResponse};
use tidegate_rpc::auth::{Holder, Scope};
use tidegate_rpc::{MAX_MESSAGE_BYTES, Reason};
use tonic::Status;

pub(super) use self::routing::{calls_of, check, require_scopes};
use super::{message, stored};
use crate::intake::as_outage;
use crate::state::State;

pub(crate) const SUBMIT_JOB: &str = "/tidegate.tasks.v1.TaskService/SubmitJob";
pub(crate) const CHECK_JOB: &str = "/tidegate.tasks.v1.TaskService/CheckJob";
/// In a job with calls. It bounds the work of decoding and routing them.
const MAX_TASKS: usize = 10_000;

/// The part of a `SubmitJobRequest` that says which tasks are calls.
#[derive(Message)]
struct Outline {
    #[prost(message, repeated, tag = "2")]
    tasks: Vec<TaskOutline>,
}

#[derive(Message)]
struct TaskOutline {
    #[prost(message, optional, tag = "2")]
    call: Option<()>,
    #[prost(message, optional, tag = "12")]
    undo: Option<UndoOutline>,
}

#[derive(Message)]
struct UndoOutline {
    #[prost(message, optional, tag = "2")]
    call: Option<()>,
}

/// A `CheckJobRequest` whose job is still encoded.
#[derive(Message)]
struct Wrapper {
    #[prost(bytes = "bytes", tag = "1")]
    job: bytes::Bytes,
}

/// Submits or checks a job that has calls. Any other request goes to `forward` as it came.
pub(crate) async fn submit_job<F: Future<Output = Result<tidegate_rpc::Response, Status>>>(
    state: Arc<State>,
    request: tidegate_rpc::Request,
    forward: impl FnOnce(tidegate_rpc::Request) -> F,
) -> Result<tidegate_rpc::Response, Status> {
    let (mut head, body) = request.into_parts();
    let (token, dry_run) = (submitter(&state, &head.headers)?, head.uri.path() == CHECK_JOB);
    let (whole, _held) = message::read_request(&state, &head.headers, body.into(), MAX_MESSAGE_BYTES).await?;
    let encoded = if dry_run { Wrapper::decode(whole.clone()).map_err(undecodable)?.job } else { whole.clone() };
    let tasks = Outline::decode(encoded.clone()).map_err(undecodable)?.tasks;
    if tasks.iter().all(|task| task.call.is_none() && task.undo.as_ref().is_none_or(|undo| undo.call.is_none())) {
        token.require(Scope::SubmitCommands)?;
        head.headers.remove(metadata::GRPC_ENCODING);
        head.headers.remove(http::header::CONTENT_LENGTH);
        let body = tidegate_rpc::Body::new(Body::full(envelope::encode(0, &whole)));
        return forward(Request::from_parts(head, body)).await;
    }
    if tasks.len() > MAX_TASKS {
        let message = format!("a job with calls has at most {MAX_TASKS} tasks, and this has {}; split it", tasks.len());
        return Err(Reason::JobTooLarge.error(message));
    }

    let job = SubmitJobRequest::decode(encoded).map_err(undecodable)?;
    let checked = SubmitCheckedJobRequest { dry_run, ..check(&state, &head, &token, job).await? };
    let body = if dry_run {
        let tasks = checked.job.iter().flat_map(|job| &job.tasks);
        let dependencies = tasks.map(|task| Dependencies { names: task.depends_on.clone() }).collect();
        hand_in(&state, checked).await.map(|_| CheckJobResponse { dependencies })?.encode_to_vec()
    } else {
        hand_in(&state, checked).await?.encode_to_vec()
    };
    Ok(stored::response(Reply { body: body.into(), ..Reply::default() }).map(tidegate_rpc::Body::new))
}

pub(super) async fn hand_in(state: &State, job: SubmitCheckedJobRequest) -> Result<SubmitJobResponse, Status> {
    if job.encoded_len() > MAX_MESSAGE_BYTES {
        let message = format!("with its bodies encoded, the job has over {MAX_MESSAGE_BYTES} bytes; split it");
        return Err(Reason::JobTooLarge.error(message));
    }
    let response = state.require_intake()?.client().submit_checked_job(job).await.map_err(as_outage)?;
    Ok(response.into_inner().accepted.unwrap_or_default())
}

/// The holder of a request's token, if it may submit anything at all.
pub(super) fn submitter(state: &State, headers: &HeaderMap) -> Result<Arc<Holder>, Status> {
    let holder = state.node.tokens.as_ref().and_then(|tokens| tokens.holder(headers.get(AUTHORIZATION)?));
    let holder = holder.ok_or_else(|| Reason::TokenWrong.error("the token is withdrawn"))?;
    // The job has not been read yet, so the refusal names both scopes.
    holder.require(Scope::SubmitCommands).or_else(|_| holder.require(Scope::SubmitCalls)).map_err(|_| {
        let lack = "lacks the scope submit-calls, and for commands submit-commands";
        Reason::ScopeMissing.error(format!("the token {:?} {lack}; use a token that has it", holder.name()))
    })?;
    Ok(holder)
}

fn undecodable(error: prost::DecodeError) -> Status {
    Reason::JobInvalid.error(format!("the request is not a job: {error}"))
}
