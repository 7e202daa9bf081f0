//! The archive of a node that is not running.

use std::collections::BTreeMap;
use std::io;

use tidegate_proto::internal::archive::v1::Totals;

use super::index::{Index, Stretch};
use super::indexer::MEMTABLE_BYTES;
use super::partition::{self, Layout};
use crate::state::State;
use crate::store::Segments;
use crate::store::repair::Partitions;

pub(crate) struct BuiltIndex(Index);

impl BuiltIndex {
    pub(crate) fn totals(&self) -> Totals {
        self.0.totals()
    }

    pub(crate) fn has_ended(&self, number: u64) -> io::Result<bool> {
        Ok(self.0.row(number, 0)?.and_then(|row| row.posting.summary).is_some_and(|summary| summary.expires_at != 0))
    }
}

/// Builds the index of a directory that has none, so that its node answers as soon as it starts.
pub(crate) fn build_index(segments: &Segments, state: &State, cluster_id: u64) -> io::Result<BuiltIndex> {
    let (layout, mut index) = (Layout::of(state), Index::new(segments.volume().root()));
    let save = |index: &mut Index| {
        let Some(tree) = index.seal() else { return Ok(()) };
        tree.flush()?;
        while tree.compact()? {}
        io::Result::Ok(())
    };
    for partition in &layout.partitions {
        while index.end_of(partition.id) < partition.file_bytes {
            let offset = index.end_of(partition.id);
            let blocks = segments.read_file(partition::segment(partition.id), offset, partition.file_bytes)?;
            let stretch = Stretch::of(partition.id, offset, &blocks).map_err(io::Error::other)?;
            index.advance(&layout, vec![stretch], cluster_id)?;
            if index.tree.as_ref().is_some_and(|tree| tree.memtable_bytes() >= MEMTABLE_BYTES) {
                save(&mut index)?;
            }
        }
    }
    save(&mut index).map(|()| BuiltIndex(index))
}

/// The archive of a node that is stopped.
pub(crate) struct Stopped;

impl Partitions for Stopped {
    fn indexed(&self, segments: &Segments, cluster_id: u64) -> BTreeMap<u64, u64> {
        let root = segments.volume().root();
        let index = root.join(super::index::DIRECTORY).exists().then(|| Index::open(root, cluster_id).ok()).flatten();
        index.iter().flat_map(|index| &index.state.partitions).map(|(id, partition)| (*id, partition.end)).collect()
    }

    fn heads_are_sound(&self, segments: &Segments, partition: u64, offset: u64, end: u64) -> bool {
        let block = segments.read_damaged(partition::segment(partition), offset).ok().flatten();
        block.is_some_and(|block| Stretch::of(partition, offset, &block).is_ok_and(|stretch| stretch.end == end))
    }
}
