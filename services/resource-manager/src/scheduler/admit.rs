//! Which jobs come in.

use std::collections::BTreeSet;

use tidegate_proto::internal::calls::v1::Destination;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Counters, JobHeader, JobImage};
use tidegate_proto::tasks::v1::TaskSpec;
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use super::locate::Located;
use crate::archive::stored::Stored;
use crate::state::job::{call_of, queue_keys_of};
use crate::state::key::salted;
use crate::state::lane::LaneKey;
use crate::submission::Submission;
use crate::time::{LONGEST, duration};

/// Placing tasks takes time for each line.
const MAX_LINES: usize = 4096;
/// So does choosing a call for each lane, and callers can make up methods for a back end that has no schema.
const MAX_LANES: usize = 1000;
/// How much later than the time that it names a call may be due.
const WALL_OFFSET_SLACK: i64 = 400;

impl Scheduler {
    /// Gives the new job, or the one that it repeats. `stored` is what the archive has under its key or its id.
    pub(crate) fn submit(&mut self, mut submission: Submission, stored: &[Stored]) -> Result<Located, Refusal> {
        if let Some(earlier) = self.repeat_of(&submission, stored)? {
            return Ok(earlier);
        }
        if let Some(tick) = &submission.tick {
            self.prepare_run(tick, &mut submission.header)?;
        }
        let checked = self.check_quotas(&submission).and_then(|()| self.check_lines(&submission));
        if let Err(refusal) = checked.and_then(|()| self.check_lanes(&submission)) {
            self.refusals.note(&refusal, submission.destinations.first().map_or("", |to| &to.backend), self.now.at);
            return Err(refusal);
        }

        let Submission { mut header, mut specs, mut destinations, not_before, tick, .. } = submission;
        if let Some(wall) = not_before {
            let delay = wall.saturating_add(self.wall_offset()).saturating_sub_unsigned(self.now.at);
            specs[0].delay = u64::try_from(delay).ok().map(|delay| duration(delay.min(LONGEST)));
        }
        for destination in &mut destinations {
            self.adopt_limits(destination);
        }
        if let Some(scope) = &mut header.key_scope {
            scope.credentials = salted(&header.job_id, &scope.credentials);
        }
        if let Some(tick) = &tick {
            self.note_run(tick, &header);
        }
        Ok(Located::InMemory(self.add_job(header, specs, destinations)))
    }

    /// Numbers and dates a job, and gives its number.
    pub(super) fn add_job(
        &mut self,
        mut header: JobHeader,
        specs: Vec<TaskSpec>,
        destinations: Vec<Destination>,
    ) -> u64 {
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
        number
    }

    /// What turns a time on the wall clock into one on the cluster's. The two clocks are never read at quite the same
    /// moment, and calls that name one time must still fall due in the order in which they came.
    fn wall_offset(&mut self) -> i64 {
        let (known, actual) = (self.state.counters.wall_offset, (self.now.at as i64).saturating_sub(self.now.wall));
        if !(actual..=actual + WALL_OFFSET_SLACK).contains(&known) {
            self.record(Kind::Counters(Counters {
                wall_offset: actual + WALL_OFFSET_SLACK / 4,
                ..self.state.counters
            }));
        }
        self.state.counters.wall_offset
    }

    fn check_lanes(&self, Submission { specs, destinations, .. }: &Submission) -> Result<(), Refusal> {
        let calls = specs.iter().filter_map(call_of).zip(destinations);
        for (call, to) in calls.filter(|(_, to)| !to.context.as_ref().is_some_and(|context| context.described)) {
            let lane = || LaneKey { backend: to.backend.clone(), route: to.route, method: call.method.clone() };
            let lanes = self.state.line(&to.backend).map(|line| &line.lanes);
            if lanes.is_some_and(|lanes| lanes.len() >= MAX_LANES && !lanes.contains_key(&lane())) {
                let message = format!(
                    "back end {:?} has pending calls to {MAX_LANES} methods, and now takes only those and the ones in \
                     its schema; check the method's name, or wait for its backlog to drain",
                    to.backend
                );
                return Err(Reason::BacklogFull.refusal(message));
            }
        }
        Ok(())
    }

    fn check_lines(&self, Submission { header, specs, destinations, .. }: &Submission) -> Result<(), Refusal> {
        let lines = &self.state.index.lines;
        if lines.len() + specs.len() <= MAX_LINES {
            return Ok(());
        }
        let new: BTreeSet<_> =
            queue_keys_of(specs, destinations, header).filter(|queue_key| !lines.contains_key(queue_key)).collect();
        if new.is_empty() || lines.len() + new.len() <= MAX_LINES {
            return Ok(());
        }
        let message = format!(
            "unfinished tasks may have {MAX_LINES} different combinations of queue and requirements, and an array \
             with a concurrency is one by itself; round the requirements, or wait for other jobs"
        );
        Err(Reason::TooManyRequirements.refusal(message))
    }
}
