//! Durable calls: those that are journaled first, and delivered until their back end answers.
//!
//! [`Intake::call`] hands a call that the proxy has routed to the resource manager, and `jobs` does so for the calls in a
//! job. An executor brings each back to `delivery`. `results` gives the reply to a caller who asks later.

mod delivery;
mod jobs;
mod message;
mod results;
mod stored;
mod wish;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use tidegate_proto::calls::v1::DurableCall;
use tidegate_proto::internal::calls::v1::intake_service_client::IntakeServiceClient;
use tidegate_proto::internal::calls::v1::{
    BackendLimits, Destination, FetchCallRequest, FetchCallResponse, SubmitCallRequest, intake_service_server,
};
use tidegate_proto::tasks::v1::{Reply, TaskState};
use tidegate_rpc::deadline::Deadline;
use tidegate_rpc::{Address, Backoff, Channel, Class, MAX_CALL_BODY_BYTES, MAX_MESSAGE_BYTES, Peers, status};
use tokio::time::timeout_at;
use tonic::{Code, Status};

pub(crate) use self::delivery::Deliveries;
pub(crate) use self::jobs::{SUBMIT_JOB, submit_job};
pub(crate) use self::results::Results;
pub(crate) use self::wish::Wish;
use crate::body::Body;
use crate::config::RouteConfig;
use crate::metadata;
use crate::routing::Choice;
use crate::state::State;

/// Covers a failover of the journal followed by one of the resource manager.
const MANAGER_PATIENCE: Duration = Duration::from_secs(12);
/// Most calls end within it, and so need one request. It is short, since it holds a place among ordinary calls.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// A longer wait is made of several, so that a manager that has frozen is noticed.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// The way to the resource managers.
pub(crate) struct Intake(Channel);

/// A call whose route and back end are settled.
pub(crate) struct Settled<'a> {
    pub(crate) route: &'a RouteConfig,
    pub(crate) choice: &'a Choice,
}

impl Intake {
    pub(crate) fn new(peers: &Peers, managers: &[Address]) -> Option<Self> {
        (!managers.is_empty()).then(|| Self(peers.channel(intake_service_server::SERVICE_NAME, managers)))
    }

    pub(crate) fn of(state: &State) -> Result<&Self, Status> {
        state.intake.as_ref().ok_or_else(|| {
            let message =
                "this gateway cannot make calls durable; start it with --resource-manager, or use `tidegate up`";
            status::error(Code::FailedPrecondition, "MANAGER_NOT_SET", message)
        })
    }

    /// Journals a call, and answers as its caller wishes.
    pub(crate) async fn call(
        state: &Arc<State>,
        settled: Settled<'_>,
        wish: Wish,
        request: Request<Body>,
        deadline: Option<Deadline>,
    ) -> Result<Response<Body>, Status> {
        let intake = Self::of(state)?;
        let uri = request.uri().clone();
        let waits = wish.waits;
        let submitting = pin!(intake.submit(state, &settled, wish, request, deadline));
        let mut call = within(deadline, uri.path(), "the journal, which may yet take it", submitting).await?;
        if waits && call.end_time.is_none() {
            let job_id = call.job_id;
            let mut waiting = Box::pin(intake.until_ended(&job_id));
            let ended = within(deadline, uri.path(), format!("job {job_id}, which goes on"), waiting.as_mut());
            call = ended.await.map_err(|status| of_job(status, &job_id))?;
        }
        let mut response = match call.reply.take() {
            _ if !waits => accepted(),
            Some(reply) => stored::response(reply),
            None => return Err(of_job(unanswered(&call), &call.job_id)),
        };
        response.headers_mut().extend(HeaderValue::try_from(call.job_id).map(|id| (metadata::JOB, id)));
        Ok(response)
    }

    async fn submit(
        &self,
        state: &State,
        settled: &Settled<'_>,
        wish: Wish,
        request: Request<Body>,
        deadline: Option<Deadline>,
    ) -> Result<DurableCall, Status> {
        let (head, body) = request.into_parts();
        let destination = settled.destination(head.uri.path())?;
        let (body, _held) = message::read_request(state, &head.headers, body, MAX_CALL_BODY_BYTES).await?;
        // Half of the time left, so that the caller learns the job id before its deadline.
        let wait = deadline.map_or(FIRST_WAIT, |deadline| FIRST_WAIT.min(deadline.remaining() / 2));
        // Only a route's guard can have left this here.
        let caller = head.headers.get(metadata::CALLER).and_then(|caller| caller.to_str().ok());
        let caller = caller.unwrap_or_default().to_owned();
        let request = SubmitCallRequest {
            job_id: tidegate_rpc::random_id(),
            call: Some(stored::call(head.uri.path(), head.headers, body)),
            destination: Some(destination),
            caller,
            idempotency_key: wish.key,
            delay: wish.delay.map(span),
            attempts: wish.attempts,
            retention: settled.choice.backend.config().durable.retention.map(|time| span(time.get())),
            wait: wish.waits.then(|| span(wait)),
        };
        let response = self.client(Class::Ordinary, Duration::ZERO).submit_call(request).await.map_err(unreachable)?;
        Ok(response.into_inner().call.unwrap_or_default())
    }

    /// Outlasts any outage of the resource managers, since the call does.
    async fn until_ended(&self, job_id: &str) -> Result<DurableCall, Status> {
        let mut backoff = Backoff::between_roles();
        loop {
            match self.fetch(job_id, LONGEST_WAIT).await.map(|fetched| fetched.call.unwrap_or_default()) {
                Ok(call) if call.end_time.is_some() => return Ok(call),
                Ok(_) => backoff.reset(),
                Err(status) if matches!(status.code(), Code::Unavailable | Code::ResourceExhausted) => {
                    backoff.wait().await;
                }
                Err(status) => return Err(status),
            }
        }
    }

    /// The call once it has ended, or after `wait`.
    async fn fetch(&self, job_id: &str, wait: Duration) -> Result<FetchCallResponse, Status> {
        let request = FetchCallRequest { job_id: job_id.to_owned(), wait: Some(span(wait)) };
        Ok(self.client(Class::Bulk, wait).fetch_call(request).await.map_err(unreachable)?.into_inner())
    }

    fn client(&self, class: Class, wait: Duration) -> IntakeServiceClient<Channel> {
        let channel = self.0.clone().class(class).wait_for_ready().timeout(MANAGER_PATIENCE + wait);
        IntakeServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

impl Settled<'_> {
    /// Where the deliveries of a call to `path` go, and on what terms.
    fn destination(&self, path: &str) -> Result<Destination, Status> {
        if self.choice.streams.is_some_and(|(requests, replies)| requests || replies) {
            return Err(message::not_unary(&format!("{path} is a streaming method")));
        }
        let config = self.choice.backend.config().durable;
        let hidden = self.route.remove_response_metadata.iter();
        Ok(Destination {
            backend: self.choice.backend.name().to_owned(),
            hidden_metadata: hidden.map(|name| name.header().to_string()).collect(),
            attempt_timeout: Some(span(self.route.timeout.unwrap_or(config.attempt_timeout).get())),
            expiry: Some(span(config.expiry.get())),
            limits: Some(BackendLimits {
                concurrency: config.concurrency,
                rate: config.rate.unwrap_or_default(),
                max_pending: config.max_pending,
                max_pending_bytes: config.max_pending_size.get() as u64,
            }),
        })
    }
}

async fn within(
    deadline: Option<Deadline>,
    path: &str,
    waiting_for: impl std::fmt::Display,
    step: Pin<&mut impl Future<Output = Result<DurableCall, Status>>>,
) -> Result<DurableCall, Status> {
    let Some(deadline) = deadline else { return step.await };
    timeout_at(deadline.at(), step).await.map_err(|_| deadline.expired(path, waiting_for))?
}

fn accepted() -> Response<Body> {
    let mut response = stored::response(Reply::default());
    response.headers_mut().insert(metadata::DURABLE, HeaderValue::from_static("accepted"));
    response
}

/// The error for a call that ended with no reply.
fn unanswered(call: &DurableCall) -> Status {
    let (code, reason, advice) = match call.state() {
        TaskState::Expired => (Code::DeadlineExceeded, "CALL_EXPIRED", "check the back end, then"),
        TaskState::Cancelled => (Code::Cancelled, "CALL_CANCELLED", "if that was a mistake,"),
        _ => (Code::Unknown, "CALL_LOST", "it may have run; if it did not,"),
    };
    let DurableCall { method, job_id, detail, .. } = call;
    status::error(code, reason, format!("{method} has no reply: {detail}; {advice} use `tidegate job retry {job_id}`"))
}

fn of_job(mut status: Status, job_id: &str) -> Status {
    status.metadata_mut().as_mut().extend(HeaderValue::try_from(job_id).map(|id| (metadata::JOB, id)));
    status
}

/// Our own patience is not the caller's deadline, so its end is an outage.
fn unreachable(status: Status) -> Status {
    if status.code() != Code::DeadlineExceeded {
        return status;
    }
    let message = format!("no resource manager answered; repeat the call with the same key ({})", status.message());
    status::error(Code::Unavailable, "MANAGER_UNREACHABLE", message)
}

fn span(time: Duration) -> prost_types::Duration {
    time.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}
