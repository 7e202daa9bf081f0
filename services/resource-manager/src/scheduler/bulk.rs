//! Retries, cancels and deletes the durable calls that a filter has found, as fast as the archive takes them.

use tidegate_rpc::Refusal;

use super::Scheduler;
use super::disk::Floor;
use super::locate::Located;
use crate::archive::stored::Stored;
use crate::state::job::{CALL_OVERHEAD, Job};

const PAGE_BYTES: u64 = 8 << 20;

impl Scheduler {
    /// The bytes that may come into memory now. `None` while the calls of earlier pages take the memory or the disk.
    pub(crate) fn room_for_a_page(&self) -> Option<u64> {
        // Each byte goes to the manager's journal and to the archive, and to the log for both.
        let (room, unstored) = ((self.room(Floor::Upkeep) / 4).min(PAGE_BYTES), self.state.index.memory.ended_calls);
        (!self.is_congested() && unstored <= if room < PAGE_BYTES { 0 } else { PAGE_BYTES }).then_some(room)
    }

    /// How many of the first `numbers` can be cancelled at once.
    pub(crate) fn cancellable(&self, numbers: &[u64]) -> usize {
        let Some(room) = self.room_for_a_page() else { return 0 };
        let mut bytes = 0;
        let fits = |number: &&u64| {
            let before = bytes;
            bytes += self.state.parked(**number).map_or(0, |call| CALL_OVERHEAD + u64::from(call.bytes));
            before <= room
        };
        numbers.iter().take_while(fits).count()
    }

    /// Cancels those of `numbers` that are in memory and still pending, and gives their count.
    pub(crate) fn cancel_calls(&mut self, numbers: &[u64]) -> u32 {
        let mut count = 0;
        for number in numbers {
            if self.state.jobs.get(number).is_some_and(|job| !job.has_ended() && !job.header.cancelled) {
                count += u32::from(self.cancel(Located::InMemory(*number)).is_ok());
            }
        }
        count
    }

    /// Retries the job `number` if it `is_wanted` as it now stands, and says whether it did.
    pub(crate) fn retry_call(
        &mut self,
        number: u64,
        stored: Option<&Stored>,
        is_wanted: impl Fn(&Job) -> bool,
    ) -> Result<bool, Refusal> {
        let located = match stored.map(|stored| &stored.job) {
            _ if self.state.jobs.contains_key(&number) => Located::InMemory(number),
            Some(Ok(job)) if self.is_in_archive(number) => Located::InArchive(job.clone()),
            _ => return Ok(false),
        };
        let job = self.job(&located);
        let may_have_run_once = self.attempt_limit(job.group(0)) == Some(1) && job.task(0).attempts > 0;
        if !job.has_ended() || job.group(0).node.tally.succeeded > 0 || may_have_run_once || !is_wanted(job) {
            return Ok(false);
        }
        self.retry(located).map(|_| true)
    }

    /// Deletes those of `numbers` that have ended, and gives their count.
    pub(crate) fn delete_calls(&mut self, mut numbers: Vec<u64>) -> u32 {
        numbers.retain(|number| match self.state.jobs.get(number) {
            Some(job) => job.has_ended(),
            None => self.is_in_archive(*number) && self.state.parked(*number).is_none(),
        });
        let count = numbers.len() as u32;
        self.discard(numbers);
        count
    }
}
