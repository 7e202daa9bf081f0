//! Journals a durable call, and answers its caller.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use gateway_proxy::routing::{Delay, DurableOptions, Routed};
use gateway_proxy::security::Caller;
use gateway_transcode::schema::Method;
use gateway_transcode::{AnsweredBy, Converted};
use gateway_transport::body::Body;
use gateway_transport::metadata;
use http::{HeaderMap, HeaderValue, Request, Response};
use tidegate_proto::calls::v1::DurableCall;
use tidegate_proto::internal::calls::v1::{KeyScope, SubmitCallRequest};
use tidegate_proto::tasks::v1::{Reply, TaskState};
use tidegate_rpc::deadline::Deadline;
use tidegate_rpc::{MAX_CALL_BODY_BYTES, Reason};
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::repeats::{adopt_first_encoding, first_body};
use super::storable::Storable;
use super::{message, placement, revisions, stored};
use crate::intake::{Intake, as_outage, to_proto};
use crate::state::State;

/// Most calls end within it, and so need one request. It is short, since it holds a place among ordinary calls.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// Time enough for an answer to reach a caller.
const WAY_BACK: Duration = Duration::from_millis(250);

/// A call that the journal has.
struct Accepted {
    call: DurableCall,
    /// It was made by an earlier request with the same key.
    replayed: bool,
}

/// Journals a call, and answers as its caller wishes.
pub(crate) async fn call(
    state: &State,
    routed: Routed<'_>,
    options: DurableOptions,
    request: Request<Body>,
    deadline: Option<Deadline>,
) -> Result<Response<Body>, Status> {
    let intake = state.require_intake()?;
    let (uri, waits, has_key) = (request.uri().clone(), options.waits, !options.key.is_empty());
    let wants_json = request.extensions().get::<Converted>().is_some();
    let answer_by = deadline.map(|deadline| deadline.at() - head_start(deadline.remaining()));
    // A call that comes while the gateway lingers for its load balancer is served as usual.
    let stopping = if state.node.shutdown.is_cancelled() { &state.draining } else { &state.node.shutdown };

    let submitting = pin!(submit(state, intake, routed, options, request, answer_by));
    let for_journal = |deadline: Deadline| deadline.expired(uri.path(), "the journal, which may yet take it");
    let Accepted { mut call, replayed } = within(deadline.map(|it| (it.at(), it)), submitting, for_journal).await?;
    let job_id = call.job_id.clone();
    let mark = |headers: &mut HeaderMap| {
        if let Ok(id) = HeaderValue::try_from(&job_id) {
            headers.insert(metadata::JOB, id);
        }
        if replayed {
            headers.insert(metadata::REPLAYED, HeaderValue::from_static("true"));
        }
    };
    let marked = |mut error: Status| {
        mark(error.metadata_mut().as_mut());
        if !has_key {
            // A client's own retry would make a second call.
            error.metadata_mut().insert(metadata::PUSHBACK, (-1).into());
        }
        error
    };

    if waits && call.end_time.is_none() {
        let mut waiting = Box::pin(async {
            stopping.run_until_cancelled(intake.until_ended(&job_id)).await.unwrap_or_else(|| Err(stopped(&job_id)))
        });
        let why = if call.detail.is_empty() { String::new() } else { format!(" (at first: {})", call.detail) };
        let for_job = |deadline: Deadline| deadline.expired(uri.path(), format!("job {job_id}, which goes on{why}"));
        call = within(answer_by.zip(deadline), waiting.as_mut(), for_job).await.map_err(marked)?;
    }
    let mut response = match call.reply.take() {
        _ if !waits => acknowledgement(),
        // Its bytes are passed on unread.
        Some(reply) if reply.revision == 0 || !(wants_json || state.observer.taps.any()) => {
            stored::response(stored::without_retry_advice(reply))
        }
        Some(reply) => {
            let replier = Box::pin(replier_of(state, uri.path(), &reply, wants_json, &job_id)).await.map_err(marked)?;
            let mut response = stored::response(stored::without_retry_advice(reply));
            response.extensions_mut().insert(replier);
            response
        }
        None => return Err(marked(unanswered(&call))),
    };
    mark(response.headers_mut());
    Ok(response)
}

/// How long before its deadline a waiting caller is answered, so that it learns the job id before its own timer fires.
/// Clients also round a long `grpc-timeout` up, by as much as 1%.
fn head_start(time_left: Duration) -> Duration {
    (time_left / 5).min(WAY_BACK) + time_left / 100
}

async fn submit(
    state: &State,
    intake: &Intake,
    routed: Routed<'_>,
    options: DurableOptions,
    request: Request<Body>,
    answer_by: Option<Instant>,
) -> Result<Accepted, Status> {
    let (head, body) = request.into_parts();
    let (path, backend) = (head.uri.path(), routed.forward.choice.backend.clone());
    let (caller, route_values) =
        (routed.forward.caller.as_ref().map(Caller::as_str), routed.matched.hash_for_key(&options.key));
    let Storable { mut call, mut destination, credentials_hash } = Storable::of(&routed, path, head.headers.clone())?;
    let (body, _held) = message::read_request(state, &head.headers, body, MAX_CALL_BODY_BYTES).await?;
    call.body = body;
    let converted_by = head.extensions.get().map(|Converted { by, .. }| by.clone());
    let is_converted = converted_by.is_some();
    let method = match converted_by.or_else(|| backend.schema()?.method(path).cloned()) {
        Some(method) if !is_converted => Some(revisions::method_of_request(state, method, &call.body).await),
        method => method,
    };
    if let Some((method, context)) = method.as_ref().zip(destination.context.as_mut()) {
        (context.revision, context.is_converted) = (intake.keep_revision(method).await?, is_converted);
    }
    // Read now, since a reload may have changed them while the body arrived.
    let config = &backend.config().durable;
    destination.limits = Some(config.limits());
    let config = routed.forward.route.durable.over(config);
    let placed = placement::place(state, &routed.forward, method.clone(), &call, &mut destination).await;
    let wait = answer_by.map_or(FIRST_WAIT, |by| FIRST_WAIT.min(by.saturating_duration_since(Instant::now()) / 2));
    let mut request = SubmitCallRequest {
        job_id: tidegate_rpc::random_id(),
        call: Some(call),
        destination: Some(destination),
        caller: caller.unwrap_or_default().to_owned(),
        key_scope: (!options.key.is_empty()).then_some(KeyScope { route_values, credentials: credentials_hash }),
        idempotency_key: options.key,
        delay: if let Some(Delay::For(time)) = options.delay { Some(to_proto(time)) } else { None },
        not_before: if let Some(Delay::Until(time)) = options.delay { Some(time.into()) } else { None },
        attempts: options.attempts,
        retention: config.retention.map(|time| to_proto(time.get())),
        failed_retention: config.failed_retention.map(|time| to_proto(time.get())),
        wait: options.waits.then(|| to_proto(wait)),
    };
    // A repeat only joins its first call, so nothing that keeps a new one out concerns it.
    if let Some(refusal) = routed.unserved.clone().or(placed.err())
        && (request.idempotency_key.is_empty() || Box::pin(first_body(intake, &request)).await?.body.is_none())
    {
        return Err(refusal.into());
    }
    let mut outcome = intake.client().submit_call(request.clone()).await;
    if outcome.as_ref().is_err_and(|refusal| Reason::of(refusal) == Some(Reason::KeyReused))
        && Box::pin(adopt_first_encoding(state, method, &mut request)).await?
    {
        outcome = intake.client().submit_call(request.clone()).await;
    }
    let call = outcome.map_err(as_outage)?.into_inner().call.unwrap_or_default();
    Ok(Accepted { replayed: call.job_id != request.job_id, call })
}

/// Runs `step` until the instant in `limit`, which stands for the deadline beside it.
async fn within<T>(
    limit: Option<(Instant, Deadline)>,
    step: Pin<&mut impl Future<Output = Result<T, Status>>>,
    expired: impl FnOnce(Deadline) -> Status,
) -> Result<T, Status> {
    let Some((at, deadline)) = limit else { return step.await };
    timeout_at(at, step).await.map_err(|_| expired(deadline))?
}

fn acknowledgement() -> Response<Body> {
    let mut response = stored::response(Reply::default());
    response.headers_mut().insert(metadata::DURABLE, HeaderValue::from_static("accepted"));
    response
}

/// What reads a stored `reply`. Only a successful one that is wanted as JSON cannot do without its types.
async fn replier_of(
    state: &State,
    path: &str,
    reply: &Reply,
    wants_json: bool,
    job_id: &str,
) -> Result<AnsweredBy, Status> {
    match revisions::replier_of(state, path, reply.revision).await {
        Ok(Some(replier)) => Ok(replier),
        _ if !(reply.code == i32::from(Code::Ok) && wants_json) => {
            Ok(AnsweredBy { method: Arc::new(Method::untyped(path)), describer: None })
        }
        Ok(None) => Err(Reason::ReplyNotJson.error(format!(
            "the call succeeded as job {job_id}, but the types of its reply are not known; get its bytes by that id, or \
             by a repeat in binary"
        ))),
        Err(outage) => Err(outage),
    }
}

fn stopped(job_id: &str) -> Status {
    let message = format!(
        "the gateway is stopping, and the call goes on as job {job_id}; get its reply by that id, or by a repeat with \
         the same idempotency-key"
    );
    Reason::ShuttingDown.error(message)
}

/// The error for a call that ended with no reply.
fn unanswered(call: &DurableCall) -> Status {
    let (reason, advice) = match call.state() {
        TaskState::Expired => (Reason::CallExpired, "check the back end, then"),
        TaskState::Cancelled if call.attempt_count > 0 => {
            (Reason::CallCancelled, "it had been sent, and may have run; to send it again,")
        }
        TaskState::Cancelled => (Reason::CallCancelled, "if that was a mistake,"),
        _ => (Reason::CallLost, "it may have run; if it did not,"),
    };
    let DurableCall { method, job_id, detail, .. } = call;
    reason.error(format!("{method} has no reply: {detail}; {advice} use `tidegate job retry {job_id}`"))
}
