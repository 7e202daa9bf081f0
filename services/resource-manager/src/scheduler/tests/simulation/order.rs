//! Reads the journal as it is committed, and checks the rules of order keys, pauses, group limits and notices.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Entry, JobEvent, JobImage, Settled, TaskEvent};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, JobKind, TaskState};

use crate::time::{SECOND, millis};

pub(super) const ATTEMPT_TIMEOUT: u64 = 3 * SECOND;
pub(super) const GROUP_CONCURRENCY: u32 = 1;
pub(super) const LIMITED_ROUTE: u64 = 7;

#[derive(Default)]
pub(super) struct Order {
    calls: BTreeMap<u64, Call>,
    /// The deadline of each lost delivery, with its call.
    lost: Vec<(u64, u64)>,
    paused: BTreeSet<String>,
    /// Ends that call for a notice, less the notices.
    notices_owed: i32,
    pub(super) seen: BTreeSet<&'static str>,
}

struct Call {
    key: String,
    backend: String,
    /// Set on the limited route.
    group: Option<String>,
    notifies: bool,
    delayed_until: u64,
    /// Unset once it has ended.
    joins_at: Option<u64>,
    /// Set while it is being delivered.
    deadline: Option<u64>,
}

impl Order {
    pub(super) fn read(&mut self, entry: Entry) {
        for change in entry.changes.into_iter().filter_map(|change| change.kind) {
            match change {
                Kind::Job(image) => self.accept(image),
                Kind::Assigned(attempt) if self.calls.contains_key(&attempt.job) => self.deliver(attempt.job, entry.at),
                Kind::Settled(settled) => self.settle(settled),
                Kind::Cancelled(JobEvent { job, .. }) | Kind::TaskCancelled(TaskEvent { job, .. })
                    if self.calls.get(&job).is_some_and(|it| it.deadline.is_none()) =>
                {
                    self.end(job);
                }
                Kind::Retried(JobEvent { job, moment }) | Kind::TaskRetried(TaskEvent { job, moment, .. })
                    if let Some(call) = self.calls.get_mut(&job) =>
                {
                    call.joins_at = Some(call.delayed_until.max(moment.unwrap().at));
                }
                Kind::Paused(pause) => _ = self.paused.insert(pause.backend),
                Kind::Resumed(pause) => _ = self.paused.remove(&pause.backend),
                _ => {}
            }
        }
        assert_eq!(self.notices_owed, 0, "a notice was not journaled with its end");
    }

    fn accept(&mut self, mut image: JobImage) {
        let header = image.header.unwrap();
        if header.kind() != JobKind::DurableCall || self.calls.contains_key(&header.number) {
            return;
        }
        if header.caller == "tidegate:notify" {
            self.notices_owed -= 1;
            self.seen.insert("a notice");
        }
        let to = image.destinations.remove(0);
        let due_at = header.submitted.unwrap().at + millis(image.specs[0].delay).unwrap_or(0);
        let call = Call {
            group: (to.route == LIMITED_ROUTE).then_some(to.group),
            key: to.order_key,
            backend: to.backend,
            notifies: to.notice.is_some(),
            delayed_until: due_at,
            joins_at: Some(due_at),
            deadline: None,
        };
        self.calls.insert(header.number, call);
    }

    fn deliver(&mut self, number: u64, at: u64) {
        let call = &self.calls[&number];
        assert!(!self.paused.contains(&call.backend), "call {number} was delivered during a pause");
        let running = self.calls.values().filter(|it| it.deadline.is_some() && it.group == call.group).count();
        assert!(call.group.is_none() || running < GROUP_CONCURRENCY as usize, "call {number} passed its group's limit");
        for (other, rival) in self.calls.iter().filter(|(other, it)| **other != number && it.key == call.key) {
            if let Some(joins_at) = rival.joins_at.filter(|_| !call.key.is_empty()) {
                assert!((joins_at, *other) > (call.joins_at.unwrap(), number), "call {number} overtook {other}");
                assert!(rival.deadline.is_none(), "calls {number} and {other} were delivered at once");
                self.seen.insert("a call behind its head");
            }
        }
        let is_before_it = |lost: u64| lost != number && !call.key.is_empty() && self.calls[&lost].key == call.key;
        for (deadline, lost) in self.lost.iter().filter(|(_, lost)| is_before_it(*lost)) {
            assert!(at > *deadline, "call {number} was sent while the lost delivery of {lost} could still arrive");
            self.seen.insert("a call after a lost delivery");
        }
        self.calls.get_mut(&number).unwrap().deadline = Some(at + ATTEMPT_TIMEOUT);
    }

    fn settle(&mut self, settled: Settled) {
        let Some(call) = self.calls.get_mut(&settled.job) else { return };
        let end = settled.attempt.as_ref().and_then(|attempt| attempt.outcome.as_ref()?.end.clone());
        let deadline = call.deadline.take().filter(|_| end == Some(End::Interruption(Interruption::Lost.into())));
        self.lost.extend(deadline.map(|deadline| (deadline, settled.job)));
        if let Some(reroute) = &settled.reroute {
            (call.backend, call.group) = (reroute.backend.clone(), None);
        }
        if settled.state() != TaskState::Waiting {
            self.end(settled.job);
        }
    }

    fn end(&mut self, number: u64) {
        let call = self.calls.get_mut(&number).unwrap();
        self.notices_owed += i32::from(call.joins_at.take().is_some() && call.notifies);
    }
}
