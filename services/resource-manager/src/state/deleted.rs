//! The jobs that were deleted lately, so that an executor that was away removes their output when it returns.

use std::collections::BTreeSet;

use tidegate_proto::internal::scheduler::v1::DeletedJob;

use crate::time::DAY;

/// Their ids all fit in one message to an executor.
const MAX_JOBS: usize = 100_000;
/// By then an executor with the default `--output-retention` has removed the output itself.
const KEPT: u64 = 7 * DAY;

/// Oldest first.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct DeletedJobs(BTreeSet<(u64, String)>);

impl DeletedJobs {
    pub(crate) fn len(&self) -> u64 {
        self.0.len() as u64
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = DeletedJob> {
        self.0.iter().map(|(at, job_id)| DeletedJob { job_id: job_id.clone(), at: *at })
    }

    pub(super) fn add(&mut self, DeletedJob { job_id, at }: DeletedJob) {
        self.0.insert((at, job_id));
        while self.0.len() > MAX_JOBS || self.0.first().is_some_and(|(oldest, _)| oldest + KEPT < at) {
            self.0.pop_first();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_are_forgotten_by_number_and_by_age() {
        let mut deleted = DeletedJobs::default();
        let job = |at: u64| DeletedJob { job_id: at.to_string(), at };
        let last = MAX_JOBS as u64;
        (0..=last).for_each(|at| deleted.add(job(at)));
        assert!(deleted.records().eq((1..=last).map(job)));
        deleted.add(job(last + KEPT));
        assert!(deleted.records().eq([last, last + KEPT].map(job)));
    }
}
