//! What follows from the end of a task: others are let go, skipped, failed or undone.
//!
//! Every count goes down once for each group that ends, in whatever order. So [`Transition::rebuild`] can get a job's
//! counts from its tasks' states alone, by the same steps that kept them while it ran.

use tidegate_proto::tasks::v1::{TaskState, When};

use super::counts::Counts;
use super::graph::{Role, Saga, Tally};
use super::job::Job;
use super::transition::Transition;

/// What has happened to the group at a position, and has yet to be followed up.
pub(super) enum Event {
    /// Its first task has failed.
    Failed(usize),
    Ended(usize),
    /// Nothing stands in the way of undoing this step.
    Cleared(usize),
}

impl Transition<'_> {
    /// Counts afresh, and ends the tasks that can no longer run. The job must be in no index.
    pub(super) fn rebuild(job: &mut Job) {
        let (is_saga, mut counts) = (job.saga.is_some(), Counts::default());
        let mut saga = Saga::default();
        for position in 0..job.groups.len() {
            let (group, mut tally) = (&job.groups[position], Tally::default());
            for task in group.tasks.clone().map(|index| job.task(index)) {
                counts.add(task.state);
                tally.unfinished += u32::from(!task.has_ended());
                tally.succeeded += u32::from(task.state == TaskState::Succeeded);
                tally.failed += u32::from(task.has_failed());
            }
            let standing = group.node.dependents.iter().filter(|it| job.groups[**it].node.role == Role::Step).count();
            // One with no dependencies waits for other jobs, or an undo for its step to be cleared.
            let unmet = group.node.needs.len().max(1) as u32 + u32::from(is_saga && group.has_condition());
            let node = &mut job.groups[position].node;
            (node.tally, node.unmet, node.standing) = (tally, unmet, standing as u32 + 1);
            (node.follows_failure, node.follows_skip, node.must_stay) = (false, false, false);
            saga.steps_left += u32::from(node.role == Role::Step);
            saga.undos_left += u32::from(node.role == Role::Undo);
        }
        (job.counts, job.saga, job.first_unfinished) = (counts, is_saga.then_some(saga), 0);

        let mut rebuilding = Transition::new(job, None, None);
        for (position, group) in rebuilding.job.groups.iter().enumerate().filter(|(_, it)| it.node.role != Role::Undo) {
            let Tally { failed, unfinished, .. } = group.node.tally;
            rebuilding.events.extend((failed > 0).then_some(Event::Failed(position)));
            rebuilding.events.extend((unfinished == 0).then_some(Event::Ended(position)));
        }
        if !rebuilding.job.is_behind_others() {
            rebuilding.let_roots_go();
        }
        rebuilding.follow_up();
    }

    /// The jobs that it waited for have ended.
    pub(super) fn let_roots_go(&mut self) {
        let has_failed = !self.job.header.after_failed.is_empty();
        for position in 0..self.job.groups.len() {
            let node = &mut self.job.groups[position].node;
            if node.needs.is_empty() && node.role != Role::Undo {
                node.follows_failure = has_failed;
                self.meet(position);
            }
        }
    }

    pub(super) fn follow_up(&mut self) {
        while let Some(event) = self.events.pop_front() {
            match event {
                Event::Failed(position) => self.fail_dependents(position),
                Event::Ended(position) if self.job.groups[position].node.role == Role::Undo => {
                    self.undo_ended(position)
                }
                Event::Ended(position) => self.group_ended(position),
                Event::Cleared(step) => self.undo(step),
            }
        }
        self.job.skip_ended();
    }

    /// They need not wait for the rest of an array.
    fn fail_dependents(&mut self, position: usize) {
        for dependent in self.job.groups[position].node.dependents.clone() {
            if !self.job.groups[dependent].has_condition() {
                self.end_group(dependent, TaskState::DependencyFailed);
            }
        }
    }

    fn group_ended(&mut self, position: usize) {
        let ended = &self.job.groups[position].node;
        let (tally, role) = (ended.tally, ended.role);
        for dependent in ended.dependents.clone() {
            let node = &mut self.job.groups[dependent].node;
            node.follows_failure |= tally.failed > 0;
            node.follows_skip |= tally.succeeded == 0;
            self.meet(dependent);
        }
        if let Some(saga) = self.job.saga.as_mut().filter(|_| role == Role::Step) {
            saga.steps_left -= 1;
            if saga.steps_left == 0 {
                self.steps_ended();
            }
        }
    }

    /// One of the things that a group waits for has happened.
    fn meet(&mut self, position: usize) {
        let group = &mut self.job.groups[position];
        if group.node.unmet > 1 {
            group.node.unmet -= 1;
            return;
        }
        let ending = match (group.spec.when(), group.node.follows_failure) {
            (When::Always, _) | (When::Failure, true) => None,
            (When::Failure, false) => Some(TaskState::Skipped),
            (_, true) => Some(TaskState::DependencyFailed),
            (_, false) => group.node.follows_skip.then_some(TaskState::Skipped),
        };
        if let Some(state) = ending {
            self.end_group(position, state);
        }
        self.release(position);
    }

    /// Puts a group's waiting tasks in line.
    fn release(&mut self, position: usize) {
        let tasks = self.job.groups[position].tasks.clone();
        tasks.clone().for_each(|index| self.set_indexed(index, false));
        let group = &mut self.job.groups[position];
        group.node.unmet = 0;
        if let Some(moment) = self.moment.filter(|_| group.call().is_some()) {
            group.released_at = moment.at;
        }
        tasks.for_each(|index| self.set_indexed(index, true));
    }

    fn end_group(&mut self, position: usize, state: TaskState) {
        if self.job.groups[position].node.tally.unfinished > 0 {
            self.job.groups[position].tasks.clone().for_each(|index| self.end_if_waiting(index, state));
        }
    }

    pub(super) fn end_if_waiting(&mut self, index: u32, state: TaskState) {
        let task = self.job.task(index);
        if !task.has_ended() && !task.assigned {
            self.update(index, |task| task.state = state);
        }
    }

    /// Now it is known whether the steps are undone. One that was in doubt may have succeeded after all.
    fn steps_ended(&mut self) {
        let Job { header, groups, tasks, saga: Some(saga), .. } = &mut *self.job else { return };
        let steps: Vec<_> = (0..groups.len()).filter(|position| groups[*position].node.role == Role::Step).collect();
        let has_failed = steps.iter().any(|step| groups[*step].node.tally.failed > 0);
        header.halted = has_failed || (header.halted && header.cancelled);
        saga.has_doubt = tasks.iter().any(|task| task.in_doubt);
        saga.is_stuck = saga.has_doubt;
        steps.into_iter().for_each(|step| self.clear(step, false));
    }

    /// One of the things that undoing a step waits for has happened.
    fn clear(&mut self, step: usize, must_stay: bool) {
        let node = &mut self.job.groups[step].node;
        node.must_stay |= must_stay;
        node.standing -= 1;
        if node.standing == 0 {
            self.events.push_back(Event::Cleared(step));
        }
    }

    fn undo(&mut self, step: usize) {
        let group = &self.job.groups[step];
        let Some(undo) = group.node.partner else { return self.clear_needs(step, false) };
        // While a step is in doubt, it may yet turn out that all have succeeded.
        let must_stay = group.node.must_stay || self.job.saga.as_ref().is_some_and(|saga| saga.has_doubt);
        if self.job.groups[undo].node.tally.unfinished == 0 {
            self.events.push_back(Event::Ended(undo));
        }
        for (done, undoing) in group.tasks.clone().zip(self.job.groups[undo].tasks.clone()) {
            let task = self.job.task(done);
            if !self.job.header.halted || !(task.state == TaskState::Succeeded || task.in_doubt) {
                self.end_if_waiting(undoing, TaskState::Skipped);
            } else if must_stay {
                self.end_if_waiting(undoing, TaskState::DependencyFailed);
            }
        }
        self.release(undo);
    }

    fn undo_ended(&mut self, undo: usize) {
        let node = &self.job.groups[undo].node;
        let (has_failed, Some(step), Some(saga)) = (node.tally.failed > 0, node.partner, &mut self.job.saga) else {
            return;
        };
        saga.is_stuck |= has_failed;
        saga.undos_left -= 1;
        if saga.undos_left == 0 {
            for position in 0..self.job.groups.len() {
                if self.job.groups[position].has_condition() {
                    self.meet(position);
                }
            }
        }
        self.clear_needs(step, has_failed);
    }

    fn clear_needs(&mut self, step: usize, still_stands: bool) {
        let node = &self.job.groups[step].node;
        let must_stay = still_stands || node.must_stay;
        node.needs.clone().into_iter().for_each(|needed| self.clear(needed, must_stay));
    }
}
