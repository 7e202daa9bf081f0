//! Lets the calls of an order key go one at a time.

use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Fence, Turn};

use super::Scheduler;
use crate::state::TaskId;
use crate::time::SECOND;

/// Bounds the time that one round takes when very many calls fall due at once.
const TURNS_PER_ROUND: usize = 10_000;
/// A gateway judges a delivery's deadline by its own clock, which may be behind by this much.
const CLOCK_SKEW: u64 = 2 * SECOND;

impl Scheduler {
    /// Gives each key that has no head its next.
    pub(super) fn give_turns(&mut self) {
        for _ in 0..TURNS_PER_ROUND {
            let keys = &self.state.index.order_keys;
            let Some(next) = keys.next_head(self.now.at) else { return };
            let at = self.now.at.max(keys.fenced_until(next.key));
            self.record(Kind::Turn(Turn { job: next.job, index: next.index, at }));
        }
    }

    /// The open delivery of `task` was lost. The call itself may be sent again at once, since that keeps the order.
    pub(super) fn fence(&mut self, task: TaskId) {
        let order_key = self.state.jobs[&task.0].group(task.1).order_key;
        if order_key != 0 {
            self.record(Kind::Fenced(Fence { order_key, at: self.state.open[&task].deadline_at + CLOCK_SKEW }));
        }
    }
}
