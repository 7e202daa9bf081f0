//! What a gateway tells the resource manager of a delivery.

use bytes::Bytes;
use http::HeaderMap;
use tidegate_proto::internal::calls::v1::deliver_response::Result as Answer;
use tidegate_proto::internal::calls::v1::{DeliverResponse, DeliveryFacts, Destination};
use tidegate_proto::tasks::v1::Reply;
use tidegate_rpc::{Reason, retry};
use tonic::{Code, Status};

use super::steps::Unmade;
use super::stored;

pub(super) fn held(why: impl Into<String>, reroute: Option<Destination>) -> DeliverResponse {
    let facts = DeliveryFacts { held: true, reroute, ..DeliveryFacts::default() };
    DeliverResponse { result: Some(Answer::NotSent(why.into())), facts: Some(facts) }
}

pub(super) fn answered(reply: Reply, facts: Option<DeliveryFacts>) -> DeliverResponse {
    DeliverResponse { result: Some(Answer::Reply(reply)), facts }
}

pub(super) fn unanswered(why: &str, timed_out: bool) -> DeliverResponse {
    let facts = DeliveryFacts { timed_out, ..DeliveryFacts::default() };
    DeliverResponse { result: Some(Answer::Unanswered(why.to_owned())), facts: Some(facts) }
}

pub(super) fn broken_off(mut response: DeliverResponse) -> DeliverResponse {
    response.facts.get_or_insert_default().broken_off = true;
    response
}

/// Another delivery would only meet the same limit, perhaps after doing the work again.
pub(super) fn final_error(fault: &Status) -> DeliverResponse {
    let facts = DeliveryFacts { is_final: true, ..DeliveryFacts::default() };
    answered(stored::reply(&HeaderMap::new(), Bytes::new(), fault, &[]), Some(facts))
}

/// The answer for a delivery that the gateway ended, and not the back end.
pub(super) fn own_error(failure: &Status) -> DeliverResponse {
    if retry::never_ran(failure) {
        DeliverResponse { result: Some(Answer::NotSent(failure.message().to_owned())), facts: None }
    } else if matches!(Reason::of(failure), Some(Reason::MetadataTooLarge | Reason::MetadataRejected)) {
        final_error(failure)
    } else {
        // What follows the cause is advice to a plain call's caller.
        let cause = failure.message().rsplit_once("; ").map_or(failure.message(), |(cause, _)| cause);
        unanswered(cause, failure.code() == Code::DeadlineExceeded)
    }
}

/// The answer for a step whose request could not be made.
pub(super) fn unsent(unmade: Unmade) -> DeliverResponse {
    match unmade {
        Unmade::Unsure(why) => DeliverResponse { result: Some(Answer::NotSent(why)), facts: None },
        Unmade::Misfit(why) => {
            let mut response = final_error(&Reason::StepUnsendable.error(format!("the call was not sent: {why}")));
            response.facts.get_or_insert_default().is_unsent = true;
            response
        }
        Unmade::Misplaced(placed) => {
            let mut response = held("its order key and its group are known now", Some(*placed));
            response.facts.get_or_insert_default().is_placement = true;
            response
        }
    }
}
