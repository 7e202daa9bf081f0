//! Takes large replies in a few at a time, and only when the disk has room for them.
//!
//! A back end whose replies suddenly grow would otherwise fill one batch, or the disk, with all that were in flight.
//! A result that waits here is not acknowledged, so its executor still has it.

use tidegate_proto::internal::assignments::v1::AssignmentResult;
use tidegate_proto::tasks::v1::outcome::End;

use super::Scheduler;
use super::disk::Floor;

const LARGE_REPLY: u64 = 64 << 10;
const BATCH_BYTES: usize = 4 << 20;

impl Scheduler {
    pub(super) fn take_result(&mut self, executor_id: &str, result: AssignmentResult) {
        let is_open = self.state.load(executor_id).assignments.contains_key(&result.assignment_id);
        if !is_open || reply_bytes(&result) < LARGE_REPLY {
            self.finished(executor_id, result);
        } else if self.large_results.iter().all(|(_, other)| other.assignment_id != result.assignment_id) {
            self.large_results.push_back((executor_id.to_owned(), result));
        }
    }

    pub(super) fn take_large_results(&mut self) {
        while let Some((_, first)) = self.large_results.front()
            && self.batch.entry.len() < BATCH_BYTES
            && self.room(Floor::Upkeep) >= 4 * reply_bytes(first)
            && let Some((executor_id, result)) = self.large_results.pop_front()
        {
            self.finished(&executor_id, result);
        }
    }

    /// An executor may be about to lose its results, and their calls must not run again for that.
    pub(super) fn take_large_results_of(&mut self, executor_id: &str) {
        for (id, result) in std::mem::take(&mut self.large_results) {
            if id == executor_id {
                self.finished(executor_id, result);
            } else {
                self.large_results.push_back((id, result));
            }
        }
    }
}

fn reply_bytes(result: &AssignmentResult) -> u64 {
    match result.outcome.as_ref().and_then(|outcome| outcome.end.as_ref()) {
        Some(End::Reply(reply)) => reply.body.len() as u64,
        _ => 0,
    }
}
