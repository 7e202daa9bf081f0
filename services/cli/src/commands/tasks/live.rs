//! Prints the output of one task while it runs.

use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::{Job, Task, TaskState, WatchJobRequest};
use tokio::time::{Instant, sleep_until};

use super::console::{BAR_DELAY, Console};
use super::transcript::Pieces;
use super::waiting::Waiting;
use super::{Transcript, words};

/// A quicker command's output comes with its result, and needs no call of its own.
const FOLLOW_DELAY: Duration = Duration::from_millis(30);
const REFOLLOW_DELAY: Duration = Duration::from_secs(1);

/// Returns the ended task, and whether its last attempt's output was printed whole, with no other's on stdout.
pub(crate) async fn print(
    tasks: &Tasks,
    job_id: &str,
    index: u32,
    console: &mut Console,
) -> anyhow::Result<(Task, bool)> {
    let request =
        WatchJobRequest { job_id: job_id.to_owned(), include_tasks: true, include_output: true, from_index: index };
    let mut news = tasks.watch(request);
    let mut transcript = Transcript::new(job_id, index, 1);
    console.begin_attempt().await?;
    let mut pieces: Option<Pieces> = None;
    let mut follow_at = None;
    let mut waiting: Option<Job> = None;
    let (notices, mut reason) = (console.notices(), Waiting::default());
    let mut spinner_at = Some(Instant::now() + BAR_DELAY);
    loop {
        tokio::select! {
            biased;
            next = news.try_next() => {
                let next = next?.context("the job ended with no word of its task")?;
                next.job.iter().for_each(|job| reason.note(job));
                let ended = next.tasks.into_iter().next();
                let Some(task) = ended.as_ref().or(next.next_task.as_ref()) else { continue };
                if words::last_number(task) > transcript.attempt() {
                    begin_new_attempt(task, &transcript, console).await?;
                    (transcript, pieces) = (Transcript::new(job_id, index, words::last_number(task)), None);
                }
                waiting = next.job.filter(|_| task.state() == TaskState::Waiting && transcript.printed_bytes == 0);
                match &waiting {
                    Some(job) => console.notices().show_progress(job),
                    None => console.notices().hide_progress(),
                }
                if task.state() == TaskState::Running && pieces.is_none() {
                    follow_at.get_or_insert(Instant::now() + FOLLOW_DELAY);
                }
                if let Some(task) = ended {
                    drop(pieces);
                    return finish(tasks, job_id, task, transcript, console).await;
                }
            }
            piece = async { pieces.as_mut()?.next().await }, if pieces.is_some() => match piece {
                Some(Ok(piece)) => transcript.print(piece, console),
                // The task's end will show whether anything is missing.
                Some(Err(_)) => (pieces, follow_at) = (None, Some(Instant::now() + REFOLLOW_DELAY)),
                None => pieces = Some(stream::pending().boxed()),
            },
            () = at(follow_at) => (pieces, follow_at) = (Some(transcript.rest(tasks, true)), None),
            () = at(spinner_at), if waiting.is_some() => {
                waiting.iter().for_each(|job| notices.show_progress(job));
                spinner_at = None;
            }
            () = reason.explain(&notices) => {}
        }
        console.flush().await?;
    }
}

async fn at(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

async fn begin_new_attempt(task: &Task, shown: &Transcript, console: &mut Console) -> std::io::Result<()> {
    let old_stdout_stays = console.begin_attempt().await?;
    let newest = words::last_number(task);
    for attempt in task.attempts.iter().filter(|attempt| (shown.attempt()..newest).contains(&attempt.number)) {
        let outcome = attempt.outcome.as_ref().map_or_else(|| "ended".to_owned(), words::outcome);
        console.say(&format!("attempt {} {outcome}", attempt.number));
    }
    if old_stdout_stays {
        console.say(&format!("what follows is attempt {newest}'s, less the stdout that it repeats"));
    } else if shown.printed_bytes > 0 {
        console.say(&format!("what follows is attempt {newest}'s, from its start"));
    }
    Ok(())
}

async fn finish(
    tasks: &Tasks,
    job_id: &str,
    mut task: Task,
    mut transcript: Transcript,
    console: &mut Console,
) -> anyhow::Result<(Task, bool)> {
    let mut is_whole = true;
    if let Some(outcome) = task.attempts.last().and_then(|attempt| attempt.outcome.as_ref()) {
        is_whole = transcript.finish(tasks, || "the task".to_owned(), (outcome, task.output.take()), console).await?;
    }
    if !console.end_attempts() {
        is_whole = false;
        let logs = format!("tidegate job logs {job_id} --task {}", task.index);
        console.say(&format!("stdout holds the output of more than one attempt; for the last alone: {logs}"));
    }
    console.flush().await?;
    Ok((task, is_whole))
}
