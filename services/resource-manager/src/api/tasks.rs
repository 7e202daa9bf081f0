//! `TaskService`.

use futures_util::stream::BoxStream;
use prost::Message;
use tidegate_proto::tasks::v1::task_service_server::TaskService;
use tidegate_proto::tasks::v1::*;
use tidegate_rpc::{Reason, Refusal, random_id};
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply, batch};
use crate::archive::stored::Stored;
use crate::scheduler::{Located, Scheduler};
use crate::state::job;
use crate::submission::{MAX_JOB_BYTES, MAX_SPECS, MAX_TASKS, Submission};
use crate::views::{View, scan_for};

#[tonic::async_trait]
impl TaskService for Api {
    type WatchJobStream = BoxStream<'static, Result<WatchJobResponse, Status>>;
    type ReadOutputStream = BoxStream<'static, Result<ReadOutputResponse, Status>>;

    async fn submit_job(&self, request: Request<SubmitJobRequest>) -> Reply<SubmitJobResponse> {
        let submission = Submission::of_job(random_id(), request.into_inner(), String::new(), Vec::new())?;
        self.submit(submission).await.map(Response::new)
    }

    async fn check_job(&self, request: Request<CheckJobRequest>) -> Reply<CheckJobResponse> {
        let job = request.into_inner().job.unwrap_or_default();
        let dependencies = job.tasks.iter().map(|task| Dependencies { names: task.depends_on.clone() }).collect();
        self.with_full_ids(Submission::of_job(random_id(), job, String::new(), Vec::new())?).await?;
        Ok(Response::new(CheckJobResponse { dependencies }))
    }

    async fn upload_job(&self, request: Request<Streaming<UploadJobRequest>>) -> Reply<UploadJobResponse> {
        let job = assemble(request.into_inner()).await?;
        let SubmitJobResponse { job_id, duplicate } = self.submit_job(Request::new(job)).await?.into_inner();
        Ok(Response::new(UploadJobResponse { job_id, duplicate }))
    }

    async fn get_job(&self, request: Request<GetJobRequest>) -> Reply<GetJobResponse> {
        let job_id = request.into_inner().job_id;
        let job = self.active()?.view_job(&job_id, |view, job| Ok(view.job(job))).await?;
        Ok(Response::new(GetJobResponse { job: Some(job) }))
    }

    async fn wait_job(&self, request: Request<WaitJobRequest>) -> Reply<WaitJobResponse> {
        let job_id = self.active()?.full_id(&request.get_ref().job_id).await?;
        let job = self.active()?.wait_for(job_id, |view, job| job.has_ended().then(|| Ok(view.job(job)))).await?;
        Ok(Response::new(WaitJobResponse { job: Some(job) }))
    }

    async fn watch_job(&self, request: Request<WatchJobRequest>) -> Reply<Self::WatchJobStream> {
        let (active, mut request) = (self.active()?, request.into_inner());
        request.job_id = active.full_id(&request.job_id).await?;
        let next = move |request: WatchJobRequest, told: WatchJobResponse| {
            let (active, job) = (active.clone(), request.job_id.clone());
            async move {
                active
                    .wait_for(job, move |view, job| Some(view.news(job, &request)).filter(|it| *it != told).map(Ok))
                    .await
            }
        };
        // Before the headers, so that an unknown job or a change of manager is the call's own error.
        let mut news = next(request.clone(), WatchJobResponse::default()).await?;
        Ok(Response::new(Box::pin(async_stream::try_stream! {
            loop {
                request.from_index += news.tasks.len() as u32;
                let told = WatchJobResponse { job: news.job.clone(), tasks: Vec::new(), next_task: news.next_task.clone() };
                yield news;
                let has_all_tasks = |job: &Job| request.from_index >= job.counts.unwrap_or_default().total;
                if told.job.iter().all(|job| job.end_time.is_some() && (!request.include_tasks || has_all_tasks(job))) {
                    break;
                }
                news = next(request.clone(), told).await?;
            }
        })))
    }

    async fn list_jobs(&self, request: Request<ListJobsRequest>) -> Reply<ListJobsResponse> {
        let (active, request) = (self.active()?, request.into_inner());
        let read = active.archive.scan(scan_for(&request)?).await?;
        active.view(move |view| view.list_jobs(&request, read.found())).await.map(Response::new)
    }

    async fn list_tasks(&self, request: Request<ListTasksRequest>) -> Reply<ListTasksResponse> {
        let (job_id, request) = (request.get_ref().job_id.clone(), request.into_inner());
        self.active()?.view_job(&job_id, move |view, job| view.list_tasks(job, &request)).await.map(Response::new)
    }

    async fn get_task(&self, request: Request<GetTaskRequest>) -> Reply<GetTaskResponse> {
        let (job_id, request) = (request.get_ref().job_id.clone(), request.into_inner());
        self.active()?.view_job(&job_id, move |view, job| view.task_with_spec(job, &request)).await.map(Response::new)
    }

    async fn cancel_job(&self, request: Request<CancelJobRequest>) -> Reply<CancelJobResponse> {
        let job = self.active()?.with_stored(&request.get_ref().job_id, batch::cancel).await?;
        Ok(Response::new(CancelJobResponse { job }))
    }

    async fn retry_job(&self, request: Request<RetryJobRequest>) -> Reply<RetryJobResponse> {
        let RetryJobRequest { job_id, no_restart } = request.into_inner();
        let job = self.active()?.with_stored(&job_id, batch::retrying(no_restart)).await?;
        Ok(Response::new(RetryJobResponse { job }))
    }

    async fn cancel_task(&self, request: Request<CancelTaskRequest>) -> Reply<CancelTaskResponse> {
        let CancelTaskRequest { job_id, index } = request.into_inner();
        Ok(Response::new(CancelTaskResponse { task: self.act_on_task(&job_id, index, Scheduler::cancel_task).await? }))
    }

    async fn retry_task(&self, request: Request<RetryTaskRequest>) -> Reply<RetryTaskResponse> {
        let RetryTaskRequest { job_id, index } = request.into_inner();
        Ok(Response::new(RetryTaskResponse { task: self.act_on_task(&job_id, index, Scheduler::retry_task).await? }))
    }

    async fn batch_cancel_jobs(&self, request: Request<BatchCancelJobsRequest>) -> Reply<BatchCancelJobsResponse> {
        let results = batch::cancel_all(&self.active()?, request.into_inner().job_ids).await?;
        Ok(Response::new(BatchCancelJobsResponse { results }))
    }

    async fn batch_retry_jobs(&self, request: Request<BatchRetryJobsRequest>) -> Reply<BatchRetryJobsResponse> {
        let BatchRetryJobsRequest { job_ids, no_restart } = request.into_inner();
        let results = batch::retry_all(&self.active()?, job_ids, no_restart).await?;
        Ok(Response::new(BatchRetryJobsResponse { results }))
    }

    async fn batch_delete_jobs(&self, request: Request<BatchDeleteJobsRequest>) -> Reply<BatchDeleteJobsResponse> {
        let results = batch::delete_all(&self.active()?, request.into_inner().job_ids).await?;
        Ok(Response::new(BatchDeleteJobsResponse { results }))
    }

    async fn read_output(&self, request: Request<ReadOutputRequest>) -> Reply<Self::ReadOutputStream> {
        let job_id = self.active()?.full_id(&request.get_ref().job_id).await?;
        self.relay_output(ReadOutputRequest { job_id, ..request.into_inner() }).await.map(Response::new)
    }
}

impl Api {
    pub(super) async fn submit(&self, submission: Submission) -> Result<SubmitJobResponse, Status> {
        let own_id = submission.header.job_id.clone();
        let accepted = move |_: View, job: &job::Job| {
            Some(Ok(SubmitJobResponse { job_id: job.header.job_id.clone(), duplicate: job.header.job_id != own_id }))
        };
        self.active()?.traced().submit(self.with_full_ids(submission).await?, accepted).await
    }

    /// Looks up the jobs that it is to come after.
    pub(super) async fn with_full_ids(&self, mut submission: Submission) -> Result<Submission, Status> {
        let full_id = |_: View, job: &job::Job| {
            if job.is_durable_call() {
                let message = format!("{} is a durable call, and a job can only come after a job", job.header.job_id);
                return Err(Reason::JobInvalid.refusal(message));
            }
            Ok(job.header.job_id.clone())
        };
        for id in &mut submission.header.after {
            *id = self.active()?.view_job(id, full_id).await?;
        }
        Ok(submission)
    }

    async fn act_on_task(
        &self,
        job_id: &str,
        index: u32,
        action: fn(&mut Scheduler, Located, u32) -> Result<Located, Refusal>,
    ) -> Result<Option<Task>, Status> {
        let act = move |scheduler: &mut Scheduler, job_id: &str, stored: &[Stored]| {
            let located = action(scheduler, scheduler.locate(job_id, stored)?, index)?;
            Ok(Some(View(scheduler).task(scheduler.job(&located), index)))
        };
        self.active()?.with_stored(job_id, act).await
    }
}

async fn assemble(mut parts: Streaming<UploadJobRequest>) -> Result<SubmitJobRequest, Status> {
    let refuse = |problem| Reason::UploadInvalid.error(format!("nothing was submitted, since {problem}"));
    let (mut whole, mut bytes, mut inputs) = (None::<SubmitJobRequest>, 0, 0);
    // tonic reports a cancelled stream as a clean end, so only `last` shows that the job is whole.
    while let Some(part) = parts.message().await? {
        (bytes, inputs) = (bytes + part.encoded_len(), inputs + part.inputs.len() as u64);
        let mut job = match (whole.take(), part.job) {
            (Some(job), None) | (None, Some(job)) => job,
            _ => return Err(refuse("the first part, and no other, must have the job")),
        };
        job.tasks.extend(part.tasks);
        if bytes > MAX_JOB_BYTES || inputs > MAX_TASKS || job.tasks.len() > MAX_SPECS {
            let message = format!(
                "the job is over a limit: {MAX_JOB_BYTES} bytes, or {MAX_TASKS} tasks in {MAX_SPECS} entries; split it"
            );
            return Err(Reason::JobTooLarge.error(message));
        }
        if !part.inputs.is_empty() {
            let task = job.tasks.last_mut().ok_or_else(|| refuse("inputs came before any task"))?;
            task.array.get_or_insert_default().inputs.extend(part.inputs);
        }
        if part.last {
            return Ok(job);
        }
        whole = Some(job);
    }
    Err(refuse("the stream ended before a part marked `last`"))
}
