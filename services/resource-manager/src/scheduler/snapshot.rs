//! Writes the state into the journal anew, so that all before it can be purged.
//!
//! A snapshot is spread over ordinary batches, some jobs in each, so it holds nothing up. A reader that starts at its
//! beginning skips the changes to a job until it meets that job's image, which includes them.

use std::ops::Range;

use super::Scheduler;

const STEP_BYTES: usize = 1 << 20;

pub(super) struct Snapshots {
    /// Written since the last snapshot began.
    journal_bytes: u64,
    /// The jobs that the running snapshot has yet to copy.
    remaining: Option<Range<u64>>,
}

impl Snapshots {
    pub(super) fn after(journal_bytes: u64) -> Self {
        Self { journal_bytes, remaining: None }
    }

    pub(super) fn is_running(&self) -> bool {
        self.remaining.is_some()
    }
}

impl Scheduler {
    /// Counts bytes that the driver has added to the journal.
    pub(crate) fn journaled(&mut self, bytes: usize) {
        self.snapshots.journal_bytes += bytes as u64;
    }

    pub(super) fn continue_snapshot(&mut self) {
        // An image is smaller than its job in memory, so copying never takes over half of what is written.
        let due = self.snapshots.journal_bytes > self.settings.snapshot_after + 2 * self.state.index.bytes;
        if due && !self.snapshots.is_running() {
            self.snapshots = Snapshots { journal_bytes: 0, remaining: Some(0..self.next_job) };
            (self.batch.begins_snapshot, self.batch.has_changes) = (true, true);
            self.state.settings().for_each(|change| _ = self.batch.write(change));
        }
        let Some(remaining) = &mut self.snapshots.remaining else { return };
        let full = self.batch.entry.len() + STEP_BYTES.min(self.settings.snapshot_after as usize / 4 + 1);
        for (number, job) in self.state.jobs.range(remaining.clone()) {
            if self.batch.entry.len() >= full {
                remaining.start = *number;
                return;
            }
            self.batch.write(self.state.image(job));
        }
        self.snapshots.remaining = None;
        (self.batch.ends_snapshot, self.batch.has_changes) = (true, true);
    }
}
