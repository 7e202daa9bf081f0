//! Whether a step of a saga may have taken effect with no answer that says so.

use tidegate_proto::internal::calls::v1::DeliveryFacts;
use tidegate_proto::internal::scheduler::v1::Setback;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Outcome, TaskState};
use tonic::Code;

use super::redelivery::{self, Reading};
use super::settle::final_state;

/// After a delivery, which `is_last` or not. `None` if that says nothing of what earlier ones did.
///
/// It `is_first` since the job was submitted or retried. Whoever retries has looked into the earlier ones.
pub(super) fn of_call(outcome: &Outcome, facts: &DeliveryFacts, is_first: bool, is_last: bool) -> Option<bool> {
    let Some(End::Reply(reply)) = &outcome.end else { return Some(true) };
    match (Code::from(reply.code), redelivery::read(outcome, facts)) {
        _ if facts.is_unsent => None,
        // The back end has answered, but the answer could not be kept.
        _ if facts.is_final => Some(true),
        // A proxy says this of a call that it has passed on, too.
        (Code::Unavailable, Reading::Failed(_)) => Some(true),
        // The back end gave up waiting for something that may have gone on.
        (Code::DeadlineExceeded, _) => Some(true),
        // A back end that has just crashed, or is still at work on the key, says these whatever it did before.
        (Code::Internal | Code::Unknown | Code::DataLoss | Code::Aborted | Code::Cancelled, _) if !is_first => None,
        // These come before any look at the key.
        (Code::Unimplemented | Code::Unauthenticated, _) | (_, Reading::Failed(Setback::Busy)) => None,
        (_, Reading::Failed(_)) => Some(!is_last),
        _ => Some(false),
    }
}

/// The same after an attempt at a command. One with no undo is not worth running again only to learn how it ends.
pub(super) fn of_command(outcome: &Outcome, has_undo: bool, is_last: bool) -> Option<bool> {
    match final_state(outcome) {
        TaskState::Lost => Some(has_undo || is_last),
        TaskState::Cancelled => None,
        _ => Some(false),
    }
}
