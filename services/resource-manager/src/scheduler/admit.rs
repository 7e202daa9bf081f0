//! Which jobs come in, and when they go.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_proto::internal::calls::v1::BackendLimits;
use tidegate_proto::internal::scheduler::v1::JobImage;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tonic::Status;

use super::Scheduler;
use crate::errors::exhausted;
use crate::state::job::{call_bytes, call_of, footprint, lanes_of};
use crate::state::key::salted;
use crate::state::lane::Lane;
use crate::submission::Submission;
use crate::time::MINUTE;

/// Placing tasks takes time for each lane.
const MAX_LANES: usize = 4096;
/// Even when memory is short, a job's submitter has this long to fetch its result.
const SHORTEST_RETENTION: u64 = MINUTE;
/// Keeps a wave of old jobs from holding up other work.
const FORGOTTEN_AT_ONCE: usize = 5000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Accepted {
    pub(crate) job: u64,
    /// An earlier request made the job.
    pub(crate) duplicate: bool,
}

impl Scheduler {
    pub(crate) fn submit(&mut self, submission: Submission) -> Result<Accepted, Status> {
        if let Some(accepted) = self.repeat_of(&submission)? {
            return Ok(accepted);
        }
        self.check_backlogs(&submission)?;
        self.check_lanes(&submission)?;
        self.make_room(footprint(&submission.specs, &submission.destinations))?;

        let Submission { mut header, specs, mut destinations } = submission;
        for destination in &mut destinations {
            self.adopt_limits(destination);
        }
        if let Some(scope) = &mut header.key_scope {
            scope.credentials = salted(&header.job_id, &scope.credentials);
        }
        let job = self.next_job;
        self.next_job += 1;
        (header.number, header.submitted) = (job, Some(self.now.moment()));
        if header.retention_millis == 0 {
            header.retention_millis = self.settings.retention;
        }
        self.record(Kind::Job(JobImage { header: Some(header), specs, destinations, ..Default::default() }));
        Ok(Accepted { job, duplicate: false })
    }

    pub(super) fn forget_old_jobs(&mut self) {
        let due = self.state.index.retained.iter().take_while(|(at, _)| *at <= self.now.at);
        self.forget(due.take(FORGOTTEN_AT_ONCE).map(|(_, job)| *job).collect());
        // Results make jobs grow after they were admitted.
        self.forget(self.evictions(self.state.index.bytes.saturating_sub(self.settings.job_memory)).0);
    }

    fn check_backlogs(&self, submission: &Submission) -> Result<(), Status> {
        let mut backlogs = BTreeMap::new();
        for (call, destination) in submission.specs.iter().filter_map(call_of).zip(&submission.destinations) {
            let backend = &destination.backend;
            let (calls, bytes) = backlogs.entry(backend).or_insert_with(|| {
                let line = self.state.index.lanes.get(&Lane::Calls { backend: backend.clone() });
                line.map_or((0, 0), |line| (line.unfinished, line.call_bytes))
            });
            *calls += 1;
            *bytes += call_bytes(call, destination);
            let BackendLimits { max_pending, max_pending_bytes, .. } = destination.limits.unwrap_or_default();
            let quota = match (*calls, *bytes) {
                (calls, _) if (1..calls).contains(&max_pending) => format!("{max_pending} pending calls"),
                (_, bytes) if (1..bytes).contains(&max_pending_bytes) => format!("{max_pending_bytes} pending bytes"),
                _ => continue,
            };
            let message = format!("back end {backend:?} is at its quota of {quota}; try later, or raise the quota");
            return Err(exhausted("BACKLOG_FULL", message));
        }
        Ok(())
    }

    fn check_lanes(&self, Submission { header, specs, destinations }: &Submission) -> Result<(), Status> {
        let lanes = &self.state.index.lanes;
        if lanes.len() + specs.len() <= MAX_LANES {
            return Ok(());
        }
        let new: BTreeSet<_> =
            lanes_of(specs, destinations, &header.queue).filter(|lane| !lanes.contains_key(lane)).collect();
        if new.is_empty() || lanes.len() + new.len() <= MAX_LANES {
            return Ok(());
        }
        let message = format!(
            "unfinished tasks may have {MAX_LANES} different combinations of queue and requirements; \
             round the requirements, or wait for other jobs"
        );
        Err(exhausted("TOO_MANY_REQUIREMENTS", message))
    }

    fn make_room(&mut self, bytes: u64) -> Result<(), Status> {
        let limit = self.settings.job_memory;
        if let (jobs, 0) = self.evictions((self.state.index.bytes + bytes).saturating_sub(limit)) {
            self.forget(jobs);
            return Ok(());
        }
        let message = format!(
            "this job needs {bytes} bytes, and jobs already take {} of the limit of {limit}; \
             wait for some to end, or change the resource manager's --job-memory or --retention",
            self.state.index.bytes
        );
        Err(exhausted("JOB_MEMORY_FULL", message))
    }

    /// The ended jobs to forget before their time to free `bytes`, oldest first, and how many bytes they fall short.
    fn evictions(&self, mut bytes: u64) -> (Vec<u64>, u64) {
        let mut jobs = Vec::new();
        for &(ended, job) in &self.state.index.evictable {
            if bytes == 0 || self.now.at < ended + SHORTEST_RETENTION {
                break;
            }
            bytes = bytes.saturating_sub(self.state.jobs[&job].bytes);
            jobs.push(job);
        }
        (jobs, bytes)
    }

    fn forget(&mut self, jobs: Vec<u64>) {
        jobs.into_iter().for_each(|job| self.record(Kind::Forgotten(self.event(job))));
    }
}
