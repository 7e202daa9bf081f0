//! A run of records that shares a file.

use bytes::Bytes;
use tidegate_proto::internal::journal::v1::{Position, StoredSegment};

use super::block;

/// A seek reads at most about this much that it does not want.
const INDEX_SPACING: u64 = 1 << 20;

/// Names a segment for ever, since no journal id is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SegmentId {
    pub(crate) journal: u64,
    pub(crate) first_sequence: u64,
}

/// What a segment holds at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) id: SegmentId,
    pub(crate) end: Position,
    pub(crate) finalized: bool,
}

/// Blocks to add to a segment's file.
pub(crate) struct Addition {
    pub(crate) segment: SegmentId,
    pub(crate) offset: u64,
    pub(crate) blocks: Vec<u8>,
}

impl Extent {
    pub(crate) fn of(journal: u64, segment: &StoredSegment) -> Self {
        let id = SegmentId { journal, first_sequence: segment.first_sequence };
        Self { id, end: end(segment), finalized: segment.finalized }
    }
}

pub(crate) fn start(first_sequence: u64, time: u64) -> StoredSegment {
    let end = Some(Position { sequence: first_sequence, ..Position::default() });
    StoredSegment { first_sequence, end, first_time: time, ..StoredSegment::default() }
}

pub(super) fn end(segment: &StoredSegment) -> Position {
    segment.end.unwrap_or_default()
}

pub(crate) fn extend(journal: u64, segment: &mut StoredSegment, mut records: &[Bytes], time: u64) -> Addition {
    let Extent { id, mut end, .. } = Extent::of(journal, segment);
    let mut addition = Addition { segment: id, offset: end.file_offset, blocks: Vec::new() };
    while !records.is_empty() {
        if end.file_offset >= segment.index.last().map_or(0, |last| last.file_offset) + INDEX_SPACING {
            segment.index.push(end);
        }
        records = block::push(&mut addition.blocks, &mut end, records);
    }
    (segment.end, segment.last_time) = (Some(end), time.max(segment.last_time));
    addition
}

/// The last known start of a block that is `not_past` what is sought.
pub(super) fn seek(segment: &StoredSegment, not_past: impl Fn(&Position) -> bool) -> Position {
    let before = &segment.index[..segment.index.partition_point(not_past)];
    before.last().copied().unwrap_or(Position { sequence: segment.first_sequence, ..Position::default() })
}
