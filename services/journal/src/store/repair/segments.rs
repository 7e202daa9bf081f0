//! Puts empty records in the place of damaged ones, so that the records after them keep their sequences.

use std::io;
use std::ops::Range;

use bytes::{Buf, Bytes};
use tidegate_proto::internal::journal::v1::{Checkpoint, StoredJournal, StoredSegment};

use super::{Finding, Partitions, sound};
use crate::disk::{Volume, frame};
use crate::state::block::{Block, HEAD_BYTES, LENGTH_BYTES};
use crate::state::{self, Extent, segment};
use crate::store::Segments;
use crate::store::segments::{DIRECTORY, file_name};

pub(super) struct SegmentRepair {
    extent: Extent,
    /// Set for a partition of the archive, whose index goes by offsets: the gaps to fill without moving anything.
    gaps_to_fill: Option<Vec<Gap>>,
}

/// Records that cannot be read.
struct Gap {
    offsets: Range<u64>,
    sequences: Range<u64>,
}

impl SegmentRepair {
    /// `indexed` is the offset up to which the archive's index knows the records, if they are the archive's.
    pub(super) fn of(
        files: &Segments,
        journal: &StoredJournal,
        segment: &StoredSegment,
        indexed: u64,
        archive: &dyn Partitions,
        findings: &mut Vec<Finding>,
    ) -> io::Result<Option<Self>> {
        let (extent, volume) = (Extent::of(journal.id, segment), files.volume());
        let (_, mut gaps, end) = survey(volume, &extent)?;
        let damage = |offset, problem| volume.damage(&file_name(extent.id), offset, problem);
        if gaps.is_empty() && end != extent.end.file_offset {
            findings.push(Finding::harmless(damage(end, "an earlier repair was cut short"), "it is finished"));
            return Ok(Some(Self { extent, gaps_to_fill: None }));
        }
        let is_partition = journal.system && state::is_partition(&journal.name);
        gaps.retain(|Gap { offsets, sequences }| {
            let (damage, count) =
                (damage(offsets.start, "its records cannot be read"), sequences.end - sequences.start);
            let heads_are_sound = || archive.heads_are_sound(files, journal.id, offsets.start, offsets.end);
            if is_partition && (offsets.end <= indexed || heads_are_sound()) {
                let remedy = "the node sees to it once it runs: the stored jobs and calls there answer DATA_LOSS, and \
                              their keys stay taken";
                findings.push(Finding::harmless(damage, remedy));
                return false;
            }
            let remedy = if is_partition {
                format!(
                    "up to {count} stored jobs and calls are dropped with their keys, so a repeat of such a key would \
                     run again, and some that were deleted or retried may come back as they were"
                )
            } else if journal.system {
                format!(
                    "{count} records of the resource manager are dropped; jobs and calls that they accepted are lost \
                     unless they have ended, and those whose results they held may run again"
                )
            } else {
                format!(
                    "records {} to {} of journal {:?} become empty",
                    sequences.start,
                    sequences.end - 1,
                    journal.name
                )
            };
            findings.push(Finding { damage, remedy, drops_data: true });
            true
        });
        Ok((!gaps.is_empty()).then(|| Self { extent, gaps_to_fill: is_partition.then_some(gaps) }))
    }

    pub(super) fn apply(self, volume: &Volume, checkpoint: &mut Checkpoint) -> io::Result<()> {
        let (id, name) = (self.extent.id, file_name(self.extent.id));
        if let Some(gaps) = self.gaps_to_fill {
            let file = volume.open_to_write(&name)?;
            gaps.into_iter().try_for_each(|gap| file.write_at(&filler(&gap), gap.offsets.start))?;
            return file.sync().and_then(|()| volume.sync_directory(DIRECTORY));
        }
        let journals = checkpoint.journals.iter_mut().filter(|journal| journal.id == id.journal);
        let mut segments = journals.flat_map(|journal| &mut journal.segments);
        let Some(old) = segments.find(|segment| segment.first_sequence == id.first_sequence) else { return Ok(()) };

        let (draft, mut new) = (format!("{name}.new"), segment::start(id.first_sequence, old.first_time));
        let file = volume.open_to_write(&draft)?;
        file.truncate(0)?;
        let mut append = |from: u64, records: Vec<Bytes>| {
            let lost = vec![Bytes::new(); (from - Extent::of(id.journal, &new).end.sequence) as usize];
            let addition = segment::extend(id.journal, &mut new, &[lost, records].concat(), old.last_time);
            file.write_at(&addition.blocks, addition.offset)
        };
        for block in survey(volume, &self.extent)?.0 {
            append(block.first_sequence, block.records().map(|record| record.data).collect())?;
        }
        append(self.extent.end.sequence, Vec::new())?;
        file.sync()?;
        volume.rename(&draft, &name)?;
        *old = StoredSegment { finalized: old.finalized, ..new };
        volume.sync_directory(DIRECTORY)
    }
}

/// A segment's sound blocks, the gaps between them, and the offset at which the last ends.
fn survey(volume: &Volume, extent: &Extent) -> io::Result<(Vec<Block>, Vec<Gap>, u64)> {
    let file = volume.open(&file_name(extent.id))?;
    let bytes = file.map(|file| sound(file.read_all())).transpose()?.and_then(Result::ok).unwrap_or_default();
    let (mut blocks, mut gaps, mut end, mut next) = (Vec::new(), Vec::new(), 0, extent.id.first_sequence);
    for (offset, payload) in frame::salvage(&bytes) {
        let mut body = bytes.slice_ref(payload);
        let Some(first_sequence) = body.try_get_u64().ok().filter(|first| (next..extent.end.sequence).contains(first))
        else {
            continue;
        };
        if first_sequence > next {
            gaps.push(Gap { offsets: end..offset as u64, sequences: next..first_sequence });
        }
        next = first_sequence + Block { first_sequence, body: body.clone() }.records().count() as u64;
        end = (offset + frame::HEADER_BYTES + payload.len()) as u64;
        blocks.push(Block { first_sequence, body });
    }
    if next < extent.end.sequence {
        gaps.push(Gap { offsets: end..extent.end.file_offset, sequences: next..extent.end.sequence });
    }
    Ok((blocks, gaps, end))
}

/// One block of the gap's size and number of records, with nothing but zeros in them.
fn filler(Gap { offsets, sequences }: &Gap) -> Vec<u8> {
    let (size, count) = ((offsets.end - offsets.start) as usize, (sequences.end - sequences.start) as usize);
    let mut block = Vec::with_capacity(size);
    frame::push(&mut block, offsets.start, |payload| {
        payload.extend(sequences.start.to_be_bytes());
        payload.extend((size.saturating_sub(HEAD_BYTES + count * LENGTH_BYTES) as u32).to_be_bytes());
        payload.resize(size, 0);
    });
    block
}
