//! Passes an attempt's output on from the executor that has it.

use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tidegate_proto::task_executor::v1 as executor;
use tidegate_proto::tasks::v1::{Attempt, ReadOutputRequest, ReadOutputResponse};
use tidegate_rpc::{Address, Class, Reason, Refusal};
use tokio::time::timeout;
use tonic::Status;

use super::{Api, executor_client};
use crate::state::job::Job;
use crate::views::View;

/// How long a lost executor gets to answer after all, as it does just after a restart.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// Where an attempt's output is.
struct Source {
    attempt: u32,
    executor_id: String,
    /// Unset if the executor has been forgotten.
    address: Option<Address>,
    is_lost: bool,
}

impl Api {
    pub(super) async fn relay_output(
        &self,
        request: ReadOutputRequest,
    ) -> Result<BoxStream<'static, Result<ReadOutputResponse, Status>>, Status> {
        let ReadOutputRequest { job_id, index, offset, follow, .. } = request.clone();
        let located = move |view: View, job: &Job| locate(view, job, &request).transpose();
        let Some(source) = self.active()?.wait_for(job_id.clone(), located).await? else {
            return Ok(stream::empty().boxed());
        };
        let Source { attempt, executor_id, address, is_lost } = source;
        let lost = || {
            let message = format!(
                "the output of attempt {attempt} was lost with executor {executor_id}; \
                 start that executor on its data directory to get it back"
            );
            Reason::OutputLost.error(message)
        };
        let channel = self.channel_to_executor(address.ok_or_else(lost)?).class(Class::Bulk);
        let request = executor::ReadOutputRequest { job_id, index, attempt, offset, follow };
        let response = if is_lost {
            let mut client = executor_client(channel.wait_for_ready());
            timeout(LAST_CHANCE, client.read_output(request)).await.ok().and_then(Result::ok).ok_or_else(lost)?
        } else {
            executor_client(channel).read_output(request).await?
        };
        let relay = move |executor::ReadOutputResponse { chunks, next_offset, truncated }| ReadOutputResponse {
            chunks,
            next_offset,
            attempt,
            truncated,
        };
        Ok(response.into_inner().map_ok(relay).boxed())
    }
}

/// Gives nothing while a follower must wait, and no source if the task has printed nothing because it has not run.
fn locate(view: View, job: &Job, request: &ReadOutputRequest) -> Result<Option<Option<Source>>, Refusal> {
    let ReadOutputRequest { index, attempt: wanted, follow, .. } = *request;
    job.check_index(index)?;
    if job.group(index).call().is_some() {
        return Err(
            Reason::NotACommand.refusal(format!("task {index} is a call, and prints nothing; GetTask has its reply"))
        );
    }
    let (task, attempts) = (job.task(index), view.attempts(job, index));
    let is_wanted = |attempt: &Attempt| wanted == 0 || attempt.number == wanted;
    let Some(Attempt { number, executor_id, .. }) = attempts.into_iter().rfind(is_wanted) else {
        let may_come = !task.has_ended() && (wanted == 0 || wanted > task.attempts);
        return match (may_come && follow, wanted) {
            (true, _) => Ok(None),
            (false, 0) => Ok(Some(None)),
            _ => {
                let message = format!("task {index} has no record of an attempt {wanted}; GetTask lists its attempts");
                Err(Reason::AttemptUnknown.refusal(message))
            }
        };
    };
    let record = view.0.state.executors.get(&executor_id);
    let address = record.and_then(|record| record.info.as_ref()?.address.parse().ok());
    let is_lost = record.is_none_or(|record| record.lost_at != 0);
    Ok(Some(Some(Source { attempt: number, executor_id, address, is_lost })))
}
