//! Prints the output of a job's tasks in their order, each once it has ended. So only last attempts are ever shown.

use std::pin::pin;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::{Job, Outcome, Output, Task, WatchJobRequest, WatchJobResponse};
use tonic::Status;

use super::console::{BAR_DELAY, Console, Notices};
use super::waiting::Waiting;
use super::{Transcript, reply, words};
use crate::commands::call::Calls;

/// Outputs up to this size are fetched ahead of their turn, so many at a time.
const PREFETCH_BYTES: u64 = 256 << 10;
const PREFETCHES: usize = 16;
const TASKS_PER_WRITE: usize = 64;

/// Which tasks to print, and how.
#[derive(Default)]
pub(crate) struct Showing {
    /// Empty means all.
    pub(crate) states: Vec<i32>,
    pub(crate) tagged: bool,
    /// Set if the replies to calls are wanted.
    pub(crate) calls: Option<Calls>,
}

impl Showing {
    pub(crate) fn wants(&self, task: &Task) -> bool {
        self.states.is_empty() || self.states.contains(&task.state)
    }
}

/// Returns whether all output was whole. `subject` names a task in notices, and `then` is called after its output.
pub(crate) async fn print(
    tasks: &Tasks,
    job_id: &str,
    console: &mut Console,
    showing: &Showing,
    subject: impl Fn(&Task) -> String,
    mut then: impl FnMut(&Task, &mut Console),
) -> anyhow::Result<bool> {
    let request =
        WatchJobRequest { job_id: job_id.to_owned(), include_tasks: true, include_output: true, from_index: 0 };
    let ended = with_progress(tasks.watch(request), console.notices())
        .map_ok(|news| stream::iter(news.tasks.into_iter().filter(|task| showing.wants(task))).map(Ok::<_, Status>))
        .try_flatten();
    let fetched = ended.map(async |task| Ok::<_, Status>(prefetch(tasks, job_id, task?).await)).buffered(PREFETCHES);
    let mut batches = pin!(fetched.ready_chunks(TASKS_PER_WRITE));
    let mut is_whole = true;
    while let Some(batch) = batches.next().await {
        for task in batch {
            if task.is_err() {
                console.flush().await?;
            }
            let mut task = task?;
            let at_hand = task.output.take();
            console.tag_with(showing.tagged.then_some(&task));
            if let Some(calls) = showing.calls.clone().filter(|_| !task.method.is_empty()) {
                is_whole &= reply::print(calls, job_id, &task, console).await?;
            } else if let Some(outcome) = last_outcome(&task) {
                let mut transcript = Transcript::new(job_id, task.index, words::last_number(&task));
                is_whole &= transcript.finish(tasks, || subject(&task), (outcome, at_hand), console).await?;
            }
            console.tag_with(None);
            then(&task, console);
        }
        console.flush().await?;
    }
    console.notices().hide_progress();
    Ok(is_whole)
}

/// Keeps the progress bar up to date, from the moment that it is due.
pub(crate) fn with_progress(
    news: impl Stream<Item = Result<WatchJobResponse, Status>> + Unpin,
    notices: Notices,
) -> impl Stream<Item = Result<WatchJobResponse, Status>> {
    let watching = (news, notices, None::<Job>, Waiting::default());
    stream::unfold(watching, async |(mut news, notices, mut job, mut reason)| {
        let mut is_bar_due = true;
        let next = loop {
            tokio::select! {
                biased;
                next = news.next() => break next?,
                () = tokio::time::sleep(BAR_DELAY), if is_bar_due => {
                    job.iter().for_each(|job| notices.show_progress(job));
                    is_bar_due = false;
                }
                () = reason.explain(&notices) => {}
            }
        };
        if let Ok(WatchJobResponse { job: Some(latest), .. }) = &next {
            reason.note(latest);
            notices.show_progress(job.insert(latest.clone()));
        }
        Some((next, (news, notices, job, reason)))
    })
}

fn last_outcome(task: &Task) -> Option<&Outcome> {
    task.attempts.last()?.outcome.as_ref()
}

/// A failure is left for the read in the task's own turn to report.
async fn prefetch(tasks: &Tasks, job_id: &str, mut task: Task) -> Task {
    let bytes = last_outcome(&task).map_or(0, |outcome| outcome.stdout_bytes + outcome.stderr_bytes);
    if task.output.is_none() && (1..=PREFETCH_BYTES).contains(&bytes) {
        let pieces = Transcript::new(job_id, task.index, words::last_number(&task)).rest(tasks, false);
        task.output = pieces.map_ok(|piece| piece.chunks).try_concat().await.ok().map(|chunks| Output { chunks });
    }
    task
}
