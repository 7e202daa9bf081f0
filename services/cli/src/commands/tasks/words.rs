//! Jobs, tasks and attempts in words.

use std::time::{Duration, SystemTime};

use prost_types::Timestamp;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Attempt, Interruption, Job, Outcome, Task, TaskCounts, TaskState, UndoState};
use tidegate_rpc::status::code_name;

use crate::output::{enum_words, printable};

/// `TASK_STATE_TIMED_OUT` as "timed out".
pub(crate) fn state(name: &str) -> String {
    enum_words(name, "_STATE_")
}

/// Such as "3 succeeded, 1 failed".
pub(crate) fn counts(counts: &TaskCounts) -> String {
    let named = [
        (counts.succeeded, "succeeded"),
        (counts.failed, "failed"),
        (counts.timed_out, "timed out"),
        (counts.lost, "lost"),
        (counts.expired, "expired"),
        (counts.dependency_failed, "dependency failed"),
        (counts.cancelled, "cancelled"),
        (counts.skipped, "skipped"),
        (counts.running, "running"),
        (counts.waiting, "waiting"),
    ];
    let parts: Vec<_> =
        named.iter().filter(|(count, _)| *count > 0).map(|(count, name)| format!("{count} {name}")).collect();
    parts.join(", ")
}

/// With how far its undoing is.
pub(crate) fn job_state(job: &Job) -> String {
    let undoing = match job.undo_state() {
        UndoState::Unspecified => "",
        UndoState::Undoing => ", undoing",
        UndoState::Undone => ", undone",
        UndoState::NeedsAttention => ", needs attention",
    };
    state(job.state().as_str_name()) + undoing
}

pub(crate) fn task_state(task: &Task) -> String {
    state(task.state().as_str_name()) + if task.outcome_unknown { ", outcome unknown" } else { "" }
}

/// The same, and whether it is undone, if its undo is among `tasks`.
pub(crate) fn step_state(task: &Task, tasks: &[Task]) -> String {
    let undo = task.undo_index.and_then(|index| tasks.get(tasks.binary_search_by_key(&index, |it| it.index).ok()?));
    task_state(task) + if undo.is_some_and(|undo| undo.state() == TaskState::Succeeded) { ", undone" } else { "" }
}

pub(crate) fn shorten(text: &str, characters: usize) -> String {
    text.char_indices().nth(characters).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

/// Such as "failed (3 succeeded, 1 failed)".
pub(crate) fn job(job: &Job) -> String {
    let (state, tasks) = (job_state(job), job.counts.unwrap_or_default());
    if tasks.total == 1 && counts(&tasks) == format!("1 {state}") {
        state
    } else {
        format!("{state} ({})", counts(&tasks))
    }
}

/// What became of an attempt, to follow its subject.
pub(crate) fn outcome(outcome: &Outcome) -> String {
    let end = match &outcome.end {
        Some(End::ExitCode(code)) => format!("exited with {code}"),
        Some(End::Signal(signal)) => format!("was ended by signal {signal}"),
        Some(End::Reply(reply)) if reply.message.is_empty() => format!("was answered {}", code_name(reply.code.into())),
        Some(End::Reply(reply)) => format!("was answered {}: {}", code_name(reply.code.into()), reply.message),
        Some(End::Interruption(interruption)) => match Interruption::try_from(*interruption) {
            Ok(Interruption::TimedOut) => "timed out".to_owned(),
            Ok(Interruption::Cancelled) => "was cancelled".to_owned(),
            Ok(Interruption::Lost) => "was lost".to_owned(),
            _ => "was interrupted".to_owned(),
        },
        None => "ended".to_owned(),
    };
    printable(&if outcome.message.is_empty() { end } else { format!("{end}: {}", outcome.message) })
}

/// The outcome that is an ended task's result. One that was cancelled between attempts, say, has none.
pub(crate) fn result(task: &Task) -> Option<&Outcome> {
    let decided =
        matches!(task.state(), TaskState::Succeeded | TaskState::Failed | TaskState::TimedOut | TaskState::Lost);
    task.attempts.last().filter(|_| decided)?.outcome.as_ref()
}

/// What Tidegate has to add about a command that exited, unless the notice of a cut has said it.
pub(crate) fn remark(task: &Task) -> Option<String> {
    let result = result(task).filter(|result| !result.message.is_empty() && !result.output_truncated)?;
    Some(printable(&result.message))
}

/// What became of an ended task, to follow its subject.
pub(crate) fn ending(task: &Task) -> String {
    match (result(task), task.state()) {
        (Some(result), _) if task.attempts.len() > 1 => format!("{} (attempt {})", outcome(result), last_number(task)),
        (Some(result), _) => outcome(result),
        (None, TaskState::Cancelled) => "was cancelled".to_owned(),
        (None, TaskState::DependencyFailed) => {
            "did not run, since a task that it depends on did not succeed".to_owned()
        }
        (None, other) => state(other.as_str_name()),
    }
}

/// 0 if the task has had no attempt.
pub(crate) fn last_number(task: &Task) -> u32 {
    task.attempts.last().map_or(0, |attempt| attempt.number)
}

/// A task's name and its item, as far as it has them.
pub(crate) fn label(task: &Task) -> String {
    let parts = [task.name.as_str().into(), String::from_utf8_lossy(&task.input)];
    printable(&parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" "))
}

/// Such as "task 3 (resize a.png)".
pub(crate) fn subject(task: &Task) -> String {
    match label(task) {
        label if label.is_empty() => format!("task {}", task.index),
        label => format!("task {} ({label})", task.index),
    }
}

pub(crate) fn time(at: Option<Timestamp>) -> String {
    // The formatter fails outside these years.
    let at = at.filter(|at| (0..253_402_300_800).contains(&at.seconds)).and_then(|at| SystemTime::try_from(at).ok());
    at.map_or_else(String::new, |at| humantime::format_rfc3339_seconds(at).to_string())
}

pub(crate) fn run_time(attempt: &Attempt) -> String {
    let read = |at: Option<Timestamp>| SystemTime::try_from(at?).ok();
    let took =
        read(attempt.start_time).zip(read(attempt.end_time)).and_then(|(start, end)| end.duration_since(start).ok());
    took.map_or_else(String::new, duration)
}

pub(crate) fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}
