//! Which tasks a retry runs again.

use std::collections::BTreeSet;

use tidegate_proto::internal::scheduler::v1::{Setbacks, Strikes};
use tidegate_proto::tasks::v1::{TaskState, UndoState};

use super::graph::Role;
use super::job::{Job, Task};
use super::transition::Transition;

impl Transition<'_> {
    pub(super) fn retry(&mut self) {
        let (undo_state, at) = (self.job.undo_state(), self.moment.unwrap_or_default().at);
        let is_wanted = |role: Role, task: &Task| match (undo_state, role) {
            (UndoState::Undone, _) => true,
            (UndoState::NeedsAttention, Role::Step) => task.in_doubt,
            (UndoState::Unspecified, Role::Undo) => false,
            _ => task.state != TaskState::Succeeded,
        };
        self.reshape(|job| {
            let wanted = job.indices().filter(|index| is_wanted(job.group(*index).node.role, job.task(*index)));
            let wanted: Vec<_> = wanted.collect();
            // Those that were skipped are only judged again, and most will be skipped again.
            let rerun = wanted.iter().filter(|index| job.task(**index).state != TaskState::Skipped);
            let downstream =
                job.downstream(Vec::from_iter(BTreeSet::from_iter(rerun.map(|it| job.group_position(*it)))));
            wanted.into_iter().for_each(|index| job.reset(index, undo_state == UndoState::Undone));
            job.reset_among(downstream, |role, _| role == Role::Handler);
            job.header.retried_at = at;
            if undo_state != UndoState::NeedsAttention {
                (job.header.cancelled, job.header.halted) = (false, false);
                job.header.after_failed.clear();
            }
        });
    }

    /// Also those that it kept from running, and the handlers that follow it.
    pub(super) fn retry_task(&mut self, index: u32) {
        let (position, at) = (self.job.group_position(index), self.moment.unwrap_or_default().at);
        self.reshape(|job| {
            job.reset(index, false);
            let is_wanted = |role, task: &Task| role == Role::Handler || task.state == TaskState::DependencyFailed;
            job.reset_among(job.downstream(vec![position]), is_wanted);
            (job.header.cancelled, job.header.halted) = (false, false);
            if job.groups[position].call().is_some() {
                job.groups[position].released_at = at;
            }
        });
    }

    fn reshape(&mut self, change: impl FnOnce(&mut Job)) {
        self.index.iter_mut().for_each(|index| index.remove_job(self.job));
        change(self.job);
        self.job.header.ended = None;
        Transition::rebuild(self.job);
        self.index.iter_mut().for_each(|index| index.add_job(self.job));
        self.finish();
    }
}

impl Job {
    fn reset_among(&mut self, groups: BTreeSet<usize>, is_wanted: impl Fn(Role, &Task) -> bool) {
        for position in groups {
            for index in self.groups[position].tasks.clone() {
                if self.task(index).has_ended() && is_wanted(self.groups[position].node.role, self.task(index)) {
                    self.reset(index, false);
                }
            }
        }
    }

    /// A call that is to take effect `anew` needs another key, or its back end would only repeat its answer.
    fn reset(&mut self, index: u32, anew: bool) {
        let position = self.group_position(index);
        let (task, group) = (&mut self.tasks[index as usize], &mut self.groups[position]);
        group.restarts += u32::from(group.call().is_some() && (anew || task.state == TaskState::Succeeded));
        (group.setbacks, group.has_turn) = (Setbacks::default(), false);
        (task.state, task.strikes, task.ready_at) = (TaskState::Waiting, Strikes::default(), 0);
    }
}
