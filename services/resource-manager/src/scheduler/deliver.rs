//! Chooses which calls are delivered next, and gives up those that are out of time or attempts.

use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use tidegate_proto::internal::scheduler::v1::Settled;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::tasks::v1::TaskState;

use super::Scheduler;
use super::settle::final_state;
use crate::state::TaskId;
use crate::state::lane::Lane;
use crate::time::{DAY, millis};

const DEFAULT_EXPIRY: u64 = DAY;

impl Scheduler {
    /// Takes one call from each back end in turn, so that a backlog for one does not hold up the others.
    pub(super) fn deliver_calls(&mut self) {
        let lanes = self.state.index.lanes.iter();
        let mut lanes: Vec<_> = lanes
            .filter(|(lane, line)| matches!(***lane, Lane::Calls { .. }) && line.has_deliverable())
            .map(|(lane, line)| (line.assigned, lane.clone()))
            .collect();
        if lanes.is_empty() || self.replies_are_overflowing() {
            return;
        }
        lanes.sort();
        let mut turns: VecDeque<_> = lanes.into_iter().map(|(_, lane)| lane).collect();
        let mut couriers = self.couriers();
        while let Some(lane) = turns.pop_front()
            && let Some((trusted, mut free, executor_id)) = couriers.pop()
        {
            if let Some(task) = self.next_call(&lane) {
                if self.is_out_of_attempts(task) {
                    self.give_up(task);
                } else {
                    self.assign(task, &executor_id);
                    free -= 1;
                }
                turns.push_back(lane);
            }
            couriers.extend((free > 0).then_some((trusted, free, executor_id)));
        }
    }

    pub(super) fn expire_calls(&mut self) {
        let mut expired = Vec::new();
        for (lane, line) in &self.state.index.lanes {
            let Lane::Calls { backend } = &**lane else { continue };
            let of_backend = millis(self.state.limits(backend).expiry);
            let is_over = |&&(due_at, (job, index)): &&(u64, TaskId)| {
                let of_call = || millis(self.state.jobs[&job].group(index).destination.as_ref()?.expiry);
                due_at + of_backend.or_else(of_call).unwrap_or(DEFAULT_EXPIRY) <= self.now.at
            };
            expired.extend(line.expiring.iter().take_while(is_over).map(|(_, task)| *task));
        }
        for task in expired {
            self.end_call(task, TaskState::Expired);
        }
    }

    /// Replies come after their calls were admitted, so only holding back deliveries can bound them.
    pub(crate) fn replies_are_overflowing(&self) -> bool {
        self.state.index.bytes / 2 > self.settings.job_memory
    }

    /// The deliveries at once that a back end gets, if that is below its limit because it has said that it is busy.
    pub(crate) fn throttled_to(&self, backend: &str) -> Option<u32> {
        let limits = self.state.limits(backend);
        Some(self.paces.get(backend)?.concurrency(&limits)).filter(|allowed| *allowed < limits.concurrency)
    }

    /// The executors with room for a call, the best first.
    fn couriers(&self) -> BinaryHeap<(bool, u32, String)> {
        let couriers = self.takers().map(|(id, session)| {
            let free = session.max_calls().saturating_sub(self.state.load(id).calls);
            (session.doubted_until <= self.now.at, free, id.clone())
        });
        couriers.filter(|(_, free, _)| *free > 0).collect()
    }

    fn next_call(&mut self, lane: &Arc<Lane>) -> Option<TaskId> {
        let (Lane::Calls { backend }, line) = (&**lane, self.state.index.lanes.get(lane)?) else { return None };
        self.paces.entry(backend.clone()).or_default().next(line, &self.state.limits(backend), self.now.at)
    }

    /// A reload may have lowered the limit since the call's last delivery.
    fn is_out_of_attempts(&self, (job, index): TaskId) -> bool {
        let job = &self.state.jobs[&job];
        self.attempt_limit(job.group(index)).is_some_and(|limit| job.task(index).strikes.failures >= limit)
    }

    fn give_up(&mut self, (job, index): TaskId) {
        let last = self.state.jobs[&job].task(index).history().attempts.pop().and_then(|attempt| attempt.outcome);
        self.end_call((job, index), final_state(&last.unwrap_or_default()));
    }

    fn end_call(&mut self, (job, index): TaskId, state: TaskState) {
        let moment = Some(self.now.moment());
        self.record(Kind::Settled(Settled { job, index, moment, state: state.into(), ..Default::default() }));
    }
}
