//! Delivers one durable call, once, through a gateway. The resource manager decides about another try.

use tidegate_proto::handshake::v1::Role;
use tidegate_proto::internal::assignments::v1::AssignmentResult;
use tidegate_proto::internal::calls::v1::deliver_response::Result as Answer;
use tidegate_proto::internal::calls::v1::delivery_service_client::DeliveryServiceClient;
use tidegate_proto::internal::calls::v1::delivery_service_server::SERVICE_NAME;
use tidegate_proto::internal::calls::v1::{DeliverRequest, DeliverResponse};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Outcome};
use tidegate_rpc::stage::boxed;
use tidegate_rpc::trace::{Context, Kind, Span, Tracer};
use tidegate_rpc::{Address, Channel, MAX_MESSAGE_BYTES, Node, Reason, version};
use tokio::time::{Duration, Instant, sleep};
use tonic::{Code, Status};

use crate::command::interrupted;
use crate::holdings::Delivery;

/// How long after a delivery's time limit its gateway is taken to be stuck. Only the gateway knows if the call was sent.
const GATEWAY_SLACK: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Gateways {
    client: DeliveryServiceClient<Channel>,
    tracer: Tracer,
}

impl Gateways {
    pub(crate) fn new(node: &Node, addresses: Vec<Address>) -> Self {
        let client = DeliveryServiceClient::new(node.peers.channel(SERVICE_NAME, addresses));
        Self { client: client.max_decoding_message_size(MAX_MESSAGE_BYTES), tracer: node.tracer.clone() }
    }

    /// Takes up the trace that was stored with the call.
    fn trace(&self, request: &DeliverRequest) -> (Context, Option<Span>) {
        let mut context = request.call.as_ref().map(|call| Context::from_metadata(&call.metadata)).unwrap_or_default();
        let mut span = self.tracer.span(Role::TaskExecutor, Kind::Consumer, "attempt", &mut context);
        if let Some(span) = &mut span {
            let backend = request.destination.as_ref().map_or(&request.backend, |destination| &destination.backend);
            span.text("tidegate.backend", backend).number("tidegate.attempt", request.attempt);
        }
        (context, span)
    }

    /// A call that is given up when `stopped` is reported as cancelled.
    pub(crate) async fn deliver(mut self, delivery: Delivery, stopped: impl Future) -> AssignmentResult {
        let (began, limit) = (Instant::now(), delivery.timeout.unwrap_or(Duration::MAX));
        let (context, span) = self.trace(&delivery.request);
        let answer = tokio::select! {
            biased;
            () = sleep(limit.saturating_add(GATEWAY_SLACK)) => Err(Interruption::TimedOut),
            answer = context.scope(boxed(|| self.client.deliver(versioned(delivery.request)))) => {
                Ok(answer.map_or_else(|status| failure(&status), tonic::Response::into_inner))
            }
            _ = stopped => Err(Interruption::Cancelled),
        };
        let facts = answer.as_ref().ok().and_then(|answer| answer.facts.clone());
        let timed_out = facts.as_ref().is_some_and(|facts| facts.timed_out);
        let (end, message, not_sent) = match answer.map(|answer| answer.result) {
            Ok(Some(Answer::Reply(reply))) => (End::Reply(reply), String::new(), false),
            Ok(Some(Answer::NotSent(why))) => (interrupted(Interruption::Lost), why, true),
            Ok(Some(Answer::Unanswered(why))) if timed_out => (interrupted(Interruption::TimedOut), why, false),
            Ok(Some(Answer::Unanswered(why))) => (interrupted(Interruption::Lost), why, false),
            Ok(None) => (interrupted(Interruption::Lost), "the gateway's answer was empty".to_owned(), false),
            Err(Interruption::TimedOut) => {
                (interrupted(Interruption::TimedOut), format!("no answer within {limit:?}"), false)
            }
            Err(cause) => (interrupted(cause), String::new(), false),
        };
        match (span, &end) {
            (Some(mut span), End::Reply(reply)) => _ = span.status(reply.code.into()),
            (Some(mut span), _) => _ = span.fail("no answer"),
            (None, _) => {}
        }
        AssignmentResult {
            assignment_id: delivery.id,
            outcome: Some(Outcome { end: Some(end), message, ..Outcome::default() }),
            run_time: began.elapsed().try_into().ok(),
            output: None,
            not_sent,
            facts,
        }
    }
}

/// Only a call with a `destination` needs a gateway of version 2, which the channel asks for by default.
fn versioned(delivery: DeliverRequest) -> tonic::Request<DeliverRequest> {
    let suits_any = delivery.destination.is_none();
    let mut request = tonic::Request::new(delivery);
    if suits_any {
        request.metadata_mut().as_mut().insert(version::VERSION, version::FIRST.max().into());
    }
    request
}

fn failure(status: &Status) -> DeliverResponse {
    let why = format!("the executor's --gateway failed: {}", status.message());
    let result = if is_refusal(status) { Answer::NotSent(why) } else { Answer::Unanswered(why) };
    DeliverResponse { result: Some(result), facts: None }
}

/// Whether an error came before the gateway began to deliver. Once it has, it only answers, stops, or is lost.
fn is_refusal(status: &Status) -> bool {
    match status.code() {
        Code::Unimplemented | Code::Unauthenticated | Code::PermissionDenied | Code::FailedPrecondition => true,
        _ => Reason::of(status).is_some_and(Reason::never_ran),
    }
}
