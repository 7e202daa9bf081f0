//! `DeliveryService`: sends a stored call to its back end, for an executor.

mod prepare;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gateway_proxy::forward;
use gateway_proxy::upstream::{self, Backend, Cancellation, Lease, Offers};
use gateway_spec::RouteConfig;
use gateway_transcode::{AnsweredBy, Converted};
use gateway_transport::body::Body;
use gateway_transport::replies::{self, Next};
use gateway_transport::{abandoned_connections, envelope, metadata};
use tidegate_proto::internal::calls::v1::delivery_service_server::DeliveryService;
use tidegate_proto::internal::calls::v1::{CallContext, DeliverRequest, DeliverResponse, DeliveryFacts};
use tidegate_rpc::deadline::Deadline;
use tidegate_rpc::{MAX_CALL_BODY_BYTES, Reason, status};
use tonic::{Code, Request, Response, Status};

use super::answers::{answered, broken_off, final_error, held, own_error, unanswered, unsent};
use super::message::Unary;
use super::steps::{self, Step, Unmade};
use super::{revisions, stored, upkeep};
use crate::intake::Intake;
use crate::state::State;

/// A back end's timer may fire this much before ours.
const TIMER_SLACK: Duration = Duration::from_millis(20);
/// Longer than the pauses between the tries of calls that are held back.
const STRANDED_SHOWN_FOR: Duration = Duration::from_secs(15);
const UNAUTHENTICATED_SHOWN_FOR: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Deliveries(pub(crate) Arc<State>);

#[tonic::async_trait]
impl DeliveryService for Deliveries {
    async fn deliver(&self, request: Request<DeliverRequest>) -> Result<Response<DeliverResponse>, Status> {
        let (state, intake, order) = (&*self.0, self.0.require_intake()?, request.into_inner());
        upkeep::until_schemas_are_loaded(state).await;
        let snapshot = state.until_discovered(|_| true).await;
        let prepared = Delivery::prepare(&snapshot, intake, order);
        // A long call must not keep an old snapshot alive.
        drop(snapshot);
        Ok(Response::new(match prepared {
            Ok((delivery, request, None)) if delivery.context.is_converted => {
                Box::pin(delivery.send_converted(state, intake, request)).await
            }
            Ok((delivery, request, None)) => delivery.send(state, intake, request.map(Body::full), None, &[]).await,
            Ok((delivery, request, Some(step))) => Box::pin(delivery.send_step(state, intake, request, *step)).await,
            Err(held) => held,
        }))
    }
}

/// One delivery, on the terms that are in force now.
struct Delivery {
    backend: Arc<Backend>,
    path: String,
    /// The route that the call matches, for its policy on retries.
    route: Arc<RouteConfig>,
    deadline: Option<Deadline>,
    hidden_metadata: Vec<String>,
    context: CallContext,
}

impl Delivery {
    /// A request that was made from JSON goes by the names of its fields, whatever their numbers are by now.
    async fn send_converted(&self, state: &State, intake: &Intake, request: http::Request<Bytes>) -> DeliverResponse {
        let loading = revisions::method_of(state, &self.path, self.context.revision);
        let by = match tokio::time::timeout(self.patience(), loading).await {
            Ok(Ok(Some(by))) => by,
            Ok(Ok(None)) => {
                let why = format!(
                    "a request to {} was made from JSON by types that are no longer known, and might be misread; bring \
                     back that release, or cancel the call and send it anew",
                    self.path
                );
                intake.problems.report(format!("durable calls wait: {why}"), STRANDED_SHOWN_FOR);
                return held(why, None);
            }
            _ => return held("the resource manager has not said which types its request has", None),
        };
        let converted = Converted::stored(by, request.body().clone());
        let mut request = request.map(Body::full);
        request.extensions_mut().insert(converted);
        self.send(state, intake, request, None, &[]).await
    }

    /// For what comes before the call, or after it. Half of the time is left, so the executor hears in time.
    fn patience(&self) -> Duration {
        self.deadline.map_or(Duration::MAX, |deadline| deadline.remaining() / 2)
    }

    async fn send_step(
        &self,
        state: &State,
        intake: &Intake,
        request: http::Request<Bytes>,
        step: Step,
    ) -> DeliverResponse {
        let making = step.make(&self.backend, &self.route, Offers::new(&self.backend, &request));
        let late = |_| Err(Unmade::Unsure(format!("back end {} was slow to say its schema", self.backend.name())));
        let mut made = match tokio::time::timeout(self.patience(), making).await.unwrap_or_else(late) {
            Ok(made) => made,
            Err(unmade) => return unsent(unmade),
        };
        let request = request.map(|_| Body::full(envelope::encode(0, &made.body)));
        let mut response = self.send(state, intake, request, made.lease.take(), &made.wanted).await;
        if made.has_references {
            let facts = response.facts.get_or_insert_default();
            (facts.request, facts.request_revision) =
                (Some(made.body.clone()), revisions::keep_soon(intake, &made.method).await);
        }
        response
    }

    /// `wanted` are the paths in its reply that other tasks read.
    async fn send(
        &self,
        state: &State,
        intake: &Intake,
        request: http::Request<Body>,
        lease: Option<Box<Lease>>,
        wanted: &[String],
    ) -> DeliverResponse {
        let mut span = state.observer.begin_delivery(&self.backend, (&self.path, self.context.described), &request);
        let (deadline, abandoned) = (self.deadline, abandoned_connections());
        let converted_by = request.extensions().get().map(|it: &Converted| it.by.clone());
        // Only the resource manager repeats a delivery, since only it can count the attempts.
        let mut call = upstream::Call::new(request, self.backend.clone(), Arc::default(), deadline);
        (call.reserved, call.asks_schema) = (lease, true);
        span.follow(&mut call);
        let mut outcome = forward::send(call).await;
        outcome.iter_mut().for_each(|response| span.answered(response));
        let mut end = |ending: &Status, answer: fn(&Status) -> DeliverResponse| {
            span.ends_with(ending);
            let is_broken = matches!(Reason::of(ending), Some(Reason::ConnectionLost | Reason::StreamReset));
            if is_broken && abandoned == abandoned_connections() { broken_off(answer(ending)) } else { answer(ending) }
        };
        let mut response = match outcome {
            Ok(response) => response,
            Err(failure) if Reason::of(&failure) == Some(Reason::SchemaDiffers) => {
                intake.problems.report(format!("durable calls wait: {}", failure.message()), STRANDED_SHOWN_FOR);
                return end(&failure, |failure| held(failure.message(), None));
            }
            Err(failure) => return end(&failure, own_error),
        };
        // Without reflection, the operator has vouched that the back end has the types that made the request.
        let vouched = converted_by.filter(|_| !self.backend.config().schema.is_by_reflection());
        let vouched = vouched.map(|method| AnsweredBy { method, describer: Some(Arc::new(state.schemas.clone())) });
        let replier = response.extensions_mut().remove().or(vouched);
        if let Some(cancellation) = response.extensions_mut().remove::<Cancellation>()
            && cancellation.came_from_shutdown().await
        {
            return broken_off(unanswered("its replica cancelled it while stopping", false));
        }
        let (headers, mut chunks) = replies::split(response);
        let mut unary = Unary::new("reply", MAX_CALL_BODY_BYTES);
        let ending = loop {
            match chunks.next().await {
                Next::Item(chunk) if let Err(fault) = unary.push(&chunk) => return end(&fault, final_error),
                Next::Item(_) => {}
                Next::End(ending) => break ending,
            }
        };
        let out_of_time = deadline.is_some_and(|deadline| deadline.remaining() <= TIMER_SLACK);
        let body = match ending.code() {
            Code::Ok => match unary.finish(&headers).await {
                Ok(body) => body,
                Err(fault) => return end(&fault, final_error),
            },
            _ if status::reason(&ending).is_some() => return end(&ending, own_error),
            Code::DeadlineExceeded | Code::Cancelled if out_of_time => {
                let late = Status::deadline_exceeded(ending.message());
                return end(&late, |late| unanswered(late.message(), true));
            }
            _ => Bytes::new(),
        };
        span.ends_with(&ending);
        if ending.code() == Code::Unauthenticated && !self.context.dropped_credentials.is_empty() {
            intake.problems.report(self.missing_credentials(), UNAUTHENTICATED_SHOWN_FOR);
        }
        let mut reply = stored::reply(&headers, body, &ending, &self.hidden_metadata);
        if ending.code() != Code::Ok {
            reply.revision = revisions::of_error(intake, replier.as_ref(), &ending, self.patience()).await;
            return answered(reply, Some(self.facts(&ending)));
        }
        let Some(replier) = replier else {
            reply.revision = if self.context.described || self.context.is_converted { revisions::UNKNOWN } else { 0 };
            return answered(reply, None);
        };
        let method = revisions::method_of_reply(state, &replier, &reply.body, self.patience()).await;
        reply.revision = match &method {
            Some(method) => revisions::keep_soon(intake, method).await,
            None => revisions::UNKNOWN,
        };
        let values = steps::values_in(method.unwrap_or(replier.method), &reply.body, wanted).await;
        answered(reply, (!values.is_empty()).then(|| DeliveryFacts { values, ..DeliveryFacts::default() }))
    }

    /// What the resource manager needs to know of the back end's error.
    fn facts(&self, ending: &Status) -> DeliveryFacts {
        let (code, discovered) = (ending.code(), self.backend.discovered());
        let method = discovered.schema.as_ref().and_then(|schema| schema.method(&self.path));
        let pushback = ending.metadata().get(metadata::PUSHBACK);
        DeliveryFacts {
            code_is_retried: self.route.durable.over(&self.backend.config().durable).retry_on.contains(code)
                || self.route.retry.as_ref().is_some_and(|retry| retry.codes.contains(code)),
            idempotent: self.route.may_run_twice(method.is_some_and(|method| method.idempotent)),
            described: self.context.described || method.is_some() || discovered.former_methods.contains(&self.path),
            pushback_millis: pushback.map(|text| text.to_str().ok().and_then(|text| text.parse().ok()).unwrap_or(-1)),
            ..DeliveryFacts::default()
        }
    }

    fn missing_credentials(&self) -> String {
        let (backend, names) = (self.backend.name(), &self.context.dropped_credentials);
        format!(
            "back end {backend} answers UNAUTHENTICATED to durable calls whose credentials were dropped, and those \
             calls have failed; give it its own `credential`, or write durable.store_credentials = {names:?}"
        )
    }
}
