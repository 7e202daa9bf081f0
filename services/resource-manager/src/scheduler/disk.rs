//! How much room the journal's disk has, by the archive's last report and what has been written since.
//!
//! As it fills, new calls are refused at twice the reserve, new jobs at the reserve, and deliveries wait at half of it.
//! The rest is for ending, cancelling and deleting work.

use tidegate_proto::internal::archive::v1::{Totals, Usage};

use super::Scheduler;

#[derive(Default)]
pub(crate) struct Disk {
    /// Unset until the archive has first answered.
    usage: Option<Usage>,
    /// The bytes that this manager has journaled.
    pub(super) written: u64,
    /// How many it had when it asked for `usage`.
    written_before: u64,
    /// Why the archive took no write the last time.
    pub(crate) trouble: Option<String>,
}

/// What the disk must have free, in quarters of its reserve.
#[derive(Clone, Copy)]
pub(crate) enum Floor {
    Upkeep = 1,
    Deliveries = 2,
    Jobs = 4,
    Calls = 8,
    /// Below this, space is given back as soon as it can be, and operators are told.
    Low = 16,
}

impl Disk {
    pub(crate) fn is_known(&self) -> bool {
        self.usage.is_some()
    }

    pub(crate) fn totals(&self) -> Option<&Totals> {
        self.usage.as_ref()?.totals.as_ref()
    }

    /// 0 if its file system does not say.
    pub(super) fn size(&self) -> u64 {
        self.usage.as_ref().map_or(0, |usage| usage.disk_bytes)
    }

    /// How much may be on it only until the next snapshot.
    pub(super) fn slack(&self) -> u64 {
        self.usage.as_ref().map(|usage| usage.reserve_bytes / 4).filter(|slack| *slack > 0).unwrap_or(u64::MAX)
    }

    pub(super) fn highest_number(&self) -> u64 {
        self.usage.as_ref().map_or(0, |usage| usage.highest_number)
    }

    /// `written_before` is [`Self::written`] as it was when the report was asked for.
    pub(super) fn note(&mut self, usage: Usage, written_before: u64) {
        (self.usage, self.written_before, self.trouble) = (Some(usage), written_before, None);
    }

    /// The bytes that were free above `floor` at the last report.
    pub(super) fn reported_room(&self, floor: Floor) -> u64 {
        let Some(usage) = &self.usage else { return 0 };
        usage.free_bytes.saturating_sub((usage.reserve_bytes / 4).saturating_mul(floor as u64))
    }

    /// The same, less those journaled since and `coming`.
    pub(super) fn room_after(&self, floor: Floor, coming: u64) -> u64 {
        // A record is in the log and in its segment until the next checkpoint.
        self.reported_room(floor).saturating_sub(2 * (self.written - self.written_before) + coming)
    }
}

impl Scheduler {
    /// The bytes that are free above `floor`, once all that is in memory has been written to the archive.
    pub(crate) fn room(&self, floor: Floor) -> u64 {
        let unwritten = self.batch.entry.len() as u64 + self.state.index.memory.total();
        self.disk.room_after(floor, 2 * unwritten + self.disk_for_snapshot())
    }
}
