//! Cancels, retries or deletes the jobs that a user has named.

use std::io::{self, Write};
use std::process::ExitCode;

use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::{BatchCancelJobsRequest, BatchDeleteJobsRequest, BatchRetryJobsRequest, GetJobRequest};
use tonic::Code;

use super::console::Console;
use super::words;
use crate::output;

const JOBS_PER_BATCH: usize = 1000;
const LOOKUPS_AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Cancel,
    Retry { no_restart: bool },
    Delete,
}

/// Prints what `action` did to each job, and fails if it failed for any.
pub(crate) async fn run(action: Action, ids: &[String], tasks: &Tasks, console: &Console) -> anyhow::Result<ExitCode> {
    Ok(apply(action, ids, tasks, console).await?.1)
}

/// The same, and gives the ids of those that it worked for.
pub(crate) async fn apply(
    action: Action,
    ids: &[String],
    tasks: &Tasks,
    console: &Console,
) -> anyhow::Result<(Vec<String>, ExitCode)> {
    let (mut client, mut done, mut code) = (tasks.generated(), Vec::new(), ExitCode::SUCCESS);
    for job_ids in batches(action, ids, tasks).await? {
        let results = match action {
            Action::Cancel => client.batch_cancel_jobs(BatchCancelJobsRequest { job_ids }).await?.into_inner().results,
            Action::Retry { no_restart } => {
                client.batch_retry_jobs(BatchRetryJobsRequest { job_ids, no_restart }).await?.into_inner().results
            }
            Action::Delete => client.batch_delete_jobs(BatchDeleteJobsRequest { job_ids }).await?.into_inner().results,
        };
        for result in results {
            if result.code == 0 {
                let state = result.job.as_ref().map_or("deleted".to_owned(), words::job);
                writeln!(io::stdout(), "{}  {state}", output::printable(&result.job_id))?;
                done.push(result.job_id);
            } else {
                let error = tonic::Status::new(result.code.into(), result.message).into();
                console.notices().say(&output::describe(&error));
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok((done, code))
}

/// The server retries the oldest of a batch first and cancels the newest, for the sake of order keys. So must the batches.
async fn batches(action: Action, ids: &[String], tasks: &Tasks) -> tonic::Result<Vec<Vec<String>>> {
    if ids.len() <= JOBS_PER_BATCH || matches!(action, Action::Delete) {
        return Ok(ids.chunks(JOBS_PER_BATCH).map(<[String]>::to_vec).collect());
    }
    let with_time = async |id: String| match tasks.generated().get_job(GetJobRequest { job_id: id.clone() }).await {
        Ok(found) => Ok((found.into_inner().job.and_then(|job| job.submit_time).map(|it| (it.seconds, it.nanos)), id)),
        Err(outage) if outage.code() == Code::Unavailable => Err(outage),
        // Its batch tells what is wrong with it.
        Err(_) => Ok((None, id)),
    };
    let mut jobs: Vec<_> = stream::iter(ids.to_vec()).map(with_time).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
    jobs.sort();
    if matches!(action, Action::Cancel) {
        jobs.reverse();
    }
    let mut batches: Vec<Vec<String>> = Vec::new();
    // Only the server knows the order of jobs from one instant, so they share a batch.
    for together in jobs.chunk_by(|a, b| a.0 == b.0).flat_map(|tied| tied.chunks(JOBS_PER_BATCH)) {
        let ids = together.iter().map(|(_, id)| id.clone());
        match batches.last_mut() {
            Some(batch) if batch.len() + ids.len() <= JOBS_PER_BATCH => batch.extend(ids),
            _ => batches.push(ids.collect()),
        }
    }
    Ok(batches)
}
