//! `SubmitJob` for a job that has calls, each of which is routed and checked as a durable call is.

use std::sync::Arc;

use gateway_proxy::routing::{Snapshot, decide_in_job, split_path};
use gateway_proxy::security::Caller;
use gateway_transport::body::Body;
use gateway_transport::{envelope, metadata};
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{Request, Uri};
use prost::Message;
use tidegate_proto::internal::calls::v1::{Destination, SubmitCheckedJobRequest};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, Reply, SubmitJobRequest};
use tidegate_rpc::auth::{Holder, Scope};
use tidegate_rpc::version::VersionRange;
use tidegate_rpc::{MAX_MESSAGE_BYTES, Reason, catalog};
use tonic::Status;

use super::storable::Storable;
use super::{message, placement, stored, until_schemas_are_loaded};
use crate::intake::as_outage;
use crate::state::State;

pub(crate) const SUBMIT_JOB: &str = "/tidegate.tasks.v1.TaskService/SubmitJob";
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
}

/// Submits a job that has calls. Any other request goes to `forward` as it came.
pub(crate) async fn submit_job<F: Future<Output = Result<tidegate_rpc::Response, Status>>>(
    state: Arc<State>,
    request: tidegate_rpc::Request,
    forward: impl FnOnce(tidegate_rpc::Request) -> F,
) -> Result<tidegate_rpc::Response, Status> {
    let (mut head, body) = request.into_parts();
    let token = submitter(&state, &head)?;
    let (encoded, _held) = message::read_request(&state, &head.headers, body.into(), MAX_MESSAGE_BYTES).await?;
    let tasks = Outline::decode(encoded.clone()).map_err(undecodable)?.tasks;
    if tasks.iter().all(|task| task.call.is_none()) {
        token.require(Scope::SubmitCommands)?;
        head.headers.remove(metadata::GRPC_ENCODING);
        head.headers.remove(http::header::CONTENT_LENGTH);
        let body = tidegate_rpc::Body::new(Body::full(envelope::encode(0, &encoded)));
        return forward(Request::from_parts(head, body)).await;
    }
    if tasks.len() > MAX_TASKS {
        let message = format!("a job with calls has at most {MAX_TASKS} tasks, and this has {}; split it", tasks.len());
        return Err(Reason::JobTooLarge.error(message));
    }

    let mut job = SubmitJobRequest::decode(encoded).map_err(undecodable)?;
    for task in &job.tasks {
        let is_call = matches!(task.work, Some(Work::Call(_)));
        token.require(if is_call { Scope::SubmitCalls } else { Scope::SubmitCommands })?;
    }
    until_schemas_are_loaded(&state).await;
    let (mut destinations, mut verified) = (Vec::new(), None);
    for (position, task) in job.tasks.iter_mut().enumerate() {
        if let Some(Work::Call(call)) = &mut task.work {
            let checked = check(&state, &head, call, &mut verified).await;
            destinations.push(checked.map_err(|refusal| at(position, &refusal))?);
        }
    }
    let caller = verified.unwrap_or_else(|| Caller::holding(&token)).as_str().to_owned();
    let job_id = tidegate_rpc::random_id();
    let checked = SubmitCheckedJobRequest { job_id, job: Some(job), caller, destinations };
    let accepted =
        state.require_intake()?.client().submit_checked_job(checked).await.map_err(as_outage)?.into_inner().accepted;
    let body = accepted.unwrap_or_default().encode_to_vec().into();
    Ok(stored::response(Reply { body, ..Reply::default() }).map(tidegate_rpc::Body::new))
}

/// The holder of the request's token, if it may submit anything at all.
fn submitter(state: &State, request: &Parts) -> Result<Arc<Holder>, Status> {
    let holder = state.node.tokens.as_ref().and_then(|tokens| tokens.holder(request.headers.get(AUTHORIZATION)?));
    let holder = holder.ok_or_else(|| Reason::TokenWrong.error("the token is withdrawn"))?;
    holder.require(Scope::SubmitCalls).or_else(|_| holder.require(Scope::SubmitCommands))?;
    Ok(holder)
}

/// Routes and checks `call` as if the submitter had made it, and leaves in it only what may be stored. `verified` is
/// the job's one caller, once some route has asked who that is.
async fn check(
    state: &State,
    submitter: &Parts,
    call: &mut Call,
    verified: &mut Option<Caller>,
) -> Result<Destination, Status> {
    let mut request = Request::new(());
    *request.headers_mut() = metadata::from_stored(&call.metadata).map_err(invalid)?;
    state.environment.limits.check_metadata(metadata::size(request.headers()), "its metadata")?;
    metadata::refuse_unknown(request.headers())?;
    for (name, field) in [(metadata::DELAY, "delay"), (metadata::ATTEMPTS, "attempts")] {
        if request.headers().contains_key(&name) {
            return Err(invalid(format!("{name} has no effect in a job; set the task's `{field}`")));
        }
    }
    let uri = address(&submitter.uri, &call.method)
        .ok_or_else(|| invalid(format!("its method {:?} is not of the form /package.Service/Method", call.method)))?;
    *request.uri_mut() = uri.clone();
    let (service, method) = split_path(&uri).map_err(|error| invalid(error.message().to_owned()))?;
    if catalog::is_reserved(service) {
        return Err(invalid(format!("{service} is Tidegate's own, and a call must go to a back end")));
    }

    let offered = VersionRange::from_headers(request.headers())?;
    let plan_in = |snapshot: &Snapshot| snapshot.plan(uri.path(), service, method);
    let snapshot = state.until_discovered(|snapshot| plan_in(snapshot).is_certain_of(&request, offered)).await;
    let plan = plan_in(&snapshot);
    let routed = decide_in_job(&snapshot, &plan, &mut request, offered, submitter, state.node.tokens.as_ref()).await?;
    if let Some(caller) = &routed.forward.caller
        && let Some(earlier) = verified.replace(caller.clone()).filter(|earlier| earlier != caller)
    {
        let (caller, earlier) = (caller.as_str(), earlier.as_str());
        return Err(invalid(format!("its caller is {caller}, and an earlier task's is {earlier}; split the job")));
    }
    let mut storable = Storable::of(&routed, uri.path(), request.into_parts().0.headers)?;
    *call = Call { body: std::mem::take(&mut call.body), ..storable.call };
    placement::place(state, &routed.forward, call, &mut storable.destination).await?;
    Ok(storable.destination)
}

/// `method` at the authority that the submitter called.
fn address(submitted_to: &Uri, method: &str) -> Option<Uri> {
    let mut parts = submitted_to.clone().into_parts();
    parts.path_and_query = Some(method.parse().ok().filter(|_| method.starts_with('/'))?);
    Uri::from_parts(parts).ok()
}

/// Says which task a refusal is about.
fn at(position: usize, refusal: &Status) -> Status {
    let message = format!("tasks[{position}] is refused: {}", refusal.message());
    Status::with_details_and_metadata(
        refusal.code(),
        message,
        refusal.details().to_vec().into(),
        refusal.metadata().clone(),
    )
}

fn invalid(message: String) -> Status {
    Reason::TaskInvalid.error(message)
}

fn undecodable(error: prost::DecodeError) -> Status {
    Reason::JobInvalid.error(format!("the request is not a SubmitJobRequest: {error}"))
}
