//! Which jobs come in.

use std::collections::BTreeSet;

use tidegate_proto::internal::scheduler::v1::JobImage;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use super::locate::Located;
use crate::archive::stored::Stored;
use crate::state::job::queue_keys_of;
use crate::state::key::salted;
use crate::submission::Submission;

/// Placing tasks takes time for each line.
const MAX_LINES: usize = 4096;

impl Scheduler {
    /// Gives the new job, or the one that it repeats. `stored` is what the archive has under its key or its id.
    pub(crate) fn submit(&mut self, submission: Submission, stored: &[Stored]) -> Result<Located, Refusal> {
        if let Some(earlier) = self.repeat_of(&submission, stored)? {
            return Ok(earlier);
        }
        if let Err(refusal) = self.check_quotas(&submission).and_then(|()| self.check_lines(&submission)) {
            self.refusals.note(&refusal, submission.destinations.first().map_or("", |to| &to.backend), self.now.at);
            return Err(refusal);
        }

        let Submission { mut header, specs, mut destinations, .. } = submission;
        for destination in &mut destinations {
            self.adopt_limits(destination);
        }
        if let Some(scope) = &mut header.key_scope {
            scope.credentials = salted(&header.job_id, &scope.credentials);
        }
        // The archive knows better if `journal repair` has dropped the latest jobs.
        let number = self.state.counters.last_job.max(self.disk.highest_number()) + 1;
        (header.number, header.submitted) = (number, Some(self.now.moment()));
        if header.retention_millis == 0 {
            header.retention_millis = self.settings.retention;
        }
        if header.failed_retention_millis == 0 {
            header.failed_retention_millis = self.settings.failed_retention;
        }
        self.record(Kind::Job(JobImage { header: Some(header), specs, destinations, ..Default::default() }));
        Ok(Located::InMemory(number))
    }

    fn check_lines(&self, Submission { header, specs, destinations, .. }: &Submission) -> Result<(), Refusal> {
        let lines = &self.state.index.lines;
        if lines.len() + specs.len() <= MAX_LINES {
            return Ok(());
        }
        let new: BTreeSet<_> = queue_keys_of(specs, destinations, &header.queue)
            .filter(|queue_key| !lines.contains_key(queue_key))
            .collect();
        if new.is_empty() || lines.len() + new.len() <= MAX_LINES {
            return Ok(());
        }
        let message = format!(
            "unfinished tasks may have {MAX_LINES} different combinations of queue and requirements; \
             round the requirements, or wait for other jobs"
        );
        Err(Reason::TooManyRequirements.refusal(message))
    }
}
