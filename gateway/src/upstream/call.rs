//! Drives one call to a back end: its wait for a place, its attempts and its deadline, until one answer is chosen.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response, Uri};
use tidegate_rpc::deadline::{Deadline, GRPC_TIMEOUT};
use tidegate_rpc::{Reason, status};
use tokio::time::{Instant, Sleep, sleep};
use tonic::Status;

use super::attempt::{Attempt, Hold, NotSent, Outcome};
use super::backend::{Backend, Permit};
use super::lease::{Lease, LeaseRequest};
use super::reply::{self, Expiry, ReplyOptions};
use super::retry::{Attempts, Failure, Policy, Pushback, Verdict};
use super::settings::BackendSettings;
use super::unsent;
use super::upload::Upload;
use crate::body::Body;
use crate::metadata::PREVIOUS_ATTEMPTS;
use crate::spec::RouteConfig;

/// How a call is to be made.
#[derive(Clone, Copy)]
pub(crate) struct Options<'a> {
    pub(crate) route: &'a Arc<RouteConfig>,
    pub(crate) deadline: Option<Deadline>,
    /// The schema says that the method may run twice.
    pub(crate) idempotent: bool,
    /// The schema says that the answer is one message.
    pub(crate) single_reply: bool,
}

impl Backend {
    /// Sends a gRPC request through balancing, health, limits and retries. Dropping the future, or the body of the
    /// response, cancels the call.
    pub(crate) async fn send(
        self: &Arc<Self>,
        request: Request<Body>,
        options: Options<'_>,
    ) -> Result<Response<Body>, Status> {
        let config = self.config();
        let mut call = Call::new(self, &config, request, options);
        poll_fn(|cx| call.poll(cx)).await
    }
}

/// What has to happen before the next attempt starts.
enum Next {
    /// There is to be none, as things stand.
    Nothing,
    Place(BoxFuture<'static, Result<Permit, Status>>),
    Backoff(Pin<Box<Sleep>>),
    HedgeDelay(Pin<Box<Sleep>>),
    Choice,
    Connection(BoxFuture<'static, Result<Lease, Status>>),
}

struct Call<'a> {
    backend: &'a Arc<Backend>,
    config: &'a BackendSettings,
    route: &'a Arc<RouteConfig>,
    uri: Uri,
    headers: HeaderMap,
    upload: Upload,
    wanted: LeaseRequest,
    hold: Hold<'a>,
    attempts: Attempts<'a>,
    next: Next,
    running: Vec<Attempt>,
    /// The answer, unless a later attempt gives one.
    last_failure: Option<Box<Response<Body>>>,
    /// The attempts that were sent and not refused, any of which may have run.
    accepted: usize,
    expiry: Option<Expiry>,
    permit: Option<Permit>,
}

impl<'a> Call<'a> {
    fn new(
        backend: &'a Arc<Backend>,
        config: &'a BackendSettings,
        request: Request<Body>,
        options: Options<'a>,
    ) -> Self {
        let (head, body) = request.into_parts();
        let policy = Policy::of(options.route, options.idempotent);
        let permit = backend.try_admit(config);
        Self {
            backend,
            config,
            route: options.route,
            wanted: LeaseRequest::new(&head.headers, config, options.route.wait_for_ready),
            uri: head.uri,
            headers: head.headers,
            upload: Upload::new(body),
            hold: Hold {
                for_message: matches!(policy, Policy::Retry(retry) if retry.after_headers),
                briefly: options.single_reply && !matches!(policy, Policy::Once),
                route: Some(&**options.route),
            },
            attempts: Attempts::new(policy),
            next: if permit.is_some() { Next::Choice } else { Next::Place(backend.clone().admit().boxed()) },
            running: Vec::with_capacity(1),
            last_failure: None,
            accepted: 0,
            expiry: options.deadline.map(Expiry::new),
            permit,
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<Body>, Status>> {
        if self.expiry.as_mut().is_some_and(|expiry| expiry.has_passed(cx)) {
            self.expired()?;
        }
        loop {
            let outcome = match self.poll_start(cx) {
                Poll::Ready(Ok(None)) => continue,
                Poll::Ready(Ok(Some(outcome))) => outcome,
                Poll::Ready(Err(_)) if !self.running.is_empty() => continue,
                Poll::Ready(Err(status)) => {
                    return Poll::Ready(self.last_failure.take().map(|last| *last).ok_or(status));
                }
                Poll::Pending => match ready!(self.poll_running(cx))? {
                    (attempt, Outcome::Answered(head, incoming)) => {
                        let reply_options = ReplyOptions {
                            uri: std::mem::take(&mut self.uri),
                            expiry: self.expiry.take(),
                            route: (!self.route.remove_response_metadata.is_empty()).then(|| self.route.clone()),
                            _permit: self.permit.take(),
                        };
                        let body = reply::body(attempt, incoming, std::mem::take(&mut self.upload), reply_options);
                        return Poll::Ready(Ok(Response::from_parts(head, body)));
                    }
                    (attempt, outcome) => {
                        self.wanted.tried.push(attempt.lease.replica.clone());
                        if matches!(outcome, Outcome::Ended(_, Failure { never_ran: true, .. })) {
                            self.accepted -= 1;
                        }
                        outcome
                    }
                },
            };
            if let Outcome::Ended(response, failure) = outcome {
                if self.expiry.as_ref().is_some_and(|expiry| expiry.explains(failure.code)) {
                    self.expired()?;
                }
                let response = if failure.never_ran && self.accepted > 0 { self.earlier_failure() } else { response };
                if !self.goes_on_after(failure) {
                    return Poll::Ready(Ok(response));
                }
                self.last_failure = Some(Box::new(response));
            }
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
            Next::Nothing => return Poll::Pending,
            Next::Place(place) => {
                self.permit = Some(ready!(place.poll_unpin(cx))?);
                return self.then(Next::Choice);
            }
            Next::Backoff(timer) => {
                ready!(timer.as_mut().poll(cx));
                return self.then(Next::Choice);
            }
            Next::HedgeDelay(timer) => {
                ready!(timer.as_mut().poll(cx));
                let next =
                    if self.upload.is_replayable() && self.afford_repeat() { Next::Choice } else { Next::Nothing };
                return self.then(next);
            }
            Next::Choice => {
                let mut wanted = self.wanted.clone();
                wanted.tried.extend(self.running.iter().map(|attempt| attempt.lease.replica.clone()));
                match self.backend.try_lease(self.config, &wanted) {
                    Ok(lease) => Ok(lease),
                    Err(chosen) => {
                        let lease = self.backend.clone().lease(chosen, wanted, self.uri.clone());
                        return self.then(Next::Connection(lease.boxed()));
                    }
                }
            }
            Next::Connection(lease) => ready!(lease.poll_unpin(cx)),
        };
        self.next = Next::Nothing;
        match self.start(lease?) {
            Ok(()) => Poll::Ready(Ok(None)),
            Err(NotSent::Failed(status)) => Poll::Ready(Ok(Some(Outcome::failed(&status, true)))),
            Err(NotSent::TooLarge { replica, size, refusal }) => {
                self.wanted.rule_out(replica, &self.backend.replicas(), size, refusal);
                self.then(Next::Choice)
            }
        }
    }

    fn then(&mut self, next: Next) -> Poll<Result<Option<Outcome>, Status>> {
        self.next = next;
        Poll::Ready(Ok(None))
    }

    fn start(&mut self, lease: Lease) -> Result<(), NotSent> {
        if !self.upload.is_replayable() {
            // It outgrew the buffer while this hedge waited, so an attempt is running.
            return Ok(());
        }
        let mut headers = self.headers.clone();
        if let Some(expiry) = &self.expiry {
            headers.insert(GRPC_TIMEOUT, expiry.deadline.header());
        }
        if self.attempts.repeats() > 0 {
            headers.insert(PREVIOUS_ATTEMPTS, self.attempts.repeats().into());
        }
        let attempt = Attempt::start(lease, &self.uri, headers, self.config)?;
        if !self.running.is_empty() || !self.wanted.tried.is_empty() {
            self.backend.stats.retries.fetch_add(1, Relaxed);
        }
        self.running.push(attempt);
        self.accepted += 1;
        if let Some(delay) = self.attempts.hedge_delay() {
            self.next = Next::HedgeDelay(Box::pin(sleep(delay)));
        }
        Ok(())
    }

    /// Feeds the running attempts, and takes out the first that has an outcome.
    fn poll_running(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Attempt, Outcome), Status>> {
        self.upload.poll(cx, &mut self.running, self.backend.limits())?;
        if !self.upload.is_replayable() && self.running.len() > 1 {
            self.running.sort_by_key(|attempt| std::cmp::Reverse(attempt.feed.position));
            self.running.truncate(1);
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
        if !self.upload.is_replayable() {
            return false;
        }
        let starting = matches!(self.next, Next::Backoff(_) | Next::Connection(_));
        match self.attempts.judge(failure, self.backend.replicas().len()) {
            // A refused hedge is no answer while another attempt runs.
            Verdict::Final => return failure.never_ran && !self.running.is_empty(),
            // A hedge that has been granted, and not yet sent, obeys pushback too.
            Verdict::Retry(_) | Verdict::Exhausted if starting && !self.attempts.is_stopped() => {
                if let Some(Pushback::Wait(wait)) = failure.pushback {
                    self.next = Next::Backoff(Box::pin(sleep(wait)));
                }
            }
            Verdict::Resend if starting => {}
            Verdict::Resend => self.next = Next::Choice,
            Verdict::Retry(wait)
                if self.expiry.as_ref().is_none_or(|expiry| wait < expiry.deadline.remaining())
                    && self.afford_repeat() =>
            {
                self.next = if wait.is_zero() { Next::Choice } else { Next::Backoff(Box::pin(sleep(wait))) };
            }
            Verdict::Retry(_) | Verdict::Exhausted => {
                self.next = Next::Nothing;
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

    fn expired(&self) -> Result<(), Status> {
        let Some(expiry) = &self.expiry else { return Ok(()) };
        let name = self.backend.name();
        let replica = self.running.first().map(|attempt| &attempt.lease.replica).or(self.wanted.tried.last());
        let peer = match (replica, &self.next) {
            (Some(replica), _) => replica.to_string(),
            (None, Next::Place(_)) => format!("a place in the queue of back end {name}"),
            (None, _) => format!("a connection to back end {name} ({})", self.backend.describe_replicas()),
        };
        let expired = expiry.deadline.expired(self.uri.path(), peer);
        Err(if self.accepted == 0 { unsent::mark(expired) } else { expired })
    }
}
