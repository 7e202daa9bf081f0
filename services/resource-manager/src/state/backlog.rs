//! Parked calls: those of a backlog whose images are in the archive until their turn is near.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_proto::internal::scheduler::v1::{CallQueue, ParkedCall};

/// The memory that one takes.
pub(crate) const PARKED_BYTES: u64 = 100;
pub(crate) const QUEUES: [CallQueue; 4] =
    [CallQueue::Unspecified, CallQueue::Refused, CallQueue::Retried, CallQueue::Stalled];

/// A call's place in its queue: a time, then its number.
pub(crate) type Turn = (u64, u64);

pub(crate) fn turn_of(call: &ParkedCall) -> Turn {
    (call.due_at + call.later_by, call.number)
}

/// The parked calls of one back end.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Backlog {
    calls: BTreeMap<u64, Entry>,
    queues: [BTreeSet<Turn>; QUEUES.len()],
    /// By when their expiry starts to count, for those whose place in the first queue does not say.
    expiring: BTreeSet<(u64, u64)>,
    pub(crate) bytes: u64,
}

/// A [`ParkedCall`] without its number, since there are millions.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Entry {
    due_at: u64,
    later_by: u64,
    bytes: u32,
    queue: u8,
    anonymous: bool,
}

impl Entry {
    fn call(self, number: u64) -> ParkedCall {
        let Self { due_at, later_by, bytes, queue, anonymous } = self;
        ParkedCall { number, due_at, later_by, bytes, queue: queue.into(), anonymous }
    }
}

impl Backlog {
    pub(crate) fn len(&self) -> usize {
        self.calls.len()
    }

    pub(crate) fn get(&self, number: u64) -> Option<ParkedCall> {
        self.calls.get(&number).map(|entry| entry.call(number))
    }

    pub(crate) fn starting_at(&self, first: u64) -> impl Iterator<Item = ParkedCall> {
        self.calls.range(first..).map(|(number, entry)| entry.call(*number))
    }

    pub(crate) fn in_turn(&self, queue: CallQueue) -> impl Iterator<Item = ParkedCall> {
        self.queues[queue as usize].iter().filter_map(|(_, number)| self.get(*number))
    }

    /// The calls for whose `due_at` `is_over` holds. It must hold for every earlier time too.
    pub(crate) fn expired(&self, is_over: impl Fn(u64) -> bool + Copy) -> impl Iterator<Item = ParkedCall> {
        let sets = [&self.queues[CallQueue::Unspecified as usize], &self.expiring];
        let over = sets.into_iter().flat_map(move |set| set.iter().take_while(move |(at, _)| is_over(*at)));
        over.filter_map(|(_, number)| self.get(*number))
    }

    /// It must not be here yet.
    pub(super) fn insert(&mut self, call: ParkedCall) {
        let (ParkedCall { number, due_at, later_by, bytes, anonymous, .. }, queue) = (call, call.queue());
        self.calls.insert(number, Entry { due_at, later_by, bytes, queue: queue as u8, anonymous });
        self.queues[queue as usize].insert(turn_of(&call));
        if (queue, later_by) != (CallQueue::Unspecified, 0) {
            self.expiring.insert((due_at, number));
        }
        self.bytes += u64::from(bytes);
    }

    pub(super) fn remove(&mut self, number: u64) -> Option<ParkedCall> {
        let call = self.calls.remove(&number)?.call(number);
        self.queues[call.queue() as usize].remove(&turn_of(&call));
        self.expiring.remove(&(call.due_at, number));
        self.bytes -= u64::from(call.bytes);
        Some(call)
    }
}
