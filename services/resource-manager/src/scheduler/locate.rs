//! Weighs what the archive has of a job against the state, which is newer.

use std::sync::Arc;

use tidegate_proto::internal::archive::v1::Removal;
use tidegate_proto::internal::scheduler::v1::Removals;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use crate::archive::stored::{Stored, Unreadable};
use crate::errors::job_unknown;
use crate::state::job::Job;

/// Where a job is.
#[derive(Clone, Debug)]
pub(crate) enum Located {
    InMemory(u64),
    /// It has ended, or is parked.
    InArchive(Arc<Job>),
}

impl Scheduler {
    /// `stored` is what the archive has under the id.
    pub(crate) fn locate(&self, job_id: &str, stored: &[Stored]) -> Result<Located, Refusal> {
        match self.state.job(job_id) {
            Some(job) => Ok(Located::InMemory(job.number())),
            None => self.among(stored, |job| job.header.job_id == job_id)?.ok_or_else(|| job_unknown(job_id)),
        }
    }

    /// The id of the one job whose id begins with `prefix`. `stored` is what the archive has under that.
    pub(crate) fn complete_id(&self, prefix: &str, stored: &[Stored]) -> Result<String, Refusal> {
        let archived = stored.iter().filter(|it| self.is_in_archive(it.number)).filter_map(|it| it.job.as_ref().ok());
        let ids = self.state.index.ids.keys().chain(archived.map(|job| &job.header.job_id));
        match ids.filter(|id| id.starts_with(prefix)).take(2).collect::<Vec<_>>()[..] {
            [] => Err(job_unknown(prefix)),
            [id] => Ok(id.clone()),
            _ => Err(Reason::JobAmbiguous.refusal(format!("several jobs' ids begin with {prefix}; give more digits"))),
        }
    }

    pub(crate) fn job<'a>(&'a self, located: &'a Located) -> &'a Job {
        match located {
            Located::InMemory(number) => &self.state.jobs[number],
            Located::InArchive(job) => job,
        }
    }

    /// Whether the archive's copy of a job is the one that counts.
    pub(crate) fn is_in_archive(&self, number: u64) -> bool {
        !self.state.jobs.contains_key(&number) && !self.state.discarded.contains_key(&number)
    }

    pub(crate) fn is_parked(&self, job: &Job) -> bool {
        self.state.parked(job.number()).is_some()
    }

    /// The stored job that is `wanted`. One that cannot be read may be it, and so is the error.
    pub(super) fn among(&self, stored: &[Stored], wanted: impl Fn(&Job) -> bool) -> Result<Option<Located>, Refusal> {
        let mut unreadable = None;
        for Stored { job, .. } in stored.iter().filter(|stored| self.is_in_archive(stored.number)) {
            match job {
                Ok(job) if !wanted(job) => {}
                Ok(job) if job.has_ended() || self.is_parked(job) => return Ok(Some(Located::InArchive(job.clone()))),
                // `journal repair` has dropped its place in line.
                Ok(_) => unreadable = Some(Unreadable::lost().refusal()),
                Err(fault) => unreadable = Some(fault.refusal()),
            }
        }
        unreadable.map_or(Ok(None), Err)
    }

    /// Brings a job into memory, so that it can be changed, and gives its number.
    pub(super) fn revive(&mut self, located: &Located) -> u64 {
        let number = self.job(located).number();
        if let Located::InArchive(job) = located {
            self.record(Kind::Job(job.image()));
            // Left there, it would count among the ended jobs.
            if job.has_ended() {
                self.record(Kind::Discarded(Removals { removals: vec![Removal { number, erase: false }] }));
            }
        }
        number
    }
}
