//! Everything that can be worked out from the jobs, kept up to date as they change.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tidegate_proto::internal::scheduler::v1::OpenAttempt;
use tidegate_proto::tasks::v1::JobState;

use super::TaskId;
use super::job::{Counts, Job};
use super::key::Keys;
use super::lane::{Lane, Line};
use super::ready::Rank;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Index {
    /// The time up to which delayed tasks have been made ready.
    pub(crate) at: u64,
    pub(crate) ids: HashMap<String, u64>,
    pub(crate) keys: Keys,
    pub(crate) lanes: BTreeMap<Arc<Lane>, Line>,
    pub(crate) delayed: BTreeSet<(u64, TaskId)>,
    /// Ended jobs, by the end of their retention.
    pub(crate) retained: BTreeSet<(u64, u64)>,
    /// Those that may be forgotten early, by when they ended.
    pub(crate) evictable: BTreeSet<(u64, u64)>,
    pub(crate) loads: BTreeMap<String, Load>,
    pub(crate) counts: Counts,
    pub(crate) bytes: u64,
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
        self.bytes += job.bytes;
        job.indices().for_each(|index| self.add_task(job, index));
        self.add_ending(job);
    }

    pub(super) fn remove_job(&mut self, job: &Job) {
        self.ids.remove(&job.header.job_id);
        if let Some(key) = job.key() {
            self.keys.remove(&key);
        }
        self.bytes -= job.bytes;
        job.indices().for_each(|index| self.remove_task(job, index));
        if let Some(ended) = job.header.ended {
            self.retained.remove(&(ended.at + job.header.retention_millis, job.number()));
            self.evictable.remove(&(ended.at, job.number()));
        }
    }

    pub(super) fn add_ending(&mut self, job: &Job) {
        let Some(ended) = job.header.ended else { return };
        self.retained.insert((ended.at + job.header.retention_millis, job.number()));
        // Without its key a job could run twice, and a failed one could not be retried.
        if job.header.key.is_empty() && job.state() != JobState::Failed {
            self.evictable.insert((ended.at, job.number()));
        }
    }

    pub(super) fn add_task(&mut self, job: &Job, index: u32) {
        let task = job.task(index);
        self.counts.add(task.state);
        if task.has_ended() {
            return;
        }
        let (group, id) = (job.group(index), (job.number(), index));
        let line = self.lanes.entry(group.lane.clone()).or_default();
        line.unfinished += 1;
        line.call_bytes += group.call_bytes;
        if task.assigned {
            line.assigned += 1;
            return;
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
        let Some(line) = self.lanes.get_mut(&group.lane) else { return };
        line.unfinished -= 1;
        line.call_bytes -= group.call_bytes;
        line.assigned -= u32::from(task.assigned);
        if !task.assigned && !line.queue_for(&group.setbacks).remove(rank(job, index)) {
            self.delayed.remove(&(job.starts_at(group).max(task.ready_at), id));
            line.stalled.remove(&(group.setbacks.last_at, id));
        }
        line.expiring.remove(&(job.due_at(group), id));
        if line.unfinished == 0 {
            self.lanes.remove(&group.lane);
        }
    }

    pub(super) fn advance(&mut self, at: u64, jobs: &BTreeMap<u64, Box<Job>>) {
        self.at = self.at.max(at);
        while let Some(&(ready_at, (number, index))) = self.delayed.first()
            && ready_at <= self.at
        {
            self.delayed.pop_first();
            let job = &jobs[&number];
            let group = job.group(index);
            if let Some(line) = self.lanes.get_mut(&group.lane) {
                line.stalled.remove(&(group.setbacks.last_at, (number, index)));
                line.queue_for(&group.setbacks).insert(rank(job, index));
            }
        }
    }

    pub(super) fn add_attempt(&mut self, job: &Job, attempt: &OpenAttempt) {
        let load = self.loads.entry(attempt.executor_id.clone()).or_default();
        load.assignments.insert(attempt.assignment_id, (attempt.job, attempt.index));
        match &*job.group(attempt.index).lane {
            Lane::Calls { .. } => load.calls += 1,
            Lane::Commands { needs, .. } => {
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
        match &*job.group(attempt.index).lane {
            Lane::Calls { .. } => load.calls -= 1,
            Lane::Commands { needs, .. } => {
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

fn rank(job: &Job, index: u32) -> Rank {
    let group = job.group(index);
    let since = if group.call().is_some() { job.due_at(group).max(job.task(index).ready_at) } else { 0 };
    Rank { priority: Reverse(job.header.priority), since, job: job.number(), index }
}
