//! A backup is a checkpoint with no members, as a document, and then the file of each of its segments.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use prost::Message;
use tidegate_proto::internal::journal::v1::{Checkpoint, Identity, LogId, Membership, Vote, Voters};

use super::checkpoint::{self, Held};
use super::log::Log;
use super::segments::{self, Segments};
use super::verify::Report;
use super::{Store, check_version, identity};
use crate::disk::{Volume, frame};
use crate::state::block::Blocks;
use crate::state::{SegmentId, State};

/// Well within what any gRPC client accepts.
const PART_BYTES: usize = 1 << 20;
const WRITE_BYTES: usize = 1 << 20;

/// The parts of a backup of `journals`. `read` gives blocks of a segment between two offsets.
pub(crate) fn stream<E, F>(
    journals: Held,
    read: impl Fn(SegmentId, u64, u64) -> F,
) -> impl Stream<Item = Result<Bytes, E>>
where
    F: Future<Output = Result<Blocks, E>>,
{
    let parts = |bytes: Bytes| {
        (0..bytes.len()).step_by(PART_BYTES).map(move |at| bytes.slice(at..bytes.len().min(at + PART_BYTES)))
    };
    async_stream::try_stream! {
        for part in parts(frame::encode_document(&journals.encode_to_vec(), 0).into()) {
            yield part;
        }
        for extent in checkpoint::extents(&journals).collect::<Vec<_>>() {
            let mut offset = 0;
            while offset < extent.end.file_offset {
                let blocks = read(extent.id, offset, extent.end.file_offset).await?;
                offset += blocks.file_bytes();
                for part in parts(blocks.bytes().clone()) {
                    yield part;
                }
            }
        }
    }
}

/// Opens a stopped node's store and applies its whole log, as if it were the only node left. The last entries may
/// never commit, so they reach no segment's file, and the node can still be started as it was.
pub(crate) async fn open_with_whole_log(volume: Volume) -> io::Result<Arc<Store>> {
    let store = Store::open(volume, None)?;
    loop {
        let next = store.machine.applied().map_or(0, |applied| applied.index + 1);
        let entries = store.log.read(next..u64::MAX, WRITE_BYTES).await?;
        if entries.is_empty() {
            return store.log.close().await.map(|()| store);
        }
        for entry in entries {
            store.machine.apply_in_memory(entry, drop)?;
        }
    }
}

/// Checks all that [`restore`] would, and fails at the first damage.
pub(crate) fn verify(backup: impl Read, name: &Path) -> io::Result<Report> {
    let (mut reader, mut report) = (frame::Reader::new(backup, name), Report::default());
    let journals: Checkpoint = reader.document()?;
    check_version(journals.format_version, name)?;
    for extent in checkpoint::extents(&journals) {
        let mut offset = 0;
        while offset < extent.end.file_offset {
            offset += reader.frame(offset)?.len() as u64;
        }
        report.segments += 1;
        report.segment_bytes += offset;
    }
    reader.end().map(|()| report)
}

/// Makes an empty directory that of the only node of a new cluster, and returns the journals and that cluster's id.
pub(crate) async fn restore(volume: &Volume, backup: impl Read, name: &Path) -> io::Result<(State, u64)> {
    if let Some(found) = volume.list("")?.iter().find(|name| !["lock", "lost+found"].contains(&name.as_str())) {
        let message = format!("{} already holds {found:?}; restore into an empty directory", volume.root().display());
        return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
    }
    let mut reader = frame::Reader::new(backup, name);
    let journals: Checkpoint = reader.document()?;
    check_version(journals.format_version, name)?;

    volume.create_directory(segments::DIRECTORY)?;
    let segments = Segments::new(volume.clone());
    // From here on the directory is not empty, so a restore that fails is never taken for a new node.
    volume.open_to_write(checkpoint::FILE)?.sync()?;
    volume.sync_directory("")?;
    for extent in checkpoint::extents(&journals) {
        let (mut offset, mut blocks) = (0, Vec::new());
        while offset < extent.end.file_offset {
            blocks.extend(reader.frame(offset + blocks.len() as u64)?);
            if blocks.len() >= WRITE_BYTES || offset + blocks.len() as u64 >= extent.end.file_offset {
                segments.write(extent.id, offset, &blocks)?;
                offset += std::mem::take(&mut blocks).len() as u64;
            }
        }
    }
    reader.end()?;
    segments.sync()?;

    // New ids, so that no node of the old cluster mistakes this one for its own. It corrects its address as it starts.
    let identity = Identity { cluster_id: identity::random_id(), ..identity::fresh() };
    let node = identity.node_id;
    let applied = Some(LogId { term: 1, leader: node, index: 0 });
    let membership =
        Membership { voters: vec![Voters { node_ids: vec![node] }], addresses: [(node, String::new())].into() };
    let checkpoint = Checkpoint { applied, membership_id: applied, membership: Some(membership), ..journals };
    checkpoint::write(volume, &checkpoint)?;
    let log = Log::start(volume, Default::default())?;
    log.save_vote(Vote { term: 1, candidate: node, committed: false }).await?;
    log.close().await?;
    // Last, so that a restore that was cut short is never taken for a node.
    identity::save(volume, &identity).map(|()| (State::load(&checkpoint), identity.cluster_id))
}
