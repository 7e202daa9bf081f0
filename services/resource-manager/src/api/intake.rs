//! `IntakeService`, for gateways.

use prost_types::Duration;
use tidegate_proto::internal::calls::v1::intake_service_server::IntakeService;
use tidegate_proto::internal::calls::v1::*;
use tidegate_proto::tasks::v1::JobKind;
use tonic::{Request, Response};

use super::{Api, Reply};
use crate::errors::job_unknown;
use crate::scheduler::Scheduler;
use crate::state::job::Job;
use crate::submission::Submission;
use crate::time::millis;
use crate::views::View;

#[tonic::async_trait]
impl IntakeService for Api {
    async fn submit_call(&self, request: Request<SubmitCallRequest>) -> Reply<SubmitCallResponse> {
        let mut is_over = patience(request.get_ref().wait);
        let submission = Submission::of_call(request.into_inner())?;
        let submit = |scheduler: &mut Scheduler| Ok(scheduler.submit(submission)?.job);
        let call = self
            .active()?
            .traced()
            .wait_for(submit, move |view, job| is_over(view, job).then(|| Ok(view.call(job))))
            .await?;
        Ok(Response::new(SubmitCallResponse { call: Some(call) }))
    }

    async fn fetch_call(&self, request: Request<FetchCallRequest>) -> Reply<FetchCallResponse> {
        let FetchCallRequest { job_id, wait } = request.into_inner();
        let find = move |scheduler: &mut Scheduler| match scheduler.state.job(&job_id)? {
            job if job.header.kind() == JobKind::DurableCall => Ok(job.number()),
            _ => Err(job_unknown(&job_id)),
        };
        let mut is_over = patience(wait);
        let report = move |view: View, job: &Job| {
            is_over(view, job)
                .then(|| Ok(FetchCallResponse { call: Some(view.call(job)), caller: job.header.caller.clone() }))
        };
        self.active()?.wait_for(find, report).await.map(Response::new)
    }

    async fn submit_checked_job(&self, request: Request<SubmitCheckedJobRequest>) -> Reply<SubmitCheckedJobResponse> {
        let SubmitCheckedJobRequest { job_id, job, caller, destinations } = request.into_inner();
        let accepted = self.submit(Submission::of_job(job_id, job.unwrap_or_default(), caller, destinations)?).await?;
        Ok(Response::new(SubmitCheckedJobResponse { accepted: Some(accepted) }))
    }
}

/// Says whether a job has ended, or `wait` has passed since the first look at it.
fn patience(wait: Option<Duration>) -> impl FnMut(View, &Job) -> bool + use<> {
    let mut until = None;
    move |view, job| job.has_ended() || *until.get_or_insert(view.0.now.at + millis(wait).unwrap_or(0)) <= view.0.now.at
}
