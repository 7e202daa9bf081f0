//! What an executor holds, what may start, and what its manager has yet to hear. It does no I/O.
//!
//! An assignment is held from when it is read until it is returned or its result is acknowledged.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::time::Duration;

use prost::Message;
use tidegate_proto::internal::assignments::v1::assignment::Work;
use tidegate_proto::internal::assignments::v1::{Assignment, AssignmentResult, AttachRequest, Hello, Process};
use tidegate_proto::internal::calls::v1::DeliverRequest;
use tidegate_proto::task_executor::v1::{GetSlotsResponse, RunningCommand};
use tidegate_proto::tasks::v1::Interruption;
use tokio::time::Instant;

/// Deliveries at once.
pub(crate) const MAX_CALLS: u32 = 1024;
const QUEUE_PER_SLOT: u32 = 128;
/// Every report costs the manager a journal sync, so news waits this long for more unless a slot could idle.
const LINGER: Duration = Duration::from_millis(20);
/// With one more result of the largest size, a report still fits a message.
const REPORT_BYTES: usize = 4 << 20;

/// A command to run.
pub(crate) struct Command {
    pub(crate) id: u64,
    pub(crate) attempt: RunningCommand,
    pub(crate) timeout: Option<Duration>,
    pub(crate) process: Process,
}

/// A call to deliver.
pub(crate) struct Delivery {
    pub(crate) id: u64,
    pub(crate) timeout: Option<Duration>,
    pub(crate) request: DeliverRequest,
}

#[derive(Default)]
pub(crate) struct Holdings {
    slots: u32,
    used_slots: u32,
    queue: VecDeque<Command>,
    running: BTreeMap<u64, RunningCommand>,
    calls: BTreeSet<u64>,
    /// Why some of the running commands and calls are being stopped.
    stopping: BTreeMap<u64, Interruption>,
    results: BTreeMap<u64, AssignmentResult>,
    leaving: bool,
    hellos: u64,
    news: News,
}

/// What this session has not been told.
#[derive(Default)]
struct News {
    started: Vec<u64>,
    results: VecDeque<u64>,
    returned: Vec<u64>,
    due: Option<Instant>,
}

impl Holdings {
    pub(crate) fn new(slots: u32) -> Self {
        Self { slots, ..Self::default() }
    }

    /// Begins a session, which has heard none of the results.
    pub(crate) fn hello(&mut self, now: Instant) -> Hello {
        let due = (self.leaving || !self.results.is_empty()).then_some(now);
        self.news = News { results: self.results.keys().copied().collect(), due, ..News::default() };
        self.hellos += 1;
        let running = self.running.keys().copied().collect();
        Hello { held: self.held(), running, queue: self.queue_limit(), sequence: self.hellos, ..Hello::default() }
    }

    /// Queues a command, or gives back a call to deliver now. What we never offered to take is returned.
    pub(crate) fn accept(&mut self, assignment: Assignment, now: Instant) -> Option<Delivery> {
        let Assignment { assignment_id: id, job_id, index, attempt, timeout, work } = assignment;
        let timeout = timeout.map(|timeout| timeout.try_into().unwrap_or_default());
        let has_room = self.queue.len() < (self.queue_limit() + self.slots) as usize;
        match work.filter(|_| !self.leaving) {
            Some(Work::Process(process)) if has_room && process.slots.max(1) <= self.slots => {
                let attempt = RunningCommand { job_id, index, attempt, slots: process.slots.max(1) };
                self.queue.push_back(Command { id, attempt, timeout, process });
            }
            Some(Work::Delivery(request)) if self.calls.len() < MAX_CALLS as usize => {
                self.calls.insert(id);
                return Some(Delivery { id, timeout, request });
            }
            _ => {
                self.news.returned.push(id);
                self.report_by(now);
            }
        }
        None
    }

    /// Whether the first in the queue fits. It also waits for a disowned run of the same attempt, whose output file it
    /// will replace.
    pub(crate) fn can_start(&self) -> bool {
        self.queue.front().is_some_and(|next| {
            next.attempt.slots <= self.slots - self.used_slots && !self.running.values().any(|run| *run == next.attempt)
        })
    }

    pub(crate) fn start_next(&mut self, now: Instant) -> Option<Command> {
        let command = self.can_start().then(|| self.queue.pop_front())??;
        self.used_slots += command.attempt.slots;
        self.running.insert(command.id, command.attempt.clone());
        self.news.started.push(command.id);
        self.report_by(now + LINGER);
        Some(command)
    }

    /// Keeps a result. A command's slots are free from now, so its processes must be gone.
    pub(crate) fn finish(&mut self, result: AssignmentResult, now: Instant) {
        let id = result.assignment_id;
        let was_call = self.calls.remove(&id);
        self.used_slots -= self.running.remove(&id).map_or(0, |run| run.slots);
        self.stopping.remove(&id);
        self.results.insert(id, result);
        self.news.results.push_back(id);
        self.report_by(if was_call || self.queue.len() <= self.slots as usize { now } else { now + LINGER });
    }

    pub(crate) fn acknowledge(&mut self, ids: &[u64]) {
        ids.iter().for_each(|id| _ = self.results.remove(id));
    }

    /// Returns those that have not started.
    pub(crate) fn revoke(&mut self, ids: &[u64], now: Instant) {
        if !ids.is_empty() {
            let ids = BTreeSet::from_iter(ids);
            self.return_queued(|id| ids.contains(&id), now);
        }
    }

    /// Returns those that have not started, and notes that the others are cancelled.
    pub(crate) fn stop(&mut self, ids: &[u64], now: Instant) {
        self.revoke(ids, now);
        for id in ids.iter().filter(|id| self.running.contains_key(id) || self.calls.contains(id)) {
            self.stopping.insert(*id, Interruption::Cancelled);
        }
    }

    /// Takes no more work, returns the queue, and notes that what runs is lost if it has to be stopped.
    pub(crate) fn leave(&mut self, now: Instant) {
        self.leaving = true;
        self.return_queued(|_| true, now);
        for id in self.running.keys().chain(&self.calls) {
            self.stopping.entry(*id).or_insert(Interruption::Lost);
        }
        self.report_by(now);
    }

    pub(crate) fn stop_reason(&self, id: u64) -> Option<Interruption> {
        self.stopping.get(&id).copied()
    }

    /// When [`Self::report`] should next be sent.
    pub(crate) fn report_due(&self) -> Option<Instant> {
        self.news.due
    }

    /// Takes the news, or as much as fits a message.
    pub(crate) fn report(&mut self) -> AttachRequest {
        let (mut results, mut bytes) = (Vec::new(), 0);
        while bytes < REPORT_BYTES
            && let Some(id) = self.news.results.pop_front()
        {
            results.extend(self.results.get(&id).inspect(|result| bytes += result.encoded_len()).cloned());
        }
        self.news.due.take_if(|_| self.news.results.is_empty());
        let mut started = take(&mut self.news.started);
        started.retain(|id| self.running.contains_key(id));
        let returned = take(&mut self.news.returned);
        AttachRequest { started, results, returned, leaving: self.leaving, ..AttachRequest::default() }
    }

    pub(crate) fn held(&self) -> Vec<u64> {
        let others = self.running.keys().chain(&self.calls).chain(self.results.keys());
        self.queue.iter().map(|command| &command.id).chain(others).copied().collect()
    }

    /// Whether it is a command that has started and not finished.
    pub(crate) fn is_running(&self, id: u64) -> bool {
        self.running.contains_key(&id)
    }

    pub(crate) fn is_working(&self) -> bool {
        !self.running.is_empty() || !self.calls.is_empty()
    }

    /// Whether the manager has all that we have to say, and has acknowledged the results.
    pub(crate) fn is_settled(&self) -> bool {
        !self.is_working() && self.queue.is_empty() && self.results.is_empty() && self.news.due.is_none()
    }

    pub(crate) fn slots(&self) -> GetSlotsResponse {
        let running = self.running.values().cloned().collect();
        let (queued, delivering_calls) = (self.queue.len() as u32, self.calls.len() as u32);
        GetSlotsResponse { slots: self.slots, used_slots: self.used_slots, running, queued, delivering_calls }
    }

    fn queue_limit(&self) -> u32 {
        self.slots * QUEUE_PER_SLOT
    }

    fn return_queued(&mut self, chosen: impl Fn(u64) -> bool, now: Instant) {
        self.news.returned.extend(self.queue.iter().map(|command| command.id).filter(|id| chosen(*id)));
        self.queue.retain(|command| !chosen(command.id));
        if !self.news.returned.is_empty() {
            self.report_by(now);
        }
    }

    fn report_by(&mut self, at: Instant) {
        self.news.due = Some(self.news.due.map_or(at, |due| due.min(at)));
    }
}
