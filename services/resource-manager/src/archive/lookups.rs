//! Finds jobs in the archive. Those that callers want at the same time share one call to the journal.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_proto::internal::archive::v1::{Envelope, FindRequest, Matches, Query, Record};
use tidegate_proto::internal::scheduler::v1::JobImage;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::stored::{Stored, Unreadable, by_number};
use super::{Archive, Read};
use crate::errors::deposed;
use crate::state::job::Job;

const LOOKUPS_PER_CALL: usize = 1024;
/// After a batch of this many, the next waits a moment to grow: a call to the journal costs as much as many lookups.
const BUSY_BATCH: usize = 16;
const GATHERING_TIME: Duration = Duration::from_millis(1);
/// A job with this many tasks is read a page at a time, and would be decoded for each.
const MANY_TASKS: u32 = 1000;
const LARGE_JOBS_KEPT: usize = 4;
const LARGE_JOB_BYTES: u64 = 256 << 20;
const LARGE_JOB_KEPT_FOR: Duration = Duration::from_secs(10);
/// More than this is decoded where it holds up no other task.
const QUICKLY_DECODED_BYTES: usize = 256 << 10;

pub(super) struct Lookup {
    queries: Vec<Query>,
    answer: oneshot::Sender<Result<Vec<Record>, Status>>,
}

/// The large jobs that were read last, each with its first record and when it was last wanted.
#[derive(Default)]
pub(super) struct LargeJobs(Mutex<VecDeque<(Record, Arc<Job>, Instant)>>);

impl LargeJobs {
    /// A job that has changed has ended at another time, so its first record differs.
    fn get(&self, first: &Record) -> Option<Arc<Job>> {
        let mut jobs = self.0.lock();
        let (_, job, wanted) = jobs.iter_mut().find(|(record, ..)| record == first)?;
        *wanted = Instant::now();
        Some(job.clone())
    }

    fn keep(&self, first: Record, job: Arc<Job>) {
        let mut jobs = self.0.lock();
        jobs.push_back((first, job, Instant::now()));
        let bytes =
            |jobs: &VecDeque<(Record, Arc<Job>, Instant)>| jobs.iter().map(|(_, job, _)| job.bytes).sum::<u64>();
        while jobs.len() > LARGE_JOBS_KEPT || (jobs.len() > 1 && bytes(&jobs) > LARGE_JOB_BYTES) {
            jobs.pop_front();
        }
    }

    pub(super) fn forget_unused(&self) {
        self.0.lock().retain(|(.., wanted)| wanted.elapsed() < LARGE_JOB_KEPT_FOR);
    }
}

impl Archive {
    pub(crate) async fn find(&self, queries: Vec<Query>) -> Result<Read<Vec<Stored>>, Status> {
        let (_reader, (answer, answered)) = (self.reader(), oneshot::channel());
        self.0.lookups.send(Lookup { queries, answer }).await.map_err(|_| deposed())?;
        let mut found = Vec::new();
        for first in answered.await.map_err(|_| deposed())?? {
            found.push(Box::pin(self.job(first)).await?);
        }
        Ok(Read { found, _reader })
    }

    /// The images of those of `numbers` that the archive has.
    pub(crate) async fn load(&self, numbers: Vec<u64>) -> Result<Read<Vec<Stored<JobImage>>>, Status> {
        let (_reader, mut found) = (self.reader(), Vec::new());
        for matches in self.ask(numbers.into_iter().map(|number| by_number(number, 0)).collect()).await? {
            for first in matches.records {
                let (envelope, payload) = self.whole(first).await?;
                found.push(Stored::decode(&envelope, payload));
            }
        }
        Ok(Read { found, _reader })
    }

    /// The jobs with the first of `numbers`, as many as one answer has, and how many of the numbers that covers.
    pub(crate) async fn load_some(&self, numbers: &[u64]) -> Result<Read<(Vec<(Envelope, Stored)>, usize)>, Status> {
        let (_reader, mut found) = (self.reader(), Vec::new());
        let mut queries: Vec<_> = numbers.iter().map(|number| by_number(*number, 0)).collect();
        let matches = if queries.is_empty() { Vec::new() } else { self.ask_some(&mut queries).await? };
        for first in matches.into_iter().flat_map(|matches| matches.records) {
            found.push((first.envelope.clone().unwrap_or_default(), self.job(first).await?));
            // The task that decodes them may share its thread with the scheduler's.
            tokio::task::consume_budget().await;
        }
        Ok(Read { found: (found, numbers.len() - queries.len()), _reader })
    }

    pub(super) async fn batch_lookups(self, mut waiting: mpsc::Receiver<Lookup>) {
        let (mut batch, mut is_busy) = (Vec::new(), false);
        while waiting.recv_many(&mut batch, LOOKUPS_PER_CALL).await > 0 {
            if is_busy && batch.len() < LOOKUPS_PER_CALL / 16 {
                sleep(GATHERING_TIME).await;
                batch.extend(std::iter::from_fn(|| waiting.try_recv().ok()).take(LOOKUPS_PER_CALL - batch.len()));
            }
            is_busy = batch.len() >= BUSY_BATCH;
            batch.retain(|lookup| !lookup.answer.is_closed());
            let mut queries: Vec<_> = batch.iter().flat_map(|lookup| lookup.queries.clone()).collect();
            let mut matches = VecDeque::new();
            // Large records come a few at a time, and each caller gets its own before more are read.
            let mut failure = None;
            for Lookup { queries: own, answer } in batch.drain(..) {
                while matches.len() < own.len() && failure.is_none() {
                    match self.ask_some(&mut queries).await {
                        Ok(more) => matches.extend(more),
                        Err(status) => failure = Some(status),
                    }
                }
                _ = answer.send(match &failure {
                    Some(status) => Err(status.clone()),
                    None => Ok(matches.drain(..own.len()).flat_map(|matches| matches.records).collect()),
                });
            }
        }
    }

    async fn job(&self, first: Record) -> Result<Stored, Status> {
        let summary = first.envelope.as_ref().and_then(|envelope| envelope.summary.as_ref());
        let has_many_tasks = summary.is_some_and(|summary| summary.tasks.iter().any(|count| *count >= MANY_TASKS));
        if has_many_tasks && let Some(job) = self.0.large_jobs.get(&first) {
            return Ok(Stored { number: job.number(), job: Ok(job) });
        }
        let (envelope, payload) = self.whole(first.clone()).await?;
        let is_quick = !has_many_tasks && payload.as_ref().map_or(0, Vec::len) <= QUICKLY_DECODED_BYTES;
        let decode = move || Stored::decode(&envelope, payload).into_job();
        let stored =
            if is_quick { decode() } else { tokio::task::spawn_blocking(decode).await.map_err(|_| deposed())? };
        if has_many_tasks && let Ok(job) = &stored.job {
            self.0.large_jobs.keep(first, job.clone());
        }
        Ok(stored)
    }

    /// The envelope of a job's first record, and the payloads of all its records.
    async fn whole(&self, first: Record) -> Result<(Envelope, Result<Vec<u8>, Unreadable>), Status> {
        let envelope = first.envelope.clone().unwrap_or_default();
        let more = self.ask((1..=envelope.more_parts).map(|part| by_number(envelope.number, part)).collect()).await?;
        let more = more.into_iter().map(|mut matches| matches.records.pop());
        let mut payload = Vec::new();
        for record in [Some(first)].into_iter().chain(more) {
            let unreadable = match record {
                Some(Record { envelope: Some(Envelope { lost: true, .. }), .. }) => Unreadable::lost(),
                // The node logs the place, which is not for callers.
                Some(Record { damage, .. }) if !damage.is_empty() => {
                    Unreadable { is_lost: false, ..Unreadable::lost() }
                }
                Some(record) => {
                    payload.extend_from_slice(&record.payload);
                    continue;
                }
                None => Unreadable { cause: "a part of it is missing".into(), is_lost: true },
            };
            return Ok((envelope, Err(unreadable)));
        }
        Ok((envelope, Ok(payload)))
    }

    async fn ask(&self, mut queries: Vec<Query>) -> Result<Vec<Matches>, Status> {
        let mut matches = Vec::new();
        while !queries.is_empty() {
            matches.extend(self.ask_some(&mut queries).await?);
        }
        Ok(matches)
    }

    /// Answers the first of `queries`, and takes those out.
    async fn ask_some(&self, queries: &mut Vec<Query>) -> Result<Vec<Matches>, Status> {
        let request =
            FindRequest { version: self.version().await?, now: self.0.clock.now().at, queries: queries.clone() };
        let matches =
            self.call(request, |mut client, request| async move { client.find(request).await }).await?.matches;
        queries.drain(..matches.len().min(queries.len()));
        Ok(matches)
    }
}
