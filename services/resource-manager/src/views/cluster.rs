//! Executors, queues and backlogs.

use std::collections::BTreeMap;

use tidegate_proto::calls::v1::Pause;
use tidegate_proto::internal::scheduler::v1::PauseRecord;
use tidegate_proto::resource_manager::v1::{CallBacklog, Executor, ExecutorState, GetClusterResponse, Queue};
use tidegate_proto::task_executor::v1::Capacity;
use tidegate_proto::tasks::v1::TaskState;
use tidegate_rpc::Refusal;

use super::View;
use super::jobs::task_counts;
use crate::state::line::{Line, QueueKey};
use crate::time::{SECOND, duration};

impl View<'_> {
    pub(crate) fn executor(self, id: &str) -> Result<Executor, Refusal> {
        let scheduler = self.0;
        let (record, load) = (scheduler.state.executor(id)?, scheduler.state.load(id));
        let state = match scheduler.sessions.get(id) {
            _ if record.blocked => ExecutorState::Blocked,
            None if record.lost_at != 0 => ExecutorState::Lost,
            None => ExecutorState::Disconnected,
            Some(session) if !session.leaving && !record.draining => ExecutorState::Active,
            Some(_) if load.assignments.is_empty() => ExecutorState::Drained,
            Some(_) => ExecutorState::Draining,
        };
        let slots = record.info.as_ref().and_then(|info| info.capacity.as_ref()).map_or(0, |capacity| capacity.slots);
        Ok(Executor {
            info: record.info.clone(),
            state: state.into(),
            used: Some(Capacity {
                slots: load.slots.min(slots),
                calls: load.calls,
                cpu_millis: load.cpu_millis,
                memory_bytes: load.memory_bytes,
                resources: load.units.iter().map(|(name, units)| (name.clone(), units.len() as u32)).collect(),
            }),
            queued: load.slots.saturating_sub(slots),
            silence: scheduler.liveness.last_heard(id).map(|heard| duration(scheduler.now.at.saturating_sub(heard))),
        })
    }

    pub(crate) fn executors(self) -> Result<Vec<Executor>, Refusal> {
        self.0.state.executors.keys().map(|id| self.executor(id)).collect()
    }

    pub(crate) fn queue(self, name: &str) -> Queue {
        let mut view = self.idle_queue(name);
        for (queue_key, line) in &self.0.state.index.lines {
            if matches!(&**queue_key, QueueKey::Commands { queue, .. } if queue == name) {
                count(&mut view, line);
            }
        }
        view
    }

    /// Leaves the cluster's name and the manager's address to the caller.
    pub(crate) fn cluster(self) -> GetClusterResponse {
        let (scheduler, state) = (self.0, &self.0.state);
        let (totals, quotas) = (scheduler.disk.totals().cloned().unwrap_or_default(), scheduler.quotas());
        let parked = (0..TaskState::Waiting as usize).map(|_| 0).chain([state.index.parked.len()]);
        let jobs = state.jobs.len() as u64 + state.index.parked.len() + totals.jobs + totals.calls;
        let mut cluster = GetClusterResponse {
            epoch: scheduler.epoch,
            executors: scheduler.sessions.len() as u32,
            jobs: jobs.try_into().unwrap_or(u32::MAX),
            tasks: Some(task_counts(&state.index.counts.plus(parked).plus(totals.tasks))),
            job_memory_bytes: state.index.memory.jobs,
            job_memory_limit_bytes: scheduler.settings.job_memory,
            problems: self.problems(&quotas).into_values().collect(),
            quotas: quotas.into_iter().map(|(_, quota)| quota).collect(),
            pauses: self.pauses(),
            failed_calls: totals.failed_calls.into_iter().map(|(backend, count)| (backend, count as u32)).collect(),
            jobs_needing_attention: totals.jobs_needing_attention.try_into().unwrap_or(u32::MAX),
            schedules: Some(self.schedule_totals()),
            refusing: self.is_refusing(),
            lost_records: totals.lost_records.try_into().unwrap_or(u32::MAX),
            ..Default::default()
        };
        for (id, session) in &scheduler.sessions {
            let slots = session.slots();
            cluster.slots = cluster.slots.saturating_add(slots);
            cluster.used_slots = cluster.used_slots.saturating_add(state.load(id).slots.min(slots));
        }
        let mut queues: BTreeMap<_, _> = state.queues.keys().map(|name| (name, self.idle_queue(name))).collect();
        for (queue_key, line) in &state.index.lines {
            match &**queue_key {
                QueueKey::Commands { queue, .. } => count(queues.entry(queue).or_insert(self.idle_queue(queue)), line),
                QueueKey::Calls { backend } => cluster.backlogs.push(CallBacklog {
                    backend: backend.clone(),
                    pending: line.unfinished,
                    pending_bytes: line.pending.all.bytes,
                    delivering: line.assigned,
                    oldest_due: Some(duration(self.oldest_due(line))),
                }),
            }
        }
        GetClusterResponse { queues: queues.into_values().collect(), ..cluster }
    }

    pub(crate) fn pauses(self) -> Vec<Pause> {
        let view = |PauseRecord { backend, method, start }| Pause {
            backend,
            method,
            start_time: start.and_then(|it| it.time),
        };
        self.0.state.pauses.records().cloned().map(view).collect()
    }

    /// To the second.
    fn oldest_due(self, line: &Line) -> u64 {
        let running = line.lanes.iter().filter(|(key, _)| self.0.state.pauses.holding(key).is_none());
        let oldest = running.filter_map(|(_, lane)| lane.due.first()).min();
        oldest.map_or(0, |at| self.0.now.at.saturating_sub(at) / SECOND * SECOND)
    }

    fn idle_queue(self, name: &str) -> Queue {
        let (weight, concurrency) = self.0.state.queues.get(name).map_or((1, 0), |it| (it.weight, it.concurrency));
        Queue { name: name.to_owned(), weight: weight.max(1), concurrency, waiting: 0, assigned: 0 }
    }
}

fn count(queue: &mut Queue, line: &Line) {
    queue.waiting += line.unfinished - line.assigned;
    queue.assigned += line.assigned;
}
