//! Shows jobs, tasks and queues.

use std::io::{self, Write};

use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use futures_util::{StreamExt, TryStreamExt};
use tidegate_client::tasks::Tasks;
use tidegate_proto::resource_manager::v1::Queue;
use tidegate_proto::tasks::v1::*;

use super::graph;
use crate::commands::call::Calls;
use crate::commands::tasks::words;
use crate::output;

/// `status` shows no more tasks than this.
const STATUS_TASKS: usize = 20;
/// Unless none is part of an array.
const STATUS_STEPS: usize = 100;
const NAME_WIDTH: usize = 60;
const JOB_STATES: [&str; 5] = ["waiting", "running", "succeeded", "failed", "cancelled"];
const TASK_STATES: [&str; 10] = [
    "waiting",
    "running",
    "succeeded",
    "failed",
    "timed-out",
    "cancelled",
    "lost",
    "dependency-failed",
    "expired",
    "skipped",
];

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate job list --calls --state failed")]
pub(crate) struct List {
    /// Only jobs in these states
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = job_states())]
    state: Vec<i32>,
    /// Only jobs in this queue
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Only durable calls
    #[arg(long)]
    calls: bool,
    /// Only jobs that need attention, since they are neither done nor undone
    #[arg(long)]
    attention: bool,
    /// The most jobs to show [default: 50 in a table, otherwise all]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// Print only their ids
    #[arg(long, conflicts_with = "json")]
    ids: bool,
    /// Print each as a line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate job status $(tidegate run --detach -- sleep 5)")]
pub(crate) struct Status {
    /// The job
    id: String,
    /// Print the job as a line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate job tasks $JOB --state failed,timed-out")]
pub(crate) struct TaskList {
    /// The job
    id: String,
    /// Only tasks in these states
    #[arg(long, value_delimiter = ',')]
    #[arg(value_parser = task_states())]
    state: Vec<i32>,
    /// Print each as a line of JSON
    #[arg(long)]
    json: bool,
}

fn states(names: &[&'static str], number: fn(&str) -> Option<i32>) -> impl TypedValueParser<Value = i32> {
    PossibleValuesParser::new(names)
        .try_map(move |name| number(&name.to_uppercase().replace('-', "_")).ok_or("unknown state"))
}

pub(crate) fn task_states() -> impl TypedValueParser<Value = i32> {
    states(&TASK_STATES, |name| TaskState::from_str_name(&format!("TASK_STATE_{name}")).map(i32::from))
}

fn job_states() -> impl TypedValueParser<Value = i32> {
    states(&JOB_STATES, |name| JobState::from_str_name(&format!("JOB_STATE_{name}")).map(i32::from))
}

pub(super) async fn list(args: List, tasks: &Tasks) -> anyhow::Result<()> {
    let limit = args.limit.unwrap_or(if args.json || args.ids { usize::MAX } else { 50 });
    let mut jobs = tasks.list(ListJobsRequest {
        page_size: limit.saturating_add(1).min(1000) as u32,
        page_token: String::new(),
        states: args.state,
        queue: args.queue.unwrap_or_default(),
        kind: if args.calls { JobKind::DurableCall } else { JobKind::Unspecified }.into(),
        needs_attention: args.attention,
    });
    let (mut shown, mut rows) = (jobs.by_ref().take(limit), Vec::new());
    while let Some(job) = shown.try_next().await? {
        if args.json {
            output::json(&job)?;
        } else if args.ids {
            writeln!(io::stdout(), "{}", job.job_id)?;
        } else {
            let counts = job.counts.unwrap_or_default();
            let (state, done) =
                (words::job_state(&job), format!("{}/{}", counts.succeeded, counts.total - counts.skipped));
            rows.push(vec![job.job_id, state, done, job.queue, words::time(job.submit_time), shorten(&job.name)]);
        }
    }
    if !args.json && !args.ids {
        let is_full = rows.len() == limit;
        output::table(&["JOB", "STATE", "SUCCEEDED", "QUEUE", "SUBMITTED", "NAME"], rows)?;
        if is_full && jobs.try_next().await?.is_some() {
            writeln!(io::stderr(), "tidegate: there are older jobs; raise --limit to see them")?;
        }
    }
    Ok(())
}

pub(super) async fn status(args: Status, tasks: &Tasks, calls: &Calls) -> anyhow::Result<()> {
    let job = tasks.get(&args.id).await?;
    if args.json {
        return output::json(&job);
    }
    let counts = job.counts.unwrap_or_default();
    let facts = [
        ("job", job.job_id.clone()),
        ("name", job.name.clone()),
        ("state", words::job_state(&job)),
        ("attention", job.attention.clone()),
        ("not run", job.after_failure.clone()),
        ("waiting", job.waiting_reason.clone()),
        ("tasks", words::counts(&counts)),
        (
            "queue",
            if job.priority == 0 { job.queue.clone() } else { format!("{}, priority {}", job.queue, job.priority) },
        ),
        ("caller", job.caller.clone()),
        ("schedule", job.schedule.clone()),
        ("submitted", words::time(job.submit_time)),
        ("ended", words::time(job.end_time)),
    ];
    output::facts(&facts)?;

    let list = |states, most: usize| {
        let request =
            ListTasksRequest { job_id: job.job_id.clone(), page_size: most as u32, states, ..Default::default() };
        tasks.list_tasks(request).take(most).try_collect::<Vec<_>>()
    };
    let mut shown =
        if counts.total as usize <= STATUS_STEPS { list(Vec::new(), STATUS_STEPS).await? } else { Vec::new() };
    let is_small = !shown.is_empty() && (shown.len() <= STATUS_TASKS || shown.iter().all(|task| task.input.is_empty()));
    if !is_small {
        let notable = [TaskState::Running, TaskState::Failed, TaskState::TimedOut, TaskState::Lost, TaskState::Expired];
        shown = list(notable.map(i32::from).to_vec(), STATUS_TASKS).await?;
    }
    if !shown.is_empty() {
        writeln!(io::stdout())?;
        task_table(&shown)?;
    }
    if is_small && job.kind() != JobKind::DurableCall {
        graph::of_job(&job.job_id, &shown, tasks, calls).await?;
    }
    if !is_small {
        writeln!(io::stdout(), "\nFor all {} tasks: tidegate job tasks {}", counts.total, job.job_id)?;
    }
    Ok(())
}

pub(super) async fn task_list(args: TaskList, tasks: &Tasks) -> anyhow::Result<()> {
    const PAGE: usize = 10_000;
    let request =
        ListTasksRequest { job_id: args.id, page_size: PAGE as u32, states: args.state, ..Default::default() };
    // A table for each page, so that a million tasks take no more memory than one page.
    let mut pages = tasks.list_tasks(request).try_chunks(PAGE);
    while let Some(page) = pages.try_next().await.map_err(|error| error.1)? {
        if args.json { page.iter().try_for_each(output::json)? } else { task_table(&page)? }
    }
    Ok(())
}

/// A row for each attempt, and one for a task that waits or never had any.
fn task_table(tasks: &[Task]) -> io::Result<()> {
    let rows = tasks.iter().flat_map(|task| {
        let mut tails: Vec<_> = task.attempts.iter().map(attempt_cells).collect();
        if tails.is_empty() || !task.waiting_reason.is_empty() {
            tails.push(["", "", "", "", "", &task.waiting_reason].map(str::to_owned));
        }
        let head = [task.index.to_string(), shorten(&words::label(task)), words::step_state(task, tasks)];
        let heads = std::iter::once(head).chain(std::iter::repeat(Default::default()));
        heads.zip(tails).map(|(head, tail)| head.into_iter().chain(tail).collect())
    });
    output::table(&["TASK", "NAME", "STATE", "ATTEMPT", "EXECUTOR", "TIME", "CPU", "MEMORY", "DETAIL"], rows)
}

fn attempt_cells(attempt: &Attempt) -> [String; 6] {
    let detail = match (&attempt.outcome, attempt.start_time) {
        (Some(outcome), _) => words::outcome(outcome),
        (None, None) => String::new(),
        (None, start) => format!("started at {}", words::time(start)),
    };
    let Outcome { cpu_time, peak_memory_bytes: peak, .. } = attempt.outcome.clone().unwrap_or_default();
    let cpu = cpu_time.and_then(|time| time.try_into().ok()).map(words::duration).unwrap_or_default();
    let memory = if peak == 0 { String::new() } else { ByteSize(peak).to_string() };
    [attempt.number.to_string(), attempt.executor_id.clone(), words::run_time(attempt), cpu, memory, detail]
}

pub(super) fn queues(queues: &[Queue], json: bool) -> anyhow::Result<()> {
    if json {
        return queues.iter().try_for_each(output::json);
    }
    let rows = queues.iter().map(|queue| {
        let limit = if queue.concurrency == 0 { "no limit".to_owned() } else { queue.concurrency.to_string() };
        vec![queue.name.clone(), queue.weight.to_string(), limit, queue.waiting.to_string(), queue.assigned.to_string()]
    });
    Ok(output::table(&["QUEUE", "WEIGHT", "CONCURRENCY", "WAITING", "ASSIGNED"], rows)?)
}

fn shorten(text: &str) -> String {
    words::shorten(text, NAME_WIDTH)
}
