//! Reads segments, and fetches from other nodes the blocks that are damaged or missing here.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_proto::internal::journal::v1::FetchBlocksRequest;
use tidegate_rpc::{Address, Class, status};
use tokio::time::sleep;
use tonic::{Code, Status};

use crate::cluster::{PeerClients, other_addresses};
use crate::disk::{Damage, blocking};
use crate::raft::Consensus;
use crate::state::block::Blocks;
use crate::state::{Extent, SegmentId};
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
}

pub(crate) fn unreadable(error: &io::Error) -> Status {
    status::error(Code::Unavailable, "DISK_FAILED", format!("{error}; call another node, and check this one's disk"))
}

impl Records {
    pub(crate) fn new(store: Arc<Store>, consensus: Consensus, clients: PeerClients) -> Self {
        Self { store, consensus, clients }
    }

    /// The block at `start`, and others up to `end`. Damage is repaired on the way, or else it is the error.
    pub(crate) async fn read(&self, id: SegmentId, start: u64, end: u64) -> Result<Blocks, Status> {
        let error = match self.store.segments.read(id, start, end).await {
            Ok(blocks) => return Ok(blocks),
            Err(error) => error,
        };
        let damage = Damage::of(&error).ok_or_else(|| unreadable(&error))?;
        if !self.store.is_needed(id) {
            let message = "the segment was purged while it was being read; read from the oldest record kept";
            return Err(status::error(Code::OutOfRange, "RECORDS_PURGED", message));
        }
        let mut sources = other_addresses(&self.consensus.view(), self.consensus.node_id());
        if let Some(blocks) = self.fetch(&mut sources, id, start, end).await? {
            self.store.sync_segments().await.map_err(|error| unreadable(&error))?;
            tracing::warn!("{damage}; it was repaired from {}", sources[0]);
            return Ok(blocks);
        }
        let remedy = match sources[..] {
            [] => "restore a backup, or read and purge past this segment",
            _ => "no other node gave a sound copy, so start those that are down, or restore a backup",
        };
        tracing::error!("{damage}; {remedy}");
        Err(status::error(Code::DataLoss, "SEGMENT_DAMAGED", format!("{damage}; {remedy}")))
    }

    /// Gets all that `checkpoint` has and this node lacks, so a node that was away fetches only what it missed.
    pub(crate) async fn catch_up(&self, checkpoint: &Held) -> Result<(), Status> {
        let own = self.store.checkpoint().unwrap_or_default();
        let durable: std::collections::HashMap<_, _> =
            checkpoint::extents(&own).map(|extent| (extent.id, extent.end.file_offset)).collect();
        let wanted: Vec<(Extent, u64)> = checkpoint::extents(checkpoint)
            .map(|extent| (extent, durable.get(&extent.id).copied().unwrap_or_default()))
            .filter(|(extent, start)| *start < extent.end.file_offset)
            .collect();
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

    async fn complete(&self, mut sources: Vec<Address>, extent: Extent, mut offset: u64) -> Result<(), Status> {
        let (id, end) = (extent.id, extent.end.file_offset);
        while offset < end {
            let blocks = match self.store.segments.adopt(id, offset, end).await {
                Ok(blocks) => Some(blocks),
                Err(_) => self.fetch(&mut sources, id, offset, end).await?,
            };
            let message = "no node gave a sound copy of a segment; see the leader's log";
            offset +=
                blocks.ok_or_else(|| status::error(Code::Unavailable, "SEGMENT_UNAVAILABLE", message))?.file_bytes();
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
