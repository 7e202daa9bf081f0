//! The parked calls, and everything that can be worked out from them and the jobs, kept up to date as they change.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tidegate_proto::internal::scheduler::v1::{OpenAttempt, ParkedCall};

use super::TaskId;
use super::backlog::turn_of;
use super::job::{Counts, Group, Job};
use super::key::Keys;
use super::line::{Line, QueueKey};
use super::pending::Charge;
use super::ready::Rank;
use crate::time::SECOND;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Index {
    /// The time up to which delayed tasks have been made ready.
    pub(crate) at: u64,
    pub(crate) ids: HashMap<String, u64>,
    pub(crate) keys: Keys,
    pub(crate) lines: BTreeMap<Arc<QueueKey>, Line>,
    pub(crate) delayed: BTreeSet<(u64, TaskId)>,
    /// The jobs that have ended, and wait to go to the archive.
    pub(crate) ended: BTreeSet<u64>,
    pub(crate) loads: BTreeMap<String, Load>,
    pub(crate) counts: Counts,
    pub(crate) memory: Memory,
    /// How many calls are parked.
    pub(crate) parked: u64,
}

/// What the jobs in memory are reckoned to take.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Memory {
    pub(crate) jobs: u64,
    pub(crate) durable_calls: u64,
    /// The part of `durable_calls` that has ended.
    pub(crate) ended_calls: u64,
}

impl Memory {
    pub(crate) fn total(&self) -> u64 {
        self.jobs + self.durable_calls
    }

    pub(super) fn of_kind(&mut self, job: &Job) -> &mut u64 {
        if job.is_durable_call() { &mut self.durable_calls } else { &mut self.jobs }
    }
}

/// What one executor has been given.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Load {
    pub(crate) assignments: BTreeMap<u64, TaskId>,
    /// Queued commands included, so it can exceed the executor's slots.
    pub(crate) slots: u32,
    pub(crate) calls: u32,
    pub(crate) cpu_millis: u32,
    pub(crate) memory_bytes: u64,
    pub(crate) units: BTreeMap<String, BTreeSet<u32>>,
}

impl Load {
    pub(super) const fn none() -> Self {
        Self {
            assignments: BTreeMap::new(),
            slots: 0,
            calls: 0,
            cpu_millis: 0,
            memory_bytes: 0,
            units: BTreeMap::new(),
        }
    }
}

impl Index {
    pub(super) fn add_job(&mut self, job: &Job) {
        self.ids.insert(job.header.job_id.clone(), job.number());
        if let Some(key) = job.key() {
            self.keys.insert(key, job.number());
        }
        *self.memory.of_kind(job) += job.bytes;
        job.indices().for_each(|index| self.add_task(job, index));
        self.add_ending(job);
    }

    pub(super) fn remove_job(&mut self, job: &Job) {
        self.ids.remove(&job.header.job_id);
        if let Some(key) = job.key() {
            self.keys.remove(&key);
        }
        *self.memory.of_kind(job) -= job.bytes;
        job.indices().for_each(|index| self.remove_task(job, index));
        if self.ended.remove(&job.number()) && job.is_durable_call() {
            self.memory.ended_calls -= job.bytes;
        }
    }

    pub(super) fn add_ending(&mut self, job: &Job) {
        if job.header.ended.is_some() && self.ended.insert(job.number()) && job.is_durable_call() {
            self.memory.ended_calls += job.bytes;
        }
    }

    /// The back ends that have pending calls.
    pub(crate) fn call_lines(&self) -> impl Iterator<Item = (&String, &Line)> {
        self.lines.range(QueueKey::of_calls("")..).filter_map(|(queue_key, line)| match &**queue_key {
            QueueKey::Calls { backend } => Some((backend, line)),
            QueueKey::Commands { .. } => None,
        })
    }

    /// It must not be parked already.
    pub(super) fn park(&mut self, queue_key: &Arc<QueueKey>, call: ParkedCall) {
        let line = self.lines.entry(queue_key.clone()).or_default();
        line.unfinished += 1;
        line.pending.add(charge_of_parked(&call), self.at);
        line.parked.insert(call);
        self.parked += 1;
    }

    pub(super) fn unpark(&mut self, queue_key: &QueueKey, number: u64) {
        let Some(line) = self.lines.get_mut(queue_key) else { return };
        let Some(call) = line.parked.remove(number) else { return };
        line.unfinished -= 1;
        line.pending.remove(charge_of_parked(&call), self.at);
        self.parked -= 1;
        if line.unfinished == 0 {
            self.lines.remove(queue_key);
        }
    }

    pub(super) fn add_task(&mut self, job: &Job, index: u32) {
        let task = job.task(index);
        self.counts.add(task.state);
        if task.has_ended() {
            return;
        }
        let (group, id) = (job.group(index), (job.number(), index));
        let line = self.lines.entry(group.queue_key.clone()).or_default();
        line.unfinished += 1;
        if group.call().is_some() {
            line.pending.add(charge_of(job, group), self.at);
        }
        if task.assigned {
            line.assigned += 1;
            line.assigned_bytes += group.call_bytes;
            return;
        }
        if job.is_durable_call() {
            let call = job.as_parked();
            line.parkable[call.queue() as usize].insert(turn_of(&call), call.bytes);
        }
        if group.call().is_some() && group.unmet == 0 {
            line.expiring.insert((job.due_at(group), id));
        }
        let ready_at = job.starts_at(group).max(task.ready_at);
        if group.unmet == 0 && ready_at > self.at {
            self.delayed.insert((ready_at, id));
            if group.setbacks.stalled {
                line.stalled.insert((group.setbacks.last_at, id));
            }
        } else if group.unmet == 0 {
            line.queue_for(&group.setbacks).insert(rank(job, index));
        }
    }

    pub(super) fn remove_task(&mut self, job: &Job, index: u32) {
        let task = job.task(index);
        self.counts.remove(task.state);
        if task.has_ended() {
            return;
        }
        let (group, id) = (job.group(index), (job.number(), index));
        let Some(line) = self.lines.get_mut(&group.queue_key) else { return };
        line.unfinished -= 1;
        if group.call().is_some() {
            line.pending.remove(charge_of(job, group), self.at);
        }
        if task.assigned {
            line.assigned -= 1;
            line.assigned_bytes -= group.call_bytes;
        } else {
            if !line.queue_for(&group.setbacks).remove(rank(job, index)) {
                self.delayed.remove(&(job.starts_at(group).max(task.ready_at), id));
                line.stalled.remove(&(group.setbacks.last_at, id));
            }
            line.expiring.remove(&(job.due_at(group), id));
            if job.is_durable_call() {
                let call = job.as_parked();
                line.parkable[call.queue() as usize].remove(&turn_of(&call));
            }
        }
        if line.unfinished == 0 {
            self.lines.remove(&group.queue_key);
        }
    }

    pub(super) fn advance(&mut self, at: u64, jobs: &BTreeMap<u64, Box<Job>>) {
        if at / SECOND > self.at / SECOND {
            self.lines.values_mut().for_each(|line| line.pending.advance(at));
        }
        self.at = self.at.max(at);
        while let Some(&(ready_at, (number, index))) = self.delayed.first()
            && ready_at <= self.at
        {
            self.delayed.pop_first();
            let job = &jobs[&number];
            let group = job.group(index);
            if let Some(line) = self.lines.get_mut(&group.queue_key) {
                line.stalled.remove(&(group.setbacks.last_at, (number, index)));
                line.queue_for(&group.setbacks).insert(rank(job, index));
            }
        }
    }

    pub(super) fn add_attempt(&mut self, job: &Job, attempt: &OpenAttempt) {
        let load = self.loads.entry(attempt.executor_id.clone()).or_default();
        load.assignments.insert(attempt.assignment_id, (attempt.job, attempt.index));
        match &*job.group(attempt.index).queue_key {
            QueueKey::Calls { .. } => load.calls += 1,
            QueueKey::Commands { needs, .. } => {
                load.slots += needs.slots;
                load.cpu_millis += needs.cpu_millis;
                load.memory_bytes += needs.memory_bytes;
            }
        }
        for grant in &attempt.grants {
            load.units.entry(grant.resource.clone()).or_default().extend(&grant.indices);
        }
    }

    pub(super) fn remove_attempt(&mut self, job: &Job, attempt: &OpenAttempt) {
        let Some(load) = self.loads.get_mut(&attempt.executor_id) else { return };
        load.assignments.remove(&attempt.assignment_id);
        match &*job.group(attempt.index).queue_key {
            QueueKey::Calls { .. } => load.calls -= 1,
            QueueKey::Commands { needs, .. } => {
                load.slots -= needs.slots;
                load.cpu_millis -= needs.cpu_millis;
                load.memory_bytes -= needs.memory_bytes;
            }
        }
        for grant in &attempt.grants {
            if let Some(units) = load.units.get_mut(&grant.resource) {
                grant.indices.iter().for_each(|unit| _ = units.remove(unit));
            }
        }
        load.units.retain(|_, units| !units.is_empty());
        if load.assignments.is_empty() {
            self.loads.remove(&attempt.executor_id);
        }
    }
}

fn charge_of(job: &Job, call: &Group) -> Charge {
    Charge { bytes: call.call_bytes, anonymous: job.header.caller.is_empty(), due_at: job.starts_at(call) }
}

fn charge_of_parked(call: &ParkedCall) -> Charge {
    Charge { bytes: call.bytes.into(), anonymous: call.anonymous, due_at: call.due_at }
}

fn rank(job: &Job, index: u32) -> Rank {
    let group = job.group(index);
    let since = if group.call().is_some() { job.due_at(group).max(job.task(index).ready_at) } else { 0 };
    Rank { priority: Reverse(job.header.priority), since, job: job.number(), index }
}
