//! Reads segments, and fetches from other nodes the blocks that are damaged or missing here.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tidegate_proto::internal::journal::v1::FetchBlocksRequest;
use tidegate_rpc::{Address, Class, Reason};
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::disk::{Damage, blocking};
use crate::peers::{PeerClients, other_addresses};
use crate::raft::{CatchUp, Consensus, FULL_PAUSE};
use crate::state::block::Blocks;
use crate::state::{Extent, SegmentId, is_partition};
use crate::store::Store;
use crate::store::checkpoint::{self, Held};

const FETCH_LIMIT: Duration = Duration::from_secs(10);
const PARALLEL_SEGMENTS: usize = 4;
/// The scrub reads this much a second, so that it takes little from callers.
const SCRUB_RATE: f64 = (16 << 20) as f64;
/// A node that has just started first has its peers and its log to see to.
const SCRUB_DELAY: Duration = Duration::from_secs(2);
const SCRUB_PAUSE: Duration = Duration::from_secs(24 * 60 * 60);
const SCRUB_RETRY_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Records {
    store: Arc<Store>,
    consensus: Consensus,
    clients: PeerClients,
    /// The segments of which no node gave a sound copy when one was last wanted.
    damaged: Mutex<HashSet<SegmentId>>,
}

pub(crate) fn unreadable(error: &io::Error) -> Status {
    Reason::DiskFailed.error(format!("{error}; call another node, and check this one's disk"))
}

fn purged() -> Status {
    let message = "the segment was purged while it was being read; read from the oldest record kept";
    Reason::RecordsPurged.error(message)
}

#[tonic::async_trait]
impl CatchUp for Records {
    async fn catch_up(&self, checkpoint: &Held) -> Result<(), Status> {
        self.fetch_missing(checkpoint).await
    }
}

impl Records {
    pub(crate) fn new(store: Arc<Store>, consensus: Consensus, clients: PeerClients) -> Self {
        Self { store, consensus, clients, damaged: Mutex::default() }
    }

    pub(crate) fn damaged(&self) -> Vec<SegmentId> {
        let mut damaged = self.damaged.lock();
        damaged.retain(|id| self.store.machine.with_state(|state| state.extent(*id).is_some()));
        damaged.iter().copied().collect()
    }

    pub(crate) fn is_in_archive(&self, id: SegmentId) -> bool {
        self.store.machine.with_state(|state| {
            state.system_journals().any(|(name, journal)| journal.id() == id.journal && is_partition(name))
        })
    }

    /// Checks the block that has the byte at `offset`, and repairs it if it can be.
    pub(crate) async fn mend(&self, id: SegmentId, offset: u64) -> Result<(), Status> {
        let (extent, block) = self.store.machine.with_state(|state| state.seek(id, offset)).ok_or_else(purged)?;
        let mut start = block.file_offset;
        while start <= offset && start < extent.end.file_offset {
            start += self.read(id, start, extent.end.file_offset).await?.file_bytes();
        }
        Ok(())
    }

    /// The block at `start`, and others up to `end`. Damage is repaired on the way, or else it is the error.
    pub(crate) async fn read(&self, id: SegmentId, start: u64, end: u64) -> Result<Blocks, Status> {
        let error = match self.store.segments.read(id, start, end).await {
            Ok(blocks) => return Ok(blocks),
            Err(error) => error,
        };
        let damage = Damage::of(&error).ok_or_else(|| unreadable(&error))?;
        if !self.store.is_needed(id) {
            return Err(purged());
        }
        let mut sources = other_addresses(&self.consensus.view(), self.consensus.node_id());
        if let Some(blocks) = self.fetch(&mut sources, id, start, end).await? {
            self.store.sync_segments().await.map_err(|error| unreadable(&error))?;
            tracing::warn!("{damage}; it was repaired from {}", sources[0]);
            self.damaged.lock().remove(&id);
            return Ok(blocks);
        }
        let (reason, remedy) = match sources[..] {
            [] if self.is_in_archive(id) => (
                Reason::ArchiveDamaged,
                "the jobs and calls that were stored there are lost, and the node moves the rest of the file within \
                 seconds; if this lasts, stop it and run `tidegate journal repair`",
            ),
            [] => (
                Reason::SegmentDamaged,
                "stop the node and run `tidegate journal repair`, which says what it would drop, or restore a backup",
            ),
            _ => (
                Reason::SegmentDamaged,
                "no other node gave a sound copy, so start those that are down, or restore a backup",
            ),
        };
        if self.damaged.lock().insert(id) {
            tracing::error!("{damage}; {remedy}");
        }
        Err(reason.error(format!("{damage}; {remedy}")))
    }

    /// Gets all that `checkpoint` has and this node lacks, so a node that was away fetches only what it missed.
    async fn fetch_missing(&self, checkpoint: &Held) -> Result<(), Status> {
        let own = self.store.checkpoint().unwrap_or_default();
        let durable: std::collections::HashMap<_, _> =
            checkpoint::extents(&own).map(|extent| (extent.id, extent.end.file_offset)).collect();
        let wanted: Vec<(Extent, u64)> = checkpoint::extents(checkpoint)
            .map(|extent| (extent, durable.get(&extent.id).copied().unwrap_or_default()))
            .filter(|(extent, start)| *start < extent.end.file_offset)
            .collect();
        self.make_room(checkpoint, wanted.iter().map(|(extent, start)| extent.end.file_offset - start).sum()).await?;
        // The leader is the one node that is sure to have it all, but may have joined after the checkpoint was made.
        let (view, own_id) = (self.consensus.view(), self.consensus.node_id());
        let mut sources = other_addresses(&view, own_id);
        let members = checkpoint.membership.iter().flat_map(|membership| &membership.addresses);
        let members = members.filter(|(id, _)| **id != own_id).filter_map(|(_, address)| address.parse().ok());
        for address in members.chain(self.clients.seeds().iter().cloned()) {
            if !sources.contains(&address) {
                sources.push(address);
            }
        }
        tracing::info!(segments = wanted.len(), "catching up from the leader's checkpoint");
        let fetches = stream::iter(wanted).map(|(extent, start)| self.complete(sources.clone(), extent, start));
        fetches.buffer_unordered(PARALLEL_SEGMENTS).try_collect().await
    }

    /// A node whose disk is full could never apply the deletion that would free it, so it takes the leader's word.
    async fn make_room(&self, checkpoint: &Held, bytes: u64) -> Result<(), Status> {
        // They are written once, and not to the log.
        if self.store.can_take(bytes / 2) {
            return Ok(());
        }
        self.store.remove_dropped_by(checkpoint.clone()).await.map_err(|error| unreadable(&error))?;
        sleep(FULL_PAUSE).await;
        if self.store.can_take(bytes / 2) {
            return Ok(());
        }
        Err(Reason::DiskFull.error("this node has no room for what it has missed"))
    }

    async fn complete(&self, mut sources: Vec<Address>, extent: Extent, mut offset: u64) -> Result<(), Status> {
        let (id, end) = (extent.id, extent.end.file_offset);
        while offset < end {
            let blocks = match self.store.segments.adopt(id, offset, end).await {
                Ok(blocks) => Some(blocks),
                Err(_) => self.fetch(&mut sources, id, offset, end).await?,
            };
            let message = "no node gave a sound copy of a segment; see the leader's log";
            offset += blocks.ok_or_else(|| Reason::SegmentUnavailable.error(message))?.file_bytes();
        }
        Ok(())
    }

    /// Writes blocks from the first of `sources` that has them, and moves that one to the front.
    async fn fetch(
        &self,
        sources: &mut [Address],
        id: SegmentId,
        start: u64,
        end: u64,
    ) -> Result<Option<Blocks>, Status> {
        let (cluster_id, SegmentId { journal: journal_id, first_sequence }) = (self.store.identity.cluster_id(), id);
        let request = FetchBlocksRequest { cluster_id, journal_id, first_sequence, start, end };
        for place in 0..sources.len() {
            let answer =
                self.clients.to([sources[place].clone()], Class::Bulk, FETCH_LIMIT).fetch_blocks(request).await;
            if let Some(blocks) = answer.ok().and_then(|answer| Blocks::check(answer.into_inner().blocks, start).ok()) {
                sources.swap(0, place);
                let (segments, bytes) = (self.store.segments.clone(), blocks.bytes().clone());
                blocking(move || segments.write(id, start, &bytes)).await.map_err(|error| unreadable(&error))?;
                return Ok(Some(blocks));
            }
        }
        Ok(None)
    }

    /// Reads every segment in the background, so that damage is found while the other copies are still sound.
    pub(crate) async fn scrub(self: Arc<Self>) {
        sleep(SCRUB_DELAY).await;
        let mut extents = Vec::new();
        loop {
            if extents.is_empty() {
                extents = self.suspects_first().await;
            }
            let mut damaged = Vec::new();
            for extent in extents {
                if self.scrub_segment(extent).await.is_err_and(|status| status.code() != Code::OutOfRange) {
                    damaged.push(extent);
                }
            }
            sleep(if damaged.is_empty() { SCRUB_PAUSE } else { SCRUB_RETRY_PAUSE }).await;
            extents = damaged;
        }
    }

    async fn suspects_first(&self) -> Vec<Extent> {
        let mut extents: Vec<Extent> = self.store.machine.with_state(|state| state.extents().collect());
        let segments = self.store.segments.clone();
        let sort = move || {
            extents.sort_by_cached_key(|extent| segments.is_present(extent).unwrap_or(false));
            Ok(extents)
        };
        blocking(sort).await.unwrap_or_default()
    }

    async fn scrub_segment(&self, extent: Extent) -> Result<(), Status> {
        let mut offset = 0;
        while offset < extent.end.file_offset {
            let bytes = self.read(extent.id, offset, extent.end.file_offset).await?.file_bytes();
            offset += bytes;
            sleep(Duration::from_secs_f64(bytes as f64 / SCRUB_RATE)).await;
        }
        Ok(())
    }
}
