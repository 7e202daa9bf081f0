//! Says why a task waits.

use prost_types::Timestamp;
use tidegate_proto::internal::scheduler::v1::{CallQueue, ParkedCall, PauseRecord};
use tidegate_proto::tasks::v1::TaskState;

use super::View;
use crate::outcome::last_failure;
use crate::scheduler::Session;
use crate::scheduler::capacity::FreeCapacity;
use crate::scheduler::gates::Obstacle;
use crate::state::graph::Role;
use crate::state::job::{Group, Job};
use crate::state::lane::{LaneKey, Place};
use crate::state::line::{Needs, QueueKey};
use crate::time::{Now, SECOND, timestamp};

const DEPENDENCIES_NAMED: usize = 5;

impl View<'_> {
    /// Empty unless it waits.
    pub(crate) fn waiting_reason(self, job: &Job, index: u32) -> String {
        let (task, group, at) = (job.task(index), job.group(index), self.0.now.at);
        if task.state != TaskState::Waiting {
            return String::new();
        }
        if let Some(open) = self.0.state.open.get(&(job.number(), index)) {
            return format!("about to start on executor {}", open.executor_id);
        }
        if group.node.unmet > 0 {
            return awaited_by(job, group);
        }
        if job.starts_at(group) > at {
            return format!("delayed until {}", wall_time(job, job.starts_at(group)));
        }
        // The image of a parked call does not know that its turn has come.
        let (awaits_turn, due_at) = match self.0.state.parked(job.number()) {
            Some(call) => (call.awaits_turn, call.due_at),
            None => (group.awaits_turn(), job.due_at(group)),
        };
        let key = group.destination.as_ref().map_or("", |to| &to.order_key);
        if awaits_turn {
            return self.behind_head(group.order_key, &format!("order key {key:?}"));
        }
        if let Some(pause) = group.lane.as_ref().and_then(|lane| self.0.state.pauses.holding(lane)) {
            return paused(pause) + &last_failure(task);
        }
        if group.order_key != 0 && due_at > at.max(task.ready_at) {
            return behind_fence(wall_time(job, due_at));
        }
        if task.ready_at > at {
            let sooner = if group.setbacks.stalled { ", or when its back end recovers" } else { "" };
            let time = wall_time(job, task.ready_at);
            return format!("will be tried again at {time}{sooner}{}", last_failure(task));
        }
        match (&*group.queue_key, &group.lane) {
            (QueueKey::Commands { queue, needs }, _) => {
                match self.0.state.index.lines.get(&group.queue_key).and_then(|line| needs.limit_reached(line)) {
                    Some(limit) => format!("its array is at its concurrency of {limit}"),
                    None => self.command_reason(queue, needs),
                }
            }
            (_, Some(lane)) => self.call_reason(lane, group.fair_group) + &last_failure(task),
            (_, None) => String::new(),
        }
    }

    fn behind_head(self, order_key: u64, key_in_words: &str) -> String {
        let head = self.0.state.index.order_keys.members(order_key).next().filter(|first| !first.awaits_turn);
        match head.and_then(|head| self.0.state.jobs.get(&head.job)) {
            Some(head) => format!("waits for call {}, the head of {key_in_words}", head.header.job_id),
            None => format!("waits for the head of {key_in_words}; `tidegate call keys` shows it"),
        }
    }

    /// Whether a task is ready, and no executor that is connected could ever run it.
    pub(super) fn lacks_executor(self, job: &Job, index: u32) -> bool {
        let group = job.group(index);
        group.node.unmet == 0
            && match &*group.queue_key {
                QueueKey::Commands { needs, .. } => self.executor_for(needs).is_err(),
                QueueKey::Calls { .. } => self.nobody_delivers(),
            }
    }

    pub(super) fn nobody_delivers(self) -> bool {
        self.0.takers().all(|(_, session)| session.max_calls() == 0)
    }

    /// One that could run a command if it had nothing else to do, or why there is none.
    fn executor_for(&self, needs: &Needs) -> Result<(&String, &Session), String> {
        if let Some(reason) = self.no_executor() {
            return Err(reason);
        }
        if self.0.takers().all(|(_, session)| session.slots() == 0) {
            return Err("no executor runs commands; start one without --no-commands".to_owned());
        }
        let selected: Vec<_> = self.0.takers().filter(|(_, session)| needs.selects(&session.info)).collect();
        let Some((_, first)) = selected.first() else {
            let labels: Vec<_> = needs.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
            return Err(format!("no executor has the labels {}", labels.join(", ")));
        };
        selected.iter().copied().find(|(_, it)| FreeCapacity::whole(&it.info).lack(needs).is_none()).ok_or_else(|| {
            let lack = FreeCapacity::whole(&first.info).lack(needs).map(|lack| lack.to_string());
            format!("no executor is large enough: it needs {}", lack.unwrap_or_default())
        })
    }

    fn command_reason(self, queue: &str, needs: &Needs) -> String {
        let scheduler = self.0;
        let (id, session) = match self.executor_for(needs) {
            Ok(executor) => executor,
            Err(reason) => return reason,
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
    pub(super) fn parked_reason(self, lane: &LaneKey, call: &ParkedCall) -> String {
        let Now { at, wall } = self.0.now;
        let time =
            |later: u64| Timestamp { nanos: 0, ..timestamp(wall.saturating_add_unsigned(later - at + SECOND / 2)) };
        match Place::of_parked(call).since {
            _ if call.due_at > at && call.order_key != 0 && !call.awaits_turn => behind_fence(time(call.due_at)),
            _ if call.due_at > at => format!("delayed until {}", time(call.due_at)),
            _ if call.awaits_turn => self.behind_head(call.order_key, "its order key"),
            _ if let Some(pause) = self.0.state.pauses.holding(lane) => paused(pause),
            _ if call.queue() == CallQueue::Stalled => "will be tried again when its back end recovers".to_owned(),
            turn_at if turn_at > at => format!("will be tried again at {}", time(turn_at)),
            _ => self.call_reason(lane, call.group),
        }
    }

    fn call_reason(self, lane: &LaneKey, group: u64) -> String {
        let (gate, at) = (self.0.gate(lane), self.0.now.at);
        let route = gate.limits.map_or("", |limits| &limits.name);
        match gate.obstacle_of(group, at).or(gate.obstacle(at)) {
            Some(Obstacle::Pause(pause)) => paused(pause),
            Some(Obstacle::RouteConcurrency(limit)) => format!("route {route} is at its concurrency of {limit}"),
            Some(Obstacle::RouteRate(rate)) => format!("route {route} takes {rate} calls a second"),
            Some(Obstacle::GroupConcurrency(limit)) => format!("its group is at the group_concurrency of {limit}"),
            Some(Obstacle::GroupRate(rate)) => format!("its group is at the group_rate of {rate} calls a second"),
            None => self.backend_reason(&lane.backend),
        }
    }

    fn backend_reason(self, backend: &str) -> String {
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

/// The other tasks or jobs that a group waits for.
fn awaited_by(job: &Job, group: &Group) -> String {
    let some = |names: &[String]| {
        let more = if names.len() > DEPENDENCIES_NAMED { " and more" } else { "" };
        format!("{}{more}", names[..names.len().min(DEPENDENCIES_NAMED)].join(", "))
    };
    let steps_go_on = job.saga.as_ref().map(|saga| saga.steps_left > 0);
    match group.node.role {
        Role::Undo if !job.header.halted => "runs only if the job fails or is cancelled".to_owned(),
        Role::Undo if steps_go_on == Some(true) => "waits for the steps that have begun to end".to_owned(),
        Role::Undo => "waits for later steps to be undone".to_owned(),
        _ if job.is_behind_others() => format!("comes after job {}", some(&job.header.after)),
        _ if steps_go_on.is_some() && group.has_condition() => "waits for the steps, and for any undoing".to_owned(),
        _ => format!("depends on {}", some(&group.spec.depends_on)),
    }
}

fn paused(PauseRecord { backend, method, .. }: &PauseRecord) -> String {
    match (backend.as_str(), method.as_str()) {
        (backend, "") => format!("back end {backend} is paused"),
        ("", method) => format!("method {method} is paused"),
        (backend, method) => format!("method {method} of back end {backend} is paused"),
    }
}

fn behind_fence(until: Timestamp) -> String {
    format!("waits until {until}, since a lost delivery of the call before it in its order key may arrive until then")
}

/// Reckoned from the job's submission, so that the words stay the same from one look to the next.
fn wall_time(job: &Job, at: u64) -> Timestamp {
    let submitted = job.header.submitted.unwrap_or_default();
    let time = submitted.time.unwrap_or_default();
    let millis = at.saturating_sub(submitted.at) + time.nanos as u64 / 1_000_000;
    Timestamp { seconds: time.seconds.saturating_add_unsigned((millis + SECOND / 2) / SECOND), nanos: 0 }
}
