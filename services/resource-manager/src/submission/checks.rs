//! What a job and each of its tasks must keep to.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;
use prost_types::Duration;
use tidegate_proto::internal::calls::v1::Destination;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, Command, Halt, SubmitJobRequest, TaskSpec, When};
use tidegate_rpc::{MAX_CALL_BODY_BYTES, Reason, Refusal};

use super::{MAX_SPECS, MAX_TASKS, undos};
use crate::command::{self, Markers, NUMBER_BYTES};
use crate::dependencies;
use crate::state::job::{call_of, task_count};
use crate::time::{LONGEST, millis};

const MAX_COMMAND_BYTES: usize = 8 << 20;
const MAX_METADATA_BYTES: usize = 256 << 10;
const MAX_REQUIREMENTS_BYTES: usize = 4096;
const MAX_NAME_BYTES: usize = 256;
const MAX_KEY_BYTES: usize = 1024;
const MAX_ATTEMPTS: u32 = 100;
const MAX_AFTER: usize = 100;
const MAX_MARKER_BYTES: usize = 32;

pub(crate) fn check_queue_name(name: &str) -> Result<(), Refusal> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if (1..=64).contains(&name.len()) && name.bytes().all(allowed) {
        return Ok(());
    }
    Err(Reason::QueueInvalid.refusal(format!("{name:?} cannot name a queue; use up to 64 letters, digits, . _ and -")))
}

pub(crate) fn check_duration(field: &str, duration: Option<Duration>) -> Result<(), String> {
    match duration {
        Some(Duration { seconds, nanos }) if seconds < 0 || nanos < 0 => Err(format!("its {field} is negative")),
        _ if millis(duration) == Some(LONGEST) => Err(format!("its {field} must be under 3,650 days")),
        _ => Ok(()),
    }
}

/// `undos` are those of its tasks, as specs of their own.
pub(super) fn check_job(
    job_id: &str,
    job: &SubmitJobRequest,
    undos: &[TaskSpec],
    destinations: &[Destination],
) -> Result<(), Refusal> {
    let refuse = |problem: String| Reason::JobInvalid.refusal(format!("the job is refused: {problem}"));
    check_queue_name(&job.queue)?;
    check_size("id", job_id.len(), MAX_NAME_BYTES).map_err(refuse)?;
    check_size("name", job.name.len(), MAX_NAME_BYTES).map_err(refuse)?;
    check_size("request id or idempotency key", job.request_id.len(), MAX_KEY_BYTES).map_err(refuse)?;
    check_duration("retention", job.retention).map_err(refuse)?;
    check_duration("failed_retention", job.failed_retention).map_err(refuse)?;
    if job.tasks.is_empty() {
        return Err(refuse("it has no tasks".into()));
    }
    Halt::try_from(job.halt).map_err(|_| refuse(format!("{} is no halt", job.halt)))?;
    check_after(&job.after)?;
    let all = || job.tasks.iter().chain(undos);
    let (specs, tasks) = (all().count(), all().map(task_count).sum::<u64>());
    if specs > MAX_SPECS || tasks > MAX_TASKS {
        let message = format!(
            "the job has {tasks} tasks in {specs} entries, and the limits are {MAX_TASKS} and {MAX_SPECS}; \
             split it, or use arrays"
        );
        return Err(Reason::JobTooLarge.refusal(message));
    }
    let (mut positions, mut undos_left) = (HashMap::new(), undos.iter());
    for (position, spec) in job.tasks.iter().enumerate() {
        let refuse = |problem: String| refusal(spec, position, &problem);
        check_spec(spec).map_err(refuse)?;
        if let Some(undo) = spec.undo.as_ref().and_then(|_| undos_left.next()) {
            if undo.array.is_some() && call_of(undo).is_some() {
                return Err(refuse("an array is undone item by item, so its undo must be a command".into()));
            }
            check_spec(undo).map_err(|problem| refuse(format!("in its undo, {problem}")))?;
        }
        if !spec.name.is_empty() && positions.insert(spec.name.as_str(), position).is_some() {
            return Err(refuse("another task has its name".into()));
        }
    }
    if all().filter_map(call_of).count() != destinations.len() {
        let message = "a call must be checked against its route; submit a job with calls through a gateway, whole, and \
                       in at most 15 MiB";
        return Err(Reason::CallUnchecked.refusal(message));
    }
    dependencies::check(&job.tasks, &positions)?;
    let Some(position) = undos::of_a_handler(&job.tasks, &positions) else { return Ok(()) };
    let problem = "it has a `when`, or depends on a task that has, so it runs after the undoing and can have no undo";
    Err(refusal(&job.tasks[position], position, problem))
}

fn check_after(ids: &[String]) -> Result<(), Refusal> {
    if ids.len() <= MAX_AFTER {
        return Ok(());
    }
    Err(Reason::JobTooLarge.refusal(format!("a job may come after {MAX_AFTER} others, not {}", ids.len())))
}

fn refusal(spec: &TaskSpec, position: usize, problem: &str) -> Refusal {
    Reason::TaskInvalid
        .refusal(format!("{} is refused: {problem}", tidegate_rpc::text::task_in_job(&spec.name, position)))
}

fn check_spec(spec: &TaskSpec) -> Result<(), String> {
    check_size("name", spec.name.len(), MAX_NAME_BYTES)?;
    check_size("requirements", spec.requirements.as_ref().map_or(0, Message::encoded_len), MAX_REQUIREMENTS_BYTES)?;
    for (field, duration) in [("backoff", spec.backoff), ("timeout", spec.timeout), ("delay", spec.delay)] {
        check_duration(field, duration)?;
    }
    if spec.attempts > MAX_ATTEMPTS {
        return Err(format!("it asks for {} attempts, and the limit is {MAX_ATTEMPTS}", spec.attempts));
    }
    if spec.at_most_once && spec.attempts > 1 {
        return Err(format!("it cannot both run at most once and have {} attempts", spec.attempts));
    }
    if When::try_from(spec.when).map_err(|_| format!("{} is no when", spec.when))? == When::Failure
        && spec.depends_on.is_empty()
    {
        return Err("it runs if a dependency fails, and has none; give it a depends_on".into());
    }
    match &spec.work {
        Some(Work::Command(command)) => check_command(spec, command),
        Some(Work::Call(call)) => check_call(spec, call),
        None => Err("it has neither a command nor a call".into()),
    }
}

fn check_command(spec: &TaskSpec, command: &Command) -> Result<(), String> {
    if !command.argv.is_empty() && !command.raw_argv.is_empty() {
        return Err("it has both argv and raw_argv".into());
    }
    if command::arguments(command).next().is_none_or(<[u8]>::is_empty) {
        return Err("its argv names no program".into());
    }
    if let Some(name) = command.env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
        return Err(format!("{name:?} cannot name an environment variable"));
    }
    let texts = command.env.values().chain([&command.cwd]).map(String::as_bytes);
    if command::arguments(command).chain(texts).any(|text| text.contains(&0)) {
        return Err("an argument, a variable or the working directory has a NUL byte".into());
    }
    let mut size = command.encoded_len();
    if let Some(array) = &spec.array {
        if array.inputs.is_empty() == (array.count == 0) {
            return Err("its array needs either inputs or a count".into());
        }
        check_size("replace", array.replace.len(), MAX_MARKER_BYTES)?;
        let longest = array.inputs.iter().map(Bytes::len).fold(NUMBER_BYTES, usize::max);
        size = size.saturating_add(Markers::of(array, true).count(command).max(1).saturating_mul(longest));
    }
    check_size("command with its stdin", size, MAX_COMMAND_BYTES)
}

fn check_call(spec: &TaskSpec, call: &Call) -> Result<(), String> {
    if spec.array.is_some() || spec.requirements.is_some() || spec.backoff.is_some() {
        return Err("only a command can have an array, requirements or a backoff".into());
    }
    check_size("request", call.body.len(), MAX_CALL_BODY_BYTES)?;
    check_size("metadata", call.encoded_len() - call.body.len() - call.json_body.len(), MAX_METADATA_BYTES)
}

fn check_size(what: &str, size: usize, limit: usize) -> Result<(), String> {
    if size > limit { Err(format!("its {what} has {size} bytes, and the limit is {limit}")) } else { Ok(()) }
}
