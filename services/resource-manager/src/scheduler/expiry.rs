//! Ends the calls that have waited for too long. Time in which their replies had no room does not count.

use tidegate_proto::internal::scheduler::v1::Hold;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::tasks::v1::TaskState;

use super::Scheduler;
use crate::state::TaskId;
use crate::state::job::{Group, Job};
use crate::time::{DAY, millis};

const DEFAULT_EXPIRY: u64 = DAY;

impl Scheduler {
    pub(super) fn expire_calls(&mut self) {
        self.note_holds();
        let mut expired = Vec::new();
        for (backend, line) in self.state.index.call_lines() {
            let is_over = |&&(due_at, (job, index)): &&(u64, TaskId)| {
                self.has_expired(backend, due_at, own_expiry(self.state.jobs[&job].group(index)))
            };
            expired.extend(line.expiring.iter().take_while(is_over).map(|(_, task)| *task));
        }
        for task in expired {
            if self.is_crowded_out(task) {
                self.postpone(task);
            } else {
                self.end_call(task, TaskState::Expired);
            }
        }
    }

    /// `own` is the expiry that the call was accepted with, which holds if its back end's limits name none.
    pub(super) fn has_expired(&self, backend: &str, due_at: u64, own: Option<u64>) -> bool {
        let expiry = millis(self.state.limits(backend).expiry).or(own).unwrap_or(DEFAULT_EXPIRY);
        let held = || self.state.holds.get(backend).map_or(0, |holds| holds.since(due_at));
        due_at + expiry <= self.now.at && !self.is_held(backend) && due_at + expiry + held() <= self.now.at
    }

    /// Otherwise the call would be brought back to expire, and parked again, over and over.
    pub(super) fn expires_like_a_parked_call(&self, backend: &str, job: &Job) -> bool {
        self.state.limits(backend).expiry.is_some() || own_expiry(job.group(0)).is_none_or(|own| own <= DEFAULT_EXPIRY)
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
        let (open_holds, mut holds) = self.open_holds.advance(backends, self.now.at);
        self.open_holds = open_holds;
        let spent = self.state.holds.keys().filter(|backend| self.state.line(backend).is_none());
        holds.extend(spent.map(|backend| Hold { backend: backend.clone(), ..Hold::default() }));
        for hold in holds {
            self.record(Kind::Held(hold));
        }
    }
}

fn own_expiry(call: &Group) -> Option<u64> {
    millis(call.destination.as_ref()?.expiry)
}
