//! The executor's public API.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tidegate_proto::task_executor::v1::task_executor_service_server::TaskExecutorService;
use tidegate_proto::task_executor::v1::*;
use tidegate_rpc::Reason;
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use crate::descriptors;
use crate::executor::Executor;
use crate::output::{self, ReadError, Store};

pub(crate) struct Service {
    pub(crate) info: ExecutorInfo,
    pub(crate) has_cgroups: bool,
    pub(crate) limits_memory: bool,
    pub(crate) executor: Arc<Executor>,
    pub(crate) store: Store,
    pub(crate) registered: watch::Receiver<bool>,
    pub(crate) last_failure: watch::Receiver<String>,
}

#[tonic::async_trait]
impl TaskExecutorService for Service {
    type ReadOutputStream = BoxStream<'static, Result<ReadOutputResponse, Status>>;

    async fn get_info(&self, _: Request<GetInfoRequest>) -> Result<Response<GetInfoResponse>, Status> {
        Ok(Response::new(GetInfoResponse {
            info: Some(self.info.clone()),
            registered: *self.registered.borrow(),
            registration_error: self.last_failure.borrow().clone(),
            cgroups: self.has_cgroups,
            limits_memory: self.limits_memory,
        }))
    }

    async fn get_slots(&self, _: Request<GetSlotsRequest>) -> Result<Response<GetSlotsResponse>, Status> {
        Ok(Response::new(self.executor.holdings(|holdings| holdings.slots())))
    }

    async fn read_output(
        &self,
        request: Request<ReadOutputRequest>,
    ) -> Result<Response<Self::ReadOutputStream>, Status> {
        let ReadOutputRequest { job_id, index, attempt, offset, follow } = request.into_inner();
        let executor = self.info.executor_id.clone();
        let pieces = self.store.read(&output::name(&job_id, index, attempt), offset, follow);
        let responses = pieces.map_ok(|piece| ReadOutputResponse {
            chunks: piece.chunks.into_iter().map(|(stream, data)| output::chunk(stream, data)).collect(),
            next_offset: piece.next_offset,
            truncated: piece.cut.is_some(),
        });
        let responses = responses.map_err(move |error| {
            let reason = match &error {
                ReadError::Unreadable(cause) if descriptors::is_shortage(cause) => Reason::Overloaded,
                ReadError::Missing => Reason::OutputMissing,
                ReadError::Incomplete(_) | ReadError::Unreadable(_) => Reason::OutputLost,
            };
            let subject = format!("attempt {attempt} at task {index} of job {job_id}");
            reason.error(format!("executor {executor} lacks the output of {subject}: {error}"))
        });
        Ok(Response::new(responses.boxed()))
    }
}
