//! Cancels and deletes the durable calls of a back end, a page at a time.

use tidegate_proto::internal::archive::v1::{Envelope, ScanResponse};
use tidegate_proto::tasks::v1::{CallFilter, JobState};

use super::Scheduler;
use super::disk::Floor;
use super::locate::Located;
use super::paging::Wanted;
use crate::state::job::{CALL_OVERHEAD, Job};

const PAGE_BYTES: u64 = 8 << 20;

/// The next calls to cancel.
pub(crate) struct CancelPage {
    pub(crate) in_memory: Vec<u64>,
    pub(crate) parked: Vec<Wanted>,
    /// The number to go on from, or 0.
    pub(crate) next: u64,
}

impl Scheduler {
    /// The pending calls from the number `from` up. `None` while the calls of earlier pages take the memory or the disk.
    pub(crate) fn calls_to_cancel(&self, filter: &CallFilter, from: u64) -> Option<CancelPage> {
        // Each byte goes to the manager's journal and to the archive, and to the log for both.
        let room = self.room(Floor::Upkeep) / 4;
        let (room, unstored) = (room.min(PAGE_BYTES), self.state.index.memory.ended_calls);
        if self.is_congested() || unstored > if room < PAGE_BYTES { 0 } else { PAGE_BYTES } {
            return None;
        }
        let mut page = CancelPage { in_memory: Vec::new(), parked: Vec::new(), next: 0 };
        let line = self.state.line(&filter.backend).filter(|_| has_state(filter, JobState::Waiting));
        let mut bytes = 0;
        for call in line.into_iter().flat_map(|line| line.parked.starting_at(from)) {
            if bytes > room {
                page.next = call.number;
                break;
            }
            bytes += CALL_OVERHEAD + u64::from(call.bytes);
            page.parked.push((filter.backend.clone(), call.number));
        }
        let jobs = self.state.jobs.range(from..).take_while(|(number, _)| page.next == 0 || **number < page.next);
        let pending = jobs.filter(|(_, job)| !job.has_ended() && !job.header.cancelled && admits(filter, job));
        page.in_memory = pending.map(|(number, _)| *number).collect();
        Some(page)
    }

    /// Cancels those of `numbers` that are in memory and still pending, and gives their count.
    pub(crate) fn cancel_calls(&mut self, numbers: impl IntoIterator<Item = u64>) -> u32 {
        let mut count = 0;
        for number in numbers {
            if self.state.jobs.get(&number).is_some_and(|job| !job.has_ended() && !job.header.cancelled) {
                count += u32::from(self.cancel(Located::InMemory(number)).is_ok());
            }
        }
        count
    }

    /// The ended calls from the number `from` down to where a scan of the archive stopped.
    pub(crate) fn calls_to_delete(&self, filter: &CallFilter, from: u64, stored: &ScanResponse) -> Vec<u64> {
        let in_memory = self.state.index.ended.range(..=from).filter(|number| **number > stored.next);
        let in_memory = in_memory.copied().filter(|number| admits(filter, &self.state.jobs[number]));
        // One that has not ended and has no place in line is left over from a repair.
        let is_over = |it: &&Envelope| {
            self.is_in_archive(it.number) && (it.lost || self.state.parked(&filter.backend, it.number).is_none())
        };
        stored.envelopes.iter().filter(is_over).map(|envelope| envelope.number).chain(in_memory).collect()
    }
}

fn admits(filter: &CallFilter, job: &Job) -> bool {
    job.is_durable_call() && job.group(0).backend() == filter.backend && has_state(filter, job.state())
}

fn has_state(filter: &CallFilter, state: JobState) -> bool {
    filter.states.is_empty() || filter.states.contains(&state.into())
}
