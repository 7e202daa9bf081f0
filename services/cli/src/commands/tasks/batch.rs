//! Cancels, retries or deletes the jobs that a user has named.

use std::io::{self, Write};
use std::process::ExitCode;

use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::{BatchCancelJobsRequest, BatchDeleteJobsRequest, BatchRetryJobsRequest};

use super::console::Console;
use super::words;
use crate::output;

const JOBS_PER_BATCH: usize = 1000;

#[derive(Clone, Copy)]
pub(crate) enum Action {
    Cancel,
    Retry,
    Delete,
}

/// Prints what `action` did to each job, and fails if it failed for any.
pub(crate) async fn run(action: Action, ids: &[String], tasks: &Tasks, console: &Console) -> anyhow::Result<ExitCode> {
    let (mut client, mut code) = (tasks.generated(), ExitCode::SUCCESS);
    for job_ids in ids.chunks(JOBS_PER_BATCH).map(<[String]>::to_vec) {
        let results = match action {
            Action::Cancel => client.batch_cancel_jobs(BatchCancelJobsRequest { job_ids }).await?.into_inner().results,
            Action::Retry => client.batch_retry_jobs(BatchRetryJobsRequest { job_ids }).await?.into_inner().results,
            Action::Delete => client.batch_delete_jobs(BatchDeleteJobsRequest { job_ids }).await?.into_inner().results,
        };
        for result in results {
            if result.code == 0 {
                let state = result.job.as_ref().map_or("deleted".to_owned(), words::job);
                writeln!(io::stdout(), "{}  {state}", output::printable(&result.job_id))?;
            } else {
                let error = tonic::Status::new(result.code.into(), result.message).into();
                console.notices().say(&output::describe(&error));
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}
