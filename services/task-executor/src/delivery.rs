//! Delivers one durable call, once, through a gateway. The resource manager decides about another try.

use tidegate_proto::handshake::v1::Role;
use tidegate_proto::internal::assignments::v1::AssignmentResult;
use tidegate_proto::internal::calls::v1::DeliverRequest;
use tidegate_proto::internal::calls::v1::deliver_response::Result as Answer;
use tidegate_proto::internal::calls::v1::delivery_service_client::DeliveryServiceClient;
use tidegate_proto::internal::calls::v1::delivery_service_server::SERVICE_NAME;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Outcome};
use tidegate_rpc::trace::{Context, Kind, Span, Tracer};
use tidegate_rpc::{Address, Channel, MAX_MESSAGE_BYTES, Node, status};
use tokio::time::{Duration, Instant, sleep};
use tonic::Status;

use crate::command::interrupted;
use crate::holdings::Delivery;

/// The errors that the shared stack gives before a gateway's handler has seen the call.
const REFUSALS: [&str; 5] = ["UNREACHABLE", "OVERLOADED", "TOKEN_WRONG", "CLUSTER_TOKEN_NEEDED", "HANDSHAKE_REFUSED"];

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
            span.text("tidegate.backend", &request.backend).number("tidegate.attempt", request.attempt);
        }
        (context, span)
    }

    /// A call that is given up when `stopped` is reported as cancelled.
    pub(crate) async fn deliver(mut self, delivery: Delivery, stopped: impl Future) -> AssignmentResult {
        let (began, limit) = (Instant::now(), delivery.timeout.unwrap_or(Duration::MAX));
        let (context, span) = self.trace(&delivery.request);
        let (end, message, not_sent) = tokio::select! {
            biased;
            () = sleep(limit) => (interrupted(Interruption::TimedOut), format!("no answer within {limit:?}"), false),
            answer = context.scope(self.client.deliver(delivery.request)) => {
                match answer.map_or_else(|status| Some(failure(&status)), |answer| answer.into_inner().result) {
                    Some(Answer::Reply(reply)) => (End::Reply(reply), String::new(), false),
                    Some(Answer::NotSent(why)) => (interrupted(Interruption::Lost), why, true),
                    Some(Answer::Unanswered(why)) => (interrupted(Interruption::Lost), why, false),
                    None => (interrupted(Interruption::Lost), "the gateway's answer was empty".to_owned(), false),
                }
            }
            _ = stopped => (interrupted(Interruption::Cancelled), String::new(), false),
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
        }
    }
}

fn failure(status: &Status) -> Answer {
    let why = format!("the executor's --gateway failed: {}", status.message());
    if status::reason(status).is_some_and(|reason| REFUSALS.contains(&reason)) {
        Answer::NotSent(why)
    } else {
        Answer::Unanswered(why)
    }
}
