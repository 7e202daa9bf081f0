//! Chooses which jobs go to the archive, and which parked calls come back from it.
//!
//! Every job goes once it has ended. `window` says which of the calls that wait belong in memory.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_proto::internal::archive::v1::{Removal, Usage};
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{JobImage, JobNumbers, ParkedCall, Turn};

use super::Scheduler;
use super::disk::Floor;
use crate::archive::codec::Departure;
use crate::archive::stored::Stored;
use crate::name::listed_name;
use crate::state::job::CALL_OVERHEAD;
use crate::state::parked;
use crate::time::SECOND;

/// Bounds the time for which one round keeps the scheduler from other work.
const ROUND_BYTES: u64 = 8 << 20;
const ROUND_REMOVALS: usize = 10_000;
/// How long a call waits whose record another node may yet mend.
const UNREADABLE_PAUSE: u64 = 10 * SECOND;

/// One round's changes to the archive.
pub(crate) struct Departures {
    pub(crate) jobs: Vec<Departure>,
    pub(crate) removals: Vec<Removal>,
    /// There was more than fits in a round.
    pub(crate) is_full: bool,
}

impl Scheduler {
    /// They may be written only once the journal has all that was decided so far.
    pub(crate) fn departures(&mut self) -> Departures {
        let removals: Vec<_> = self.state.removals().take(ROUND_REMOVALS).collect();
        let free = self.disk.room_after(Floor::Upkeep, self.disk_for_snapshot());
        let room = (free / 2).min(ROUND_BYTES);
        let (mut bytes, mut is_full) = (0, removals.len() == ROUND_REMOVALS);
        self.departing.clear();
        let parkable = self.beyond_windows();
        // A removal that comes in a later round would take the job's new record with it.
        let numbers = self.state.index.ended.iter().copied().chain(parkable);
        for number in numbers.filter(|number| !self.state.discarded.contains_key(number)) {
            let job = &self.state.jobs[&number];
            if bytes >= room {
                is_full |= room == ROUND_BYTES;
                break;
            }
            if 2 * (bytes + job.bytes) <= free {
                bytes += job.bytes;
                self.departing.insert(number);
            }
        }
        let jobs = self.departing.iter().map(|number| &*self.state.jobs[number]);
        let jobs =
            jobs.map(|job| Departure::of(job, if job.is_durable_call() { String::new() } else { listed_name(job) }));
        Departures { jobs: jobs.collect(), removals, is_full }
    }

    /// The archive has taken the last [`Self::departures`]. A job that has changed since then stays.
    pub(crate) fn departed(&mut self, removals: &[Removal]) {
        let (mut ended, mut parked) = (Vec::new(), Vec::new());
        for job in std::mem::take(&mut self.departing).iter().filter_map(|number| self.state.jobs.get(number)) {
            if job.has_ended() {
                ended.push(job.number());
            } else {
                parked.extend(job.as_parked());
            }
        }
        let parked = parked::records(parked);
        // A job that was deleted while its old record was being removed has yet to be erased.
        let is_done = |removal: &&Removal| self.state.discarded.get(&removal.number) == Some(&removal.erase);
        let removed: Vec<_> = removals.iter().filter(is_done).map(|removal| removal.number).collect();
        if !removed.is_empty() {
            self.record(Kind::Removed(JobNumbers { numbers: removed }));
        }
        if !ended.is_empty() {
            self.record(Kind::Released(JobNumbers { numbers: ended }));
        }
        parked.into_iter().for_each(|calls| self.record(Kind::Parked(calls)));
    }

    pub(crate) fn journaled_bytes(&self) -> u64 {
        self.disk.written
    }

    /// `written_before` is [`Self::journaled_bytes`] as it was before the archive was asked.
    pub(crate) fn note_usage(&mut self, usage: Usage, written_before: u64) {
        self.disk.note(usage, written_before);
    }

    /// Whether new work should wait a moment for the archive to take what has piled up.
    pub(crate) fn is_congested(&self) -> bool {
        self.state.index.memory.durable_calls > self.settings.job_memory / 4
    }

    /// The numbers of the parked calls whose turn is near, or whose time is up.
    pub(crate) fn arrivals(&mut self) -> Vec<u64> {
        if self.state.index.parked.len() == 0 || self.replies_fill_memory() {
            return Vec::new();
        }
        let mut room = (self.room(Floor::Deliveries) / 4).min(ROUND_BYTES).min(self.disk.slack()) as i64;
        let most = if self.is_congested() { 0 } else { room as usize / CALL_OVERHEAD as usize + 1 };
        let expired = self.expired_parked_calls(most);
        // The back end that has least in memory goes first, so that none waits for the others' rounds.
        let mut lines: Vec<_> = self.state.index.call_lines().map(|(_, line)| line).collect();
        lines.sort_by_key(|line| line.parkable_bytes);
        let mut wanted = BTreeSet::new();
        for call in lines.into_iter().flat_map(|line| self.near_the_front(line)).chain(expired) {
            if room <= 0 {
                break;
            }
            if wanted.insert(call.number) {
                room -= (CALL_OVERHEAD + u64::from(call.bytes)) as i64;
            }
        }
        wanted.into_iter().collect()
    }

    /// Takes in what the archive has of `wanted`, and gives the numbers of the calls that are in memory by that.
    pub(crate) fn unpark(&mut self, wanted: Vec<u64>, stored: Vec<Stored<JobImage>>) -> Vec<u64> {
        let mut stored: BTreeMap<_, _> = stored.into_iter().map(|stored| (stored.number, stored.job)).collect();
        let (mut arrived, mut lost) = (Vec::new(), Vec::new());
        for number in wanted {
            let Some((lane, call)) = self.state.index.parked.get(number) else { continue };
            match stored.remove(&number) {
                Some(Ok(image)) => {
                    self.record(Kind::Job(image));
                    // Its turn may have come since its image was stored.
                    if !call.awaits_turn && self.state.jobs[&number].group(0).awaits_turn() {
                        self.record(Kind::Turn(Turn { job: number, index: 0, at: call.due_at }));
                    }
                    arrived.push(number);
                }
                Some(Err(unreadable)) if !unreadable.is_lost => {
                    let later_by = (self.now.at + UNREADABLE_PAUSE).saturating_sub(call.due_at);
                    for calls in parked::records([(lane, ParkedCall { later_by, ..call })]) {
                        self.record(Kind::Parked(calls));
                    }
                }
                _ => lost.push(number),
            }
        }
        if !lost.is_empty() {
            tracing::error!(count = lost.len(), "pending calls were lost to damage on the journal's disk");
            self.record(Kind::Released(JobNumbers { numbers: lost }));
        }
        arrived
    }
}
