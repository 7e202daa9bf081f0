//! The calls of a back end that came by one route to one method. A pause or a route's limit stops whole lanes, and so
//! costs nothing for each call that it holds back.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use tidegate_proto::internal::scheduler::v1::{CallQueue, ParkedCall};

use super::TaskId;
use super::pending::Seconds;

pub(crate) const QUEUES: [CallQueue; 4] =
    [CallQueue::Unspecified, CallQueue::Refused, CallQueue::Retried, CallQueue::Stalled];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneKey {
    pub(crate) backend: String,
    pub(crate) route: u64,
    pub(crate) method: String,
}

/// A call's place in a queue. Each group's calls stand together, so that groups can take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    pub(crate) group: u64,
    /// That of its job.
    pub(crate) priority: Reverse<i32>,
    /// When it became ready, so that a retry goes behind the calls that already wait.
    pub(crate) since: u64,
    pub(crate) job: u64,
    pub(crate) index: u32,
}

impl Place {
    pub(crate) fn of_parked(call: &ParkedCall) -> Self {
        let since = call.due_at + call.later_by;
        Self { group: call.group, priority: Reverse(0), since, job: call.number, index: 0 }
    }

    /// Before every call of `group`.
    pub(crate) fn before(group: u64) -> Self {
        Self { group, priority: Reverse(i32::MAX), since: 0, job: 0, index: 0 }
    }

    pub(crate) fn task(self) -> TaskId {
        (self.job, self.index)
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Lane {
    /// The calls in memory that are ready, by `CallQueue`. A stalled one is in that queue during its backoff too.
    pub(crate) ready: [BTreeSet<Place>; QUEUES.len()],
    pub(crate) parked: [BTreeSet<Place>; QUEUES.len()],
    /// The calls in memory that no executor has, by when their expiry starts to count.
    pub(crate) expiring: BTreeSet<(u64, TaskId)>,
    /// Only how many parked calls have each such time.
    pub(crate) parked_expiring: Seconds,
    /// When each call that has not ended is due.
    pub(crate) due: Seconds,
    /// The order keys of the calls that executors have.
    pub(crate) delivering: BTreeSet<(u64, TaskId)>,
    pub(crate) unfinished: u32,
}
