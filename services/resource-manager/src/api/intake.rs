//! `IntakeService`, for gateways.

use prost_types::Duration;
use tidegate_proto::internal::calls::v1::intake_service_server::IntakeService;
use tidegate_proto::internal::calls::v1::*;
use tidegate_proto::tasks::v1::JobKind;
use tonic::{Request, Response};

use super::{Api, Reply};
use crate::archive::stored;
use crate::errors::job_unknown;
use crate::scheduler::Scheduler;
use crate::state::job::Job;
use crate::state::key::Key;
use crate::submission::{Submission, unpinned};
use crate::time::millis;
use crate::views::View;

#[tonic::async_trait]
impl IntakeService for Api {
    async fn submit_call(&self, request: Request<SubmitCallRequest>) -> Reply<SubmitCallResponse> {
        let mut is_over = patience(request.get_ref().wait);
        let submission = Submission::of_call(request.into_inner())?;
        let report = move |view: View, job: &Job| is_over(view, job).then(|| Ok(view.call(job)));
        let call = self.active()?.traced().submit(submission, report).await?;
        Ok(Response::new(SubmitCallResponse { call: Some(call) }))
    }

    async fn fetch_call(&self, request: Request<FetchCallRequest>) -> Reply<FetchCallResponse> {
        let FetchCallRequest { job_id, wait } = request.into_inner();
        let mut is_over = patience(wait);
        let report = move |view: View, job: &Job| {
            if !job.is_durable_call() {
                return Some(Err(job_unknown(&job.header.job_id)));
            }
            is_over(view, job).then(|| Ok(view.call_with_context(job)))
        };
        self.active()?.wait_for(job_id, report).await.map(Response::new)
    }

    async fn submit_checked_job(&self, request: Request<SubmitCheckedJobRequest>) -> Reply<SubmitCheckedJobResponse> {
        let SubmitCheckedJobRequest { job_id, job, caller, destinations, dry_run, tick } = request.into_inner();
        let submission =
            Submission { tick, ..Submission::of_job(job_id, job.unwrap_or_default(), caller, destinations)? };
        let accepted = match dry_run {
            true => self.with_full_ids(submission).await.map(|_| None)?,
            false => Some(self.submit(submission).await?),
        };
        Ok(Response::new(SubmitCheckedJobResponse { accepted }))
    }

    async fn fetch_keyed_body(&self, request: Request<FetchKeyedBodyRequest>) -> Reply<FetchKeyedBodyResponse> {
        let FetchKeyedBodyRequest { caller, method, idempotency_key, key_scope } = request.into_inner();
        let (active, key) = (self.active()?, Key::new(&caller, &method, &idempotency_key, key_scope.as_ref()));
        let read = active.archive.find(stored::by_key(&key, JobKind::DurableCall)).await?;
        let find = move |scheduler: &mut Scheduler| scheduler.keyed_body(&key, key_scope.as_ref(), read.found());
        active.transact(find).await.map(Response::new)
    }

    async fn set_limits(&self, request: Request<SetLimitsRequest>) -> Reply<SetLimitsResponse> {
        let SetLimitsRequest { limits, routes } = request.into_inner();
        let set = |scheduler: &mut Scheduler| {
            scheduler.set_limits(limits);
            scheduler.set_route_limits(routes);
            Ok(SetLimitsResponse {})
        };
        self.active()?.transact(set).await.map(Response::new)
    }

    async fn save_schema(&self, request: Request<SaveSchemaRequest>) -> Reply<SaveSchemaResponse> {
        let schema = unpinned(&request.into_inner().schema.unwrap_or_default())?;
        let save = |scheduler: &mut Scheduler| {
            scheduler.save_schema(schema);
            Ok(SaveSchemaResponse {})
        };
        self.active()?.transact(save).await.map(Response::new)
    }

    async fn load_schema(&self, request: Request<LoadSchemaRequest>) -> Reply<LoadSchemaResponse> {
        let source = request.into_inner().source;
        let schema = self.active()?.view(move |view| Ok(view.0.state.schema(&source).cloned())).await?;
        Ok(Response::new(LoadSchemaResponse { schema }))
    }
}

/// Says whether a job has ended, or `wait` has passed since the first look at it.
fn patience(wait: Option<Duration>) -> impl FnMut(View, &Job) -> bool + use<> {
    let mut until = None;
    move |view, job| job.has_ended() || *until.get_or_insert(view.0.now.at + millis(wait).unwrap_or(0)) <= view.0.now.at
}
