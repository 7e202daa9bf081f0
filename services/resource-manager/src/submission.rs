//! Checks a job before the scheduler sees it.

mod checks;
mod undos;

use bytes::Bytes;
use prost::Message;
use prost_types::Duration;
use sha2::{Digest, Sha256};
use tidegate_proto::internal::calls::v1::{Destination, SubmitCallRequest};
use tidegate_proto::internal::scheduler::v1::JobHeader;
use tidegate_proto::internal::schedules::v1::Tick;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{JobKind, SubmitJobRequest, TaskSpec};
use tidegate_rpc::{Reason, Refusal};

pub(crate) use self::checks::{check_duration, check_queue_name};
use crate::state::key::Key;
use crate::time::{SECOND, millis, unix_millis};

pub(crate) const DEFAULT_QUEUE: &str = "default";
pub(crate) const MAX_JOB_BYTES: usize = 128 << 20;
pub(crate) const MAX_TASKS: u64 = 2_000_000;
pub(crate) const MAX_SPECS: usize = 100_000;

/// A job that is fit to run. The scheduler numbers and dates it.
#[derive(Clone)]
pub(crate) struct Submission {
    pub(crate) header: JobHeader,
    pub(crate) key: Option<Key>,
    pub(crate) specs: Vec<TaskSpec>,
    pub(crate) destinations: Vec<Destination>,
    /// In place of a durable call's delay: milliseconds since 1970.
    pub(crate) not_before: Option<i64>,
    /// Set for a schedule's job.
    pub(crate) tick: Option<Tick>,
}

impl Submission {
    /// `destinations` are what a gateway settled for the job's calls.
    pub(crate) fn of_job(
        job_id: String,
        job: SubmitJobRequest,
        caller: String,
        destinations: Vec<Destination>,
    ) -> Result<Self, Refusal> {
        let mut submission = Self::checked(job_id, job, caller, destinations, true)?;
        submission.header.all_markers = true;
        Ok(submission.with_key())
    }

    fn with_key(self) -> Self {
        Self { key: Key::of(&self.header, &self.specs[0]), ..self }
    }

    fn checked(
        job_id: String,
        mut job: SubmitJobRequest,
        caller: String,
        destinations: Vec<Destination>,
        with_digest: bool,
    ) -> Result<Self, Refusal> {
        if job.queue.is_empty() {
            DEFAULT_QUEUE.clone_into(&mut job.queue);
        }
        checks::check_job(&job_id, &job, &undos::specs_of(&job.tasks), &destinations)?;
        // Decoded afresh, so that a job kept for a day does not pin the connection buffers that it arrived in.
        let (encoded, has_key) = (Bytes::from(job.encode_to_vec()), !job.request_id.is_empty());
        drop(job);
        let digest = if has_key && with_digest { digest(&encoded) } else { Bytes::new() };
        let mut job =
            SubmitJobRequest::decode(encoded).map_err(|error| Reason::JobInvalid.refusal(error.to_string()))?;
        let destinations = destinations.iter().map(unpinned).collect::<Result<_, _>>()?;
        undos::append(&mut job.tasks);
        let header = JobHeader {
            job_id,
            name: job.name,
            queue: job.queue,
            priority: job.priority,
            caller,
            kind: JobKind::Submitted.into(),
            key: job.request_id,
            digest,
            retention_millis: retention_millis(job.retention),
            failed_retention_millis: retention_millis(job.failed_retention.or(job.retention)),
            halt: job.halt,
            after: job.after,
            ..Default::default()
        };
        Ok(Self { header, key: None, specs: job.tasks, destinations, not_before: None, tick: None })
    }

    pub(crate) fn of_call(request: SubmitCallRequest) -> Result<Self, Refusal> {
        let SubmitCallRequest {
            job_id,
            call,
            destination,
            caller,
            idempotency_key,
            key_scope,
            delay,
            attempts,
            retention,
            failed_retention,
            not_before,
            ..
        } = request;
        // A repeat may differ in its metadata, which has trace ids and the like.
        let digest = call.as_ref().filter(|_| !idempotency_key.is_empty()).map(|call| digest(&call.body));
        let spec =
            TaskSpec { work: call.map(Work::Call), delay, attempts, at_most_once: attempts == 1, ..Default::default() };
        let job = SubmitJobRequest {
            request_id: idempotency_key,
            tasks: vec![spec],
            retention,
            failed_retention,
            ..Default::default()
        };
        let mut submission = Self::checked(job_id, job, caller, destination.into_iter().collect(), false)?;
        submission.not_before = not_before.map(unix_millis);
        submission.header.set_kind(JobKind::DurableCall);
        submission.header.digest = digest.unwrap_or_default();
        submission.header.key_scope = key_scope.as_ref().map(unpinned).transpose()?;
        Ok(submission.with_key())
    }
}

/// 0 if it is not set, and otherwise long enough for those who wait to hear how the job ended.
fn retention_millis(retention: Option<Duration>) -> u64 {
    retention.map_or(0, |retention| millis(Some(retention)).unwrap_or(0).max(SECOND))
}

/// A copy that shares no memory with the request that `message` came in.
pub(crate) fn unpinned<M: Message + Default>(message: &M) -> Result<M, Refusal> {
    M::decode(message.encode_to_vec().as_slice()).map_err(|error| Reason::JobInvalid.refusal(error.to_string()))
}

pub(crate) fn digest(bytes: &[u8]) -> Bytes {
    Bytes::copy_from_slice(&Sha256::digest(bytes))
}

#[cfg(test)]
mod tests;
