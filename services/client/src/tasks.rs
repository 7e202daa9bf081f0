//! Submits, watches and controls jobs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_stream::try_stream;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use tidegate_proto::resource_manager::v1::resource_manager_service_client::ResourceManagerServiceClient;
use tidegate_proto::resource_manager::v1::resource_manager_service_server;
use tidegate_proto::tasks::v1::task_service_client::TaskServiceClient;
use tidegate_proto::tasks::v1::*;
use tidegate_rpc::{Backoff, Channel, Class, MAX_MESSAGE_BYTES, Reason, random_id, version};
use tokio::time::Instant;
use tonic::{Code, Status};

use crate::Client;

/// The service of jobs.
pub const SERVICE: &str = task_service_server::SERVICE_NAME;

/// How long a call keeps trying after the service was last reached.
const RESUME_LIMIT: Duration = Duration::from_secs(300);
/// How long it keeps trying when something answers, but the service never has.
const FIRST_CONTACT_LIMIT: Duration = Duration::from_secs(10);
/// A failure that the next few tries get past is not worth a notice.
const UNNOTICED: Duration = Duration::from_millis(100);
/// A job over this size is uploaded in parts.
const WHOLE_JOB_BYTES: usize = MAX_MESSAGE_BYTES - (1 << 20);
const PART_BYTES: usize = 1 << 20;

impl Client {
    /// The cluster's jobs.
    pub fn tasks(&self) -> Tasks {
        Tasks::new(self.channel(SERVICE))
    }

    /// The cluster's executors and queues.
    pub fn resource_manager(&self) -> ResourceManagerServiceClient<Channel> {
        ResourceManagerServiceClient::new(self.channel(resource_manager_service_server::SERVICE_NAME))
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

/// The jobs behind one channel. Once the service has been reached, calls outlast an outage of up to five minutes, and
/// streams go on where they broke.
#[derive(Clone)]
pub struct Tasks {
    channel: Channel,
    reached: Arc<AtomicBool>,
    on_outage: Arc<dyn Fn(&Status) + Send + Sync>,
}

impl Tasks {
    /// The jobs over a channel to [`SERVICE`].
    pub fn new(channel: Channel) -> Self {
        Self { channel, reached: Arc::default(), on_outage: Arc::new(|_| ()) }
    }

    /// Calls `notice` with the cause whenever a call begins to wait out an outage.
    pub fn on_outage(self, notice: impl Fn(&Status) + Send + Sync + 'static) -> Self {
        Self { on_outage: Arc::new(notice), ..self }
    }

    /// The generated client, for the other methods.
    pub fn generated(&self) -> TaskServiceClient<Channel> {
        client_of(self.channel.clone().class(Class::Ordinary))
    }

    /// Submits a job once, however often it has to be sent. It is given a `request_id` if it has none.
    pub async fn submit(&self, mut job: SubmitJobRequest) -> Result<SubmitJobResponse, Status> {
        if job.request_id.is_empty() {
            job.request_id = random_id();
        }
        let version = version::of_job(&job);
        if job.encoded_len() <= WHOLE_JOB_BYTES {
            return self.persist(job, |mut client, job| async move { client.submit_job(at(version, job)).await }).await;
        }
        let upload = self.persist(parts(job), |mut client, parts| async move {
            client.upload_job(at(version, stream::iter(parts))).await
        });
        upload.await.map(|UploadJobResponse { job_id, duplicate }| SubmitJobResponse { job_id, duplicate })
    }

    /// Checks a job as [`Self::submit`] would, and runs nothing.
    pub async fn check(&self, job: SubmitJobRequest) -> Result<CheckJobResponse, Status> {
        let request = CheckJobRequest { job: Some(job) };
        self.persist(request, |mut client, request| async move { client.check_job(request).await }).await
    }

    /// A job as it stands.
    pub async fn get(&self, job_id: &str) -> Result<Job, Status> {
        let request = GetJobRequest { job_id: job_id.to_owned() };
        let response = self.persist(request, |mut client, request| async move { client.get_job(request).await });
        Ok(response.await?.job.unwrap_or_default())
    }

    /// A task as it stands.
    pub async fn task(&self, job_id: &str, index: u32) -> Result<Task, Status> {
        let request = GetTaskRequest { job_id: job_id.to_owned(), index };
        let response = self.persist(request, |mut client, request| async move { client.get_task(request).await });
        Ok(response.await?.task.unwrap_or_default())
    }

    /// Cancels a job. Its running tasks may still be stopping when this returns.
    pub async fn cancel(&self, job_id: &str) -> Result<Job, Status> {
        let request = CancelJobRequest { job_id: job_id.to_owned() };
        let response = self.persist(request, |mut client, request| async move { client.cancel_job(request).await });
        Ok(response.await?.job.unwrap_or_default())
    }

    /// A job once it has ended.
    pub async fn wait(&self, job_id: &str) -> Result<Job, Status> {
        let news = self.watch(WatchJobRequest { job_id: job_id.to_owned(), ..Default::default() });
        news.try_fold(Job::default(), async |job, news| Ok(news.job.unwrap_or(job))).await
    }

    /// News of a job until it has ended, with no task missed or repeated.
    pub fn watch(&self, mut request: WatchJobRequest) -> BoxStream<'static, Result<WatchJobResponse, Status>> {
        let tasks = self.clone();
        Box::pin(try_stream! {
            let mut outage = Outage::new(&tasks);
            loop {
                let mut news = messages(tasks.of_class(Class::Bulk).watch_job(request.clone()).await);
                let broken = loop {
                    match news.next().await {
                        Some(Ok(news)) => {
                            outage.end();
                            request.from_index = news.tasks.last().map_or(request.from_index, |task| task.index + 1);
                            yield news;
                        }
                        Some(Err(status)) => break status,
                        None => return,
                    }
                };
                outage.wait(broken).await?;
            }
        })
    }

    /// What one attempt printed, with no byte missed or repeated.
    pub fn read_output(
        &self,
        mut request: ReadOutputRequest,
    ) -> BoxStream<'static, Result<ReadOutputResponse, Status>> {
        let tasks = self.clone();
        Box::pin(try_stream! {
            let mut outage = Outage::new(&tasks);
            loop {
                let mut pieces = messages(tasks.of_class(Class::Bulk).read_output(request.clone()).await);
                let broken = loop {
                    match pieces.next().await {
                        Some(Ok(piece)) => {
                            outage.end();
                            (request.attempt, request.offset) = (piece.attempt, piece.next_offset);
                            yield piece;
                        }
                        Some(Err(status)) => break status,
                        None => return,
                    }
                };
                outage.wait(broken).await?;
            }
        })
    }

    /// Jobs, newest first, from as many pages as are read.
    pub fn list(&self, mut request: ListJobsRequest) -> BoxStream<'static, Result<Job, Status>> {
        let tasks = self.clone();
        Box::pin(try_stream! {
            loop {
                let call = |mut client: TaskServiceClient<_>, request| async move { client.list_jobs(request).await };
                let page = tasks.persist(request.clone(), call).await?;
                for job in page.jobs {
                    yield job;
                }
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    return;
                }
            }
        })
    }

    /// A job's tasks in order, from as many pages as are read.
    pub fn list_tasks(&self, mut request: ListTasksRequest) -> BoxStream<'static, Result<Task, Status>> {
        let tasks = self.clone();
        Box::pin(try_stream! {
            loop {
                let call = |mut client: TaskServiceClient<_>, request| async move { client.list_tasks(request).await };
                let page = tasks.persist(request.clone(), call).await?;
                for task in page.tasks {
                    yield task;
                }
                request.page_token = page.next_page_token;
                if request.page_token.is_empty() {
                    return;
                }
            }
        })
    }

    /// For calls that an [`Outage`] repeats.
    fn of_class(&self, class: Class) -> TaskServiceClient<Channel> {
        client_of(self.channel.clone().class(class).without_repeats())
    }

    /// Repeats a call that is safe to repeat, through an outage.
    async fn persist<R: Clone, T, F>(
        &self,
        request: R,
        call: impl Fn(TaskServiceClient<Channel>, R) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let mut outage = Outage::new(self);
        loop {
            match call(self.of_class(Class::Ordinary), request.clone()).await {
                Ok(response) => {
                    outage.end();
                    return Ok(response.into_inner());
                }
                Err(status) => outage.wait(status).await?,
            }
        }
    }
}

fn client_of(channel: Channel) -> TaskServiceClient<Channel> {
    TaskServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// An older server refuses a job that needs a newer `version`, and does not run it without what it lacks.
fn at<T>(version: u32, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    version::announce(request.metadata_mut().as_mut(), Some(version));
    request
}

fn messages<T: Send + 'static>(
    opened: Result<tonic::Response<tonic::Streaming<T>>, Status>,
) -> BoxStream<'static, Result<T, Status>> {
    stream::iter([opened.map(tonic::Response::into_inner)]).try_flatten().boxed()
}

/// One call's wait for the service to come back.
struct Outage<'a> {
    tasks: &'a Tasks,
    since: Option<Instant>,
    /// The outage's first failure, which says most about its cause, until it has been announced.
    unannounced: Option<Status>,
    last_failure: Instant,
    backoff: Backoff,
}

impl<'a> Outage<'a> {
    fn new(tasks: &'a Tasks) -> Self {
        Self { tasks, since: None, unannounced: None, last_failure: Instant::now(), backoff: Backoff::between_roles() }
    }

    fn end(&mut self) {
        self.tasks.reached.store(true, Ordering::Relaxed);
        self.since = None;
        self.backoff.reset();
    }

    /// Pauses before the next try, or gives back the error if there should be none.
    async fn wait(&mut self, failure: Status) -> Result<(), Status> {
        // A stream that stood for so long was sound, though it had nothing to say.
        if self.since.is_some() && self.last_failure.elapsed() > RESUME_LIMIT / 5 {
            self.since = None;
        }
        self.last_failure = Instant::now();
        let reason = Reason::of(&failure);
        // The call may have run, and only a repeat can tell.
        let reached = self.tasks.reached.fetch_or(reason == Some(Reason::ConnectionLost), Ordering::Relaxed);
        let limit = if reached { RESUME_LIMIT } else { FIRST_CONTACT_LIMIT };
        let passing = failure.code() == Code::Unavailable || reason == Some(Reason::Overloaded);
        let wrong_address = !reached && self.since.is_none() && reason == Some(Reason::Unreachable);
        if !passing || wrong_address || self.since.is_some_and(|since| since.elapsed() > limit) {
            return Err(failure);
        }
        if self.since.is_none() {
            (self.since, self.unannounced) = (Some(Instant::now()), Some(failure));
        }
        let is_lasting = matches!(reason, Some(Reason::Unreachable | Reason::NoLeader))
            || self.since.is_some_and(|since| since.elapsed() >= UNNOTICED);
        if let Some(first) = self.unannounced.take_if(|_| is_lasting) {
            (self.tasks.on_outage)(&first);
        }
        self.backoff.wait().await;
        Ok(())
    }
}

/// Cuts a job into messages of about [`PART_BYTES`].
fn parts(mut job: SubmitJobRequest) -> Vec<UploadJobRequest> {
    /// A tag and a length.
    const FIELD_BYTES: usize = 5;
    let specs = std::mem::take(&mut job.tasks);
    let (mut parts, mut part, mut bytes) = (Vec::new(), UploadJobRequest { job: Some(job), ..Default::default() }, 0);
    for mut spec in specs {
        let inputs = spec.array.as_mut().map(|array| std::mem::take(&mut array.inputs)).unwrap_or_default();
        // A part's inputs belong to its last task.
        if bytes + spec.encoded_len() > PART_BYTES || !part.inputs.is_empty() {
            parts.push(std::mem::take(&mut part));
            bytes = 0;
        }
        bytes += FIELD_BYTES + spec.encoded_len();
        part.tasks.push(spec);
        for input in inputs {
            if bytes > PART_BYTES {
                parts.push(std::mem::take(&mut part));
                bytes = 0;
            }
            bytes += FIELD_BYTES + input.len();
            part.inputs.push(input);
        }
    }
    parts.push(UploadJobRequest { last: true, ..part });
    parts
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    #[tokio::test]
    async fn an_outage_is_announced_once_with_its_first_cause() {
        let (sender, notices) = std::sync::mpsc::channel();
        let tasks = Client::new(["127.0.0.1:1".parse().unwrap()], None).tasks();
        let tasks = tasks.on_outage(move |status| sender.send(status.message().to_owned()).unwrap());
        let mut outage = Outage::new(&tasks);
        outage.wait(Reason::ConnectionLost.error("lost")).await.unwrap();
        for _ in 0..2 {
            outage.wait(Reason::Unreachable.error("refused")).await.unwrap();
        }
        assert_eq!(notices.try_iter().collect::<Vec<_>>(), ["lost"]);
    }

    #[test]
    fn the_parts_of_a_job_are_small_and_add_up_to_it() {
        let array = |items: u32| TaskSpec {
            array: Some(TaskArray {
                inputs: (0..items).map(|n| Bytes::from(format!("{n:1000}"))).collect(),
                ..Default::default()
            }),
            ..Default::default()
        };
        let plain = TaskSpec { name: "x".repeat(600_000), ..Default::default() };
        let tasks = vec![array(3), plain.clone(), plain, array(3000), array(1)];
        let job = SubmitJobRequest { name: "big".into(), tasks, ..Default::default() };

        let parts = parts(job.clone());
        let mut joined = parts[0].job.clone().unwrap();
        for (number, part) in parts.iter().enumerate() {
            assert!(part.encoded_len() < PART_BYTES + 2000);
            assert_eq!((part.job.is_some(), part.last), (number == 0, number == parts.len() - 1));
            joined.tasks.extend(part.tasks.clone());
            if !part.inputs.is_empty() {
                joined.tasks.last_mut().unwrap().array.as_mut().unwrap().inputs.extend(part.inputs.clone());
            }
        }
        assert!(joined == job);
    }
}
