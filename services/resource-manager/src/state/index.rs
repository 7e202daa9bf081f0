//! The parked calls, and everything that can be worked out from them and the jobs, kept up to date as they change.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tidegate_proto::internal::scheduler::v1::OpenAttempt;

use super::TaskId;
use super::counts::Counts;
use super::job::Job;
use super::key::Keys;
use super::line::{Line, QueueKey};
use super::order::OrderKeys;
use super::parked::Parked;
use super::pending::Amount;
use super::ready::Rank;
use crate::time::SECOND;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Index {
    /// The time up to which delayed tasks have been made ready.
    pub(crate) at: u64,
    pub(crate) ids: HashMap<String, u64>,
    pub(crate) keys: Keys,
    pub(crate) lines: BTreeMap<Arc<QueueKey>, Line>,
    /// The tasks that wait for a time, parked or not.
    pub(crate) delayed: BTreeSet<(u64, TaskId)>,
    pub(crate) order_keys: OrderKeys,
    pub(crate) routes: BTreeMap<u64, RouteLoad>,
    /// The jobs that have ended, and wait to go to the archive.
    pub(crate) ended: BTreeSet<u64>,
    /// The jobs that wait for others, by the id of each of those.
    pub(crate) followers: BTreeMap<String, BTreeSet<u64>>,
    /// Each schedule's jobs that have not ended.
    pub(crate) scheduled: BTreeMap<String, BTreeSet<u64>>,
    pub(crate) loads: BTreeMap<String, Load>,
    pub(crate) counts: Counts,
    pub(crate) memory: Memory,
    pub(crate) parked: Parked,
}

/// The pending calls of one route.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct RouteLoad {
    pub(crate) pending: Amount,
    pub(crate) parked_bytes: u64,
    pub(crate) assigned: u32,
    /// The same by group.
    pub(crate) groups: BTreeMap<u64, u32>,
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
        job.indices().for_each(|index| self.set_task(job, index, true));
        self.set_follower(job, true);
        file(&mut self.scheduled, &job.header.schedule, job.number(), true);
        self.add_ending(job);
    }

    pub(super) fn remove_job(&mut self, job: &Job) {
        self.ids.remove(&job.header.job_id);
        if let Some(key) = job.key() {
            self.keys.remove(&key);
        }
        *self.memory.of_kind(job) -= job.bytes;
        job.indices().for_each(|index| self.set_task(job, index, false));
        self.set_follower(job, false);
        file(&mut self.scheduled, &job.header.schedule, job.number(), false);
        if self.ended.remove(&job.number()) && job.is_durable_call() {
            self.memory.ended_calls -= job.bytes;
        }
    }

    pub(super) fn add_ending(&mut self, job: &Job) {
        if job.header.ended.is_none() {
            return;
        }
        self.set_follower(job, false);
        file(&mut self.scheduled, &job.header.schedule, job.number(), false);
        if self.ended.insert(job.number()) && job.is_durable_call() {
            self.memory.ended_calls += job.bytes;
        }
    }

    pub(super) fn set_follower(&mut self, job: &Job, is_there: bool) {
        for awaited in job.header.after.iter().filter(|_| job.is_behind_others()) {
            file(&mut self.followers, awaited, job.number(), is_there);
        }
    }

    /// The back ends that have pending calls.
    pub(crate) fn call_lines(&self) -> impl Iterator<Item = (&String, &Line)> {
        self.lines.range(QueueKey::of_calls("")..).filter_map(|(queue_key, line)| match &**queue_key {
            QueueKey::Calls { backend } => Some((backend, line)),
            QueueKey::Commands { .. } => None,
        })
    }

    /// Adds a task as it now stands, or removes it as it was added.
    pub(super) fn set_task(&mut self, job: &Job, index: u32, is_there: bool) {
        let (task, group) = (job.task(index), job.group(index));
        if is_there {
            self.counts.add(task.state)
        } else {
            self.counts.remove(task.state)
        }
        if task.has_ended() {
            return;
        }
        if group.call().is_some() {
            return self.set_call(job, index, is_there);
        }
        let line = self.lines.entry(group.queue_key.clone()).or_default();
        super::count(&mut line.unfinished, 1, is_there);
        let ready_at = job.starts_at(group).max(task.ready_at);
        match (task.assigned, group.node.unmet) {
            (true, _) => super::count(&mut line.assigned, 1, is_there),
            (_, 0) if ready_at > self.at => super::set(&mut self.delayed, (ready_at, (job.number(), index)), is_there),
            (_, 0) if is_there => line.ready.insert(rank(job, index)),
            (_, 0) => _ = line.ready.remove(rank(job, index)),
            _ => {}
        }
        if line.unfinished == 0 {
            self.lines.remove(&group.queue_key);
        }
    }

    pub(super) fn advance(&mut self, at: u64, jobs: &BTreeMap<u64, Box<Job>>) {
        if at / SECOND > self.at / SECOND {
            self.lines.values_mut().for_each(|line| line.pending.advance(at));
            self.order_keys.drop_old_fences(at);
        }
        self.at = self.at.max(at);
        while let Some(&(ready_at, (number, index))) = self.delayed.first()
            && ready_at <= self.at
        {
            self.delayed.pop_first();
            match jobs.get(&number) {
                Some(job) if job.group(index).call().is_some() => self.wake_call(job, index),
                Some(job) => {
                    self.lines.entry(job.group(index).queue_key.clone()).or_default().ready.insert(rank(job, index));
                }
                None => self.wake_parked(number),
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

/// Keeps no empty name, and no empty set.
fn file(jobs: &mut BTreeMap<String, BTreeSet<u64>>, name: &str, number: u64, is_there: bool) {
    if !name.is_empty() {
        let numbers = jobs.entry(name.to_owned()).or_default();
        super::set(numbers, number, is_there);
        if numbers.is_empty() {
            jobs.remove(name);
        }
    }
}

fn rank(job: &Job, index: u32) -> Rank {
    Rank { priority: Reverse(job.header.priority), job: job.number(), index }
}
