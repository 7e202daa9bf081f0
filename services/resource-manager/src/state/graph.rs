//! How the specs of a job wait for each other. All of it follows from the specs and from the tasks' states.

use std::collections::{BTreeSet, HashMap};

use tidegate_proto::tasks::v1::{Halt, UndoState, When};

use super::job::{Group, Job};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Role {
    /// The job's work, which a failure halts and undoes.
    #[default]
    Step,
    /// It has a `when`, or depends on one that has.
    Handler,
    Undo,
}

/// A group's place in the graph. Other groups are named by their positions.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Node {
    pub(crate) role: Role,
    /// A step's undo, or an undo's step.
    pub(crate) partner: Option<usize>,
    pub(crate) needs: Vec<usize>,
    pub(crate) dependents: Vec<usize>,
    pub(crate) tally: Tally,
    /// How many things it still waits for. Its tasks are in line only once that is 0.
    pub(crate) unmet: u32,
    pub(super) follows_failure: bool,
    pub(super) follows_skip: bool,
    /// The same for undoing a step: the end of all steps, and the undoing of each that depends on it.
    pub(super) standing: u32,
    /// One of those could not be undone, so this one stays too.
    pub(super) must_stay: bool,
}

/// How a group's tasks have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    pub(crate) unfinished: u32,
    pub(crate) succeeded: u32,
    pub(crate) failed: u32,
}

/// Where a job with an undo stands.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Saga {
    /// Counts of groups.
    pub(crate) steps_left: u32,
    pub(super) undos_left: u32,
    /// Once the steps have ended: one of them is in doubt, or an undo has failed.
    pub(super) is_stuck: bool,
    pub(super) has_doubt: bool,
}

impl Group {
    /// Whether it runs after dependencies that did not succeed.
    pub(crate) fn has_condition(&self) -> bool {
        matches!(self.spec.when(), When::Failure | When::Always)
    }
}

impl Job {
    /// Sets the edges and the roles, which never change.
    pub(super) fn link(&mut self) {
        let groups = &mut self.groups;
        let steps: Vec<_> = (0..groups.len()).filter(|position| groups[*position].spec.undo.is_some()).collect();
        for (undo, step) in (groups.len() - steps.len()..).zip(steps) {
            (groups[undo].node.role, groups[undo].node.partner) = (Role::Undo, Some(step));
            groups[step].node.partner = Some(undo);
            self.saga = Some(Saga::default());
        }
        if groups.iter().any(|group| !group.spec.depends_on.is_empty()) {
            let positions: HashMap<_, _> = groups.iter().map(|group| group.spec.name.clone()).zip(0..).collect();
            for dependent in 0..groups.len() {
                let names = groups[dependent].spec.depends_on.iter();
                let needs: BTreeSet<usize> = names.filter_map(|name| positions.get(name).copied()).collect();
                needs.iter().for_each(|needed| groups[*needed].node.dependents.push(dependent));
                groups[dependent].node.needs = needs.into_iter().collect();
            }
        }
        let conditional: Vec<_> = (0..groups.len()).filter(|position| groups[*position].has_condition()).collect();
        for position in self.downstream(conditional.clone()).into_iter().chain(conditional) {
            self.groups[position].node.role = Role::Handler;
        }
    }

    /// The groups that depend on any of `positions`, directly or not.
    pub(crate) fn downstream(&self, mut positions: Vec<usize>) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        while let Some(position) = positions.pop() {
            positions.extend(self.groups[position].node.dependents.iter().filter(|it| found.insert(**it)));
        }
        found
    }

    /// Whether a step's failure keeps the others from starting.
    pub(crate) fn halts(&self) -> bool {
        self.saga.is_some() || self.header.halt() != Halt::Unspecified
    }

    /// Whether it still waits for other jobs.
    pub(crate) fn is_behind_others(&self) -> bool {
        !self.header.after.is_empty() && self.header.after_failed.is_empty()
    }

    pub(crate) fn undo_state(&self) -> UndoState {
        match self.saga.as_ref().filter(|_| self.header.halted) {
            None => UndoState::Unspecified,
            Some(Saga { undos_left: 1.., .. }) => UndoState::Undoing,
            Some(Saga { is_stuck: true, .. }) => UndoState::NeedsAttention,
            Some(_) => UndoState::Undone,
        }
    }

    /// The index of the undo of a step's task, or of the task that an undo's reverses.
    pub(crate) fn partner_of(&self, index: u32) -> Option<u32> {
        let group = self.group(index);
        Some(self.groups[group.node.partner?].tasks.start + (index - group.tasks.start))
    }
}
