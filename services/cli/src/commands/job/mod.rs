//! `tidegate job`: submits, shows and controls jobs.

pub(super) mod file;
mod graph;
mod logs;
mod show;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use futures_util::TryStreamExt;
use tidegate_client::tasks::Tasks;
use tidegate_proto::resource_manager::v1::{GetClusterRequest, SetQueueRequest};
use tidegate_proto::tasks::v1::*;

pub(super) use self::show::task_states;
use super::tasks::batch::{self, Action};
use super::tasks::console::Console;
use super::tasks::{self, TIMED_OUT, ordered, words};
use crate::connection::Connection;
use crate::output::printable;
use crate::values;

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// Submit a job that a TOML file describes, and print its id
    #[command(after_help = "Example:\n  printf '[[tasks]]\\ncommand = [\"date\"]\\n' | tidegate job submit -")]
    Submit {
        /// The job file; - is stdin
        file: PathBuf,
        /// Print the id of the job that was submitted with this id, if there is one
        #[arg(long, value_name = "ID")]
        request_id: Option<String>,
        /// Then wait, and exit with 0 only if the job succeeded
        #[arg(long)]
        wait: bool,
        /// Start only once these jobs have succeeded
        #[arg(long, value_name = "JOB", value_delimiter = ',')]
        after: Vec<String>,
        /// Only check it against the routes and schemas, and show its steps
        #[arg(long, conflicts_with = "wait")]
        dry_run: bool,
    },
    /// List jobs, newest first
    List(show::List),
    /// Show a job with its steps, or the tasks that run or have failed
    Status(show::Status),
    /// List a job's tasks with every attempt
    Tasks(show::TaskList),
    /// Wait until a job has ended; exit with 0 only if it succeeded
    #[command(after_help = "Example:\n  tidegate job wait $(tidegate run --detach -- sleep 5)")]
    Wait {
        /// The job
        id: String,
        /// Give up after this long, with exit code 124; the job goes on
        #[arg(long, value_name = "DURATION", value_parser = values::duration)]
        timeout: Option<Duration>,
    },
    /// Print what a job's commands printed, and the replies to its calls
    Logs(logs::Args),
    /// Cancel jobs, and stop their running tasks
    #[command(after_help = "Example:\n  tidegate job cancel $(tidegate run --detach -- sleep 600)")]
    Cancel {
        /// The jobs
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Only this task of the job, counted from 0
        #[arg(long, value_name = "INDEX")]
        task: Option<u32>,
    },
    /// Run again the tasks of ended jobs that did not succeed; a job that was undone starts anew
    #[command(after_help = "Example:\n  tidegate job retry $(tidegate job list --state failed --ids)")]
    Retry {
        /// The jobs
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Only this task of the job, counted from 0, and those that it kept from running
        #[arg(long, value_name = "INDEX")]
        task: Option<u32>,
        /// Leave alone a job that has been undone, so that a second retry cannot make it take effect again
        #[arg(long)]
        no_restart: bool,
        /// Then wait, and exit with 0 only if the jobs succeeded
        #[arg(long)]
        wait: bool,
    },
    /// Forget ended jobs before their retention has passed, with their request ids and their output
    #[command(after_help = "Example:\n  tidegate job delete $(tidegate job list --state cancelled --ids)")]
    Delete {
        /// The jobs
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// List the queues that have settings or work
    #[command(after_help = "Example:\n  tidegate job queues")]
    Queues {
        /// Print each as a line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Set a queue's share of the slots and its limit; what is left out goes back to its default
    #[command(after_help = "Example:\n  tidegate job set-queue backfill --concurrency 4")]
    SetQueue {
        /// The queue
        name: String,
        /// Its share, against other queues that have work
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
        weight: u32,
        /// The most commands that it runs at once [default: no limit]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        concurrency: Option<u32>,
    },
}

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let mut console = Console::new();
    let client = connection.client()?;
    let tasks = tasks::of(&client, &console);
    match args {
        Args::Submit { file, request_id, wait: waits, after, dry_run } => {
            let mut job = SubmitJobRequest { request_id: request_id.unwrap_or_default(), ..file::read(&file)? };
            job.after.extend(after);
            if dry_run {
                let checked = tasks.check(job.clone()).await?;
                graph::of_plan(job, checked)?;
                console.notices().say("the job is sound; nothing was submitted");
                return Ok(ExitCode::SUCCESS);
            }
            let accepted = tasks.submit(job).await?;
            writeln!(io::stdout(), "{}", accepted.job_id)?;
            if waits {
                return wait(&tasks, accepted.job_id, None, &console).await;
            }
        }
        Args::List(args) => show::list(args, &tasks).await?,
        Args::Status(args) => show::status(args, &tasks, &client.calls()).await?,
        Args::Tasks(args) => show::task_list(args, &tasks).await?,
        Args::Wait { id, timeout } => return wait(&tasks, id, timeout, &console).await,
        Args::Logs(args) => return logs::run(args, &tasks, client.calls(), &mut console).await,
        Args::Cancel { ids, task: None } => return batch::run(Action::Cancel, &ids, &tasks, &console).await,
        Args::Cancel { ids, task: Some(index) } => {
            let request = CancelTaskRequest { job_id: only(&ids)?, index };
            print_task(tasks.generated().cancel_task(request).await?.into_inner().task)?;
        }
        Args::Retry { ids, task, no_restart, wait: waits } => {
            let (retried, mut code) = match task {
                Some(index) => {
                    let request = RetryTaskRequest { job_id: only(&ids)?, index };
                    print_task(tasks.generated().retry_task(request).await?.into_inner().task)?;
                    (ids, ExitCode::SUCCESS)
                }
                None => batch::apply(Action::Retry { no_restart }, &ids, &tasks, &console).await?,
            };
            for id in retried.into_iter().filter(|_| waits) {
                if wait(&tasks, id, None, &console).await? != ExitCode::SUCCESS {
                    code = ExitCode::FAILURE;
                }
            }
            return Ok(code);
        }
        Args::Delete { ids } => return batch::run(Action::Delete, &ids, &tasks, &console).await,
        Args::Queues { json } => {
            let cluster = client.resource_manager().get_cluster(GetClusterRequest {}).await?;
            show::queues(&cluster.into_inner().queues, json)?;
        }
        Args::SetQueue { name, weight, concurrency } => {
            let request = SetQueueRequest { queue: name, weight, concurrency: concurrency.unwrap_or(0) };
            let set = client.resource_manager().set_queue(request).await?;
            show::queues(set.into_inner().queue.as_slice(), false)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn only(ids: &[String]) -> anyhow::Result<String> {
    ensure!(ids.len() == 1, "with --task, name one job");
    Ok(ids[0].clone())
}

fn print_task(task: Option<Task>) -> io::Result<()> {
    task.iter().try_for_each(|task| writeln!(io::stdout(), "{}  {}", words::subject(task), words::task_state(task)))
}

async fn wait(tasks: &Tasks, job_id: String, limit: Option<Duration>, console: &Console) -> anyhow::Result<ExitCode> {
    let (notices, news) =
        (console.notices(), tasks.watch(WatchJobRequest { job_id: job_id.clone(), ..Default::default() }));
    let ended = ordered::with_progress(news, notices.clone()).try_fold(None, async |job, news| Ok(news.job.or(job)));
    let ended = tokio::time::timeout(limit.unwrap_or(Duration::MAX), ended).await;
    notices.hide_progress();
    let Ok(job) = ended else {
        notices.say(&format!("job {} has not ended yet", printable(&job_id)));
        return Ok(ExitCode::from(TIMED_OUT));
    };
    let job = job?.unwrap_or_default();
    if job.state() == JobState::Succeeded {
        return Ok(ExitCode::SUCCESS);
    }
    notices.say(&format!("job {job_id} ended as {}; for more: tidegate job status {job_id}", words::job(&job)));
    if !job.attention.is_empty() {
        notices.say(&printable(&job.attention));
    }
    Ok(ExitCode::FAILURE)
}
