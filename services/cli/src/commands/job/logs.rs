//! `tidegate job logs`.

use std::process::ExitCode;

use anyhow::ensure;
use futures_util::TryStreamExt;
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::{ListTasksRequest, Task};

use crate::commands::tasks::console::Console;
use crate::commands::tasks::{Transcript, live, ordered, words};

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
}

pub(super) async fn run(args: Args, tasks: &Tasks, console: &mut Console) -> anyhow::Result<ExitCode> {
    let job = tasks.get(&args.id).await?;
    let is_single = job.counts.unwrap_or_default().total == 1;
    ensure!(
        args.attempt.is_none() || args.task.is_some() || is_single,
        "this job has many tasks; name one with --task"
    );
    let is_whole = if args.task.is_some() || args.attempt.is_some() || (args.follow && is_single) {
        let task = tasks.task(&args.id, args.task.unwrap_or(0)).await?;
        if args.follow && args.attempt.is_none() {
            live::print(tasks, &args.id, task.index, console).await?.1
        } else {
            print(&args, tasks, &task, console).await?
        }
    } else if args.follow || job.end_time.is_some() {
        ordered::print(tasks, &args.id, console, words::subject, |_, _| ()).await?
    } else {
        let mut all =
            tasks.list_tasks(ListTasksRequest { job_id: args.id.clone(), page_size: 1000, ..Default::default() });
        let mut is_whole = true;
        while let Some(task) = all.try_next().await? {
            is_whole &= print(&args, tasks, &task, console).await?;
        }
        is_whole
    };
    Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints one attempt, and returns whether none of its output is cut or lost.
async fn print(args: &Args, tasks: &Tasks, task: &Task, console: &mut Console) -> anyhow::Result<bool> {
    let number = args.attempt.unwrap_or(words::last_number(task));
    let attempt = task.attempts.iter().find(|attempt| attempt.number == number);
    ensure!(attempt.is_some() || args.attempt.is_none(), "{} has no attempt {number} on record", words::subject(task));
    let mut transcript = Transcript::new(&args.id, task.index, number);
    let is_whole = match attempt.map(|attempt| attempt.outcome.as_ref()) {
        None => true,
        Some(Some(outcome)) => transcript.finish(tasks, || words::subject(task), (outcome, None), console).await?,
        Some(None) => transcript.print_unsized(tasks, || words::subject(task), args.follow, console).await?,
    };
    console.flush().await?;
    Ok(is_whole)
}
