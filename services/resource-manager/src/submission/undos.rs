//! Makes tasks of the undos of a job.

use std::collections::HashMap;

use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{TaskSpec, Undo, When, undo};

/// One for each task that has an undo, in their order.
pub(super) fn specs_of(tasks: &[TaskSpec]) -> Vec<TaskSpec> {
    let spec_of = |task: &TaskSpec| {
        let Undo { work, attempts, backoff, timeout } = *task.undo.clone()?;
        let (work, requirements) = match work {
            Some(undo::Work::Command(command)) => (Some(Work::Command(command)), task.requirements.clone()),
            Some(undo::Work::Call(call)) => (Some(Work::Call(call)), None),
            None => (None, None),
        };
        Some(TaskSpec {
            work,
            attempts,
            backoff,
            timeout,
            requirements,
            array: task.array.clone(),
            ..TaskSpec::default()
        })
    };
    tasks.iter().filter_map(spec_of).collect()
}

/// Puts them after the tasks, which keep only the mark that they have one.
pub(super) fn append(tasks: &mut Vec<TaskSpec>) {
    let undos = specs_of(tasks);
    tasks.iter_mut().flat_map(|task| &mut task.undo).for_each(|undo| **undo = Undo::default());
    tasks.extend(undos);
}

/// The position of a task that has an undo, though it would run only after the undoing.
pub(super) fn of_a_handler(tasks: &[TaskSpec], positions: &HashMap<&str, usize>) -> Option<usize> {
    let with_undo = tasks.iter().enumerate().filter(|(_, task)| task.undo.is_some());
    let mut open: Vec<_> = with_undo.map(|(position, _)| (position, position)).collect();
    let mut is_seen = vec![false; tasks.len()];
    while let Some((position, origin)) = open.pop() {
        if matches!(tasks[position].when(), When::Failure | When::Always) {
            return Some(origin);
        }
        if !std::mem::replace(&mut is_seen[position], true) {
            open.extend(tasks[position].depends_on.iter().map(|name| (positions[name.as_str()], origin)));
        }
    }
    None
}
