//! `CallService`: a durable call's result, for the caller who made it. On an open route the job id is enough.

use std::sync::Arc;
use std::time::Duration;

use gateway_proxy::routing::authorize_stored;
use gateway_proxy::security::Evidence;
use http::Uri;
use tidegate_proto::calls::v1::call_service_server::CallService;
use tidegate_proto::calls::v1::{DurableCall, GetCallRequest, GetCallResponse};
use tidegate_proto::internal::calls::v1::{CallContext, FetchCallResponse};
use tidegate_rpc::Reason;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::{revisions, stored};
use crate::state::State;

pub(crate) struct Results(pub(crate) Arc<State>);

#[tonic::async_trait]
impl CallService for Results {
    async fn get_call(&self, request: Request<GetCallRequest>) -> Result<Response<GetCallResponse>, Status> {
        let (intake, GetCallRequest { job_id, wait }) = (self.0.require_intake()?, request.get_ref());
        let wait = Duration::try_from(wait.unwrap_or_default())
            .map_err(|_| Reason::WaitInvalid.error("wait is negative; send a time such as 10s"))?;
        let fetched = intake.fetch(job_id, Duration::ZERO).await?;
        self.authorize(&request, &fetched).await?;
        let mut call = fetched.call.unwrap_or_default();
        if call.end_time.is_none() && !wait.is_zero() {
            call = match timeout(wait, intake.until_ended(job_id)).await {
                Ok(ended) => ended?,
                Err(_) => intake.fetch(job_id, Duration::ZERO).await?.call.unwrap_or_default(),
            };
        }
        call.reply = call.reply.map(stored::without_retry_advice);
        call.response = self.as_json(&call).await?;
        Ok(Response::new(GetCallResponse { call: Some(call) }))
    }
}

impl Results {
    async fn authorize(&self, request: &Request<GetCallRequest>, fetched: &FetchCallResponse) -> Result<(), Status> {
        let snapshot = self.0.snapshot.load_full();
        let evidence = Evidence::of(request.metadata().as_ref(), request.extensions(), self.0.node.tokens.as_ref());
        // A call with no context was stored without its authority, so that of this request stands in.
        let context = fetched.context.clone().unwrap_or_else(|| {
            let authority = request.extensions().get::<Uri>().and_then(Uri::authority);
            CallContext { authority: authority.map(ToString::to_string).unwrap_or_default(), ..CallContext::default() }
        });
        Ok(authorize_stored(&snapshot, fetched, &context, evidence).await?)
    }

    async fn as_json(&self, call: &DurableCall) -> Result<Option<prost_types::Value>, Status> {
        match &call.reply {
            Some(reply) => revisions::reply_as_value(&self.0, &call.method, reply).await,
            None => Ok(None),
        }
    }
}
