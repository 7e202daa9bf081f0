//! Takes large replies in a few at a time, and only when the disk has room for them.
//!
//! A back end whose replies suddenly grow would otherwise fill one batch, or the disk, with all that were in flight.
//! A result that waits here is not acknowledged, so its executor still has it.

use std::collections::VecDeque;

use prost::Message;
use tidegate_proto::internal::assignments::v1::AssignmentResult;
use tidegate_proto::tasks::v1::outcome::End;

use super::Scheduler;
use super::disk::Floor;

const LARGE_REPLY: u64 = 64 << 10;
const BATCH_BYTES: usize = 4 << 20;

/// In order of arrival, each with the id of its executor.
#[derive(Default)]
pub(super) struct LargeResults(VecDeque<(String, AssignmentResult)>);

impl LargeResults {
    /// An executor sends a result until it is acknowledged, so a repeat is dropped.
    fn push(&mut self, executor_id: &str, result: AssignmentResult) {
        if self.0.iter().all(|(_, other)| other.assignment_id != result.assignment_id) {
            self.0.push_back((executor_id.to_owned(), result));
        }
    }

    fn next_reply_bytes(&self) -> Option<u64> {
        self.0.front().map(|(_, result)| reply_bytes(result))
    }

    fn pop(&mut self) -> Option<(String, AssignmentResult)> {
        self.0.pop_front()
    }

    fn take_those_of(&mut self, executor_id: &str) -> VecDeque<(String, AssignmentResult)> {
        let (taken, left) = self.0.drain(..).partition(|(id, _)| id == executor_id);
        self.0 = left;
        taken
    }
}

impl Scheduler {
    pub(super) fn take_result(&mut self, executor_id: &str, result: AssignmentResult) {
        let is_open = self.state.load(executor_id).assignments.contains_key(&result.assignment_id);
        if !is_open || reply_bytes(&result) < LARGE_REPLY {
            self.finished(executor_id, result);
        } else {
            self.large_results.push(executor_id, result);
        }
    }

    pub(super) fn take_large_results(&mut self) {
        while let Some(bytes) = self.large_results.next_reply_bytes()
            && self.batch.entry.len() < BATCH_BYTES
            && self.room(Floor::Upkeep) >= 4 * bytes
            && let Some((executor_id, result)) = self.large_results.pop()
        {
            self.finished(&executor_id, result);
        }
    }

    /// An executor may be about to lose its results, and their calls must not run again for that.
    pub(super) fn take_large_results_of(&mut self, executor_id: &str) {
        for (_, result) in self.large_results.take_those_of(executor_id) {
            self.finished(executor_id, result);
        }
    }
}

fn reply_bytes(result: &AssignmentResult) -> u64 {
    match result.outcome.as_ref().and_then(|outcome| outcome.end.as_ref()) {
        Some(End::Reply(reply)) => (reply.body.len() + result.facts.as_ref().map_or(0, Message::encoded_len)) as u64,
        _ => 0,
    }
}
