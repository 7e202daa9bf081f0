//! Chooses which calls are delivered next, within each back end's limits.

use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use super::Scheduler;
use crate::state::TaskId;
use crate::state::lane::Lane;

/// How much of its rate a back end can save up. It spans the time between two rounds, or the rate could not be reached.
const BURST_MILLIS: f64 = 100.0;
/// After this many deliveries in a row that were not sent, a back end only gets probes.
const UNREACHABLE_AFTER: u32 = 3;
const PROBE_INTERVAL: u64 = 250;

/// How fast one back end may be called.
#[derive(Default)]
pub(super) struct Pace {
    /// When the rate allows the next delivery, in milliseconds with their fractions.
    next_at: f64,
    last_at: u64,
    not_sent: u32,
}

impl Pace {
    /// Takes a turn if one is due.
    fn admit(&mut self, rate: f64, at: u64) -> bool {
        if rate > 0.0 {
            // The rate may have been raised since the last turn.
            self.next_at = self.next_at.min(self.last_at as f64 + 1000.0 / rate);
        }
        let probing = self.not_sent >= UNREACHABLE_AFTER;
        if (probing && at < self.last_at + PROBE_INTERVAL) || (rate > 0.0 && self.next_at > at as f64) {
            return false;
        }
        if rate > 0.0 {
            self.next_at = self.next_at.max(at as f64 - BURST_MILLIS) + 1000.0 / rate;
        }
        self.last_at = at;
        true
    }
}

impl Scheduler {
    /// Takes one call from each back end in turn, so that a backlog for one does not hold up the others.
    pub(super) fn deliver_calls(&mut self) {
        let lanes = self.state.index.lanes.iter();
        let mut lanes: Vec<_> = lanes
            .filter(|(lane, line)| matches!(***lane, Lane::Calls { .. }) && line.ready.first().is_some())
            .map(|(lane, line)| (line.assigned, lane.clone()))
            .collect();
        if lanes.is_empty() || self.replies_are_overflowing() {
            return;
        }
        lanes.sort();
        let mut turns: VecDeque<_> = lanes.into_iter().map(|(_, lane)| lane).collect();
        let mut couriers = self.couriers();
        while let Some(lane) = turns.pop_front()
            && let Some((trusted, free, executor_id)) = couriers.pop()
        {
            let task = self.next_call(&lane);
            if let Some(task) = task {
                self.assign(task, &executor_id);
                turns.push_back(lane);
            }
            let free = free - u32::from(task.is_some());
            couriers.extend((free > 0).then_some((trusted, free, executor_id)));
        }
    }

    /// Replies come after their calls were admitted, so only holding back deliveries can bound them.
    pub(crate) fn replies_are_overflowing(&self) -> bool {
        self.state.index.bytes / 2 > self.settings.job_memory
    }

    pub(super) fn note_reach(&mut self, (job, index): TaskId, sent: bool) {
        if let Lane::Calls { backend } = &*self.state.jobs[&job].group(index).lane
            && let Some(pace) = self.paces.get_mut(backend)
        {
            pace.not_sent = if sent { 0 } else { pace.not_sent.saturating_add(1) };
        }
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
        let (rank, limits) = (line.ready.first()?, self.state.backends.get(backend).copied().unwrap_or_default());
        if (1..=line.assigned).contains(&limits.concurrency) {
            return None;
        }
        let pace = self.paces.entry(backend.clone()).or_default();
        pace.admit(limits.rate, self.now.at).then_some((rank.job, rank.index))
    }
}
