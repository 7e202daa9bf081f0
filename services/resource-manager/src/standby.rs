//! Follows the journal, and takes over when the active manager has fallen silent.

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tidegate_proto::internal::scheduler::v1::Manager;
use tidegate_proto::journal::v1::Record;
use tidegate_rpc::{Backoff, Leadership, Reason};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Code, Status};

use crate::Role;
use crate::journal::{Joiner, Writer};
use crate::state::{State, Unreadable};
use crate::time::{Clock, Now};

/// Whose lease this process need not wait out. The journal's epoch keeps even a wrong claim safe.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Claim {
    /// That of an earlier process at its address, which must have ended for this one to listen there.
    SameAddress,
    /// Its own.
    SameProcess,
    /// Nobody's: another manager has just fenced it.
    None,
}

/// All that a new active manager starts from.
pub(crate) struct Takeover {
    pub(crate) state: State,
    pub(crate) journal_bytes: u64,
    pub(crate) clock: Clock,
    pub(crate) writer: Writer,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("{}", .0.message())]
    Journal(#[from] Status),
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
}

pub(crate) struct Standby<'a> {
    role: &'a Role,
    claim: Claim,
    /// Set once this process has been active, or has seen an entry being written.
    clock: Option<Clock>,
    replica: Replica,
}

/// The state as far as the journal has been read.
#[derive(Default)]
struct Replica {
    state: State,
    joiner: Joiner,
    /// 0 before the first record.
    last_sequence: u64,
    bytes: u64,
    holder: Option<Manager>,
    /// When the last entry was written.
    written: Option<Now>,
}

impl<'a> Standby<'a> {
    pub(crate) async fn run(role: &'a Role, claim: Claim, clock: Option<Clock>) -> Result<Takeover, Unreadable> {
        let mut standby = Self { role, claim, clock, replica: Replica::default() };
        let (mut backoff, mut complained) = (Backoff::between_roles(), Instant::now());
        loop {
            match standby.outlast_the_lease().await {
                Ok(Some(writer)) => {
                    let Replica { state, bytes, written, .. } = standby.replica;
                    let clock = Clock::taking_over(standby.clock, written);
                    return Ok(Takeover { state, journal_bytes: bytes, clock, writer });
                }
                Ok(None) => backoff.reset(),
                Err(Fault::Unreadable(unreadable)) => return Err(unreadable),
                // A snapshot has replaced what was still to be read.
                Err(Fault::Journal(status)) if status.code() == Code::OutOfRange => {
                    standby.replica = Replica::default();
                    backoff.wait().await;
                }
                Err(fault) => {
                    role.ready.send_replace(false);
                    // Elsewhere another manager may still be active, and callers must go on to that one.
                    if matches!(&fault, Fault::Journal(status) if status.code() == Code::DataLoss)
                        && !role.can_have_standby()
                    {
                        role.leadership
                            .send_replace(Leadership::Blocked(format!("no job or durable call can be taken: {fault}")));
                    }
                    if complained.elapsed() > role.lease * 2 {
                        tracing::warn!(cause = %fault, "waiting for the journal");
                        complained = Instant::now();
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    /// Gives nothing if the silence was only that of the journal node being read.
    async fn outlast_the_lease(&mut self) -> Result<Option<Writer>, Fault> {
        let Role { journal, lease, .. } = self.role;
        let info = journal.info().await?;
        if info.last_sequence < self.replica.last_sequence {
            tracing::warn!("the journal has been replaced by a shorter one; reading it afresh");
            self.replica = Replica::default();
        }
        let from_sequence = if self.replica.last_sequence == 0 { 0 } else { self.replica.last_sequence + 1 };
        let mut records = journal.follow(from_sequence);
        self.catch_up(&mut records, info.last_sequence).await?;

        let mut heard = Instant::now();
        while !self.lease_is_free() {
            self.announce();
            let Ok(batch) = timeout_at(heard + *lease, records.next()).await else { break };
            self.replica.read(batch)?;
            self.clock = self.replica.written.map(|written| Clock::starting_at(written.at));
            heard = Instant::now();
            // Whoever writes now is alive, whatever its address.
            self.claim = if self.replica.holder.is_some() { Claim::None } else { Claim::SameProcess };
        }
        self.role.leadership.send_replace(Leadership::Unknown);
        if journal.info().await?.last_sequence > self.replica.last_sequence {
            return Ok(None);
        }
        let writer = journal.take().await?;
        self.catch_up(&mut records, writer.last_sequence).await?;
        Ok(Some(writer))
    }

    async fn catch_up(
        &mut self,
        records: &mut BoxStream<'static, Result<Vec<Record>, Status>>,
        last_sequence: u64,
    ) -> Result<(), Fault> {
        while self.replica.last_sequence < last_sequence {
            let batch = timeout(self.role.lease, records.next()).await.ok().flatten();
            self.replica.read(batch)?;
        }
        Ok(())
    }

    fn lease_is_free(&self) -> bool {
        match (self.claim, &self.replica.holder) {
            (Claim::None, _) => false,
            (_, None) => true,
            (Claim::SameAddress, Some(holder)) => holder.address == self.role.me.address,
            (Claim::SameProcess, Some(holder)) => *holder == self.role.me,
        }
    }

    fn announce(&self) {
        let holder = self.replica.holder.as_ref().filter(|holder| holder.address != self.role.me.address);
        let leadership = holder.and_then(|it| it.address.parse().ok()).map_or(Leadership::Unknown, Leadership::At);
        if *self.role.leadership.borrow() != leadership {
            tracing::info!(active = holder.map(|holder| &holder.address), "standing by");
            self.role.leadership.send_replace(leadership);
        }
        self.role.ready.send_if_modified(|ready| !std::mem::replace(ready, true));
    }
}

impl Replica {
    fn read(&mut self, batch: Option<Result<Vec<Record>, Status>>) -> Result<(), Fault> {
        let stalled = || Reason::JournalStalled.error("the journal stopped sending records");
        for record in batch.ok_or_else(stalled)?? {
            self.last_sequence = record.sequence;
            self.bytes += record.data.len() as u64;
            let Some(mut entry) = self.joiner.push(&record.data)? else { continue };
            self.holder = entry.manager.take();
            self.written = Some(Now { at: entry.at, wall: entry.wall_time });
            self.state.replay(entry)?;
        }
        Ok(())
    }
}
