//! Jobs, tasks and calls.

use prost::Message;
use tidegate_proto::calls::v1::DurableCall;
use tidegate_proto::internal::calls::v1::{CallContext, FetchCallResponse};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{self as api, *};
use tidegate_rpc::{Reason, Refusal};

use super::View;
use super::steps::{attention, spec_as_given, task_name};
use crate::name::listed_name;
use crate::outcome::durable_call;
use crate::state::counts::Counts;
use crate::state::graph::Role;
use crate::state::job::Job;

const GROUPS_LOOKED_AT: usize = 1000;
const DEFAULT_PAGE: u32 = 100;
const MAX_TASKS_PAGE: u32 = 10_000;
/// A page ends once it is this large, which keeps it under the 4 MiB that most clients accept.
const PAGE_BYTES: usize = 1 << 20;

impl View<'_> {
    pub(crate) fn job(self, job: &Job) -> api::Job {
        let (header, state) = (&job.header, job.state());
        let next = (state == JobState::Waiting).then(|| next_to_run(job));
        api::Job {
            job_id: header.job_id.clone(),
            name: listed_name(job),
            state: state.into(),
            counts: Some(task_counts(&job.counts)),
            queue: header.queue.clone(),
            priority: header.priority,
            caller: header.caller.clone(),
            kind: header.kind,
            submit_time: header.submitted.and_then(|moment| moment.time),
            end_time: header.ended.and_then(|moment| moment.time),
            waiting_reason: next.map(|index| self.waiting_reason(job, index)).unwrap_or_default(),
            lacks_executor: next.is_some_and(|index| self.lacks_executor(job, index)),
            undo_state: job.undo_state().into(),
            attention: attention(job),
            after_failure: header.after_failed.clone(),
            schedule: header.schedule.clone(),
        }
    }

    pub(crate) fn task(self, job: &Job, index: u32) -> Task {
        let (task, group) = (job.task(index), job.group(index));
        Task {
            index,
            name: task_name(job, index),
            input: group.input(index).unwrap_or_default(),
            state: task.state.into(),
            waiting_reason: self.waiting_reason(job, index),
            attempts: self.attempts(job, index),
            output: None,
            method: group.call().map(|call| call.method.clone()).unwrap_or_default(),
            undo_index: job.partner_of(index).filter(|_| group.node.role != Role::Undo),
            undoes_index: job.partner_of(index).filter(|_| group.node.role == Role::Undo),
            outcome_unknown: task.in_doubt && task.has_ended(),
        }
    }

    pub(crate) fn task_with_spec(self, job: &Job, request: &GetTaskRequest) -> Result<GetTaskResponse, Refusal> {
        let index = request.index;
        job.check_index(index)?;
        Ok(GetTaskResponse {
            task: Some(self.task(job, index)),
            spec: Some(spec_as_given(job, index)),
            argv: job.argv(index),
        })
    }

    /// A task's ended attempts, and the one that is running.
    pub(crate) fn attempts(self, job: &Job, index: u32) -> Vec<Attempt> {
        let task = job.task(index);
        let mut attempts = task.history().attempts;
        let running = self.0.state.open.get(&(job.number(), index)).filter(|open| open.start_time.is_some());
        attempts.extend(running.map(|open| Attempt {
            number: task.attempts + 1,
            executor_id: open.executor_id.clone(),
            start_time: open.start_time,
            ..Default::default()
        }));
        attempts
    }

    pub(crate) fn call(self, job: &Job) -> DurableCall {
        let mut call = durable_call(job, 0);
        call.detail += &self.waiting_reason(job, 0);
        call
    }

    /// A call with what a gateway needs to decide who may see it.
    pub(crate) fn call_with_context(self, job: &Job) -> FetchCallResponse {
        let group = job.group(0);
        let context = group.destination.as_ref().and_then(|destination| destination.context.clone());
        FetchCallResponse {
            call: Some(self.call(job)),
            caller: job.header.caller.clone(),
            context: context.map(|context| CallContext { credentials: Vec::new(), ..context }),
            metadata: group.call().map(|call| call.metadata.clone()).unwrap_or_default(),
        }
    }

    pub(crate) fn list_tasks(self, job: &Job, request: &ListTasksRequest) -> Result<ListTasksResponse, Refusal> {
        let wanted = |index: &u32| request.states.is_empty() || request.states.contains(&job.task(*index).state.into());
        let mut indices = (page_token(&request.page_token, 0)?..job.indices().end).filter(wanted);
        let tasks = indices.by_ref().map(|index| self.task(job, index));
        let tasks = fill_page(tasks, page_size(request.page_size, MAX_TASKS_PAGE));
        Ok(ListTasksResponse {
            tasks,
            next_page_token: indices.next().map(|next| next.to_string()).unwrap_or_default(),
        })
    }

    /// What a watcher that has the tasks before `request.from_index` should be told.
    pub(crate) fn news(self, job: &Job, request: &WatchJobRequest) -> WatchJobResponse {
        let mut news = WatchJobResponse { job: Some(self.job(job)), ..Default::default() };
        if request.include_tasks {
            let ended = (request.from_index..job.indices().end).take_while(|index| job.task(*index).has_ended());
            let tasks = ended.map(|index| {
                let task = self.task(job, index);
                Task { output: request.include_output.then(|| self.short_output(job, &task)).flatten(), ..task }
            });
            news.tasks = fill_page(tasks, MAX_TASKS_PAGE as usize);
            let next = request.from_index + news.tasks.len() as u32;
            news.next_task = (next < job.indices().end && !job.task(next).has_ended()).then(|| self.task(job, next));
        }
        news
    }

    fn short_output(self, job: &Job, task: &Task) -> Option<Output> {
        let attempt = task.attempts.last()?;
        let outcome = attempt.outcome.as_ref()?;
        // The sizes of a lost attempt are not known.
        let counted = outcome.end != Some(End::Interruption(Interruption::Lost.into()));
        let is_empty = counted && outcome.stdout_bytes == 0 && outcome.stderr_bytes == 0 && !outcome.output_truncated;
        is_empty.then(Output::default).or_else(|| self.0.outputs.get((job.number(), task.index), attempt.number))
    }
}

/// A task whose reason for waiting says most of its job's: one that waits for no other task, if that is near.
fn next_to_run(job: &Job) -> u32 {
    let groups = job.groups[job.group_position(job.first_unfinished)..].iter().take(GROUPS_LOOKED_AT);
    let free = groups.filter(|group| group.node.unmet == 0 && group.node.tally.unfinished > 0);
    let mut tasks = free.flat_map(|group| group.tasks.start.max(job.first_unfinished)..group.tasks.end);
    tasks.find(|index| !job.task(*index).has_ended()).unwrap_or(job.first_unfinished)
}

pub(super) fn task_counts(counts: &Counts) -> TaskCounts {
    TaskCounts {
        total: counts.total(),
        waiting: counts.of(TaskState::Waiting),
        running: counts.of(TaskState::Running),
        succeeded: counts.of(TaskState::Succeeded),
        failed: counts.of(TaskState::Failed),
        timed_out: counts.of(TaskState::TimedOut),
        cancelled: counts.of(TaskState::Cancelled),
        lost: counts.of(TaskState::Lost),
        dependency_failed: counts.of(TaskState::DependencyFailed),
        expired: counts.of(TaskState::Expired),
        skipped: counts.of(TaskState::Skipped),
    }
}

pub(super) fn page_size(asked: u32, most: u32) -> usize {
    (if asked == 0 { DEFAULT_PAGE } else { asked.min(most) }) as usize
}

pub(super) fn page_token<T: std::str::FromStr>(token: &str, first: T) -> Result<T, Refusal> {
    let refuse = |_| Reason::PageTokenInvalid.refusal(format!("{token:?} is no page token; give a next_page_token"));
    if token.is_empty() { Ok(first) } else { token.parse().map_err(refuse) }
}

/// Takes no more from `tasks` than it gives back.
fn fill_page(tasks: impl Iterator<Item = Task>, size: usize) -> Vec<Task> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    for task in tasks {
        bytes += task.encoded_len();
        page.push(task);
        if page.len() == size || bytes >= PAGE_BYTES {
            break;
        }
    }
    page
}
