//! What becomes of a task when an attempt at it ends.

use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Settled, Strikes};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Attempt, Interruption, Outcome, TaskState};
use tonic::Code;

use super::Scheduler;
use crate::state::TaskId;
use crate::state::job::Group;
use crate::time::{SECOND, millis};

/// Ends a command that takes its executors down with it.
const MAX_LOST_ATTEMPTS: u32 = 10;
const MAX_MESSAGE_BYTES: usize = 1024;

/// A pause that doubles with each strike.
#[derive(Clone, Copy)]
struct Backoff {
    first: u64,
    cap: u64,
}

/// After UNAVAILABLE, or no answer.
const REDELIVERY: Backoff = Backoff { first: 250, cap: 30 * SECOND };
/// Short, since it costs the back end nothing, and deliveries to one that is unreachable are paced anyway.
const RESEND: Backoff = Backoff { first: 100, cap: 4 * SECOND };

pub(super) enum Report {
    /// It never started.
    Returned,
    /// A call that provably did not reach its back end, and why.
    NotSent(String),
    /// The executor's account of it.
    Ended { outcome: Outcome, run_time: u64 },
    /// There will be no account of it.
    Lost(String),
}

impl Report {
    pub(super) fn lost(executor_id: &str, cause: &str) -> Self {
        Self::Lost(format!("executor {executor_id} {cause}"))
    }
}

enum Verdict {
    End(TaskState),
    Again,
    AgainAfter(Backoff, u32),
}

impl Scheduler {
    pub(super) fn settle(&mut self, (number, index): TaskId, report: Report) {
        let (job, open) = (&self.state.jobs[&number], &self.state.open[&(number, index)]);
        let (task, cancelled) = (job.task(index), job.header.cancelled);
        let mut strikes = task.strikes;
        let mut settled = Settled { job: number, index, moment: Some(self.now.moment()), ..Default::default() };
        let mut ended = |outcome: Outcome, start_time| {
            let outcome = tidy(outcome, cancelled);
            let verdict = judge(job.group(index), &outcome, &mut strikes);
            settled.attempt = Some(Attempt {
                number: task.attempts + 1,
                executor_id: open.executor_id.clone(),
                start_time,
                end_time: Some(self.now.timestamp()),
                outcome: Some(outcome),
            });
            verdict
        };
        let verdict = match report {
            // News of a start can be slower than news of an end, which would make the attempt look too short.
            Report::Ended { outcome, run_time } => {
                let starts = open.start_time.into_iter().chain([self.now.before(run_time)]);
                ended(outcome, starts.min_by_key(|time| (time.seconds, time.nanos)))
            }
            Report::Lost(message) => ended(Outcome { message, ..Default::default() }, open.start_time),
            Report::Returned => Verdict::Again,
            Report::NotSent(cause) => {
                settled.not_sent = shortened(cause);
                strikes.mishaps = strikes.mishaps.saturating_add(1);
                Verdict::AgainAfter(RESEND, strikes.mishaps)
            }
        };
        settled.strikes = Some(strikes);
        let state = match verdict {
            Verdict::End(state) => state,
            _ if cancelled => TaskState::Cancelled,
            Verdict::Again => TaskState::Waiting,
            Verdict::AgainAfter(Backoff { first, cap }, strikes) => {
                let pause = first.saturating_mul(1 << (strikes - 1).min(32)).min(cap);
                // Tasks that failed together do not come back together.
                settled.ready_at = self.now.at + pause + self.random.u64(..=pause / 5);
                TaskState::Waiting
            }
        };
        settled.set_state(state);
        self.record(Kind::Settled(settled));
    }

    pub(super) fn expire_calls(&mut self) {
        while let Some(&(at, (job, index))) = self.state.index.expiries.first()
            && at <= self.now.at
        {
            let (moment, state) = (Some(self.now.moment()), TaskState::Expired.into());
            self.record(Kind::Settled(Settled { job, index, moment, state, ..Default::default() }));
        }
    }
}

/// Makes an outcome fit to keep. One that says nothing is lost, and so is a stop that no cancel asked for.
fn tidy(mut outcome: Outcome, cancelled: bool) -> Outcome {
    const LOST: Option<End> = Some(End::Interruption(Interruption::Lost as i32));
    if outcome.end == Some(End::Interruption(Interruption::Cancelled.into())) && !cancelled {
        (outcome.end, outcome.message) = (LOST, "its executor was drained".into());
    }
    Outcome { end: outcome.end.or(LOST), message: shortened(outcome.message), ..outcome }
}

fn shortened(mut message: String) -> String {
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    message
}

fn judge(group: &Group, outcome: &Outcome, strikes: &mut Strikes) -> Verdict {
    let state = match &outcome.end {
        Some(End::ExitCode(0)) => return Verdict::End(TaskState::Succeeded),
        Some(End::Reply(reply)) => match Code::from(reply.code) {
            Code::Ok => return Verdict::End(TaskState::Succeeded),
            Code::Unavailable => TaskState::Failed,
            _ => return Verdict::End(TaskState::Failed),
        },
        Some(End::ExitCode(_) | End::Signal(_)) => TaskState::Failed,
        Some(End::Interruption(cause)) => match Interruption::try_from(*cause) {
            Ok(Interruption::Cancelled) => return Verdict::End(TaskState::Cancelled),
            Ok(Interruption::TimedOut) => TaskState::TimedOut,
            _ => TaskState::Lost,
        },
        None => TaskState::Lost,
    };
    let is_call = group.call().is_some();
    if group.spec.at_most_once {
        return Verdict::End(state);
    }
    if state == TaskState::Lost && !is_call {
        strikes.mishaps += 1;
        return if strikes.mishaps < MAX_LOST_ATTEMPTS { Verdict::Again } else { Verdict::End(state) };
    }
    strikes.failures = strikes.failures.saturating_add(1);
    match (is_call, group.spec.attempts) {
        (true, limit) if limit == 0 || strikes.failures < limit => Verdict::AgainAfter(REDELIVERY, strikes.failures),
        (false, limit) if strikes.failures < limit => {
            let first = group.spec.backoff.map_or(SECOND, |backoff| millis(Some(backoff)).unwrap_or(0));
            Verdict::AgainAfter(Backoff { first, cap: first * 64 }, strikes.failures)
        }
        _ => Verdict::End(state),
    }
}
