//! Gathers the writes that arrive while one entry commits into the next, so that many share each sync and round trip.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use futures_util::stream::FuturesUnordered;
use prost::Message;
use tidegate_proto::internal::journal::v1::write::Change;
use tidegate_proto::internal::journal::v1::{Batch, Write};
use tidegate_rpc::{Leadership, Reason, status};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tonic::Status;

use super::gathering::Gathering;
use super::{Cluster, LEADER_WAIT, wall_clock};
use crate::raft::NotCommitted;
use crate::state::Answer;
use crate::store::SMALL_WRITE;

/// A full batch does not wait for the one before it, up to this many at once.
const BATCH_BYTES: usize = 1 << 20;
const PIPELINE: usize = 4;
/// Callers beyond it wait in the server's own bounded queue.
const QUEUE: usize = 4096;
/// The bytes of users' records that may wait. It bounds a flood's memory, and the wait of the roles' own records.
const QUEUE_BYTES: usize = 256 << 20;
const LEASE_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Proposer {
    queue: mpsc::Sender<Submission>,
    queue_bytes: Semaphore,
    /// Too many of the other nodes are down to their reserve for a majority to take more records.
    pub(super) peers_are_full: AtomicBool,
}

/// Writes that stay together and in order.
pub(super) struct Submission {
    writes: Vec<Write>,
    bytes: usize,
    answers: oneshot::Sender<Result<Vec<Answer>, Status>>,
}

impl Proposer {
    pub(super) fn new() -> (Self, mpsc::Receiver<Submission>) {
        let (queue, submissions) = mpsc::channel(QUEUE);
        (Self { queue, queue_bytes: Semaphore::new(QUEUE_BYTES), peers_are_full: AtomicBool::new(false) }, submissions)
    }

    pub(crate) fn peers_are_full(&self) -> bool {
        self.peers_are_full.load(Ordering::Relaxed)
    }

    /// One answer for each write, once they are committed and applied.
    pub(crate) async fn submit(&self, writes: Vec<Write>) -> Result<Vec<Answer>, Status> {
        let (answers, answered) = oneshot::channel();
        let bytes = writes.iter().map(Write::encoded_len).sum();
        let submission = Submission { writes, bytes, answers };
        let charge = if submission.adds_user_records() { bytes as u32 } else { 0 };
        let _share = self.queue_bytes.try_acquire_many(charge).map_err(|_| {
            let message = "the journal has too many bytes of appends waiting; send fewer at once, and try again";
            Reason::JournalBusy.error(message)
        })?;
        self.queue.send(submission).await.map_err(|_| status::not_leader(None))?;
        answered.await.unwrap_or_else(|_| Err(outcome_unknown("the node is stopping")))
    }
}

impl Submission {
    fn adds_user_records(&self) -> bool {
        self.writes.iter().any(|write| !write.system && matches!(write.change, Some(Change::Append(_))))
    }
}

impl Cluster {
    pub(super) async fn propose_batches(self: Arc<Self>, mut queue: mpsc::Receiver<Submission>) {
        let (mut next, mut next_bytes) = (Vec::new(), 0);
        let (mut committing, mut committing_bytes) = (FuturesUnordered::new(), 0);
        let mut gathering = None::<Gathering>;
        loop {
            let gathered = OptionFuture::from(gathering.map(|gathering| sleep_until(gathering.until)));
            tokio::select! {
                biased;
                Some(submission) = queue.recv(), if next_bytes < BATCH_BYTES => {
                    next_bytes += submission.bytes;
                    next.push(submission);
                }
                Some((bytes, answered, took)) = committing.next() => {
                    committing_bytes -= bytes;
                    gathering = Gathering::after(answered, next.len(), took, Instant::now());
                }
                Some(()) = gathered, if !next.is_empty() => {}
                else => return,
            }
            while next_bytes < BATCH_BYTES
                && let Ok(submission) = queue.try_recv()
            {
                next_bytes += submission.bytes;
                next.push(submission);
            }
            gathering.take_if(|gathering| gathering.is_over(next.len(), Instant::now()));
            let may_go = (committing.is_empty() && gathering.is_none())
                || (next_bytes >= BATCH_BYTES && committing_bytes < PIPELINE * BATCH_BYTES);
            if may_go && !next.is_empty() {
                let (submissions, bytes) = (self.admit(std::mem::take(&mut next), committing_bytes), next_bytes);
                let (answered, began, commit) = (submissions.len(), Instant::now(), self.commit(submissions));
                committing.push(async move {
                    commit.await;
                    (bytes, answered, began.elapsed())
                });
                (committing_bytes, next_bytes) = (committing_bytes + bytes, 0);
            }
        }
    }

    /// Refuses the users' appends that would eat into the disk's reserve, and drops those whose callers have left.
    fn admit(&self, submissions: Vec<Submission>, committing_bytes: usize) -> Vec<Submission> {
        // A record is in the log and in its segment until the next checkpoint.
        let cost = |bytes: usize| 2 * bytes as u64;
        let peers_are_full = self.proposer.peers_are_full();
        let mut free = self.store.free().saturating_sub(cost(committing_bytes));
        let mut admitted = Vec::with_capacity(submissions.len());
        for submission in submissions.into_iter().filter(|submission| !submission.answers.is_closed()) {
            let room = if peers_are_full { 0 } else { free.saturating_sub(self.store.reserve()) };
            if submission.adds_user_records() && cost(submission.bytes) > room {
                if !peers_are_full {
                    self.store.note_lack(cost(submission.bytes));
                }
                let whose =
                    if peers_are_full { "the disks of the other journal nodes are" } else { "the journal's disk is" };
                let message =
                    format!("{whose} full, down to the reserve; purge or delete a journal, or free some space");
                // A repeat needs no room, and a refusal would hide that its records went in.
                let earlier: Option<Vec<Answer>> = self
                    .store
                    .machine
                    .with_state(|state| submission.writes.iter().map(|write| state.recall(write)).collect());
                let refusal = || Reason::DiskFull.error(message);
                let _ = submission.answers.send(earlier.ok_or_else(refusal));
            } else if submission.bytes as u64 > SMALL_WRITE
                && free <= self.store.last_of_reserve() + cost(submission.bytes)
            {
                // A checkpoint, which is what frees the log, must always fit.
                let message = "the journal's disk is all but full; free some space there";
                let _ = submission.answers.send(Err(Reason::DiskFull.error(message)));
            } else {
                free = free.saturating_sub(cost(submission.bytes));
                admitted.push(submission);
            }
        }
        admitted
    }

    async fn commit(&self, submissions: Vec<Submission>) {
        let mut batch = Batch { time: wall_clock(), writes: Vec::with_capacity(submissions.len()) };
        let mut callers = Vec::with_capacity(submissions.len());
        for Submission { writes, answers, .. } in submissions {
            callers.push((writes.len(), answers));
            batch.writes.extend(writes);
        }
        let encoded = (!batch.writes.is_empty()).then(|| Bytes::from(batch.encode_to_vec()));
        drop(batch);
        let outcome = match encoded {
            Some(encoded) => self.propose(encoded).await,
            None => Ok(Vec::new()),
        };
        let mut outcome = outcome.map(Vec::into_iter);
        for (count, caller) in callers {
            let _ = caller
                .send(outcome.as_mut().map(|answers| answers.take(count).collect()).map_err(|status| status.clone()));
        }
    }

    async fn propose(&self, batch: Bytes) -> Result<Vec<Answer>, Status> {
        let give_up = Instant::now() + LEADER_WAIT;
        loop {
            match self.while_leading(self.consensus.propose(batch.clone())).await? {
                Ok(answers) => return Ok(answers),
                Err(NotCommitted::Unknown) => return Err(outcome_unknown("the leader changed")),
                // A lease that has lapsed under load is usually renewed by the next heartbeat.
                Err(_) if Instant::now() < give_up && !matches!(*self.leadership.borrow(), Leadership::At(_)) => {}
                Err(_) => return Err(self.not_leader()),
            }
            sleep(LEASE_PAUSE).await;
        }
    }

    /// An entry of a leader with no majority or no space waits for as long as that lasts. Its callers must not.
    pub(super) async fn while_leading<T>(&self, commit: impl Future<Output = T>) -> Result<T, Status> {
        let mut commit = std::pin::pin!(commit);
        loop {
            match timeout(LEADER_WAIT, &mut commit).await {
                Ok(outcome) => return Ok(outcome),
                Err(_) if self.store.volume.is_stalled() => return Err(outcome_unknown("the journal's disk is full")),
                Err(_) if !self.leads() => return Err(outcome_unknown("the leader has lost its majority")),
                Err(_) => {}
            }
        }
    }
}

pub(super) fn outcome_unknown(cause: &str) -> Status {
    let message = format!("{cause}, so the write may or may not take effect; repeat it with the same request_id");
    Reason::OutcomeUnknown.error(message)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tidegate_proto::journal::v1::AppendRequest;

    use super::*;

    #[tokio::test]
    async fn users_appends_wait_only_up_to_a_total_size() {
        let ((proposer, _queue), record) = (Proposer::new(), Bytes::from(vec![0; QUEUE_BYTES / 32]));
        let submit = |system| {
            let change = Change::Append(AppendRequest { records: vec![record.clone()], ..Default::default() });
            let mut call = Box::pin(proposer.submit(vec![Write { system, chained: false, change: Some(change) }]));
            call.as_mut().now_or_never().map_or(Ok(call), |refusal| Err(refusal.unwrap_err()))
        };
        let mut waiting: Vec<_> = (0..31).map(|_| submit(false).unwrap()).collect();
        assert_eq!(status::reason(&submit(false).err().unwrap()), Some("JOURNAL_BUSY"));
        assert!(submit(true).is_ok());
        waiting.pop();
        assert!(submit(false).is_ok());
    }
}
