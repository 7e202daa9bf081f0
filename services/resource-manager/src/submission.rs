//! Checks a job before the scheduler sees it.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;
use prost_types::Duration;
use sha2::{Digest, Sha256};
use tidegate_proto::internal::calls::v1::{Destination, SubmitCallRequest};
use tidegate_proto::internal::scheduler::v1::JobHeader;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, Command, JobKind, SubmitJobRequest, TaskSpec};
use tidegate_rpc::{MAX_CALL_BODY_BYTES, Reason, Refusal};

use crate::state::job::{call_of, task_count};
use crate::state::key::Key;
use crate::time::{LONGEST, SECOND, millis, unix_millis};
use crate::{command, dependencies};

pub(crate) const DEFAULT_QUEUE: &str = "default";
pub(crate) const MAX_JOB_BYTES: usize = 128 << 20;
pub(crate) const MAX_TASKS: u64 = 2_000_000;
pub(crate) const MAX_SPECS: usize = 100_000;
const MAX_COMMAND_BYTES: usize = 8 << 20;
const MAX_METADATA_BYTES: usize = 256 << 10;
const MAX_REQUIREMENTS_BYTES: usize = 4096;
const MAX_NAME_BYTES: usize = 256;
const MAX_KEY_BYTES: usize = 1024;
const MAX_ATTEMPTS: u32 = 100;

/// A job that is fit to run. The scheduler numbers and dates it.
#[derive(Clone)]
pub(crate) struct Submission {
    pub(crate) header: JobHeader,
    pub(crate) key: Option<Key>,
    pub(crate) specs: Vec<TaskSpec>,
    pub(crate) destinations: Vec<Destination>,
    /// In place of a durable call's delay: milliseconds since 1970.
    pub(crate) not_before: Option<i64>,
}

impl Submission {
    /// `destinations` are what a gateway settled for the job's calls.
    pub(crate) fn of_job(
        job_id: String,
        job: SubmitJobRequest,
        caller: String,
        destinations: Vec<Destination>,
    ) -> Result<Self, Refusal> {
        Self::checked(job_id, job, caller, destinations, true).map(Self::with_key)
    }

    fn with_key(self) -> Self {
        Self { key: Key::of(&self.header, &self.specs[0]), ..self }
    }

    fn checked(
        job_id: String,
        mut job: SubmitJobRequest,
        caller: String,
        destinations: Vec<Destination>,
        with_digest: bool,
    ) -> Result<Self, Refusal> {
        if job.queue.is_empty() {
            DEFAULT_QUEUE.clone_into(&mut job.queue);
        }
        check_job(&job_id, &job, &destinations)?;
        // Decoded afresh, so that a job kept for a day does not pin the connection buffers that it arrived in.
        let (encoded, has_key) = (Bytes::from(job.encode_to_vec()), !job.request_id.is_empty());
        drop(job);
        let digest = if has_key && with_digest { digest(&encoded) } else { Bytes::new() };
        let job = SubmitJobRequest::decode(encoded).map_err(|error| Reason::JobInvalid.refusal(error.to_string()))?;
        let destinations = destinations.iter().map(unpinned).collect::<Result<_, _>>()?;
        let header = JobHeader {
            job_id,
            name: job.name,
            queue: job.queue,
            priority: job.priority,
            caller,
            kind: JobKind::Submitted.into(),
            key: job.request_id,
            digest,
            retention_millis: retention_millis(job.retention),
            failed_retention_millis: retention_millis(job.failed_retention.or(job.retention)),
            ..Default::default()
        };
        Ok(Self { header, key: None, specs: job.tasks, destinations, not_before: None })
    }

    pub(crate) fn of_call(request: SubmitCallRequest) -> Result<Self, Refusal> {
        let SubmitCallRequest {
            job_id,
            call,
            destination,
            caller,
            idempotency_key,
            key_scope,
            delay,
            attempts,
            retention,
            failed_retention,
            not_before,
            ..
        } = request;
        // A repeat may differ in its metadata, which has trace ids and the like.
        let digest = call.as_ref().filter(|_| !idempotency_key.is_empty()).map(|call| digest(&call.body));
        let spec =
            TaskSpec { work: call.map(Work::Call), delay, attempts, at_most_once: attempts == 1, ..Default::default() };
        let job = SubmitJobRequest {
            request_id: idempotency_key,
            tasks: vec![spec],
            retention,
            failed_retention,
            ..Default::default()
        };
        let mut submission = Self::checked(job_id, job, caller, destination.into_iter().collect(), false)?;
        submission.not_before = not_before.map(unix_millis);
        submission.header.set_kind(JobKind::DurableCall);
        submission.header.digest = digest.unwrap_or_default();
        submission.header.key_scope = key_scope.as_ref().map(unpinned).transpose()?;
        Ok(submission.with_key())
    }
}

/// 0 if it is not set, and otherwise long enough for those who wait to hear how the job ended.
fn retention_millis(retention: Option<Duration>) -> u64 {
    retention.map_or(0, |retention| millis(Some(retention)).unwrap_or(0).max(SECOND))
}

/// A copy that shares no memory with the request that `message` came in.
pub(crate) fn unpinned<M: Message + Default>(message: &M) -> Result<M, Refusal> {
    M::decode(message.encode_to_vec().as_slice()).map_err(|error| Reason::JobInvalid.refusal(error.to_string()))
}

pub(crate) fn digest(bytes: &[u8]) -> Bytes {
    Bytes::copy_from_slice(&Sha256::digest(bytes))
}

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

fn check_job(job_id: &str, job: &SubmitJobRequest, destinations: &[Destination]) -> Result<(), Refusal> {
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
    let (specs, tasks) = (job.tasks.len(), job.tasks.iter().map(task_count).sum::<u64>());
    if specs > MAX_SPECS || tasks > MAX_TASKS {
        let message = format!(
            "the job has {tasks} tasks in {specs} entries, and the limits are {MAX_TASKS} and {MAX_SPECS}; \
             split it, or use arrays"
        );
        return Err(Reason::JobTooLarge.refusal(message));
    }
    let mut positions = HashMap::new();
    for (position, spec) in job.tasks.iter().enumerate() {
        let refuse = |problem| match spec.name.as_str() {
            "" => Reason::TaskInvalid.refusal(format!("tasks[{position}] is refused: {problem}")),
            name => Reason::TaskInvalid.refusal(format!("task {name:?} is refused: {problem}")),
        };
        check_spec(spec).map_err(refuse)?;
        if !spec.name.is_empty() && positions.insert(spec.name.as_str(), position).is_some() {
            return Err(refuse("another task has its name".into()));
        }
    }
    if job.tasks.iter().filter_map(call_of).count() != destinations.len() {
        let message = "a call must be checked against its route; submit a job with calls through a gateway, whole, and \
                       in at most 15 MiB";
        return Err(Reason::CallUnchecked.refusal(message));
    }
    dependencies::check(&job.tasks, &positions)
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
    let longest_input = match &spec.array {
        Some(array) if array.inputs.is_empty() == (array.count == 0) => {
            return Err("its array needs either inputs or a count".into());
        }
        Some(array) => array.inputs.iter().map(Bytes::len).max().unwrap_or(u32::MAX.ilog10() as usize),
        None => 0,
    };
    let size =
        command.encoded_len().saturating_add(command::placeholders(command).max(1).saturating_mul(longest_input));
    check_size("command with its stdin", size, MAX_COMMAND_BYTES)
}

fn check_call(spec: &TaskSpec, call: &Call) -> Result<(), String> {
    if spec.array.is_some() || spec.requirements.is_some() || spec.backoff.is_some() {
        return Err("only a command can have an array, requirements or a backoff".into());
    }
    check_size("request", call.body.len(), MAX_CALL_BODY_BYTES)?;
    check_size("metadata", call.encoded_len() - call.body.len(), MAX_METADATA_BYTES)
}

fn check_size(what: &str, size: usize, limit: usize) -> Result<(), String> {
    if size > limit { Err(format!("its {what} has {size} bytes, and the limit is {limit}")) } else { Ok(()) }
}

#[cfg(test)]
mod tests;
