//! Forgets ended work before its time.

use tidegate_proto::internal::archive::v1::Removal;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{DeletedJob, JobNumbers, Removals};
use tidegate_rpc::{Reason, Refusal};
use tonic::Code;

use super::Scheduler;
use crate::archive::stored::Stored;

/// Bulk deletion waits while the archive has this many jobs to remove.
const MAX_DISCARDED: usize = 20_000;

impl Scheduler {
    /// `stored` is what the archive has under the id. A job that cannot be read can still be deleted.
    pub(crate) fn delete(&mut self, job_id: &str, stored: &[Stored]) -> Result<(), Refusal> {
        let (number, may_have_output) = match self.locate(job_id, stored) {
            Ok(located) if self.job(&located).has_ended() => {
                (self.job(&located).number(), !self.job(&located).is_durable_call())
            }
            Ok(_) => {
                let message = format!("job {job_id} has not ended; wait for it or cancel it, then delete it");
                return Err(Reason::JobUnfinished.refusal(message));
            }
            Err(damage) if damage.code() == Code::DataLoss => {
                let number = stored.iter().map(|stored| stored.number).find(|number| self.is_in_archive(*number));
                (number.ok_or(damage)?, true)
            }
            Err(unknown) => return Err(unknown),
        };
        self.discard(vec![number]);
        if may_have_output {
            self.delete_output(job_id);
        }
        Ok(())
    }

    /// An executor that is away learns of it when it registers again.
    fn delete_output(&mut self, job_id: &str) {
        self.record(Kind::Deleted(DeletedJob { job_id: job_id.to_owned(), at: self.now.at }));
        for session in self.sessions.values().filter(|session| session.slots() > 0) {
            self.batch.orders.entry(session.id).or_default().deleted_jobs.push(job_id.to_owned());
        }
    }

    /// Each of them must have ended.
    pub(crate) fn discard(&mut self, numbers: Vec<u64>) {
        if !numbers.is_empty() {
            let removals = numbers.iter().map(|number| Removal { number: *number, erase: true }).collect();
            self.record(Kind::Released(JobNumbers { numbers }));
            self.record(Kind::Discarded(Removals { removals }));
            self.snapshots.note_erased();
        }
    }

    pub(crate) fn can_discard_more(&self) -> bool {
        self.state.discarded.len() < MAX_DISCARDED
    }
}
