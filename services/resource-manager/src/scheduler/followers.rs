//! Tells the jobs that wait for another how it has ended.

use tidegate_proto::internal::scheduler::v1::AwaitedEnd;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::tasks::v1::JobState;

use super::Scheduler;
use crate::archive::stored::Stored;
use crate::state::job::Job;

const LOOKUPS_PER_ROUND: usize = 100;

pub(super) struct End {
    job_id: String,
    state: JobState,
    schedule: String,
}

impl End {
    fn of(job: &Job) -> Self {
        Self { job_id: job.header.job_id.clone(), state: job.state(), schedule: job.header.schedule.clone() }
    }
}

impl Scheduler {
    /// Its followers are told later in the same batch, so that a long chain of them takes no stack.
    pub(super) fn note_if_ended(&mut self, number: u64) {
        let Some(job) = self.state.jobs.get(&number).filter(|job| job.has_ended()) else { return };
        if !job.header.schedule.is_empty() || self.state.index.followers.contains_key(&job.header.job_id) {
            self.ends.push(End::of(job));
        }
    }

    pub(super) fn pass_on_ends(&mut self) {
        while let Some(End { job_id, state, schedule }) = self.ends.pop() {
            self.note_result(&schedule, &job_id, state);
            self.tell_followers(&job_id, ending(state));
        }
    }

    /// The awaited jobs that had ended before their followers came, or were retried.
    pub(crate) fn awaited_ends(&self) -> Vec<String> {
        let awaited = self.state.index.followers.keys();
        awaited.filter(|id| self.state.job(id).is_none_or(Job::has_ended)).take(LOOKUPS_PER_ROUND).cloned().collect()
    }

    /// `stored` is what the archive has under the id.
    pub(crate) fn look_at_awaited(&mut self, job_id: &str, stored: &[Stored]) {
        match self.locate(job_id, stored).map(|located| self.job(&located).state()) {
            Ok(JobState::Waiting | JobState::Running) => {}
            Ok(state) => self.tell_followers(job_id, ending(state)),
            Err(_) => self.tell_followers(job_id, Some("is no longer kept, or cannot be read")),
        }
    }

    fn tell_followers(&mut self, awaited: &str, failure: Option<&str>) {
        for job in self.state.index.followers.get(awaited).cloned().unwrap_or_default() {
            // A schedule's job only waits for its turn.
            let failure = failure.filter(|_| self.state.jobs[&job].header.schedule.is_empty());
            let failure = failure.map(|how| format!("job {awaited} {how}")).unwrap_or_default();
            let moment = Some(self.now.moment());
            self.record(Kind::AwaitedEnded(AwaitedEnd { job, awaited: awaited.to_owned(), failure, moment }));
        }
    }
}

fn ending(state: JobState) -> Option<&'static str> {
    match state {
        JobState::Succeeded => None,
        JobState::Cancelled => Some("was cancelled"),
        _ => Some("has failed"),
    }
}
