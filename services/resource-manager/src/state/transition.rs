//! What each change does to a job, with the indexes kept in step.

use prost::Message;
use tidegate_proto::internal::scheduler::v1::{Moment, Setbacks, Settled, Strikes};
use tidegate_proto::tasks::v1::TaskState;

use super::index::Index;
use super::job::{Group, Job, Task};

const COMMAND_ATTEMPTS_KEPT: usize = 100;
/// A call can be tried thousands of times before it expires. This is enough for one that ends after 20 errors.
const CALL_ATTEMPTS_KEPT: usize = 25;

pub(super) struct Transition<'a> {
    pub(super) job: &'a mut Job,
    pub(super) index: &'a mut Index,
}

impl Transition<'_> {
    pub(super) fn update(&mut self, index: u32, change: impl FnOnce(&mut Task)) {
        self.update_with_group(index, |task, _| change(task));
    }

    /// Only a call's group may be changed, since it has no other task that the indexes would then have wrong.
    fn update_with_group(&mut self, index: u32, change: impl FnOnce(&mut Task, &mut Group)) {
        self.index.set_task(self.job, index, false);
        let position = self.job.group_position(index);
        let task = &mut self.job.tasks[index as usize];
        self.job.counts.remove(task.state);
        change(task, &mut self.job.groups[position]);
        self.job.counts.add(task.state);
        self.index.set_task(self.job, index, true);
    }

    pub(super) fn give_turn(&mut self, index: u32, at: u64) {
        self.update_with_group(index, |_, call| (call.has_turn, call.released_at) = (true, at));
    }

    pub(super) fn settle(&mut self, mut settled: Settled) {
        let (index, state, moment) = (settled.index, settled.state(), settled.moment);
        let attempts = settled.attempt.as_ref().map_or(self.job.task(index).attempts, |attempt| attempt.number);
        let due_at = self.job.due_at(self.job.group(index));
        self.update_with_group(index, |task, group| {
            if settled.held_millis > 0 {
                group.released_at = due_at + settled.held_millis;
            }
            (task.state, task.assigned, task.attempts) = (state, false, attempts);
            (task.strikes, task.ready_at) = (settled.strikes.unwrap_or_default(), settled.ready_at);
            group.setbacks = settled.setbacks.unwrap_or(group.setbacks);
            if let Some(new) = settled.reroute.take() {
                group.reroute(new);
            }
        });
        if settled.attempt.is_some() || !settled.not_sent.is_empty() {
            self.extend_history(settled);
        }
        match state {
            TaskState::Waiting => {}
            TaskState::Succeeded => self.release_dependents(self.job.group_position(index), moment),
            _ => self.fail_dependents(self.job.group_position(index)),
        }
        self.note_end(moment);
    }

    pub(super) fn cancel(&mut self, moment: Option<Moment>) {
        self.job.header.cancelled = true;
        for index in self.job.first_unfinished..self.job.indices().end {
            let task = self.job.task(index);
            if !task.has_ended() && !task.assigned {
                self.update(index, |task| task.state = TaskState::Cancelled);
            }
        }
        self.note_end(moment);
    }

    pub(super) fn retry(&mut self, moment: Option<Moment>) {
        self.index.remove_job(self.job);
        let Job { header, groups, tasks, counts, .. } = self.job;
        (header.cancelled, header.ended, header.retried_at) = (false, None, moment.unwrap_or_default().at);
        for task in tasks.iter_mut().filter(|task| task.state != TaskState::Succeeded) {
            counts.remove(task.state);
            (task.state, task.strikes, task.ready_at) = (TaskState::Waiting, Strikes::default(), 0);
            counts.add(task.state);
        }
        for group in groups {
            (group.setbacks, group.has_turn) = (Setbacks::default(), false);
        }
        self.job.first_unfinished = 0;
        self.job.skip_ended();
        self.index.add_job(self.job);
    }

    fn extend_history(&mut self, settled: Settled) {
        let is_call = self.job.group(settled.index).call().is_some();
        let kept = if is_call { CALL_ATTEMPTS_KEPT } else { COMMAND_ATTEMPTS_KEPT };
        let task = &mut self.job.tasks[settled.index as usize];
        let mut history = task.history();
        history.not_sent = settled.not_sent;
        history.attempts.extend(settled.attempt);
        history.attempts.drain(..history.attempts.len().saturating_sub(kept));
        let before = std::mem::replace(&mut task.history, history.encode_to_vec().into()).len() as u64;
        let after = task.history.len() as u64;
        self.job.bytes = self.job.bytes - before + after;
        let memory = self.index.memory.of_kind(self.job);
        *memory = *memory - before + after;
    }

    fn release_dependents(&mut self, position: usize, moment: Option<Moment>) {
        let group = &mut self.job.groups[position];
        group.succeeded += 1;
        if (group.succeeded as usize) < group.tasks.len() {
            return;
        }
        for dependent in group.dependents.clone() {
            if self.job.groups[dependent].unmet > 1 {
                self.job.groups[dependent].unmet -= 1;
                continue;
            }
            // Indexed afresh, which puts them in line.
            let tasks = self.job.groups[dependent].tasks.clone();
            tasks.clone().for_each(|index| self.index.set_task(self.job, index, false));
            let group = &mut self.job.groups[dependent];
            group.unmet = 0;
            if group.call().is_some() {
                group.released_at = moment.unwrap_or_default().at;
            }
            tasks.for_each(|index| self.index.set_task(self.job, index, true));
        }
    }

    fn fail_dependents(&mut self, position: usize) {
        let mut doomed = self.job.groups[position].dependents.clone();
        while let Some(position) = doomed.pop() {
            let group = &self.job.groups[position];
            // The tasks of a group that has never been released all stand alike.
            if !self.job.task(group.tasks.start).has_ended() {
                doomed.extend(&group.dependents);
                for index in group.tasks.clone() {
                    self.update(index, |task| task.state = TaskState::DependencyFailed);
                }
            }
        }
    }

    fn note_end(&mut self, moment: Option<Moment>) {
        self.job.skip_ended();
        if self.job.has_ended() && self.job.header.ended.is_none() {
            self.job.header.ended = moment;
            self.index.add_ending(self.job);
        }
    }
}
