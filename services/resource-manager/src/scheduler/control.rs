//! What operators ask of jobs, executors and queues.

use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{ExecutorRecord, QueueSettings, TaskEvent};
use tidegate_proto::tasks::v1::{JobState, TaskState};
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use super::locate::Located;
use crate::state::graph::Role;
use crate::state::job::Job;
use crate::submission::check_queue_name;

pub(super) const MAX_WEIGHT: u32 = 1000;
const MAX_QUEUES: usize = 4096;

impl Scheduler {
    /// Gives where the job is afterwards, as [`Self::retry`] does.
    pub(crate) fn cancel(&mut self, located: Located) -> Result<Located, Refusal> {
        let job = self.job(&located);
        if job.has_ended() || job.header.cancelled {
            return Ok(located);
        }
        let number = self.revive(&located);
        self.record(Kind::Cancelled(self.event(number)));
        self.stop_marked(number);
        Ok(Located::InMemory(number))
    }

    pub(crate) fn cancel_task(&mut self, located: Located, index: u32) -> Result<Located, Refusal> {
        let job = self.job(&located);
        job.check_index(index)?;
        let (task, node) = (job.task(index), &job.group(index).node);
        if task.has_ended() || task.stopping {
            return Ok(located);
        }
        if node.role == Role::Undo && node.unmet > 0 {
            return Err(bound(job, index, "is an undo whose turn has not come; it runs only if it is needed"));
        }
        let number = self.revive(&located);
        self.record(Kind::TaskCancelled(TaskEvent { job: number, index, moment: Some(self.now.moment()) }));
        self.stop_marked(number);
        Ok(Located::InMemory(number))
    }

    /// Tells the executors of a job's tasks that are to be stopped.
    pub(super) fn stop_marked(&mut self, number: u64) {
        let marked = self.state.open_attempts(number).filter(|it| self.state.jobs[&number].task(it.index).stopping);
        for attempt in marked.cloned().collect::<Vec<_>>() {
            self.stop(&attempt.executor_id, [attempt.assignment_id]);
        }
    }

    pub(crate) fn retry_task(&mut self, located: Located, index: u32) -> Result<Located, Refusal> {
        let job = self.job(&located);
        job.check_index(index)?;
        let is_at_work = |position: &usize| {
            let node = &job.groups[*position].node;
            node.unmet == 0 && node.tally.unfinished > 0
        };
        let obstacle = match job.task(index).state {
            _ if job.saga.is_some() => "is part of a job with an undo, which is retried as a whole",
            TaskState::Waiting | TaskState::Running => "has not ended; wait for it or cancel it, then retry",
            TaskState::Succeeded => "has succeeded, so it has nothing to retry",
            TaskState::Skipped => "was not needed, so it has nothing to retry",
            TaskState::DependencyFailed => {
                "did not run, since what it depends on did not succeed; retry that, or the job"
            }
            _ if !job.has_ended() && job.header.cancelled => {
                "is part of a job that is being cancelled; wait for its end"
            }
            _ if job.downstream(vec![job.group_position(index)]).iter().any(is_at_work) => {
                "is followed by a task that handles its end; wait for that one"
            }
            _ => {
                let number = self.bring_back(&located)?;
                self.record(Kind::TaskRetried(TaskEvent { job: number, index, moment: Some(self.now.moment()) }));
                return Ok(Located::InMemory(number));
            }
        };
        Err(bound(job, index, obstacle))
    }

    /// Has a job in memory for a retry, if there is room, and gives its number.
    fn bring_back(&mut self, located: &Located) -> Result<u64, Refusal> {
        if let Located::InArchive(job) = located {
            self.check_room(job.is_durable_call(), job.bytes)?;
        }
        self.check_backlogs_for_retry(self.job(located))?;
        Ok(self.revive(located))
    }

    pub(crate) fn retry(&mut self, located: Located) -> Result<Located, Refusal> {
        let job = self.job(&located);
        let (reason, problem) = match job.state() {
            JobState::Failed | JobState::Cancelled => {
                let number = self.bring_back(&located)?;
                self.record(Kind::Retried(self.event(number)));
                return Ok(Located::InMemory(number));
            }
            JobState::Succeeded => (Reason::JobSucceeded, "succeeded, so it has nothing to retry; submit it anew"),
            _ => (Reason::JobUnfinished, "has not ended; wait for it or cancel it, then retry"),
        };
        Err(reason.refusal(format!("job {} {problem}", job.header.job_id)))
    }

    pub(crate) fn drain(&mut self, executor_id: &str, grace: Option<u64>) -> Result<(), Refusal> {
        let stop_at = grace.map(|grace| self.now.at + grace);
        self.update_executor(executor_id, |record| (record.draining, record.stop_at) = (true, stop_at))?;
        self.revoke_queue(executor_id);
        Ok(())
    }

    pub(crate) fn block(&mut self, executor_id: &str) -> Result<(), Refusal> {
        self.update_executor(executor_id, |record| record.blocked = true)?;
        self.take_large_results_of(executor_id);
        let assignments = self.assignments_of(executor_id);
        self.lose_attempts(executor_id, &assignments, "was blocked");
        self.disown(executor_id, assignments);
        Ok(())
    }

    pub(crate) fn resume(&mut self, executor_id: &str) -> Result<(), Refusal> {
        self.update_executor(executor_id, |record| {
            (record.draining, record.stop_at, record.blocked) = (false, None, false);
        })
    }

    pub(crate) fn set_queue(&mut self, queue: QueueSettings) -> Result<(), Refusal> {
        check_queue_name(&queue.name)?;
        if queue.weight > MAX_WEIGHT {
            let message = format!("a queue's weight is from 1 to {MAX_WEIGHT}, not {}", queue.weight);
            return Err(Reason::QueueInvalid.refusal(message));
        }
        if self.state.queues.len() >= MAX_QUEUES && !self.state.queues.contains_key(&queue.name) {
            let message = format!("{MAX_QUEUES} queues have settings; set one back to weight 1 and no concurrency");
            return Err(Reason::TooManyQueues.refusal(message));
        }
        self.record(Kind::Queue(queue));
        Ok(())
    }

    pub(super) fn update_executor(
        &mut self,
        id: &str,
        change: impl FnOnce(&mut ExecutorRecord),
    ) -> Result<(), Refusal> {
        let mut record = self.state.executor(id)?.clone();
        change(&mut record);
        self.record(Kind::Executor(record));
        Ok(())
    }
}

fn bound(job: &Job, index: u32, obstacle: &str) -> Refusal {
    Reason::TaskBound.refusal(format!("task {index} of job {} {obstacle}", job.header.job_id))
}
