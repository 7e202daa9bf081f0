//! Says why a task waits.

use prost_types::Timestamp;
use tidegate_proto::internal::scheduler::v1::{CallQueue, ParkedCall};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, TaskState};

use super::View;
use crate::scheduler::capacity::FreeCapacity;
use crate::state::backlog::turn_of;
use crate::state::job::{Job, Task};
use crate::state::line::{Needs, QueueKey};
use crate::time::{Now, SECOND, timestamp};

const DEPENDENCIES_NAMED: usize = 5;

impl View<'_> {
    /// Empty unless it waits.
    pub(super) fn waiting_reason(self, job: &Job, index: u32) -> String {
        let (task, group, at) = (job.task(index), job.group(index), self.0.now.at);
        if task.state != TaskState::Waiting {
            return String::new();
        }
        if let Some(open) = self.0.state.open.get(&(job.number(), index)) {
            return format!("about to start on executor {}", open.executor_id);
        }
        if group.unmet > 0 {
            let names = &group.spec.depends_on;
            let more = if names.len() > DEPENDENCIES_NAMED { " and more" } else { "" };
            return format!("depends on {}{more}", names[..names.len().min(DEPENDENCIES_NAMED)].join(", "));
        }
        if job.starts_at(group) > at {
            return format!("delayed until {}", wall_time(job, job.starts_at(group)));
        }
        if task.ready_at > at {
            let sooner = if group.setbacks.stalled { ", or when its back end recovers" } else { "" };
            let time = wall_time(job, task.ready_at);
            return format!("will be tried again at {time}{sooner}{}", Self::last_failure(task));
        }
        match &*group.queue_key {
            QueueKey::Commands { queue, needs } => self.command_reason(queue, needs),
            QueueKey::Calls { backend } => self.call_reason(backend) + &Self::last_failure(task),
        }
    }

    /// A clause to append, if the task has been tried.
    pub(super) fn last_failure(task: &Task) -> String {
        let mut history = task.history();
        if !history.not_sent.is_empty() {
            return format!("; it could not be sent: {}", history.not_sent);
        }
        let Some(outcome) = history.attempts.pop().and_then(|attempt| attempt.outcome) else { return String::new() };
        let ending = match outcome.end {
            Some(End::ExitCode(0)) => format!("exited with 0, but {}", outcome.message),
            Some(End::ExitCode(code)) => format!("exited with {code}"),
            Some(End::Signal(signal)) => format!("was ended by signal {signal}"),
            Some(End::Reply(reply)) => format!("was answered {}", tidegate_rpc::status::code_name(reply.code.into())),
            Some(End::Interruption(cause)) if cause == Interruption::TimedOut as i32 => "timed out".to_owned(),
            _ => format!("got no result: {}", outcome.message),
        };
        format!("; its last attempt {ending}")
    }

    fn command_reason(self, queue: &str, needs: &Needs) -> String {
        let scheduler = self.0;
        if let Some(reason) = self.no_executor() {
            return reason;
        }
        if scheduler.takers().all(|(_, session)| session.slots() == 0) {
            return "no executor runs commands; start one without --no-commands".to_owned();
        }
        let selected: Vec<_> = scheduler.takers().filter(|(_, session)| needs.selects(&session.info)).collect();
        let Some((_, first)) = selected.first() else {
            let labels: Vec<_> = needs.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
            return format!("no executor has the labels {}", labels.join(", "));
        };
        let Some((id, session)) = selected.iter().find(|(_, it)| FreeCapacity::whole(&it.info).lack(needs).is_none())
        else {
            let lack = FreeCapacity::whole(&first.info).lack(needs).map(|lack| lack.to_string());
            return format!("no executor is large enough: it needs {}", lack.unwrap_or_default());
        };
        let limit = scheduler.state.queues.get(queue).map_or(0, |queue| queue.concurrency);
        if limit > 0 && self.queue(queue).assigned >= limit {
            return format!("queue {queue} is at its concurrency of {limit}");
        }
        match FreeCapacity::left(&session.info, scheduler.state.load(id), 0).lack(needs) {
            Some(lack) => format!("waits for {lack} to be free"),
            None => "waits behind other tasks".to_owned(),
        }
    }

    /// As much as can be said of a parked call without reading it.
    pub(super) fn parked_reason(self, backend: &str, call: &ParkedCall) -> String {
        let Now { at, wall } = self.0.now;
        let time = |later: u64| Timestamp { nanos: 0, ..timestamp(wall.saturating_add_unsigned(later - at + SECOND)) };
        match turn_of(call).0 {
            _ if call.due_at > at => format!("delayed until {}", time(call.due_at)),
            _ if call.queue() == CallQueue::Stalled => "will be tried again when its back end recovers".to_owned(),
            turn_at if turn_at > at => format!("will be tried again at {}", time(turn_at)),
            _ => self.call_reason(backend),
        }
    }

    fn call_reason(self, backend: &str) -> String {
        let scheduler = self.0;
        let (limits, line) = (scheduler.state.limits(backend), scheduler.state.line(backend));
        let delivering = line.map_or(0, |line| line.assigned);
        if let Some(reason) = self.no_executor() {
            reason
        } else if scheduler.takers().all(|(_, session)| session.max_calls() == 0) {
            "no executor delivers calls; start one with --gateway".to_owned()
        } else if !scheduler.has_room_for_a_reply(backend) && scheduler.disk.is_known() {
            "the journal's disk has no room for its reply; this time does not count toward its expiry".to_owned()
        } else if let Some(allowed) = scheduler.throttled_to(backend).filter(|allowed| delivering >= *allowed) {
            format!("back end {backend} has said that it is busy, so it gets {allowed} calls at once")
        } else if limits.concurrency != 0 && limits.concurrency <= delivering {
            format!("back end {backend} is at its concurrency of {}", limits.concurrency)
        } else if line.is_some_and(|line| scheduler.is_out_of_budget(backend, line)) {
            format!("back end {backend} has {delivering} deliveries, and there is no room for more at once")
        } else if limits.rate > 0.0 {
            format!("back end {backend} takes {} calls a second", limits.rate)
        } else {
            format!("waits for its turn at back end {backend}")
        }
    }

    fn no_executor(self) -> Option<String> {
        let reason = match (self.0.sessions.is_empty(), self.0.takers().next()) {
            (true, _) => "no executor is connected",
            (false, None) => "every executor is draining or blocked",
            (false, Some(_)) => return None,
        };
        Some(reason.to_owned())
    }
}

/// Reckoned from the job's submission, so that the words stay the same from one look to the next.
fn wall_time(job: &Job, at: u64) -> Timestamp {
    let submitted = job.header.submitted.unwrap_or_default();
    let time = submitted.time.unwrap_or_default();
    let millis = at.saturating_sub(submitted.at) + time.nanos as u64 / 1_000_000;
    Timestamp { seconds: time.seconds.saturating_add_unsigned(millis.div_ceil(1000)), nanos: 0 }
}
