//! The decisions of the active manager, with no I/O and no clock.
//!
//! A driver calls [`Scheduler::advance`] with the time, then any methods for requests and executors' reports, then
//! [`Scheduler::decide`]. Each decision is applied to the state at once and added to a [`Batch`]. The driver takes the
//! batch with [`Scheduler::seal`], and lets nothing that follows from it out until the journal has it.

mod admit;
mod assignment;
mod backends;
mod backoff;
mod budget;
mod bulk;
pub(crate) mod capacity;
mod control;
mod deletion;
mod deliver;
pub(crate) mod disk;
mod doubt;
mod executors;
mod expiry;
mod fair_share;
mod followers;
pub(crate) mod gates;
mod large_results;
mod liveness;
mod locate;
mod notices;
mod open_holds;
mod order;
mod outputs;
mod pace;
pub(crate) mod paging;
mod pauses;
mod place;
pub(crate) mod quotas;
mod redelivery;
mod refusals;
mod repeats;
mod rotation;
pub(crate) mod route_quotas;
mod schedules;
mod session;
mod settle;
mod snapshot;
mod spacing;
#[cfg(test)]
pub(crate) mod tests;
mod ticks;
mod window;

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use tidegate_proto::internal::assignments::v1::AttachResponse;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{Change, Entry, JobEvent, Manager};

use self::disk::Disk;
use self::fair_share::FairShare;
use self::gates::Rates;
use self::large_results::LargeResults;
use self::liveness::Liveness;
pub(crate) use self::locate::Located;
use self::open_holds::OpenHolds;
use self::outputs::Outputs;
use self::pace::Pace;
use self::refusals::Refusals;
pub(crate) use self::session::{Session, SessionId};
use self::snapshot::Snapshots;
pub(crate) use self::ticks::DEFAULT_CATCH_UP;
use self::ticks::Ticking;
use crate::state::State;
use crate::time::{Now, SECOND};

/// A longer gap between two readings of the clock means that this process was not running.
const PAUSE: u64 = SECOND;
const HEADER_BYTES: usize = 512;

/// The operator's choices, in milliseconds and bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) executor_timeout: u64,
    pub(crate) retention: u64,
    pub(crate) failed_retention: u64,
    pub(crate) job_memory: u64,
    pub(crate) snapshot_after: u64,
}

impl Settings {
    pub(crate) fn heartbeat_interval(&self) -> u64 {
        (self.executor_timeout / 4).clamp(1, SECOND)
    }
}

pub(crate) struct Scheduler {
    pub(crate) state: State,
    pub(crate) settings: Settings,
    pub(crate) epoch: u64,
    pub(crate) now: Now,
    /// The executors that are connected.
    pub(crate) sessions: BTreeMap<String, Session>,
    pub(crate) liveness: Liveness,
    pub(crate) outputs: Outputs,
    fair_share: FairShare,
    paces: BTreeMap<String, Pace>,
    rates: Rates,
    /// The number from which the search for parked calls that have expired goes on.
    swept_to: u64,
    snapshots: Snapshots,
    pub(crate) disk: Disk,
    pub(crate) refusals: Refusals,
    /// The jobs that are being written to the archive, and have not changed since.
    departing: BTreeSet<u64>,
    open_holds: OpenHolds,
    large_results: LargeResults,
    /// The jobs that have just ended, and that another job or a schedule must hear of.
    ends: Vec<followers::End>,
    pub(crate) ticking: Ticking,
    next_assignment: u64,
    random: fastrand::Rng,
    batch: Batch,
}

/// Decisions that go to the journal together, and what follows once they are there.
#[derive(Default)]
pub(crate) struct Batch {
    /// An encoded `Entry`.
    pub(crate) entry: Vec<u8>,
    pub(crate) has_changes: bool,
    /// Somebody waits for it. Otherwise it can share a later batch's sync.
    urgent: bool,
    pub(crate) orders: BTreeMap<SessionId, AttachResponse>,
    pub(crate) closed: Vec<SessionId>,
    /// The jobs that changed.
    pub(crate) touched: BTreeSet<u64>,
    pub(crate) begins_snapshot: bool,
    /// The journal before the snapshot's beginning is no longer needed.
    pub(crate) ends_snapshot: bool,
}

impl Batch {
    /// Encodes a change as one more part of the entry, since concatenated messages merge, and gives it back.
    fn write(&mut self, change: Kind) -> Kind {
        let mut part = Entry { changes: vec![Change { kind: Some(change) }], ..Default::default() };
        // With room for the header, a large job's entry is never moved.
        self.entry.reserve(part.encoded_len() + HEADER_BYTES);
        part.encode(&mut self.entry).expect("a vector grows");
        self.has_changes = true;
        part.changes.pop().and_then(|change| change.kind).expect("it was put there above")
    }
}

impl Scheduler {
    /// Takes over a state that was replayed from `journal_bytes` of records.
    pub(crate) fn new(state: State, journal_bytes: u64, settings: Settings, epoch: u64, now: Now, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let alive = state.executors.iter().filter(|(_, record)| record.lost_at == 0);
        let mut scheduler = Self {
            // Executors get a whole timeout to find the new manager.
            liveness: Liveness::new(alive.map(|(id, _)| id), now.at),
            disk: Disk::default(),
            refusals: Refusals::default(),
            departing: BTreeSet::new(),
            open_holds: OpenHolds::default(),
            large_results: LargeResults::default(),
            ends: Vec::new(),
            ticking: Ticking::default(),
            // At random, so that ids differ even from those of a journal that was wiped.
            next_assignment: random.u64(1..u64::MAX / 2),
            snapshots: Snapshots::after(journal_bytes),
            sessions: BTreeMap::new(),
            outputs: Outputs::default(),
            fair_share: FairShare::default(),
            paces: BTreeMap::new(),
            rates: Rates::default(),
            swept_to: 0,
            batch: Batch::default(),
            state,
            settings,
            epoch,
            now,
            random,
        };
        scheduler.advance(now);
        scheduler
    }

    pub(crate) fn advance(&mut self, now: Now) {
        let gap = now.at.saturating_sub(self.now.at);
        if gap > PAUSE {
            // Executors are not to blame for what we could not hear.
            self.liveness.excuse(gap);
        }
        self.now = Now { at: self.now.at + gap, ..now };
        self.state.advance(self.now.at);
    }

    /// Does all that time and the inputs so far call for.
    pub(crate) fn decide(&mut self) {
        self.watch_executors();
        self.take_large_results();
        self.expire_calls();
        self.pass_on_ends();
        self.give_turns();
        self.place_commands();
        self.deliver_calls();
    }

    /// Whether the batch should be sealed now, rather than at the next tick.
    pub(crate) fn is_urgent(&self) -> bool {
        self.batch.urgent || !self.batch.orders.is_empty() || self.snapshots.is_running()
    }

    /// `manager` is who holds the lease from now on.
    pub(crate) fn seal(&mut self, manager: Option<Manager>) -> Batch {
        self.pass_on_ends();
        self.continue_snapshot();
        let mut batch = std::mem::take(&mut self.batch);
        let header = Entry { manager, at: self.now.at, wall_time: self.now.wall, changes: Vec::new() };
        header.encode(&mut batch.entry).expect("a vector grows");
        batch
    }

    fn record(&mut self, change: Kind) {
        self.batch.urgent |= !matches!(
            change,
            Kind::Started(_) | Kind::Turn(_) | Kind::Released(_) | Kind::Parked(_) | Kind::Removed(_)
        );
        let touched = match &change {
            Kind::Assigned(attempt) => Some(attempt.job),
            Kind::Started(started) => Some(started.job),
            Kind::Settled(settled) => Some(settled.job),
            Kind::Turn(turn) => Some(turn.job),
            Kind::Cancelled(event) | Kind::Retried(event) => Some(event.job),
            Kind::TaskCancelled(event) | Kind::TaskRetried(event) => Some(event.job),
            Kind::AwaitedEnded(end) => Some(end.job),
            _ => None,
        };
        if let Some(job) = touched {
            self.batch.touched.insert(job);
            self.departing.remove(&job);
        }
        if matches!(change, Kind::Released(_) | Kind::Parked(_)) {
            self.snapshots.note_released(self.now.at);
        }
        let watched = self.watched_by_notices(&change);
        let change = self.batch.write(change);
        self.state.apply(change).expect("only an image from the journal can be unreadable");
        watched.into_iter().for_each(|call| self.notify_if_ended(call));
        touched.into_iter().for_each(|job| self.note_if_ended(job));
    }

    fn event(&self, job: u64) -> JobEvent {
        JobEvent { job, moment: Some(self.now.moment()) }
    }

    /// The next message to an executor, if it is connected.
    fn orders(&mut self, executor_id: &str) -> Option<&mut AttachResponse> {
        Some(self.batch.orders.entry(self.sessions.get(executor_id)?.id).or_default())
    }
}
