//! Prints the output of a job's tasks in their order, each once it has ended. So only last attempts are ever shown.

use std::pin::pin;

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::{Job, Outcome, Output, Task, WatchJobRequest, WatchJobResponse};
use tonic::Status;

use super::console::{BAR_DELAY, Console, Notices};
use super::{Transcript, words};

/// Outputs up to this size are fetched ahead of their turn, so many at a time.
const PREFETCH_BYTES: u64 = 256 << 10;
const PREFETCHES: usize = 16;
const TASKS_PER_WRITE: usize = 64;

/// Returns whether all output was whole. `subject` names a task in notices, and `then` is called after its output.
pub(crate) async fn print(
    tasks: &Tasks,
    job_id: &str,
    console: &mut Console,
    subject: impl Fn(&Task) -> String,
    mut then: impl FnMut(&Task, &mut Console),
) -> anyhow::Result<bool> {
    let request =
        WatchJobRequest { job_id: job_id.to_owned(), include_tasks: true, include_output: true, from_index: 0 };
    let ended = with_progress(tasks.watch(request), console.notices())
        .map_ok(|news| stream::iter(news.tasks).map(Ok::<_, Status>))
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
            if let Some(outcome) = last_outcome(&task) {
                let mut transcript = Transcript::new(job_id, task.index, words::last_number(&task));
                is_whole &= transcript.finish(tasks, || subject(&task), (outcome, at_hand), console).await?;
            }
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
    stream::unfold((news, notices, None::<Job>), async |(mut news, notices, mut job)| {
        let next = match tokio::time::timeout(BAR_DELAY, news.next()).await {
            Ok(next) => next,
            Err(_) => {
                if let Some(job) = &job {
                    notices.show_progress(job);
                }
                news.next().await
            }
        }?;
        if let Ok(WatchJobResponse { job: Some(latest), .. }) = &next {
            notices.show_progress(job.insert(latest.clone()));
        }
        Some((next, (news, notices, job)))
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
