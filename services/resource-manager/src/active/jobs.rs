//! How calls reach one job, whether it is in memory or in the archive.

use std::sync::Arc;
use std::time::Duration;

use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_rpc::Refusal;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tonic::Status;

use super::handle::{Handle, answer};
use super::outbox::Outbox;
use crate::archive::stored::{self, Stored};
use crate::errors::deposed;
use crate::scheduler::{Located, Scheduler};
use crate::state::job::Job;
use crate::submission::Submission;
use crate::views::View;

/// How long new work waits for the archive to take what has piled up in memory.
const CONGESTION_WAIT: Duration = Duration::from_secs(2);

/// How a wait for a job ended.
enum Waited<T, L> {
    Answered(Result<T, Refusal>),
    /// The job with this id is not in memory, so the wait goes on once it has been looked up.
    Elsewhere(String, L),
}

impl Handle {
    /// The id of the job that `text` names, which may be only its first digits. Only for holders of a token.
    pub(crate) async fn full_id(&self, text: &str) -> Result<String, Status> {
        let Some(queries) = stored::by_id_prefix(text) else { return Ok(text.to_owned()) };
        let (read, prefix) = (self.archive.find(queries).await?, text.to_owned());
        self.transact(move |scheduler| scheduler.complete_id(&prefix, read.found())).await
    }

    /// Runs `act` with what the archive has under a job's id, unless the job is in memory.
    pub(crate) async fn with_stored<T: Send + 'static>(
        &self,
        job_id: &str,
        act: impl FnOnce(&mut Scheduler, &str, &[Stored]) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Status> {
        let id = self.full_id(job_id).await?;
        let in_memory = move |scheduler: &mut Scheduler| match scheduler.state.job(&id) {
            Some(_) => act(scheduler, &id, &[]).map(Ok),
            None => Ok(Err((act, id))),
        };
        let (act, id) = match self.transact(in_memory).await? {
            Ok(outcome) => return Ok(outcome),
            Err(elsewhere) => elsewhere,
        };
        let read = self.archive.find(stored::by_id(&id)).await?;
        self.transact(move |scheduler| act(scheduler, &id, read.found())).await
    }

    pub(crate) async fn view_job<T: Send + 'static>(
        &self,
        job_id: &str,
        look: impl FnOnce(View, &Job) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Status> {
        let look = |scheduler: &mut Scheduler, job_id: &str, stored: &[Stored]| {
            look(View(scheduler), scheduler.job(&scheduler.locate(job_id, stored)?))
        };
        self.with_stored(job_id, look).await
    }

    /// Shows `look` a job at each change and each tick, until it gives a result.
    pub(crate) async fn wait_for<T: Send + 'static>(
        &self,
        job_id: String,
        look: impl FnMut(View, &Job) -> Option<Result<T, Refusal>> + Send + 'static,
    ) -> Result<T, Status> {
        let in_memory = move |scheduler: &mut Scheduler| {
            Ok(scheduler.state.job(&job_id).map(|job| Located::InMemory(job.number())).ok_or(job_id))
        };
        let waited = self.wait_once(in_memory, look).await?;
        self.keep_waiting(waited).await
    }

    /// Like [`Self::wait_for`], for the job that `submission` makes or repeats.
    pub(crate) async fn submit<T: Send + 'static>(
        &self,
        submission: Submission,
        look: impl FnMut(View, &Job) -> Option<Result<T, Refusal>> + Send + 'static,
    ) -> Result<T, Status> {
        if *self.congested.borrow() {
            _ = timeout(CONGESTION_WAIT, self.congested.subscribe().wait_for(|congested| !congested)).await;
        }
        let read = self.archive.find(stored::by_submission(&submission)).await?;
        let submit = move |scheduler: &mut Scheduler| scheduler.submit(submission, read.found()).map(Ok);
        let waited = self.wait_once(submit, look).await?;
        self.keep_waiting(waited).await
    }

    async fn keep_waiting<T: Send + 'static, L>(&self, mut waited: Waited<T, L>) -> Result<T, Status>
    where
        L: FnMut(View, &Job) -> Option<Result<T, Refusal>> + Send + 'static,
    {
        loop {
            let (job_id, look) = match waited {
                Waited::Answered(outcome) => return Ok(outcome?),
                Waited::Elsewhere(job_id, look) => (job_id, look),
            };
            let read = self.archive.find(stored::by_id(&job_id)).await?;
            let locate = move |scheduler: &mut Scheduler| scheduler.locate(&job_id, read.found()).map(Ok);
            waited = self.wait_once(locate, look).await?;
        }
    }

    /// `find` gives the job, or else its id if the archive must be asked.
    async fn wait_once<T: Send + 'static, L>(
        &self,
        find: impl FnOnce(&mut Scheduler) -> Result<Result<Located, String>, Refusal> + Send + 'static,
        look: L,
    ) -> Result<Waited<T, L>, Status>
    where
        L: FnMut(View, &Job) -> Option<Result<T, Refusal>> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let request = move |outbox: &mut Outbox| {
            let located = match find(&mut outbox.scheduler) {
                Ok(Ok(located)) => located,
                Ok(Err(job_id)) => return outbox.answers.push(answer(sender, Waited::Elsewhere(job_id, look))),
                Err(refusal) => return outbox.answers.push(answer(sender, Waited::Answered(Err(refusal)))),
            };
            let header = &outbox.scheduler.job(&located).header;
            let (number, job_id) = (header.number, header.job_id.clone());
            let (mut copy, mut waiting) = (without_request(located), Some((sender, look)));
            let waiter = move |scheduler: &Scheduler| {
                let in_memory = scheduler.state.jobs.get(&number).map(|job| &**job);
                copy.take_if(|copy| in_memory.is_some() || !(copy.has_ended() || scheduler.is_parked(copy)));
                let (sender, look) = waiting.as_mut()?;
                let outcome = match in_memory.or(copy.as_deref()) {
                    Some(job) if !sender.is_closed() => Some(look(View(scheduler), job)?),
                    _ => None,
                };
                let (sender, look) = waiting.take()?;
                Some(answer(sender, outcome.map_or_else(|| Waited::Elsewhere(job_id.clone(), look), Waited::Answered)))
            };
            outbox.wait(number, Box::new(waiter));
        };
        self.hand_in(Box::new(request)).await?;
        Ok(receiver.await.map_err(|_| deposed())?)
    }
}

/// The archive's copy of a job. Thousands of callers may wait for parked calls, and none is shown its request.
fn without_request(located: Located) -> Option<Arc<Job>> {
    let Located::InArchive(mut job) = located else { return None };
    if let Some(job) = Arc::get_mut(&mut job).filter(|job| job.is_durable_call())
        && let Some(Work::Call(call)) = &mut job.groups[0].spec.work
    {
        call.body = bytes::Bytes::new();
    }
    Some(job)
}
