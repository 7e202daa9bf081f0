//! `tidegate job logs`.

use std::process::ExitCode;

use anyhow::{bail, ensure};
use futures_util::TryStreamExt;
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::{ListTasksRequest, Task, TaskState, WatchJobRequest};

use super::task_states;
use crate::commands::call::Calls;
use crate::commands::tasks::console::Console;
use crate::commands::tasks::ordered::{self, Showing};
use crate::commands::tasks::{Transcript, live, reply, words};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate job logs --follow $(tidegate run --detach -- ping -c 5 localhost)")]
pub(crate) struct Args {
    /// The job
    id: String,
    /// Only this task, counted from 0 [default: all, in order]
    #[arg(long, value_name = "INDEX")]
    task: Option<u32>,
    /// This attempt of the task, counted from 1 [default: the last]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// Go on until the end: live for one task, and task by task for many
    #[arg(long, short)]
    follow: bool,
    /// Only tasks in these states; failed also takes those that timed out, were lost or expired
    #[arg(long, value_delimiter = ',', value_parser = task_states(), conflicts_with_all = ["task", "attempt"])]
    state: Vec<i32>,
    /// Begin each line with its task's item, name or number, and a tab
    #[arg(long)]
    tag: bool,
}

pub(super) async fn run(args: Args, tasks: &Tasks, calls: Calls, console: &mut Console) -> anyhow::Result<ExitCode> {
    let job = tasks.get(&args.id).await?;
    let is_single = job.counts.unwrap_or_default().total == 1;
    ensure!(
        args.attempt.is_none() || args.task.is_some() || is_single,
        "this job has many tasks; name one with --task"
    );
    let mut states = args.state.clone();
    if states.contains(&TaskState::Failed.into()) {
        states.extend([TaskState::TimedOut, TaskState::Lost, TaskState::Expired].map(i32::from));
    }
    let showing = Showing { states, tagged: args.tag, calls: Some(calls.clone()) };
    // Where only some are shown, nothing else would tell whose output is whose.
    let sign_off = |task: &Task, console: &mut Console| {
        if !args.state.is_empty() && task.method.is_empty() {
            console.say(&format!("{} {}", words::subject(task), words::ending(task)));
        }
    };
    let is_live = args.follow && args.attempt.is_none() && !args.tag;
    let is_whole = if args.task.is_some() || args.attempt.is_some() || (is_live && is_single && args.state.is_empty()) {
        let mut task = tasks.task(&args.id, args.task.unwrap_or(0)).await?;
        if is_live && task.method.is_empty() {
            live::print(tasks, &args.id, task.index, console).await?.1
        } else {
            if args.follow && args.attempt.is_none() {
                task = until_ended(tasks, &args.id, task.index).await?;
            }
            print(&args, tasks, &calls, &task, console).await?
        }
    } else if args.follow || (job.end_time.is_some() && args.state.is_empty()) {
        ordered::print(tasks, &args.id, console, &showing, words::subject, sign_off).await?
    } else {
        let (job_id, states) = (args.id.clone(), showing.states);
        let mut all = tasks.list_tasks(ListTasksRequest { job_id, page_size: 1000, states, ..Default::default() });
        let mut is_whole = true;
        while let Some(task) = all.try_next().await? {
            is_whole &= print(&args, tasks, &calls, &task, console).await?;
            sign_off(&task, console);
        }
        console.flush().await?;
        is_whole
    };
    Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn until_ended(tasks: &Tasks, job_id: &str, index: u32) -> anyhow::Result<Task> {
    let request =
        WatchJobRequest { job_id: job_id.to_owned(), include_tasks: true, include_output: false, from_index: index };
    let mut news = tasks.watch(request);
    while let Some(next) = news.try_next().await? {
        if let Some(task) = next.tasks.into_iter().next() {
            return Ok(task);
        }
    }
    bail!("the job ended with no word of its task")
}

/// Prints one attempt, and returns whether none of its output is cut or lost.
async fn print(args: &Args, tasks: &Tasks, calls: &Calls, task: &Task, console: &mut Console) -> anyhow::Result<bool> {
    let number = args.attempt.unwrap_or(words::last_number(task));
    let attempt = task.attempts.iter().find(|attempt| attempt.number == number);
    ensure!(attempt.is_some() || args.attempt.is_none(), "{} has no attempt {number} on record", words::subject(task));
    let mut transcript = Transcript::new(&args.id, task.index, number);
    console.tag_with(args.tag.then_some(task));
    let is_whole = match attempt.map(|attempt| attempt.outcome.as_ref()) {
        None => true,
        Some(Some(outcome)) if !task.method.is_empty() && number < words::last_number(task) => {
            console.say(&format!("attempt {number} {}", words::outcome(outcome)));
            true
        }
        Some(_) if !task.method.is_empty() => reply::print(calls.clone(), &args.id, task, console).await?,
        Some(Some(outcome)) => transcript.finish(tasks, || words::subject(task), (outcome, None), console).await?,
        Some(None) => transcript.print_unsized(tasks, || words::subject(task), args.follow, console).await?,
    };
    console.tag_with(None);
    console.flush().await?;
    Ok(is_whole)
}
