//! What operators ask of jobs, executors and queues.

use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{ExecutorRecord, QueueSettings};
use tidegate_proto::tasks::v1::JobState;
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use super::locate::Located;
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
        for attempt in self.state.open_attempts(number).cloned().collect::<Vec<_>>() {
            self.stop(&attempt.executor_id, [attempt.assignment_id]);
        }
        Ok(Located::InMemory(number))
    }

    pub(crate) fn retry(&mut self, located: Located) -> Result<Located, Refusal> {
        let job = self.job(&located);
        let (reason, problem) = match job.state() {
            JobState::Failed | JobState::Cancelled => {
                if let Located::InArchive(job) = &located {
                    self.check_room(job.is_durable_call(), job.bytes)?;
                }
                self.check_backlogs_for_retry(job)?;
                let number = self.revive(&located);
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
