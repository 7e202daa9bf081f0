//! `CallAdminService`. The resource manager has the calls, and the gateway adds all that needs a schema.

mod bulk;
mod fields;
mod names;
mod search;

use std::sync::Arc;

use gateway_transcode::template;
use prost_reflect::DynamicMessage;
use tidegate_proto::calls::v1::call_admin_service_server::CallAdminService;
use tidegate_proto::calls::v1::*;
use tidegate_proto::internal::calls::v1::operations_service_client::OperationsServiceClient;
use tidegate_proto::internal::calls::v1::{
    CallAction, CountBacklogsRequest, DescribeCallRequest, DescribeCallResponse, SetPauseRequest, SetPauseResponse,
};
use tidegate_proto::tasks::v1::TaskState;
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_rpc::Channel;
use tonic::{Request, Response, Status};

use self::bulk::Bulk;
use self::search::Search;
use super::{revisions, until_schemas_are_loaded};
use crate::intake::as_outage;
use crate::state::State;

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Admin(pub(crate) Arc<State>);

#[tonic::async_trait]
impl CallAdminService for Admin {
    async fn list_calls(&self, request: Request<ListCallsRequest>) -> Reply<ListCallsResponse> {
        let ListCallsRequest { filter, page_size, page_token } = request.into_inner();
        let size = if page_size == 0 { DEFAULT_PAGE } else { page_size.min(MAX_PAGE) };
        let search = Search::new(&self.0, filter.unwrap_or_default(), page_token).await?;
        search.list(size).await.map(Response::new)
    }

    async fn inspect_call(&self, request: Request<InspectCallRequest>) -> Reply<InspectCallResponse> {
        let described = self.manager()?.describe_call(DescribeCallRequest { call: Some(request.into_inner()) }).await;
        let DescribeCallResponse { call, request, attempts, revision } = described.map_err(as_outage)?.into_inner();
        let (state, raw) = (&*self.0, request.unwrap_or_default());
        let has_succeeded = call.as_ref().is_some_and(|call| call.state() == TaskState::Succeeded);
        let response = match attempts.last().and_then(|last| last.outcome.as_ref()?.end.as_ref()) {
            Some(End::Reply(reply)) if has_succeeded => revisions::reply_as_value(state, &raw.method, reply).await?,
            _ => None,
        };
        let method = revisions::method_of(state, &raw.method, revision).await?;
        let request = match (raw.json_body.clone(), &method) {
            (written, _) if !written.is_empty() => {
                gateway_transcode::convert(written.len(), move || template::as_written(&written)).await
            }
            (_, Some(method)) => state.transcoder.load_full().request_as_value(method, raw.body.clone()).await,
            (_, None) => None,
        };
        let (input, body) = (method.and_then(|method| method.input().cloned()), raw.body.clone());
        let look = move || Some(fields::has_unknown_fields(&DynamicMessage::decode(input?, body).ok()?));
        let has_unknown_fields = gateway_transcode::convert(raw.body.len(), look).await.unwrap_or(false);
        let raw_request = Some(raw);
        Ok(Response::new(InspectCallResponse { call, raw_request, request, response, attempts, has_unknown_fields }))
    }

    async fn retry_calls(&self, request: Request<RetryCallsRequest>) -> Reply<RetryCallsResponse> {
        let RetryCallsRequest { filter, all, dry_run, page_token } = request.into_inner();
        let (counts, next_page_token) =
            Bulk { action: CallAction::Retry, all, dry_run }.run(&self.0, filter, page_token).await?;
        Ok(Response::new(RetryCallsResponse { counts: Some(counts), next_page_token }))
    }

    async fn cancel_calls(&self, request: Request<CancelCallsRequest>) -> Reply<CancelCallsResponse> {
        let CancelCallsRequest { filter, all, dry_run, page_token } = request.into_inner();
        let (counts, next_page_token) =
            Bulk { action: CallAction::Cancel, all, dry_run }.run(&self.0, filter, page_token).await?;
        Ok(Response::new(CancelCallsResponse { counts: Some(counts), next_page_token }))
    }

    async fn delete_calls(&self, request: Request<DeleteCallsRequest>) -> Reply<DeleteCallsResponse> {
        let DeleteCallsRequest { filter, all, dry_run, page_token } = request.into_inner();
        let (counts, next_page_token) =
            Bulk { action: CallAction::Delete, all, dry_run }.run(&self.0, filter, page_token).await?;
        Ok(Response::new(DeleteCallsResponse { counts: Some(counts), next_page_token }))
    }

    async fn pause_calls(&self, request: Request<PauseCallsRequest>) -> Reply<PauseCallsResponse> {
        let PauseCallsRequest { backend, method } = request.into_inner();
        until_schemas_are_loaded(&self.0).await;
        names::check_pause(&self.0.snapshot.load(), &backend, &method)?;
        let SetPauseResponse { pauses, .. } = self.set_pause(backend, &method, true).await?;
        Ok(Response::new(PauseCallsResponse { pauses }))
    }

    async fn resume_calls(&self, request: Request<ResumeCallsRequest>) -> Reply<ResumeCallsResponse> {
        let ResumeCallsRequest { backend, method } = request.into_inner();
        let SetPauseResponse { pauses, was_paused } = self.set_pause(backend, &method, false).await?;
        Ok(Response::new(ResumeCallsResponse { pauses, was_paused }))
    }

    async fn list_backlogs(&self, request: Request<ListBacklogsRequest>) -> Reply<ListBacklogsResponse> {
        let backend = request.get_ref().backend.clone();
        let counted =
            self.manager()?.count_backlogs(CountBacklogsRequest { request: Some(request.into_inner()) }).await;
        let response = counted.map_err(as_outage)?.into_inner().response.unwrap_or_default();
        if response.total == 0 {
            names::check_backend(&self.0.snapshot.load(), &backend)?;
        }
        Ok(Response::new(response))
    }
}

impl Admin {
    fn manager(&self) -> Result<OperationsServiceClient<Channel>, Status> {
        Ok(self.0.require_intake()?.operations())
    }

    async fn set_pause(&self, backend: String, method: &str, paused: bool) -> Result<SetPauseResponse, Status> {
        // A path is the same with and without its first slash.
        let request = SetPauseRequest { backend, method: method.trim_start_matches('/').to_owned(), paused };
        let response = self.manager()?.set_pause(request.clone()).await.map_err(as_outage)?.into_inner();
        if response.was_paused != paused {
            let SetPauseRequest { backend, method, .. } = request;
            tracing::info!(backend, method, "deliveries were {}", if paused { "paused" } else { "resumed" });
        }
        Ok(response)
    }
}
