//! Chooses which jobs go to the archive, and which parked calls come back from it.
//!
//! Every job goes once it has ended. Of the calls that wait in one queue of a back end, memory has those at the front:
//! a parked call comes back within one window of the front, and one in memory is parked beyond two.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_proto::internal::archive::v1::{Removal, Usage};
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{CallQueue, JobImage, JobNumbers, ParkedCall, ParkedCalls};

use super::Scheduler;
use super::disk::Floor;
use crate::archive::codec::Departure;
use crate::archive::stored::Stored;
use crate::name::listed_name;
use crate::state::backlog::{QUEUES, Turn, turn_of};
use crate::state::job::CALL_OVERHEAD;
use crate::state::line::Line;
use crate::time::SECOND;

const LARGEST_WINDOW: u64 = 4 << 20;
/// All back ends' windows together take this part of the memory for jobs.
const WINDOWS_IN_MEMORY: u64 = 64;
/// Bounds the time for which one round keeps the scheduler from other work.
const ROUND_BYTES: u64 = 8 << 20;
const ROUND_REMOVALS: usize = 10_000;
/// How long before its turn a call comes back.
const LEAD: u64 = SECOND;
/// How long a call waits whose record another node may yet mend.
const UNREADABLE_PAUSE: u64 = 10 * SECOND;

/// One round's changes to the archive.
pub(crate) struct Departures {
    pub(crate) jobs: Vec<Departure>,
    pub(crate) removals: Vec<Removal>,
    /// There was more than fits in a round.
    pub(crate) is_full: bool,
}

/// A parked call, by its back end and its number.
pub(crate) type Wanted = (String, u64);

/// A waiting call, with the memory that all before it in its queue would take.
struct Place {
    turn: Turn,
    is_parked: bool,
    before: u64,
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
        let (mut ended, mut parked) = (Vec::new(), BTreeMap::<String, Vec<ParkedCall>>::new());
        for job in std::mem::take(&mut self.departing).iter().filter_map(|number| self.state.jobs.get(number)) {
            if job.has_ended() {
                ended.push(job.number());
            } else {
                parked.entry(job.group(0).backend().to_owned()).or_default().push(job.as_parked());
            }
        }
        // A job that was deleted while its old record was being removed has yet to be erased.
        let is_done = |removal: &&Removal| self.state.discarded.get(&removal.number) == Some(&removal.erase);
        let removed: Vec<_> = removals.iter().filter(is_done).map(|removal| removal.number).collect();
        if !removed.is_empty() {
            self.record(Kind::Removed(JobNumbers { numbers: removed }));
        }
        if !ended.is_empty() {
            self.record(Kind::Released(JobNumbers { numbers: ended }));
        }
        for (backend, calls) in parked {
            self.record(Kind::Parked(ParkedCalls { backend, calls }));
        }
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

    /// The parked calls whose turn is near, or whose time is up.
    pub(crate) fn arrivals(&self) -> Vec<Wanted> {
        let (window, mut wanted) = (self.window(), Vec::new());
        let mut room = (self.room(Floor::Deliveries) / 4).min(ROUND_BYTES).min(self.disk.slack()) as i64;
        // The back end that has least in memory goes first, so that none waits for the others' rounds.
        let mut lines: Vec<_> = self.state.index.call_lines().filter(|(_, line)| line.parked.len() > 0).collect();
        lines.sort_by_key(|(_, line)| line.pending.all.bytes - line.parked.bytes);
        for (backend, line) in lines {
            let near = QUEUES.into_iter().flat_map(|queue| self.near_the_front(line, queue, window));
            let is_over = |due_at| self.has_expired(backend, due_at, None);
            let expired = line.parked.expired(is_over).filter(|_| !self.is_congested());
            let mut numbers = BTreeSet::new();
            for call in near.chain(expired).take_while(|_| !self.replies_fill_memory()) {
                if room <= 0 {
                    break;
                }
                if numbers.insert(call.number) {
                    room -= (CALL_OVERHEAD + u64::from(call.bytes)) as i64;
                }
            }
            wanted.extend(numbers.into_iter().map(|number| (backend.clone(), number)));
        }
        wanted
    }

    /// Takes in what the archive has of `wanted`, and gives the numbers of the calls that are in memory by that.
    pub(crate) fn unpark(&mut self, wanted: Vec<Wanted>, stored: Vec<Stored<JobImage>>) -> Vec<u64> {
        let mut stored: BTreeMap<_, _> = stored.into_iter().map(|stored| (stored.number, stored.job)).collect();
        let (mut arrived, mut lost) = (Vec::new(), Vec::new());
        for (backend, number) in wanted {
            let Some(call) = self.state.parked(&backend, number) else { continue };
            match stored.remove(&number) {
                Some(Ok(image)) => {
                    self.record(Kind::Job(image));
                    arrived.push(number);
                }
                Some(Err(unreadable)) if !unreadable.is_lost => {
                    let later_by = (self.now.at + UNREADABLE_PAUSE).saturating_sub(call.due_at);
                    self.record(Kind::Parked(ParkedCalls { backend, calls: vec![ParkedCall { later_by, ..call }] }));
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

    fn window(&self) -> u64 {
        let backends = self.state.index.call_lines().count().max(1) as u64;
        // A snapshot copies them, so a small disk bounds them too.
        ((self.settings.job_memory / WINDOWS_IN_MEMORY).min(self.disk.slack() / 4) / backends).clamp(1, LARGEST_WINDOW)
    }

    fn near_the_front(&self, line: &Line, queue: CallQueue, window: u64) -> Vec<ParkedCall> {
        let is_near = |place: &Place| place.before < window && place.turn.0 <= self.now.at + LEAD;
        let mut near = places(line, queue).take_while(is_near).filter(|place| place.is_parked).peekable();
        // Many at a time cost less than one after each delivery.
        if near.peek().is_none_or(|first| first.before > window / 2) {
            return Vec::new();
        }
        near.filter_map(|place| line.parked.get(place.turn.1)).collect()
    }

    /// The calls to park, the farthest from the front first.
    fn beyond_windows(&self) -> Vec<u64> {
        let (window, mut numbers) = (self.window(), Vec::new());
        for (backend, line) in self.state.index.call_lines() {
            for queue in QUEUES {
                let Some(edge) = places(line, queue).find(|place| place.before >= 2 * window) else { continue };
                let beyond = line.parkable[queue as usize].range(edge.turn..).rev().map(|((_, number), _)| *number);
                let beyond = beyond.take((ROUND_BYTES / CALL_OVERHEAD) as usize + 1);
                numbers
                    .extend(beyond.filter(|number| self.expires_like_a_parked_call(backend, &self.state.jobs[number])));
            }
        }
        numbers
    }
}

/// The calls of a queue in their order, parked or not.
fn places(line: &Line, queue: CallQueue) -> impl Iterator<Item = Place> {
    let mut in_memory = line.parkable[queue as usize].iter().map(|(turn, bytes)| (*turn, *bytes)).peekable();
    let (mut parked, mut before) = (line.parked.in_turn(queue).map(|call| (turn_of(&call), call.bytes)).peekable(), 0);
    std::iter::from_fn(move || {
        let is_parked = parked.peek().is_some_and(|parked| in_memory.peek().is_none_or(|other| parked < other));
        let (turn, bytes) = if is_parked { parked.next() } else { in_memory.next() }?;
        let place = Place { turn, is_parked, before };
        before += CALL_OVERHEAD + u64::from(bytes);
        Some(place)
    })
}
