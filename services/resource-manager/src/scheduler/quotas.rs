//! The limits at which new work is refused, so that no back end, caller or kind of work can take what others need.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use tidegate_proto::internal::archive::v1::CallBytes;
use tidegate_proto::internal::calls::v1::{BackendLimits, Destination};
use tidegate_proto::resource_manager::v1::Quota;
use tidegate_proto::tasks::v1::JobKind;
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use super::disk::Floor;
use crate::state::job::{Job, call_bytes, call_of, footprint};
use crate::state::line::Line;
use crate::state::parked::PARKED_BYTES;
use crate::state::pending::Amount;
use crate::submission::Submission;
use crate::time::millis;

/// The part of the journal's disk that calls may take.
const CALLS_PERCENT: u64 = 70;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Limit {
    Pending,
    PendingSize,
    StoredSize,
    Memory,
}

/// Each back end is sure of an equal part of half of a pool, and all share the other half.
struct Shares {
    guarantee: u64,
    shared: u64,
    /// What all together have beyond their guarantees.
    excess: u64,
}

impl Shares {
    fn of(pool: u64, backends: usize, used: impl Iterator<Item = u64>) -> Self {
        let guarantee = pool / 2 / backends.max(1) as u64;
        Self { guarantee, shared: pool / 2, excess: used.map(|used| used.saturating_sub(guarantee)).sum() }
    }

    /// For a back end that counted for `used`.
    fn limit(&self, used: u64) -> u64 {
        self.guarantee + self.shared.saturating_sub(self.excess.saturating_sub(used.saturating_sub(self.guarantee)))
    }
}

struct Pools {
    disk: Shares,
    memory: Shares,
}

/// Where one back end stands.
struct Standing<'a> {
    line: Option<&'a Line>,
    stored: CallBytes,
    limits: BackendLimits,
}

impl Limit {
    pub(crate) const ALL: [Self; 4] = [Self::Pending, Self::PendingSize, Self::StoredSize, Self::Memory];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::PendingSize => "pending_size",
            Self::StoredSize => "stored_size",
            Self::Memory => "memory",
        }
    }

    /// Such as "10 pending calls".
    pub(crate) fn describe(self, amount: u64) -> String {
        match self {
            Self::Pending => format!("{amount} pending calls"),
            Self::PendingSize => format!("{} of pending calls", ByteSize(amount)),
            Self::StoredSize => format!("{} of stored calls", ByteSize(amount)),
            Self::Memory => format!("{} of memory for pending calls", ByteSize(amount)),
        }
    }

    pub(crate) fn advice(self, backend: &str) -> String {
        let raise = match self {
            Self::Pending => "its durable.max_pending",
            Self::PendingSize => "its durable.max_pending_size",
            Self::Memory => "the resource manager's --job-memory",
            Self::StoredSize => {
                return format!(
                    "give it a larger durable.max_stored_size, or forget its ended calls with `tidegate call delete \
                     --backend {backend}`, after which repeats of their keys run again"
                );
            }
        };
        format!(
            "wait for its backlog to drain, raise {raise}, or end all of the backlog with `tidegate call cancel --backend \
             {backend}` (`tidegate job cancel` for calls inside jobs)"
        )
    }

    fn refusal(self, backend: &str, predicate: &str, limit: u64) -> Refusal {
        let message = format!("back end {backend:?} {predicate} of {}; {}", self.describe(limit), self.advice(backend));
        let reason = if self == Self::StoredSize { Reason::StorageFull } else { Reason::BacklogFull };
        reason.refusal(message)
    }

    pub(super) fn of(self, amount: Amount) -> u64 {
        match self {
            Self::Pending => amount.calls,
            Self::PendingSize | Self::StoredSize => amount.bytes,
            Self::Memory => amount.calls * PARKED_BYTES,
        }
    }
}

impl Standing<'_> {
    fn pending(&self) -> Amount {
        self.line.map(|line| line.pending.all).unwrap_or_default()
    }

    /// Pending calls that the archive does not have yet.
    fn unstored_bytes(&self) -> u64 {
        self.line.map_or(0, |line| line.pending.all.bytes - line.parked_bytes)
    }

    fn used(&self, limit: Limit) -> u64 {
        match limit {
            Limit::StoredSize => self.stored.anonymous + self.stored.verified + self.unstored_bytes(),
            _ => limit.of(self.pending()),
        }
    }

    fn used_anonymously(&self, limit: Limit) -> u64 {
        let pending = self.line.map(|line| line.pending.anonymous).unwrap_or_default();
        match limit {
            Limit::StoredSize => self.stored.anonymous + pending.bytes.min(self.unstored_bytes()),
            _ => limit.of(pending),
        }
    }

    fn has_verified_calls(&self) -> bool {
        self.stored.verified > 0 || self.line.is_some_and(|line| line.pending.anonymous != line.pending.all)
    }

    fn allowed(&self, limit: Limit, pools: &Pools) -> Option<u64> {
        let set = |limit: u64| (limit > 0).then_some(limit);
        match limit {
            Limit::Pending => set(self.limits.max_pending.into()),
            Limit::PendingSize => set(self.limits.max_pending_bytes),
            Limit::StoredSize => set(self.limits.max_stored_bytes)
                .or(Some(pools.disk.limit(self.stored.anonymous + self.stored.verified))),
            Limit::Memory => Some(pools.memory.limit(self.used(limit))),
        }
    }

    fn check(&self, backend: &str, kinds: &[Limit], addition: &Addition, pools: &Pools) -> Result<(), Refusal> {
        let delayed = self.line.map(|line| line.pending.delayed).unwrap_or_default() + addition.delayed;
        for &kind in kinds {
            let Some(limit) = self.allowed(kind, pools) else { continue };
            let (more, half) = (kind.of(addition.all), limit.div_ceil(2));
            let predicate = if self.used(kind) + more > limit {
                "is at its quota"
            } else if addition.delayed.calls > 0 && kind.of(delayed) > half {
                "has as many delayed calls as it may, which is half of its quota"
            } else if addition.is_anonymous_beside_verified && self.used_anonymously(kind) + more > half {
                "has as many anonymous calls as it may, which is half of its quota"
            } else {
                continue;
            };
            return Err(kind.refusal(backend, predicate, limit));
        }
        Ok(())
    }
}

/// What a submission adds to one back end.
#[derive(Default)]
struct Addition {
    all: Amount,
    delayed: Amount,
    is_anonymous_beside_verified: bool,
}

pub(crate) const DISK_ADVICE: &str = "free some space there, or forget ended work with `tidegate call delete --backend \
                                      NAME` and `tidegate job delete`, after which repeats of their keys run again";

impl Scheduler {
    pub(super) fn check_quotas(&self, submission: &Submission) -> Result<(), Refusal> {
        let Submission { header, specs, destinations, .. } = submission;
        let (is_call, bytes) = (header.kind() == JobKind::DurableCall, footprint(specs, destinations));
        self.check_room(is_call, bytes)?;

        let mut additions = BTreeMap::<_, (&Destination, Addition)>::new();
        let mut routes = BTreeMap::new();
        let calls = specs.iter().filter_map(|spec| Some((spec, call_of(spec)?)));
        for ((spec, call), destination) in calls.zip(destinations) {
            let (_, addition) = additions.entry(&destination.backend).or_insert((destination, Addition::default()));
            let one = Amount { calls: 1, bytes: call_bytes(call, destination) };
            addition.all += one;
            if let Some(limits) = &destination.route_limits {
                routes.entry(destination.route).or_insert((limits, Amount::default())).1 += one;
            }
            if millis(spec.delay).is_some() || submission.not_before.is_some_and(|wall| wall > self.now.wall) {
                addition.delayed += one;
            }
        }
        // A job's calls stay with the job, in memory and on disk.
        let kinds = if is_call { &Limit::ALL[..] } else { &[Limit::Pending, Limit::PendingSize] };
        let pools = self.pools();
        for (backend, (to, mut addition)) in additions {
            let standing = self.standing(backend, to.limits.unwrap_or_default());
            addition.is_anonymous_beside_verified =
                header.caller.is_empty() && (to.others_are_verified || standing.has_verified_calls());
            standing.check(backend, kinds, &addition, &pools)?;
        }
        routes.into_iter().try_for_each(|(route, (limits, more))| self.check_route(route, limits, kinds, more))
    }

    /// A retry makes calls pending again. What is stored does not grow by it.
    pub(super) fn check_backlogs_for_retry(&self, job: &Job) -> Result<(), Refusal> {
        let (pools, mut additions) = (self.pools(), BTreeMap::<_, Amount>::new());
        for group in job.groups.iter().filter(|group| group.call().is_some() && group.node.tally.failed > 0) {
            let (one, route) =
                (Amount { calls: 1, bytes: group.call_bytes }, group.lane.as_ref().map_or(0, |it| it.route));
            *additions.entry(group.backend()).or_default() += one;
            if let Some(limits) = self.state.routes.get(&route) {
                self.check_route(route, limits, &[Limit::Pending, Limit::PendingSize], one)?;
            }
        }
        for (backend, all) in additions {
            let standing = self.standing(backend, self.state.limits(backend));
            let addition = Addition { all, ..Addition::default() };
            standing.check(backend, &[Limit::Pending, Limit::PendingSize, Limit::Memory], &addition, &pools)?;
        }
        Ok(())
    }

    /// Whether there is memory and disk for a job or a durable call that is reckoned at `bytes`.
    pub(super) fn check_room(&self, is_call: bool, bytes: u64) -> Result<(), Refusal> {
        let (memory, limit) = (&self.state.index.memory, self.settings.job_memory);
        if is_call && memory.durable_calls > limit {
            let message = "calls are arriving faster than they can be moved to disk; try again, or raise the resource \
                           manager's --job-memory";
            return Err(Reason::JobMemoryFull.refusal(message));
        }
        if !is_call && memory.jobs + bytes > limit {
            let message = format!(
                "this job needs {bytes} bytes, and unfinished jobs already take {} of the limit of {limit}; \
                 wait for some to end, cancel them, or raise the resource manager's --job-memory",
                memory.jobs
            );
            return Err(Reason::JobMemoryFull.refusal(message));
        }
        // What calls are writing is reckoned generously, and must not shut jobs out.
        let (room, work) = if is_call {
            (self.room(Floor::Calls), "durable calls")
        } else {
            (self.disk.reported_room(Floor::Jobs).saturating_sub(2 * memory.jobs), "jobs")
        };
        if room < bytes {
            return Err(
                Reason::DiskFull.refusal(format!("the journal's disk is too full for new {work}; {DISK_ADVICE}"))
            );
        }
        Ok(())
    }

    /// The disk, and then each limit of each back end that has calls.
    pub(crate) fn quotas(&self) -> Vec<(Option<Limit>, Quota)> {
        let Some(totals) = self.disk.totals() else { return Vec::new() };
        let used = totals.job_bytes + self.stored_bytes().sum::<u64>();
        let limit = used.saturating_add(self.room(Floor::Calls));
        let (mut quotas, pools) =
            (vec![(None, Quota { name: "disk".into(), backend: String::new(), used, limit })], self.pools());
        let with_backlog = self.state.index.call_lines().map(|(backend, _)| backend);
        for backend in BTreeSet::from_iter(totals.call_bytes.keys().chain(with_backlog)) {
            let standing = self.standing(backend, self.state.limits(backend));
            for kind in Limit::ALL {
                let quota = |limit| Quota {
                    name: kind.name().into(),
                    backend: backend.clone(),
                    used: standing.used(kind),
                    limit,
                };
                quotas.extend(standing.allowed(kind, &pools).map(|limit| (Some(kind), quota(limit))));
            }
        }
        quotas
    }

    fn standing(&self, backend: &str, limits: BackendLimits) -> Standing<'_> {
        let stored = self.disk.totals().and_then(|totals| totals.call_bytes.get(backend));
        Standing { line: self.state.line(backend), stored: stored.copied().unwrap_or_default(), limits }
    }

    /// The bytes of each back end's calls in the archive.
    fn stored_bytes(&self) -> impl Iterator<Item = u64> {
        self.disk
            .totals()
            .into_iter()
            .flat_map(|totals| totals.call_bytes.values())
            .map(|it| it.anonymous + it.verified)
    }

    fn pools(&self) -> Pools {
        let lines = || self.state.index.call_lines();
        let backends = (self.state.counters.backends as usize).max(self.stored_bytes().count()).max(lines().count());
        // Other files may have taken so much of the disk that calls cannot have their part.
        let mut disk = self.stored_bytes().sum::<u64>().saturating_add(self.disk.room_after(Floor::Calls, 0));
        if self.disk.size() > 0 {
            disk = disk.min(self.disk.size() / 100 * CALLS_PERCENT);
        }
        let in_memory = lines().map(|(_, line)| Limit::Memory.of(line.pending.all));
        Pools {
            disk: Shares::of(disk, backends, self.stored_bytes()),
            memory: Shares::of(self.settings.job_memory / 2, backends, in_memory),
        }
    }
}
