//! Writes the state into the journal anew, so that all before it can be purged.
//!
//! A snapshot is spread over ordinary batches, some jobs in each, so it holds nothing up. A reader that starts at its
//! beginning skips the changes to a job until it meets that job's image, which includes them.

use std::ops::RangeInclusive;

use prost::Message;
use tidegate_proto::internal::scheduler::v1::change::Kind;

use super::Scheduler;
use super::disk::Floor;
use crate::state::{State, parked};
use crate::time::SECOND;

const STEP_BYTES: usize = 1 << 20;
/// About what a parked call takes in a snapshot.
const PARKED_BYTES: u64 = 40;
/// The most that the id of a deleted job takes there.
const DELETED_BYTES: u64 = 50;
/// After this long with no job leaving memory, the copies of those that have left are purged.
const QUIET_TIME: u64 = 2 * SECOND;
const QUIET_PAUSE: u64 = 10 * SECOND;
/// Snapshots that are made early write no more than this each millisecond, on average.
const EARLY_RATE: u64 = 2 << 10;
/// A larger state would hold up a stop.
const QUICKLY_WRITTEN: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Snapshots {
    /// Written since the last snapshot began.
    journal_bytes: u64,
    began_at: Option<u64>,
    /// When a job last left memory, if any has since then.
    released_at: Option<u64>,
    /// A user has deleted a job since then.
    has_erased: bool,
    is_stopping: bool,
    remaining: Option<Remaining>,
}

/// What the running snapshot has yet to copy.
enum Remaining {
    /// These jobs, and then all parked calls.
    Jobs(RangeInclusive<u64>),
    /// The parked calls from this number on.
    Parked(u64),
}

impl Snapshots {
    pub(super) fn after(journal_bytes: u64) -> Self {
        Self { journal_bytes, ..Self::default() }
    }

    pub(super) fn is_running(&self) -> bool {
        self.remaining.is_some()
    }

    pub(super) fn note_released(&mut self, at: u64) {
        self.released_at = Some(at);
    }

    pub(super) fn note_erased(&mut self) {
        self.has_erased = true;
    }
}

impl Scheduler {
    /// Counts bytes that the driver has added to the journal.
    pub(crate) fn journaled(&mut self, bytes: usize) {
        self.snapshots.journal_bytes += bytes as u64;
        self.disk.written += bytes as u64;
    }

    /// Asks for ended jobs to be left only in the archive, where damage to one stops nothing else. Says if they are.
    pub(crate) fn wind_down(&mut self) -> bool {
        self.snapshots.is_stopping = true;
        let is_purged = self.snapshots.released_at.is_none() && !self.snapshots.is_running();
        (is_purged && self.state.index.ended.is_empty()) || self.snapshot_bytes() > QUICKLY_WRITTEN
    }

    pub(super) fn continue_snapshot(&mut self) {
        if !self.snapshots.is_running() && self.snapshot_is_due() {
            let remaining = Some(Remaining::Jobs(0..=self.state.counters.last_job));
            let Snapshots { is_stopping, .. } = self.snapshots;
            self.snapshots = Snapshots { began_at: Some(self.now.at), remaining, is_stopping, ..Snapshots::default() };
            (self.batch.begins_snapshot, self.batch.has_changes) = (true, true);
            self.state.settings().for_each(|change| _ = self.batch.write(change));
        }
        let Some(remaining) = self.snapshots.remaining.take() else { return };
        let full = self.batch.entry.len() + STEP_BYTES.min(self.settings.snapshot_after as usize / 4 + 1);
        self.snapshots.remaining = match remaining {
            Remaining::Jobs(numbers) => self.copy_jobs(numbers, full).or_else(|| self.copy_parked(0, full)),
            Remaining::Parked(number) => self.copy_parked(number, full),
        };
        if !self.snapshots.is_running() {
            (self.batch.ends_snapshot, self.batch.has_changes) = (true, true);
        }
    }

    /// No less than the disk that the running snapshot has yet to take, in the log and in its segment.
    pub(super) fn disk_for_snapshot(&self) -> u64 {
        if self.snapshots.is_running() { 2 * self.snapshot_bytes() } else { 0 }
    }

    /// No less than a snapshot would take, but for the schemas.
    pub(super) fn snapshot_bytes(&self) -> u64 {
        let State { index, deleted, schedules, .. } = &self.state;
        index.memory.total() + index.parked.len() * PARKED_BYTES + deleted.len() * DELETED_BYTES + schedules.bytes
    }

    fn snapshot_is_due(&self) -> bool {
        let Snapshots { journal_bytes, began_at, released_at, has_erased, is_stopping, .. } = self.snapshots;
        let bytes = self.snapshot_bytes() + self.state.schemas.iter().map(|it| it.encoded_len() as u64).sum::<u64>();
        if self.disk.is_known() && self.disk.room_after(Floor::Upkeep, 0) < 2 * bytes {
            return false;
        }
        // So copying never takes over half of what is written.
        if journal_bytes > self.settings.snapshot_after.min(self.disk.slack()) + 2 * bytes {
            return true;
        }
        let Some(released_at) = released_at else { return false };
        let has_rested = |pause: u64| began_at.is_none_or(|began| self.now.at >= began + pause.max(bytes / EARLY_RATE));
        let is_quiet = self.now.at >= released_at + QUIET_TIME && 4 * journal_bytes > bytes;
        (is_stopping && self.state.index.ended.is_empty())
            || ((has_erased || self.room(Floor::Low) == 0) && has_rested(SECOND))
            || (is_quiet && has_rested(QUIET_PAUSE))
    }

    /// Goes on until the batch has `full` bytes, and gives what is left.
    fn copy_jobs(&mut self, numbers: RangeInclusive<u64>, full: usize) -> Option<Remaining> {
        for (number, job) in self.state.jobs.range(numbers.clone()) {
            if self.batch.entry.len() >= full {
                return Some(Remaining::Jobs(*number..=*numbers.end()));
            }
            self.batch.write(self.state.image(job));
        }
        None
    }

    fn copy_parked(&mut self, first: u64, full: usize) -> Option<Remaining> {
        let mut rest = self.state.index.parked.starting_at(first);
        let fitting = full.saturating_sub(self.batch.entry.len()) / PARKED_BYTES as usize + 1;
        for calls in parked::records(rest.by_ref().take(fitting)) {
            self.batch.write(Kind::Parked(calls));
        }
        rest.next().map(|(_, next)| Remaining::Parked(next.number))
    }
}
