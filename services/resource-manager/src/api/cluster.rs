//! `ResourceManagerService`.

use tidegate_proto::internal::scheduler::v1::QueueSettings;
use tidegate_proto::resource_manager::v1::resource_manager_service_server::ResourceManagerService;
use tidegate_proto::resource_manager::v1::*;
use tidegate_rpc::{Reason, Refusal};
use tonic::{Request, Response, Status};

use super::{Api, Reply};
use crate::scheduler::Scheduler;
use crate::submission::check_duration;
use crate::time::millis;
use crate::views::View;

#[tonic::async_trait]
impl ResourceManagerService for Api {
    async fn get_cluster(&self, _: Request<GetClusterRequest>) -> Reply<GetClusterResponse> {
        let cluster = self.active()?.view(|view| Ok(view.cluster())).await?;
        let (cluster_name, active_manager) = (self.node.cluster.clone(), self.node.advertise.to_string());
        Ok(Response::new(GetClusterResponse { cluster_name, active_manager, ..cluster }))
    }

    async fn list_executors(&self, _: Request<ListExecutorsRequest>) -> Reply<ListExecutorsResponse> {
        Ok(Response::new(ListExecutorsResponse { executors: self.active()?.view(|view| view.executors()).await? }))
    }

    async fn get_executor(&self, request: Request<GetExecutorRequest>) -> Reply<GetExecutorResponse> {
        let executor = self.act_on_executor(request.into_inner().executor_id, |_, _| Ok(())).await?;
        Ok(Response::new(GetExecutorResponse { executor }))
    }

    async fn drain_executor(&self, request: Request<DrainExecutorRequest>) -> Reply<DrainExecutorResponse> {
        let DrainExecutorRequest { executor_id, grace } = request.into_inner();
        check_duration("grace", grace)
            .map_err(|why| Reason::GraceInvalid.error(format!("the drain is refused: {why}")))?;
        let grace = grace.map(|grace| millis(Some(grace)).unwrap_or(0));
        let executor = self.act_on_executor(executor_id, move |scheduler, id| scheduler.drain(id, grace)).await?;
        Ok(Response::new(DrainExecutorResponse { executor }))
    }

    async fn block_executor(&self, request: Request<BlockExecutorRequest>) -> Reply<BlockExecutorResponse> {
        let executor = self.act_on_executor(request.into_inner().executor_id, Scheduler::block).await?;
        Ok(Response::new(BlockExecutorResponse { executor }))
    }

    async fn resume_executor(&self, request: Request<ResumeExecutorRequest>) -> Reply<ResumeExecutorResponse> {
        let executor = self.act_on_executor(request.into_inner().executor_id, Scheduler::resume).await?;
        Ok(Response::new(ResumeExecutorResponse { executor }))
    }

    async fn set_queue(&self, request: Request<SetQueueRequest>) -> Reply<SetQueueResponse> {
        let SetQueueRequest { queue: name, weight, concurrency } = request.into_inner();
        let set = move |scheduler: &mut Scheduler| {
            scheduler.set_queue(QueueSettings { name: name.clone(), weight, concurrency })?;
            Ok(View(scheduler).queue(&name))
        };
        Ok(Response::new(SetQueueResponse { queue: Some(self.active()?.transact(set).await?) }))
    }
}

impl Api {
    async fn act_on_executor(
        &self,
        id: String,
        action: impl FnOnce(&mut Scheduler, &str) -> Result<(), Refusal> + Send + 'static,
    ) -> Result<Option<Executor>, Status> {
        let act = move |scheduler: &mut Scheduler| {
            action(scheduler, &id)?;
            View(scheduler).executor(&id).map(Some)
        };
        self.active()?.transact(act).await
    }
}
