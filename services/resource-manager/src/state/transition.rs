//! What each change does to a job, with the indexes kept in step.

use std::collections::VecDeque;

use prost::Message;
use tidegate_proto::internal::scheduler::v1::{Moment, Settled};
use tidegate_proto::tasks::v1::{Halt, TaskState};

use super::flow::Event;
use super::graph::Role;
use super::index::Index;
use super::job::{Group, Job, Task};

const COMMAND_ATTEMPTS_KEPT: usize = 100;
/// A call can be tried thousands of times before it expires. This is enough for one that ends after 20 errors.
const CALL_ATTEMPTS_KEPT: usize = 25;

pub(super) struct Transition<'a> {
    pub(super) job: &'a mut Job,
    /// Unset while the job is being built.
    pub(super) index: Option<&'a mut Index>,
    pub(super) moment: Option<Moment>,
    pub(super) events: VecDeque<Event>,
}

impl<'a> Transition<'a> {
    pub(super) fn new(job: &'a mut Job, index: Option<&'a mut Index>, moment: Option<Moment>) -> Self {
        Self { job, index, moment, events: VecDeque::new() }
    }

    pub(super) fn update(&mut self, index: u32, change: impl FnOnce(&mut Task)) {
        self.update_with_group(index, |task, _| change(task));
    }

    /// Only a call's group may be changed, since it has no other task that the indexes would then have wrong.
    /// The task must not have ended.
    fn update_with_group(&mut self, index: u32, change: impl FnOnce(&mut Task, &mut Group)) {
        self.set_indexed(index, false);
        let position = self.job.group_position(index);
        let (task, group) = (&mut self.job.tasks[index as usize], &mut self.job.groups[position]);
        self.job.counts.remove(task.state);
        change(task, group);
        self.job.counts.add(task.state);
        if task.has_ended() {
            let tally = &mut group.node.tally;
            task.stopping = false;
            tally.unfinished -= 1;
            tally.succeeded += u32::from(task.state == TaskState::Succeeded);
            tally.failed += u32::from(task.has_failed());
            self.events.extend((task.has_failed() && tally.failed == 1).then_some(Event::Failed(position)));
            self.events.extend((tally.unfinished == 0).then_some(Event::Ended(position)));
        }
        self.set_indexed(index, true);
    }

    pub(super) fn set_indexed(&mut self, index: u32, is_there: bool) {
        if let Some(indexes) = &mut self.index {
            indexes.set_task(self.job, index, is_there);
        }
    }

    pub(super) fn give_turn(&mut self, index: u32, at: u64) {
        if !self.job.task(index).has_ended() {
            self.update_with_group(index, |_, call| (call.has_turn, call.released_at) = (true, at));
        }
    }

    pub(super) fn settle(&mut self, mut settled: Settled) {
        let (index, state, group) = (settled.index, settled.state(), self.job.group(settled.index));
        let attempts = settled.attempt.as_ref().map_or(self.job.task(index).attempts, |attempt| attempt.number);
        let (due_at, call_bytes, role) = (self.job.due_at(group), group.call_bytes, group.node.role);
        let placement = settled.placement.take().map(|placement| (placement, self.job.header.caller.clone()));
        let was_stopping = self.job.task(index).stopping;
        self.update_with_group(index, |task, group| {
            if settled.held_millis > 0 {
                group.released_at = due_at + settled.held_millis;
            }
            (task.state, task.assigned, task.attempts) = (state, false, attempts);
            (task.strikes, task.ready_at) = (settled.strikes.unwrap_or_default(), settled.ready_at);
            task.in_doubt = settled.in_doubt.unwrap_or(task.in_doubt);
            group.setbacks = settled.setbacks.unwrap_or(group.setbacks);
            if let Some(new) = settled.reroute.take() {
                group.reroute(new);
            }
            if let Some((new, caller)) = placement {
                group.place(new, &caller);
            }
        });
        self.resize(call_bytes, self.job.group(index).call_bytes);
        if settled.attempt.is_some() || !settled.not_sent.is_empty() {
            self.extend_history(settled);
        }
        self.follow_up();
        // A task that a user has stopped is no reason to stop the others, unless they are to be undone.
        let is_failure = self.job.task(index).has_failed() && (!was_stopping || self.job.saga.is_some());
        if is_failure && role == Role::Step && self.job.halts() {
            self.halt();
        }
        self.finish();
    }

    pub(super) fn cancel(&mut self) {
        self.job.header.cancelled = true;
        self.job.header.halted |= self.job.saga.as_ref().is_some_and(|saga| saga.steps_left > 0);
        // A handler that has yet to start is there for this very case.
        self.wind_up(true, |group| match group.node.role {
            Role::Step => true,
            Role::Handler => group.node.unmet == 0,
            Role::Undo => false,
        });
        self.finish();
    }

    pub(super) fn cancel_task(&mut self, index: u32) {
        if self.job.task(index).has_ended() {
            return;
        }
        self.stop(index);
        self.follow_up();
        if self.job.saga.is_some() && self.job.group(index).node.role == Role::Step && self.job.task(index).has_ended()
        {
            self.halt();
        }
        self.finish();
    }

    /// A job that this one waits for has ended. `failure` is empty if that lets it go.
    pub(super) fn awaited_ended(&mut self, awaited: &str, failure: String) {
        if !self.job.is_behind_others() {
            return;
        }
        self.index.iter_mut().for_each(|index| index.set_follower(self.job, false));
        self.job.header.after.retain(|id| id != awaited || !failure.is_empty());
        self.job.header.after_failed = failure;
        self.index.iter_mut().for_each(|index| index.set_follower(self.job, true));
        if !self.job.is_behind_others() {
            self.let_roots_go();
        }
        self.finish();
    }

    /// Lets no more steps start.
    fn halt(&mut self) {
        if !std::mem::replace(&mut self.job.header.halted, true) {
            self.wind_up(self.job.header.halt() == Halt::Now, |group| group.node.role == Role::Step);
        }
    }

    /// Ends the waiting tasks of the groups that are `affected`, and if it `stops` then the running ones too.
    fn wind_up(&mut self, stops: bool, affected: impl Fn(&Group) -> bool) {
        for position in 0..self.job.groups.len() {
            let group = &self.job.groups[position];
            if group.node.tally.unfinished == 0 || !affected(group) {
                continue;
            }
            // Only its answer can tell whether such a call has to be undone.
            let needs_answer = self.job.saga.is_some() && group.node.role == Role::Step && group.call().is_some();
            for index in group.tasks.clone() {
                let task = self.job.task(index);
                if !task.has_ended() && !task.in_doubt && (!task.assigned || (stops && !needs_answer)) {
                    self.stop(index);
                }
            }
        }
    }

    fn stop(&mut self, index: u32) {
        self.update(index, |task| if task.assigned { task.stopping = true } else { task.state = TaskState::Cancelled });
    }

    fn extend_history(&mut self, settled: Settled) {
        let is_call = self.job.group(settled.index).call().is_some();
        let kept = if is_call { CALL_ATTEMPTS_KEPT } else { COMMAND_ATTEMPTS_KEPT };
        let task = &mut self.job.tasks[settled.index as usize];
        let mut history = task.history();
        (history.not_sent, history.values) = (settled.not_sent, settled.values);
        if settled.request.is_some() {
            (history.request, history.request_revision) = (settled.request, settled.request_revision);
        }
        history.attempts.extend(settled.attempt);
        history.attempts.drain(..history.attempts.len().saturating_sub(kept));
        let before = std::mem::replace(&mut task.history, history.encode_to_vec().into()).len() as u64;
        let after = task.history.len() as u64;
        self.resize(before, after);
    }

    /// A part of the job has changed its size.
    fn resize(&mut self, before: u64, after: u64) {
        self.job.bytes = self.job.bytes - before + after;
        if let Some(memory) = self.index.as_mut().map(|index| index.memory.of_kind(self.job)) {
            *memory = *memory - before + after;
        }
    }

    pub(super) fn finish(&mut self) {
        self.follow_up();
        if self.job.has_ended() && self.job.header.ended.is_none() {
            self.job.header.ended = self.moment;
            self.index.iter_mut().for_each(|index| index.add_ending(self.job));
        }
    }
}
