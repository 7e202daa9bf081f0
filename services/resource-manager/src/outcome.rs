//! What a call's own record says of it, with nothing from the scheduler.

use tidegate_proto::calls::v1::{CallInfo, DurableCall};
use tidegate_proto::internal::archive::v1::CallSummary;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Reply, TaskState};
use tidegate_rpc::call_filter::hash_if_any;
use tidegate_rpc::status::code_name;

use crate::state::job::{Job, Task};

/// Lists have this much of an error's message.
const MESSAGE_BYTES: usize = 500;

/// It has no `detail` while it waits.
pub(crate) fn durable_call(job: &Job, index: u32) -> DurableCall {
    let task = job.task(index);
    DurableCall {
        job_id: job.header.job_id.clone(),
        index,
        method: job.group(index).call().map(|call| call.method.clone()).unwrap_or_default(),
        state: task.state.into(),
        detail: why_unanswered(task),
        attempt_count: task.attempts + u32::from(task.assigned),
        idempotency_key: idempotency_key(job, index).to_owned(),
        reply: matches!(task.state, TaskState::Succeeded | TaskState::Failed).then(|| last_reply(task)).flatten(),
        submit_time: job.header.submitted.and_then(|moment| moment.time),
        end_time: job.header.ended.and_then(|moment| moment.time),
        response: None,
    }
}

/// Nor has this.
pub(crate) fn call_info(job: &Job, index: u32) -> CallInfo {
    let (task, call, header) = (job.task(index), job.group(index), &job.header);
    let reply = last_reply(task);
    let message = reply.as_ref().filter(|_| task.state == TaskState::Failed).map(|reply| &reply.message);
    CallInfo {
        job_id: header.job_id.clone(),
        index,
        in_job: !job.is_durable_call(),
        backend: call.backend().to_owned(),
        method: call.call().map(|call| call.method.clone()).unwrap_or_default(),
        state: task.state.into(),
        code: reply.as_ref().map_or("", |reply| code_name(reply.code.into())).to_owned(),
        detail: message.map_or_else(|| why_unanswered(task), |it| it[..it.floor_char_boundary(MESSAGE_BYTES)].into()),
        attempt_count: task.attempts + u32::from(task.assigned),
        caller: header.caller.clone(),
        idempotency_key: idempotency_key(job, index).to_owned(),
        order_key: call.destination.as_ref().map(|to| to.order_key.clone()).unwrap_or_default(),
        group: group_name(job, index).to_owned(),
        at_most_once: call.spec.at_most_once,
        submit_time: header.submitted.and_then(|moment| moment.time),
        end_time: header.ended.and_then(|moment| moment.time),
    }
}

/// What filters see of a call. `None` for a command, or for a call that was not needed.
pub(crate) fn call_summary(job: &Job, index: u32, with_code: bool) -> Option<CallSummary> {
    let (task, group) = (job.task(index), job.group(index));
    let (call, to) = group.call().zip(group.destination.as_ref()).filter(|_| task.state != TaskState::Skipped)?;
    Some(CallSummary {
        backend: to.backend.clone(),
        method: call.method.clone(),
        state: task.state.into(),
        code: match task.state {
            TaskState::Succeeded => Some(0),
            _ => with_code.then(|| last_reply(task)).flatten().map(|reply| reply.code),
        },
        route: to.route,
        order_key: hash_if_any(&to.order_key),
        group: hash_if_any(&to.group),
    })
}

pub(crate) fn group_name(job: &Job, index: u32) -> &str {
    let by_field = job.group(index).destination.as_ref().map(|to| &to.group).filter(|group| !group.is_empty());
    by_field.unwrap_or(&job.header.caller)
}

/// The one that its caller gave.
pub(crate) fn idempotency_key(job: &Job, index: u32) -> &str {
    if job.is_durable_call() {
        return &job.header.key;
    }
    let mut metadata = job.group(index).call().into_iter().flat_map(|call| &call.metadata);
    metadata.find(|header| header.name == "idempotency-key").and_then(|it| str::from_utf8(&it.value).ok()).unwrap_or("")
}

/// A clause to append, if the task has been tried.
pub(crate) fn last_failure(task: &Task) -> String {
    let mut history = task.history();
    if !history.not_sent.is_empty() {
        return format!("; it could not be sent: {}", history.not_sent);
    }
    let Some(outcome) = history.attempts.pop().and_then(|attempt| attempt.outcome) else { return String::new() };
    let ending = match outcome.end {
        _ if outcome.out_of_memory => "passed its memory limit".to_owned(),
        Some(End::ExitCode(0)) => format!("exited with 0, but {}", outcome.message),
        Some(End::ExitCode(code)) => format!("exited with {code}"),
        Some(End::Signal(signal)) => format!("was ended by signal {signal}"),
        Some(End::Reply(reply)) => format!("was answered {}", code_name(reply.code.into())),
        Some(End::Interruption(cause)) if cause == Interruption::TimedOut as i32 => "timed out".to_owned(),
        Some(End::Interruption(cause)) if cause == Interruption::Cancelled as i32 => "was cancelled".to_owned(),
        _ => format!("got no result: {}", outcome.message),
    };
    format!("; its last attempt {ending}")
}

fn why_unanswered(task: &Task) -> String {
    match task.state {
        TaskState::Expired => format!("it expired with no final answer{}", last_failure(task)),
        TaskState::Lost | TaskState::TimedOut => format!("it has no attempts left{}", last_failure(task)),
        TaskState::Cancelled => "it was cancelled".to_owned(),
        TaskState::Skipped => "it was not needed".to_owned(),
        TaskState::DependencyFailed => "a task that it depends on did not succeed".to_owned(),
        _ => String::new(),
    }
}

fn last_reply(task: &Task) -> Option<Reply> {
    task.history().attempts.into_iter().rev().find_map(|attempt| match attempt.outcome?.end? {
        End::Reply(reply) => Some(reply),
        _ => None,
    })
}
