//! Ends the calls that have waited for too long. Time for which Tidegate itself held them does not count.

use std::collections::HashSet;

use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Hold, ParkedCall};
use tidegate_proto::tasks::v1::TaskState;

use super::Scheduler;
use crate::state::TaskId;
use crate::state::job::{Group, Job};
use crate::state::lane::{Lane, LaneKey};
use crate::time::{DAY, millis};

const DEFAULT_EXPIRY: u64 = DAY;
/// How many parked calls one round looks at for those that have expired.
const SWEEP: usize = 100_000;

impl Scheduler {
    pub(super) fn expire_calls(&mut self) {
        self.note_holds();
        let mut expired = Vec::new();
        for (key, lane) in self.lanes() {
            let is_over = |&&(due_at, (job, index)): &&(u64, TaskId)| {
                self.has_expired(key, due_at, own_expiry(self.state.jobs[&job].group(index)))
            };
            expired.extend(lane.expiring.iter().take_while(is_over).map(|(_, task)| *task));
        }
        for task in expired {
            if self.is_crowded_out(task) {
                self.postpone(task);
            } else {
                self.end_call(task, TaskState::Expired);
            }
        }
    }

    /// Up to `most` parked calls that have expired. An index by expiry would add half to a backlog's memory, so they are
    /// searched for, but only while the counts say that there are some.
    pub(super) fn expired_parked_calls(&mut self, most: usize) -> Vec<ParkedCall> {
        let has_some =
            |key, lane: &Lane| lane.parked_expiring.first().is_some_and(|at| self.has_expired(key, at, None));
        let lanes: Vec<_> = self.lanes().filter(|(key, lane)| has_some(*key, lane)).map(|(key, _)| key).collect();
        let (mut expired, mut next) = (Vec::new(), 0);
        let calls = self.state.index.parked.starting_at(self.swept_to).take_while(|_| !lanes.is_empty());
        for (seen, (lane, call)) in calls.enumerate() {
            if seen == SWEEP || expired.len() == most {
                next = call.number;
                break;
            }
            if !call.awaits_turn && lanes.contains(&&**lane) && self.has_expired(lane, call.due_at, None) {
                expired.push(call);
            }
        }
        self.swept_to = next;
        expired
    }

    /// `own` is the expiry that the call was accepted with, which holds if the limits name none.
    fn has_expired(&self, lane: &LaneKey, due_at: u64, own: Option<u64>) -> bool {
        let over_at = due_at + self.expiry(lane).or(own).unwrap_or(DEFAULT_EXPIRY);
        over_at <= self.now.at
            && !self.is_held(&lane.backend)
            && self.state.pauses.holding(lane).is_none()
            && over_at + self.state.held_since(lane, due_at) <= self.now.at
    }

    fn expiry(&self, lane: &LaneKey) -> Option<u64> {
        millis(self.state.route_limits(lane.route).expiry.or(self.state.limits(&lane.backend).expiry))
    }

    /// Otherwise the call would be brought back to expire, and parked again, over and over.
    pub(super) fn expires_like_a_parked_call(&self, job: &Job) -> bool {
        job.group(0).lane.as_ref().and_then(|lane| self.expiry(lane)).is_some()
            || own_expiry(job.group(0)).is_none_or(|own| own <= DEFAULT_EXPIRY)
    }

    fn lanes(&self) -> impl Iterator<Item = (&LaneKey, &Lane)> {
        self.state.index.call_lines().flat_map(|(_, line)| &line.lanes).map(|(key, lane)| (&**key, &**lane))
    }

    pub(super) fn is_held(&self, backend: &str) -> bool {
        self.open_holds.has(backend)
    }

    fn note_holds(&mut self) {
        let is_blocked = self.replies_fill_memory();
        let backends = self
            .state
            .index
            .call_lines()
            .map(|(backend, _)| (backend, is_blocked || !self.has_room_for_a_reply(backend)));
        let (open_holds, spans) = self.open_holds.advance(backends, self.now.at);
        self.open_holds = open_holds;
        let methods = |backend: &str| self.state.line(backend).into_iter().flat_map(|line| line.lanes.keys());
        let mut holds = Vec::new();
        for span in spans {
            holds.extend(methods(&span.backend).map(|lane| Hold { method: lane.method.clone(), ..span.clone() }));
        }
        for (backend, held) in &self.state.holds {
            let pending: HashSet<_> = methods(backend).map(|lane| &lane.method).collect();
            let spent = held.keys().filter(|method| !pending.contains(method));
            holds.extend(spent.map(|it| Hold { backend: backend.clone(), method: it.clone(), ..Hold::default() }));
        }
        for hold in holds {
            self.record(Kind::Held(hold));
        }
    }
}

fn own_expiry(call: &Group) -> Option<u64> {
    millis(call.destination.as_ref()?.expiry)
}
