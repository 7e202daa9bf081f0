//! `CallService`: a durable call's result, for the caller who made it. An anonymous one needs only the job id.

use std::sync::Arc;
use std::time::Duration;

use tidegate_proto::calls::v1::call_service_server::CallService;
use tidegate_proto::calls::v1::{DurableCall, GetCallRequest, GetCallResponse};
use tidegate_rpc::status;
use tokio::time::timeout;
use tonic::{Code, Request, Response, Status};

use super::Intake;
use crate::security::Evidence;
use crate::state::State;

pub(crate) struct Results(pub(crate) Arc<State>);

#[tonic::async_trait]
impl CallService for Results {
    async fn get_call(&self, request: Request<GetCallRequest>) -> Result<Response<GetCallResponse>, Status> {
        let (intake, GetCallRequest { job_id, wait }) = (Intake::of(&self.0)?, request.get_ref());
        let wait = Duration::try_from(wait.unwrap_or_default()).map_err(|_| {
            status::error(Code::InvalidArgument, "WAIT_INVALID", "wait is negative; send a time such as 10s")
        })?;
        let fetched = intake.fetch(job_id, Duration::ZERO).await?;
        let evidence = Evidence::of(request.metadata().as_ref(), request.extensions(), self.0.node.tokens.as_ref());
        let settings = self.0.table.load().settings.clone();
        settings.providers.require_caller(&fetched.caller, evidence).await?;
        drop(settings);
        let mut call = fetched.call.unwrap_or_default();
        if call.end_time.is_none() && !wait.is_zero() {
            call = match timeout(wait, intake.until_ended(job_id)).await {
                Ok(ended) => ended?,
                Err(_) => intake.fetch(job_id, Duration::ZERO).await?.call.unwrap_or_default(),
            };
        }
        call.response = self.as_json(&call).await;
        Ok(Response::new(GetCallResponse { call: Some(call) }))
    }
}

impl Results {
    async fn as_json(&self, call: &DurableCall) -> Option<prost_types::Value> {
        let reply = call.reply.as_ref().filter(|reply| reply.code == i32::from(Code::Ok))?;
        self.0.edge.load_full().reply_as_value(&call.method, reply.body.clone()).await
    }
}
