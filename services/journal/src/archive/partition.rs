//! The hidden journals that hold the archive's records.
//!
//! Records that expire at about the same time share a partition, so expiry deletes whole files. A record's tombstone
//! goes into the record's own partition, so each partition can be indexed, and deleted, without regard to the others.

use crate::state::{Owner, PARTITION_PREFIX, SegmentId, State};

/// It has no records. Its epoch is the archive's version.
pub(super) const VERSION_JOURNAL: &str = "archive";
/// The deadline of a partition whose calls have not ended.
pub(super) const NEVER: u64 = 0;
const SHORTEST_WINDOW: u64 = 4096;
/// A record stays on disk for at most this part of its retention longer.
const WINDOWS_PER_RETENTION: u64 = 8;

#[derive(Clone)]
pub(super) struct Partition {
    /// Its journal's.
    pub(super) id: u64,
    pub(super) name: String,
    /// All its records have expired by then.
    pub(super) deadline: u64,
    pub(super) file_bytes: u64,
}

/// The archive at one version.
pub(super) struct Layout {
    pub(super) version: u64,
    pub(super) partitions: Vec<Partition>,
}

impl Layout {
    pub(super) fn of(state: &State) -> Self {
        let partitions = state.system_journals().filter_map(|(name, journal)| {
            let deadline = name.strip_prefix(PARTITION_PREFIX)?.split_once('.')?.0.parse().ok()?;
            let file_bytes = journal.extents(0).next()?.end.file_offset;
            Some(Partition { id: journal.id(), name: name.to_owned(), deadline, file_bytes })
        });
        Self { version: version(state), partitions: partitions.collect() }
    }

    pub(super) fn get(&self, id: u64) -> Option<&Partition> {
        self.partitions.iter().find(|partition| partition.id == id)
    }
}

pub(super) fn version(state: &State) -> u64 {
    state.get(Owner::System, VERSION_JOURNAL).map_or(0, |journal| journal.epoch())
}

/// The name of the partition that the write at `version` starts for `deadline`.
pub(super) fn name(deadline: u64, version: u64) -> String {
    format!("{PARTITION_PREFIX}{deadline}.{version}")
}

/// A partition never starts a second segment.
pub(super) fn segment(partition: u64) -> SegmentId {
    SegmentId { journal: partition, first_sequence: 1 }
}

/// The deadline of the partition that a record belongs in.
pub(super) fn deadline(expires_at: u64, now: u64) -> u64 {
    let window = (expires_at.saturating_sub(now) / WINDOWS_PER_RETENTION).max(SHORTEST_WINDOW);
    expires_at.checked_next_multiple_of(1 << window.ilog2()).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_record_outlives_its_retention_by_little_and_few_partitions_are_open() {
        const DAY: u64 = 86_400_000;
        assert_eq!(deadline(NEVER, DAY), NEVER);
        let mut deadlines = BTreeSet::new();
        for retention in (1000..3650 * DAY).step_by(999_983) {
            let late = deadline(DAY + retention, DAY) - (DAY + retention);
            assert!(late <= (retention / 8).max(4096));
            deadlines.insert(DAY + retention + late);
        }
        assert!(deadlines.len() < 200, "{}", deadlines.len());
    }
}
