//! The gateway's retry layer. It asks the balancer below for a stream for each attempt, and chooses one answer.
//!
//! Hedges run side by side on one request that is still arriving, so a call's attempts are one state machine, `Driver`.
//! `policy` decides what follows a failure.

pub(super) mod policy;
#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use gateway_spec::RouteConfig;
use gateway_transcode::schema::{DISCOVERY_WAIT, TYPE_WAIT};
use gateway_transcode::{AnsweredBy, Converted};
use gateway_transport::body::Body;
use gateway_transport::metadata::PREVIOUS_ATTEMPTS;
use http::{Extensions, HeaderMap, Response, Uri};
use smallvec::SmallVec;
use tidegate_rpc::deadline::{Deadline, GRPC_TIMEOUT};
use tidegate_rpc::stage::{Next, boxed, stage_over};
use tidegate_rpc::{Reason, status};
use tokio::time::{Instant, Sleep, sleep};
use tonic::Status;
use tower::Layer;

use self::policy::{Attempts, Failure, Policy, Pushback, Verdict};
use super::attempt::{Attempt, Hold, NotSent, Outcome};
use super::backend::{Backend, Permit};
use super::call::{Call, Progress, Waiting};
use super::description::Description;
use super::discovery::FETCH_LIMIT;
use super::lease::{Lease, LeaseRequest, Needs};
use super::process::Process;
use super::recoding::Recoding;
use super::replica::Replica;
use super::reply::{self, ReplyOptions};
use super::settings::BackendSettings;
use super::upload::Upload;

/// How often a call looks whether its back end has described a type that it holds.
const TYPE_POLL: Duration = Duration::from_millis(50);

/// The layers below this one.
pub(crate) trait Balancer: Next<LeaseRequest, Lease, Future: Unpin> {}

impl<S: Next<LeaseRequest, Lease, Future: Unpin>> Balancer for S {}

pub(crate) fn layer<S: Balancer>() -> impl Layer<S, Service: Next<Box<Call>, Response<Body>>> {
    // Its state is most of a call's. In a box, it is not copied along with the future of each layer above.
    stage_over::<LeaseRequest, _>(|call, balancer: S| boxed(|| repeat(call, balancer)))
}

async fn repeat<S: Balancer>(call: Box<Call>, balancer: S) -> Result<Response<Body>, Status> {
    let Call { request, backend, route, deadline, reserved, asks_schema, progress, permit, .. } = *call;
    let (mut head, body) = request.into_parts();
    let (config, policy) = (backend.config(), Policy::of(&route, call.idempotent));
    let converted = head.extensions.remove::<Converted>();
    let mut driver = Driver {
        balancer,
        backend: &backend,
        config: &config,
        route: &route,
        needs: Needs::new(&head.headers, &config, route.wait_for_ready),
        uri: head.uri,
        headers: head.headers,
        upload: Upload::new(body),
        asks_schema: asks_schema || converted.is_some(),
        converted,
        first_early: None,
        hold: Hold {
            for_message: matches!(policy, Policy::Retry(retry) if retry.after_headers),
            briefly: call.single_reply && !matches!(policy, Policy::Once),
            route: Some(&route),
        },
        attempts: Attempts::new(policy),
        next: Step::Choice,
        running: SmallVec::new(),
        last_failure: None,
        accepted: 0,
        is_bound: reserved.is_some(),
        reserved,
        deadline,
        progress,
        permit,
    };
    poll_fn(|cx| driver.poll(cx)).await
}

/// What has to happen before the next attempt starts.
enum Step<F> {
    /// There is to be none, as things stand.
    Nothing,
    Backoff(Pin<Box<Sleep>>),
    HedgeDelay(Pin<Box<Sleep>>),
    /// The balancer is to be asked.
    Choice,
    Connection(F),
}

struct Driver<'a, S: Balancer> {
    balancer: S,
    backend: &'a Arc<Backend>,
    config: &'a BackendSettings,
    route: &'a Arc<RouteConfig>,
    uri: Uri,
    headers: HeaderMap,
    upload: Upload,
    asks_schema: bool,
    converted: Option<Converted>,
    /// Since when it has waited for a type to be described.
    first_early: Option<Instant>,
    needs: Needs,
    hold: Hold<'a>,
    attempts: Attempts<'a>,
    next: Step<S::Future>,
    running: SmallVec<[Attempt; 1]>,
    /// The answer, unless a later attempt gives one.
    last_failure: Option<Box<Response<Body>>>,
    /// The attempts that were sent and not refused, any of which may have run.
    accepted: usize,
    /// It may use no stream but `reserved`.
    is_bound: bool,
    reserved: Option<Box<Lease>>,
    deadline: Option<Deadline>,
    progress: Progress,
    permit: Option<Permit>,
}

impl<S: Balancer> Driver<'_, S> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<Body>, Status>> {
        loop {
            let outcome = match self.poll_start(cx) {
                Poll::Ready(Ok(None)) => continue,
                Poll::Ready(Ok(Some(outcome))) => outcome,
                Poll::Ready(Err(_)) if !self.running.is_empty() => continue,
                Poll::Ready(Err(status)) => {
                    return Poll::Ready(self.last_failure.take().map(|last| *last).ok_or(status));
                }
                Poll::Pending => match ready!(self.poll_running(cx))? {
                    (attempt, Outcome::Answered(mut head, incoming)) => {
                        if !self.running.is_empty() {
                            self.note_waiting_for(&attempt.lease);
                        }
                        self.tell_who_answered(&attempt.lease, &mut head.extensions);
                        let reply_options = ReplyOptions {
                            uri: std::mem::take(&mut self.uri),
                            route: (!self.route.remove_response_metadata.is_empty()).then(|| self.route.clone()),
                            _permit: self.permit.take(),
                        };
                        let body = reply::body(attempt, incoming, std::mem::take(&mut self.upload), reply_options);
                        return Poll::Ready(Ok(Response::from_parts(head, body)));
                    }
                    (attempt, mut outcome) => {
                        if let Outcome::Ended(response, _) = &mut outcome {
                            self.tell_who_answered(&attempt.lease, response.extensions_mut());
                        }
                        self.needs.tried.push(attempt.lease.replica.clone());
                        if matches!(outcome, Outcome::Ended(_, Failure { never_ran: true, .. })) {
                            self.accepted -= 1;
                        }
                        self.note_waiting_for(&self.running.first().unwrap_or(&attempt).lease);
                        outcome
                    }
                },
            };
            if let Outcome::Ended(response, failure) = outcome {
                let response = if failure.never_ran && self.accepted > 0 { self.earlier_failure() } else { response };
                if !self.goes_on_after(failure) {
                    return Poll::Ready(Ok(response));
                }
                self.last_failure = Some(Box::new(response));
            }
        }
    }

    fn note_waiting_for(&self, Lease { replica, slot, .. }: &Lease) {
        let may_have_run = self.accepted > 0;
        self.progress.note(|| Waiting::ForReplica { replica: replica.clone(), link: slot.link(), may_have_run });
    }

    /// Half of the call's time at most. It is longer where the call cannot go without the schema, and has nowhere else.
    fn patience_for_schema(&self) -> Duration {
        let has_no_choice = self.converted.is_some() && self.backend.replicas().len() <= self.needs.ruled_out() + 1;
        let longest = if has_no_choice { FETCH_LIMIT } else { DISCOVERY_WAIT };
        self.deadline.map_or(longest, |deadline| longest.min(deadline.remaining() / 2))
    }

    fn tell_who_answered(&self, lease: &Lease, response: &mut Extensions) {
        let Some(sent_at) = lease.sent_at else { return };
        lease.replica.dispute.lock().doubt.call_answered(sent_at);
        if lease.replica.dispute(Some(self.uri.path())).is_some() {
            return;
        }
        let description = match &lease.description {
            // The answer to a question that was put before the call has mostly come by now.
            Description::Pending(_) => &self.backend.glance(&lease.replica, &lease.slot.link()).0,
            settled => settled,
        };
        if let Description::Known(schema) = description
            && let Some(method) = schema.method(self.uri.path()).cloned()
        {
            response.insert(AnsweredBy { method, describer: Some(Arc::new(Process::behind(lease, self.backend))) });
        }
    }

    /// Stands in for a refusal, which would tell the caller that the call did not run, when another attempt may have.
    fn earlier_failure(&mut self) -> Response<Body> {
        self.last_failure.take().map(|last| *last).unwrap_or_else(|| {
            let (name, path) = (self.backend.name(), self.uri.path());
            let message = format!("back end {name} refused one attempt at {path}; another may have run");
            status::response(&Reason::StreamReset.error(message))
        })
    }

    /// Takes one step towards the next attempt. It has an outcome if it could not be sent, and an error if no replica
    /// could take it.
    fn poll_start(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Outcome>, Status>> {
        let lease = match &mut self.next {
            Step::Nothing => return Poll::Pending,
            Step::Backoff(timer) => {
                ready!(timer.as_mut().poll(cx));
                return self.then(Step::Choice);
            }
            Step::HedgeDelay(timer) => {
                ready!(timer.as_mut().poll(cx));
                let next =
                    if self.upload.is_replayable() && self.afford_repeat() { Step::Choice } else { Step::Nothing };
                return self.then(next);
            }
            Step::Choice if self.is_bound => self.reserved.take().map(|lease| *lease).ok_or_else(|| {
                Reason::NoReplica.error(format!("the replica that {} was made for did not take it", self.uri.path()))
            }),
            Step::Choice => {
                if let Err(closed) = ready!(self.balancer.poll_ready(cx)) {
                    self.next = Step::Nothing;
                    return Poll::Ready(Err(closed));
                }
                let mut needs = self.needs.clone();
                needs.tried.extend(self.running.iter().map(|attempt| attempt.lease.replica.clone()));
                needs.patience_for_schema = self.asks_schema.then(|| self.patience_for_schema());
                let request = LeaseRequest { backend: self.backend.clone(), uri: self.uri.clone(), needs };
                let mut asking = self.balancer.call(request);
                let Poll::Ready(lease) = asking.poll_unpin(cx) else {
                    self.next = Step::Connection(asking);
                    return Poll::Pending;
                };
                lease
            }
            Step::Connection(lease) => ready!(lease.poll_unpin(cx)),
        };
        self.next = Step::Nothing;
        match self.start(lease?) {
            Ok(()) => Poll::Ready(Ok(None)),
            Err(NotSent::Failed(status)) => Poll::Ready(Ok(Some(Outcome::failed(&status, true)))),
            Err(NotSent::Early(_)) if self.first_early.get_or_insert_with(Instant::now).elapsed() < TYPE_WAIT => {
                self.then(Step::Backoff(Box::pin(sleep(TYPE_POLL))))
            }
            Err(NotSent::Early(refusal)) => Poll::Ready(Err(refusal)),
            Err(NotSent::Unfit { refusal, .. }) if self.is_bound => Poll::Ready(Err(refusal)),
            Err(NotSent::Unfit { replica, size, refusal }) => {
                let is_alike =
                    |it: &&Arc<Replica>| it.max_header_list_size().zip(size).is_some_and(|(most, size)| most < size);
                self.needs.rule_out(self.backend.replicas().iter().filter(is_alike).cloned().chain([replica]), refusal);
                self.then(Step::Choice)
            }
        }
    }

    fn then(&mut self, next: Step<S::Future>) -> Poll<Result<Option<Outcome>, Status>> {
        self.next = next;
        Poll::Ready(Ok(None))
    }

    fn start(&mut self, lease: Lease) -> Result<(), NotSent> {
        if !self.upload.is_replayable() {
            // It outgrew the buffer while this hedge waited, so an attempt is running.
            return Ok(());
        }
        let mut headers = self.headers.clone();
        if let Some(deadline) = self.deadline {
            headers.insert(GRPC_TIMEOUT, deadline.header());
        }
        if self.attempts.repeats() > 0 {
            headers.insert(PREVIOUS_ATTEMPTS, self.attempts.repeats().into());
        }
        let recoding = self.converted.as_ref().map_or(Ok(None), |it| Recoding::plan(it, &lease, self.backend))?;
        let mut attempt = Attempt::start(lease, &self.uri, headers, self.config)?;
        attempt.feed.recoding = recoding;
        attempt.lease.sent_at = self.asks_schema.then(|| attempt.lease.replica.dispute.lock().doubt.call_sent());
        if !self.running.is_empty() || !self.needs.tried.is_empty() {
            self.backend.stats.retries.fetch_add(1, Relaxed);
        }
        self.running.push(attempt);
        self.accepted += 1;
        self.note_waiting_for(&self.running[0].lease);
        if let Some(delay) = self.attempts.hedge_delay() {
            self.next = Step::HedgeDelay(Box::pin(sleep(delay)));
        }
        Ok(())
    }

    /// Feeds the running attempts, and takes out the first that has an outcome.
    fn poll_running(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Attempt, Outcome), Status>> {
        self.upload.poll(cx, &mut self.running, self.backend.limits())?;
        if !self.upload.is_replayable() && self.running.len() > 1 {
            self.running.sort_by_key(|attempt| std::cmp::Reverse(attempt.feed.position));
            self.running.truncate(1);
            self.note_waiting_for(&self.running[0].lease);
        }
        for index in 0..self.running.len() {
            if let Poll::Ready(outcome) = self.running[index].poll(cx, self.uri.path(), self.hold) {
                return Poll::Ready(Ok((self.running.swap_remove(index), outcome)));
            }
        }
        Poll::Pending
    }

    /// Plans what follows a failure, and returns whether some attempt is running or to come.
    fn goes_on_after(&mut self, failure: Failure) -> bool {
        if !self.upload.is_replayable() || self.deadline.is_some_and(|deadline| deadline.explains(failure.code)) {
            return false;
        }
        let starting = matches!(self.next, Step::Backoff(_) | Step::Choice | Step::Connection(_));
        match self.attempts.judge(failure, self.backend.replicas().len()) {
            // A refused hedge is no answer while another attempt runs.
            Verdict::Final => return failure.never_ran && !self.running.is_empty(),
            // A hedge that has been granted, and not yet sent, obeys pushback too.
            Verdict::Retry(_) | Verdict::Exhausted if starting && !self.attempts.is_stopped() => {
                if let Some(Pushback::Wait(wait)) = failure.pushback {
                    self.next = Step::Backoff(Box::pin(sleep(wait)));
                }
            }
            Verdict::Resend if starting => {}
            Verdict::Resend => self.next = Step::Choice,
            Verdict::Retry(wait)
                if self.deadline.is_none_or(|deadline| wait < deadline.remaining()) && self.afford_repeat() =>
            {
                self.next = if wait.is_zero() { Step::Choice } else { Step::Backoff(Box::pin(sleep(wait))) };
            }
            Verdict::Retry(_) | Verdict::Exhausted => {
                self.next = Step::Nothing;
                return !self.running.is_empty();
            }
        }
        true
    }

    fn afford_repeat(&mut self) -> bool {
        let affordable = self.backend.budget.spend(self.config.retry_budget, self.backend.calls(), Instant::now());
        if affordable {
            self.attempts.grant();
        }
        affordable
    }
}
