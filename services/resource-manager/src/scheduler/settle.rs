//! What becomes of a task when an attempt at it ends.

use tidegate_proto::internal::calls::v1::DeliveryFacts;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Setback, Setbacks, Settled, Strikes};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Attempt, Interruption, Outcome, TaskSpec, TaskState};
use tonic::Code;

use super::backoff::{self, doubling};
use super::redelivery::{self, Reading};
use super::{Scheduler, doubt};
use crate::state::TaskId;
use crate::state::graph::Role;
use crate::state::job::Group;
use crate::time::{SECOND, millis};

/// Ends a command that takes its executors down with it.
const MAX_LOST_ATTEMPTS: u32 = 10;
const MAX_MESSAGE_BYTES: usize = 1024;

/// Short, since it costs the back end nothing, and deliveries to one that is unreachable are paced anyway.
const FIRST_RESEND_PAUSE: u64 = 100;
const LONGEST_RESEND_PAUSE: u64 = 4 * SECOND;
/// Calls that gateways hold back are not paced, so a backlog of them comes round no more often than this for each.
const HELD_MILLIS_PER_CALL: u64 = 2;

pub(super) enum Report {
    /// It never started.
    Returned,
    /// A call that provably did not reach its back end.
    NotSent { cause: String, facts: DeliveryFacts },
    /// The executor's account of it.
    Ended { outcome: Outcome, run_time: u64, facts: DeliveryFacts },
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
    AgainAfter(u64),
}

impl Scheduler {
    pub(super) fn settle(&mut self, task: TaskId, report: Report) {
        let (job, start_time) = (&self.state.jobs[&task.0], self.state.open[&task].start_time);
        let (strikes, cancelled) = (job.task(task.1).strikes, job.task(task.1).stopping);
        let (was_in_doubt, was_halted) = (job.task(task.1).in_doubt, job.header.halted);
        let may_not_start = was_halted && job.group(task.1).node.role == Role::Step;
        let moment = Some(self.now.moment());
        let mut settled = Settled { job: task.0, index: task.1, moment, strikes: Some(strikes), ..Default::default() };
        let is_broken_off = matches!(&report, Report::Ended { facts, .. } if facts.broken_off);
        let verdict = match report {
            Report::Ended { outcome, run_time, facts } => {
                // News of a start can be slower than news of an end, which would make the attempt look too short.
                let starts = start_time.into_iter().chain([self.now.before(run_time)]);
                let start_time = starts.min_by_key(|time| (time.seconds, time.nanos));
                if let (Some(End::Reply(reply)), Some(pace)) =
                    (&outcome.end, self.paces.get_mut(job.group(task.1).backend()))
                {
                    pace.note_answer(reply, run_time, self.now.at);
                }
                self.end_attempt(&mut settled, tidy(outcome, cancelled), start_time, &facts)
            }
            Report::Lost(message) => {
                let outcome = tidy(Outcome { message, ..Default::default() }, cancelled);
                self.end_attempt(&mut settled, outcome, start_time, &DeliveryFacts::default())
            }
            Report::Returned => Verdict::Again,
            Report::NotSent { cause, facts } => self.resend(&mut settled, cause, facts),
        };
        let state = match verdict {
            Verdict::End(state) => state,
            _ if cancelled || (may_not_start && !settled.in_doubt.unwrap_or(was_in_doubt)) => TaskState::Cancelled,
            Verdict::Again => TaskState::Waiting,
            Verdict::AgainAfter(pause) => {
                settled.ready_at = self.now.at + pause;
                TaskState::Waiting
            }
        };
        settled.set_state(state);
        let end = settled.attempt.as_ref().and_then(|attempt| attempt.outcome.as_ref()?.end.as_ref());
        if !is_broken_off && end == Some(&End::Interruption(Interruption::Lost.into())) {
            self.fence(task);
        }
        self.record(Kind::Settled(settled));
        if !was_halted && self.state.jobs[&task.0].header.halted {
            self.stop_marked(task.0);
        }
    }

    /// The most deliveries of a call that may reach its back end. A caller can only lower the back end's limit.
    pub(crate) fn attempt_limit(&self, group: &Group) -> Option<u32> {
        let of_caller = if group.spec.at_most_once { 1 } else { group.spec.attempts };
        let of_backend = self.state.limits(&group.destination.as_ref()?.backend).attempts;
        let of_route = self.state.route_limits(group.destination.as_ref()?.route).attempts;
        [of_caller, of_backend, of_route].into_iter().filter(|limit| *limit > 0).min()
    }

    fn end_attempt(
        &mut self,
        settled: &mut Settled,
        outcome: Outcome,
        start_time: Option<prost_types::Timestamp>,
        facts: &DeliveryFacts,
    ) -> Verdict {
        let job = &self.state.jobs[&settled.job];
        let (number, group) = (job.task(settled.index).attempts + 1, job.group(settled.index));
        let is_first = job.task(settled.index).strikes.failures == 0;
        let verdict = if group.call().is_some() {
            self.judge_call(settled, &outcome, facts)
        } else {
            judge_command(&group.spec, &outcome, settled.strikes.get_or_insert_default(), &mut self.random)
        };
        let (job, is_last) = (&self.state.jobs[&settled.job], matches!(verdict, Verdict::End(_)));
        let group = job.group(settled.index);
        if job.saga.is_some() && group.node.role == Role::Step {
            settled.in_doubt = match group.call() {
                Some(_) => doubt::of_call(&outcome, facts, is_first, is_last),
                None => doubt::of_command(&outcome, group.node.partner.is_some(), is_last),
            };
        }
        (settled.request, settled.values) = (facts.request.clone(), facts.values.clone());
        settled.request_revision = facts.request_revision;
        settled.attempt = Some(Attempt {
            number,
            executor_id: self.state.open[&(settled.job, settled.index)].executor_id.clone(),
            start_time,
            end_time: Some(self.now.timestamp()),
            outcome: Some(outcome),
        });
        verdict
    }

    fn judge_call(&mut self, settled: &mut Settled, outcome: &Outcome, facts: &DeliveryFacts) -> Verdict {
        let group = self.state.jobs[&settled.job].group(settled.index);
        let (backend, attempt_limit) = (group.backend(), self.attempt_limit(group));
        let (limits, at) = (self.state.limits(backend), self.now.at);
        let pace = self.paces.entry(backend.to_owned()).or_default();
        pace.note_sent(true);
        let setback = match redelivery::read(outcome, facts) {
            Reading::Failed(setback) => setback,
            Reading::Served => {
                pace.note_served(group, &limits, at);
                return Verdict::End(final_state(outcome));
            }
            Reading::Stopped => return Verdict::End(final_state(outcome)),
        };
        let record = settled.setbacks.insert(group.setbacks);
        let pause = redelivery::pause_after(setback, facts, record, pace.others, at, &mut self.random);
        if record.stalled {
            pace.stalled_at = at;
        }
        if setback == Setback::Busy {
            pace.note_refused(group, &limits, self.state.index.lines[&group.queue_key].assigned, at);
        } else {
            pace.note_failed(group);
        }
        let failures = settled.strikes.unwrap_or_default().failures.saturating_add(1);
        settled.strikes = Some(Strikes { failures, lost_attempts: 0 });
        match pause {
            Some(pause) if attempt_limit.is_none_or(|limit| failures < limit) => Verdict::AgainAfter(pause),
            _ => Verdict::End(final_state(outcome)),
        }
    }

    fn resend(&mut self, settled: &mut Settled, cause: String, facts: DeliveryFacts) -> Verdict {
        if facts.is_placement {
            let backend = self.state.jobs[&settled.job].group(settled.index).backend();
            self.paces.entry(backend.to_owned()).or_default().refund(&self.state.limits(backend));
            settled.placement = facts.reroute;
            return Verdict::Again;
        }
        let group = self.state.jobs[&settled.job].group(settled.index);
        let (pace, mut longest_pause) =
            (self.paces.entry(group.backend().to_owned()).or_default(), LONGEST_RESEND_PAUSE);
        if facts.held {
            pace.refund(&self.state.limits(group.backend()));
            let backlog = u64::from(self.state.index.lines[&group.queue_key].unfinished);
            longest_pause = longest_pause.max(backlog * HELD_MILLIS_PER_CALL);
        } else {
            pace.note_sent(false);
        }
        settled.not_sent = shortened(cause);
        let setbacks = Setbacks { stalled: false, held: facts.held, ..group.setbacks };
        settled.setbacks = (setbacks != group.setbacks).then_some(setbacks);
        let strikes = settled.strikes.get_or_insert_default();
        strikes.lost_attempts = strikes.lost_attempts.saturating_add(1);
        let pause =
            backoff::pause(doubling(FIRST_RESEND_PAUSE, longest_pause), strikes.lost_attempts, &mut self.random);
        if let Some(lane) = group.lane.as_ref().filter(|_| facts.reroute.is_some()) {
            // Its new lane does not know for how long it was held in this one.
            settled.held_millis = self.state.held_since(lane, self.state.jobs[&settled.job].due_at(group));
        }
        settled.reroute = facts.reroute.map(|mut destination| {
            self.adopt_limits(&mut destination);
            destination
        });
        Verdict::AgainAfter(pause)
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

/// The state of a task whose last attempt had this outcome.
pub(super) fn final_state(outcome: &Outcome) -> TaskState {
    match &outcome.end {
        Some(End::ExitCode(0)) if !outcome.unfinished && !outcome.out_of_memory => TaskState::Succeeded,
        Some(End::Reply(reply)) if reply.code == Code::Ok as i32 => TaskState::Succeeded,
        Some(End::Reply(_) | End::ExitCode(_) | End::Signal(_)) => TaskState::Failed,
        Some(End::Interruption(cause)) => match Interruption::try_from(*cause) {
            Ok(Interruption::Cancelled) => TaskState::Cancelled,
            Ok(Interruption::TimedOut) => TaskState::TimedOut,
            _ => TaskState::Lost,
        },
        None => TaskState::Lost,
    }
}

fn judge_command(spec: &TaskSpec, outcome: &Outcome, strikes: &mut Strikes, random: &mut fastrand::Rng) -> Verdict {
    let state = final_state(outcome);
    if matches!(state, TaskState::Succeeded | TaskState::Cancelled) || spec.at_most_once {
        return Verdict::End(state);
    }
    if state == TaskState::Lost {
        strikes.lost_attempts += 1;
        return if strikes.lost_attempts < MAX_LOST_ATTEMPTS { Verdict::Again } else { Verdict::End(state) };
    }
    strikes.failures = strikes.failures.saturating_add(1);
    if strikes.failures >= spec.attempts {
        return Verdict::End(state);
    }
    let first = spec.backoff.map_or(SECOND, |backoff| millis(Some(backoff)).unwrap_or(0));
    Verdict::AgainAfter(backoff::pause(doubling(first, first * 64), strikes.failures, random))
}
