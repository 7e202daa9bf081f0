//! A job's steps and undos as their user wrote them, and why it needs attention.

use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{TaskSpec, TaskState, Undo, UndoState, undo};

use super::calls::as_shown;
use crate::outcome::last_failure;
use crate::state::graph::Role;
use crate::state::job::{Group, Job, Task};

const FAULTS_NAMED: usize = 3;
/// The characters of a back end's error that are repeated.
const MAX_QUOTED: usize = 200;

pub(super) fn task_name(job: &Job, index: u32) -> String {
    let group = job.group(index);
    match job.partner_of(index).filter(|_| group.node.role == Role::Undo) {
        Some(step) if job.group(step).spec.name.is_empty() => format!("undo task {step}"),
        Some(step) => format!("undo {}", job.group(step).spec.name),
        None => group.spec.name.clone(),
    }
}

/// Without its array, which may be very large.
pub(super) fn spec_as_given(job: &Job, index: u32) -> TaskSpec {
    let group = job.group(index);
    let undo = group.node.partner.filter(|_| group.node.role != Role::Undo).map(|undo| &job.groups[undo]);
    let undo = undo.map(|undo| Undo {
        work: work_of(undo).map(|work| match work {
            Work::Command(command) => undo::Work::Command(command),
            Work::Call(call) => undo::Work::Call(call),
        }),
        attempts: undo.spec.attempts,
        backoff: undo.spec.backoff,
        timeout: undo.spec.timeout,
    });
    let TaskSpec { name, depends_on, requirements, .. } = &group.spec;
    let (name, depends_on, requirements) = (name.clone(), depends_on.clone(), requirements.clone());
    TaskSpec {
        work: work_of(group),
        name,
        depends_on,
        requirements,
        array: None,
        undo: undo.map(Box::new),
        ..group.spec
    }
}

fn work_of(group: &Group) -> Option<Work> {
    let Some(mut call) = group.call().map(as_shown) else { return group.spec.work.clone() };
    if !call.json_body.is_empty() {
        call.body.clear();
    }
    Some(Work::Call(call))
}

/// With the words of its last answer, which may be Tidegate's own.
fn quoted_failure(task: &Task) -> String {
    match task.history().attempts.pop().and_then(|attempt| attempt.outcome?.end) {
        Some(End::Reply(reply)) if !reply.message.is_empty() => {
            format!("{} ({:.MAX_QUOTED$})", last_failure(task), reply.message)
        }
        _ => last_failure(task),
    }
}

/// Empty unless it needs attention.
pub(super) fn attention(job: &Job) -> String {
    if job.undo_state() != UndoState::NeedsAttention {
        return String::new();
    }
    let fault = |index: u32| {
        let (task, group) = (job.task(index), job.group(index));
        let subject = || match task_name(job, index) {
            name if name.is_empty() => format!("task {index}"),
            name => format!("task {index} ({name})"),
        };
        if task.in_doubt {
            return Some(format!(
                "nobody knows whether {} took effect, so nothing is undone{}",
                subject(),
                quoted_failure(task)
            ));
        }
        let has_failed =
            group.node.role == Role::Undo && task.has_failed() && task.state != TaskState::DependencyFailed;
        has_failed.then(|| format!("{} did not succeed{}", subject(), quoted_failure(task)))
    };
    let faults: Vec<_> = job.indices().filter_map(fault).take(FAULTS_NAMED).collect();
    format!(
        "{}. Mend the cause, and `tidegate job retry {} --no-restart` goes on from there",
        faults.join(". Also, "),
        job.header.job_id
    )
}
