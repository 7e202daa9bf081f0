//! Where the indexes have a call that has not ended, whether it is in memory or parked.
//!
//! One function both adds a call and removes it, so the two cannot disagree.

use std::sync::Arc;

use tidegate_proto::internal::scheduler::v1::{CallQueue, ParkedCall};

use super::index::Index;
use super::job::Job;
use super::lane::{Lane, LaneKey, Place};
use super::line::{Line, QueueKey};
use super::order::Member;
use super::pending::{Amount, Charge};
use super::{count, set, tally};

impl Index {
    pub(super) fn set_call(&mut self, job: &Job, index: u32, is_there: bool) {
        let (task, call, id) = (job.task(index), job.group(index), (job.number(), index));
        let Some(lane_key) = &call.lane else { return };
        let (due_at, awaits_turn) = (job.due_at(call), call.awaits_turn() && !task.assigned);
        let line = self.lines.entry(call.queue_key.clone()).or_default();
        let charge =
            Charge { bytes: call.call_bytes, anonymous: job.header.caller.is_empty(), due_at: job.starts_at(call) };
        line.pending.set(charge, self.at, is_there);
        if task.assigned {
            count(&mut line.assigned, 1, is_there);
            count(&mut line.assigned_bytes, call.call_bytes, is_there);
        } else if job.is_durable_call() {
            set(&mut line.parkable, job.number(), is_there);
            count(&mut line.parkable_bytes, call.call_bytes, is_there);
        }

        let lane = line.lanes.entry(lane_key.clone()).or_default();
        if call.node.unmet == 0 {
            lane.due.set(due_at, is_there);
            let member = Member { key: call.order_key, awaits_turn, joins_at: due_at, job: id.0, index };
            self.order_keys.set(member, is_there);
        }
        if task.assigned && call.order_key != 0 {
            set(&mut lane.delivering, (call.order_key, id), is_there);
        } else if !task.assigned && call.node.unmet == 0 && !awaits_turn {
            set(&mut lane.expiring, (due_at, id), is_there);
            if call.setbacks.stalled {
                let place = Place { since: call.setbacks.last_at, ..job.place(index) };
                set(&mut lane.ready[CallQueue::Stalled as usize], place, is_there);
            }
            match due_at.max(task.ready_at) {
                ready_at if ready_at > self.at => set(&mut self.delayed, (ready_at, id), is_there),
                _ => set(&mut lane.ready[call.queue() as usize], job.place(index), is_there),
            }
        }

        if lane_key.route != 0 && task.assigned {
            let route = self.routes.entry(lane_key.route).or_default();
            count(&mut route.assigned, 1, is_there);
            tally(&mut route.groups, call.fair_group, is_there);
        }
        self.count_call(&call.queue_key, lane_key, call.call_bytes, is_there);
    }

    /// The time that a call in memory waited for has come.
    pub(super) fn wake_call(&mut self, job: &Job, index: u32) {
        let call = job.group(index);
        if let Some(lane) = call.lane.as_ref().and_then(|lane| lane_of(self.lines.get_mut(&call.queue_key), lane)) {
            lane.ready[call.queue() as usize].insert(job.place(index));
        }
    }

    pub(super) fn wake_parked(&mut self, number: u64) {
        let Some((lane, call)) = self.parked.get(number) else { return };
        if let Some(lane) = lane_of(self.lines.get_mut(&QueueKey::of_calls(&lane.backend)), lane) {
            lane.parked[call.queue() as usize].insert(Place::of_parked(&call));
        }
    }

    /// It must not be parked already.
    pub(super) fn park(&mut self, lane: Arc<LaneKey>, call: ParkedCall) {
        // All parked calls of a lane share one copy of its key.
        let line = self.lines.get(&QueueKey::of_calls(&lane.backend));
        let lane = line.and_then(|line| line.lanes.get_key_value(&lane)).map_or(lane, |(key, _)| key.clone());
        self.set_parked(&lane, &call, true);
        self.parked.insert(lane, call);
    }

    pub(super) fn unpark(&mut self, number: u64) -> Option<(Arc<LaneKey>, ParkedCall)> {
        self.parked.remove(number).inspect(|(lane, call)| self.set_parked(lane, call, false))
    }

    fn set_parked(&mut self, lane_key: &Arc<LaneKey>, call: &ParkedCall, is_there: bool) {
        let ParkedCall { number, due_at, anonymous, order_key: key, awaits_turn, .. } = *call;
        let (queue_key, bytes) = (Arc::new(QueueKey::of_calls(&lane_key.backend)), call.bytes.into());
        let line = self.lines.entry(queue_key.clone()).or_default();
        line.pending.set(Charge { bytes, anonymous, due_at }, self.at, is_there);
        count(&mut line.parked_bytes, bytes, is_there);

        let lane = line.lanes.entry(lane_key.clone()).or_default();
        lane.due.set(due_at, is_there);
        self.order_keys.set(Member { key, awaits_turn, joins_at: due_at, job: number, index: 0 }, is_there);
        if !awaits_turn {
            lane.parked_expiring.set(due_at, is_there);
            match Place::of_parked(call) {
                place if place.since > self.at => set(&mut self.delayed, (place.since, place.task()), is_there),
                place => set(&mut lane.parked[call.queue() as usize], place, is_there),
            }
        }

        if lane_key.route != 0 {
            count(&mut self.routes.entry(lane_key.route).or_default().parked_bytes, bytes, is_there);
        }
        self.count_call(&queue_key, lane_key, bytes, is_there);
    }

    /// Counts a call in its route, its lane and its line, and drops each of those that is left empty.
    fn count_call(&mut self, queue_key: &QueueKey, lane_key: &Arc<LaneKey>, bytes: u64, is_there: bool) {
        if lane_key.route != 0 {
            let route = self.routes.entry(lane_key.route).or_default();
            count(&mut route.pending, Amount { calls: 1, bytes }, is_there);
            if route.pending.calls == 0 {
                self.routes.remove(&lane_key.route);
            }
        }
        let Some(line) = self.lines.get_mut(queue_key) else { return };
        let lane = line.lanes.entry(lane_key.clone()).or_default();
        count(&mut lane.unfinished, 1, is_there);
        if lane.unfinished == 0 {
            line.lanes.remove(lane_key);
        }
        count(&mut line.unfinished, 1, is_there);
        if line.unfinished == 0 {
            self.lines.remove(queue_key);
        }
    }
}

fn lane_of<'a>(line: Option<&'a mut Line>, key: &LaneKey) -> Option<&'a mut Lane> {
    Some(line?.lanes.get_mut(key)?)
}
