//! What the journal says: the same changes in the same order always give the same state.
//!
//! Nothing here decides anything, so a release with other policies still reads an old journal alike. Each change
//! concerns one job, executor or setting, which lets a snapshot copy them one at a time while work goes on.

mod index;
pub(crate) mod job;
pub(crate) mod key;
pub(crate) mod lane;
pub(crate) mod ready;
mod transition;

use std::collections::BTreeMap;

use tidegate_proto::internal::calls::v1::{BackendLimits, SavedSchema};
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{
    BackendSettings, Entry, ExecutorRecord, JobImage, OpenAttempt, QueueSettings, Settled, Started,
};
use tidegate_proto::tasks::v1::TaskState;
use tonic::Status;

use self::index::Index;
pub(crate) use self::index::Load;
use self::job::Job;
use self::transition::Transition;
use crate::errors;

/// A job's number, and a task's place in that job.
pub(crate) type TaskId = (u64, u32);

#[derive(Debug, Default, PartialEq)]
pub(crate) struct State {
    pub(crate) jobs: BTreeMap<u64, Box<Job>>,
    pub(crate) open: BTreeMap<TaskId, OpenAttempt>,
    pub(crate) executors: BTreeMap<String, ExecutorRecord>,
    pub(crate) queues: BTreeMap<String, QueueSettings>,
    pub(crate) backends: BTreeMap<String, BackendLimits>,
    /// The one that was saved longest ago comes first.
    pub(crate) schemas: Vec<SavedSchema>,
    pub(crate) index: Index,
}

/// The journal holds something that this release cannot follow.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("the resource manager's journal has a record of format {0}, from a newer Tidegate; upgrade this process")]
    Format(u8),
    #[error("the resource manager's journal has a kind of change from a newer Tidegate; upgrade this process")]
    UnknownChange,
    #[error("the resource manager's journal is damaged ({0}); restore the journal's data from a backup")]
    Damaged(#[from] prost::DecodeError),
}

impl State {
    pub(crate) fn replay(&mut self, entry: Entry) -> Result<(), Unreadable> {
        self.advance(entry.at);
        entry.changes.into_iter().try_for_each(|change| self.apply(change.kind.ok_or(Unreadable::UnknownChange)?))
    }

    pub(crate) fn advance(&mut self, at: u64) {
        self.index.advance(at, &self.jobs);
    }

    pub(crate) fn apply(&mut self, change: Kind) -> Result<(), Unreadable> {
        match change {
            Kind::Job(image) => self.restore(image)?,
            Kind::Assigned(attempt) => self.assign(attempt),
            Kind::Started(started) => self.start(started),
            Kind::Settled(settled) => self.settle(settled),
            Kind::Cancelled(event) => self.change(event.job, |job| job.cancel(event.moment)),
            Kind::Retried(event) => self.change(event.job, |job| job.retry(event.moment)),
            Kind::Forgotten(event) => self.jobs.remove(&event.job).iter().for_each(|job| self.index.remove_job(job)),
            Kind::Executor(record) => {
                let id = record.info.as_ref().map(|info| info.executor_id.clone());
                self.executors.insert(id.unwrap_or_default(), record);
            }
            Kind::ExecutorForgotten(id) => _ = self.executors.remove(&id),
            Kind::Queue(queue) if queue.weight <= 1 && queue.concurrency == 0 => _ = self.queues.remove(&queue.name),
            Kind::Queue(queue) => _ = self.queues.insert(queue.name.clone(), queue),
            Kind::Backend(BackendSettings { name, limits: Some(limits) }) => _ = self.backends.insert(name, limits),
            Kind::Backend(BackendSettings { name, limits: None }) => _ = self.backends.remove(&name),
            Kind::Schema(schema) => {
                self.schemas.retain(|saved| saved.source != schema.source);
                self.schemas.push(schema);
            }
            Kind::SchemaForgotten(source) => self.schemas.retain(|saved| saved.source != source),
        }
        Ok(())
    }

    pub(crate) fn job(&self, job_id: &str) -> Result<&Job, Status> {
        self.index.ids.get(job_id).map(|number| &*self.jobs[number]).ok_or_else(|| errors::job_unknown(job_id))
    }

    pub(crate) fn executor(&self, executor_id: &str) -> Result<&ExecutorRecord, Status> {
        self.executors.get(executor_id).ok_or_else(|| errors::executor_unknown(executor_id))
    }

    pub(crate) fn limits(&self, backend: &str) -> BackendLimits {
        self.backends.get(backend).copied().unwrap_or_default()
    }

    pub(crate) fn schema(&self, source: &str) -> Option<&SavedSchema> {
        self.schemas.iter().find(|saved| saved.source == source)
    }

    pub(crate) fn load(&self, executor_id: &str) -> &Load {
        static NONE: Load = Load::none();
        self.index.loads.get(executor_id).unwrap_or(&NONE)
    }

    pub(crate) fn open_attempts(&self, job: u64) -> impl Iterator<Item = &OpenAttempt> {
        self.open.range((job, 0)..=(job, u32::MAX)).map(|(_, attempt)| attempt)
    }

    /// The change that makes a job what it is now.
    pub(crate) fn image(&self, job: &Job) -> Kind {
        Kind::Job(JobImage { open: self.open_attempts(job.number()).cloned().collect(), ..job.image() })
    }

    /// The changes that make everything but the jobs what it is now.
    pub(crate) fn settings(&self) -> impl Iterator<Item = Kind> {
        let backend = |(name, limits): (&String, &_)| BackendSettings { name: name.clone(), limits: Some(*limits) };
        let executors = self.executors.values().cloned().map(Kind::Executor);
        let queues = self.queues.values().cloned().map(Kind::Queue);
        let schemas = self.schemas.iter().cloned().map(Kind::Schema);
        executors.chain(queues).chain(schemas).chain(self.backends.iter().map(backend).map(Kind::Backend))
    }

    fn change(&mut self, job: u64, change: impl FnOnce(&mut Transition)) {
        if let Some(job) = self.jobs.get_mut(&job) {
            change(&mut Transition { job, index: &mut self.index });
        }
    }

    fn restore(&mut self, mut image: JobImage) -> Result<(), Unreadable> {
        // Whoever has followed a job so far learns nothing from its snapshot.
        if image.header.as_ref().is_some_and(|header| self.jobs.contains_key(&header.number)) {
            return Ok(());
        }
        let open = std::mem::take(&mut image.open);
        let job = Box::new(Job::from_image(image)?);
        self.index.add_job(&job);
        self.jobs.insert(job.number(), job);
        open.into_iter().for_each(|attempt| self.assign(attempt));
        Ok(())
    }

    fn assign(&mut self, attempt: OpenAttempt) {
        let Some(job) = self.jobs.get_mut(&attempt.job) else { return };
        let state = if attempt.start_time.is_some() { TaskState::Running } else { TaskState::Waiting };
        self.index.add_attempt(job, &attempt);
        Transition { job, index: &mut self.index }
            .update(attempt.index, |task| (task.state, task.assigned) = (state, true));
        self.open.insert((attempt.job, attempt.index), attempt);
    }

    fn start(&mut self, Started { job, index, time }: Started) {
        if let Some(attempt) = self.open.get_mut(&(job, index)) {
            attempt.start_time = time;
            self.change(job, |job| job.update(index, |task| task.state = TaskState::Running));
        }
    }

    fn settle(&mut self, settled: Settled) {
        if let Some(attempt) = self.open.remove(&(settled.job, settled.index)) {
            self.index.remove_attempt(&self.jobs[&settled.job], &attempt);
        }
        self.change(settled.job, |job| job.settle(settled));
    }
}
