//! Gives the groups of one back end fair turns.
//!
//! Each queue of each lane goes round its groups, and offers the next that may have a delivery. Of those offers the
//! highest priority wins, then the group that was served longest ago, and then the call that has waited longest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tidegate_proto::internal::scheduler::v1::CallQueue;

use super::gates::Gate;
use crate::state::lane::{Lane, LaneKey, Place, QUEUES};
use crate::state::line::Line;

/// Past this all are forgotten, which gives a few of them a turn early.
const MAX_REMEMBERED: usize = 65_536;
/// How far to look for a parked group whose turn comes first.
const PARKED_GROUPS_LOOKED_AT: usize = 64;

#[derive(Default)]
pub(super) struct Rotation {
    /// The group that last had its turn in each queue.
    cursors: BTreeMap<Arc<LaneKey>, [u64; QUEUES.len()]>,
    /// The number of each group's last delivery.
    served: HashMap<u64, u64>,
    deliveries: u64,
}

/// The call that one queue would send next.
#[derive(Clone, Copy)]
pub(super) struct Offer<'a> {
    pub(super) lane: &'a Arc<LaneKey>,
    pub(super) queue: CallQueue,
    pub(super) place: Place,
    priority: i32,
    /// A group before it has only parked calls. That one keeps its turn until they are back.
    is_out_of_turn: bool,
}

impl Rotation {
    pub(super) fn cursor(&self, lane: &LaneKey, queue: CallQueue) -> u64 {
        self.cursors.get(lane).map_or(0, |cursors| cursors[queue as usize])
    }

    pub(super) fn offer<'a>(
        &self,
        (key, lane): (&'a Arc<LaneKey>, &Lane),
        queue: CallQueue,
        gate: Gate,
        at: u64,
    ) -> Option<Offer<'a>> {
        let (cursor, may_go) = (self.cursor(key, queue), |place: &Place| gate.obstacle_of(place.group, at).is_none());
        let place = fronts(&lane.ready[queue as usize], cursor).find(may_go)?;
        let comes_first = |parked: &Place| distance(cursor, parked.group) < distance(cursor, place.group);
        let parked = fronts(&lane.parked[queue as usize], cursor).take(PARKED_GROUPS_LOOKED_AT);
        let is_out_of_turn = parked.take_while(comes_first).any(|parked| may_go(&parked));
        Some(Offer { lane: key, queue, place, priority: gate.priority(), is_out_of_turn })
    }

    /// Takes the best of the offers from `line`.
    pub(super) fn choose<'a>(&mut self, line: &Line, offers: &[Offer<'a>]) -> Option<Offer<'a>> {
        let chosen = *offers.iter().min_by_key(|Offer { queue, place, priority, .. }| {
            let served = self.served.get(&place.group);
            (Reverse(*priority), *queue == CallQueue::Stalled, served, Place { group: 0, ..*place })
        })?;
        let group = chosen.place.group;
        // The group has had its turn in all of these, or it could stand in the way of others there for ever.
        let offered_it = offers.iter().filter(|it| it.place.group == group && it.priority == chosen.priority);
        for offer in offered_it.filter(|offer| !offer.is_out_of_turn) {
            self.cursors.entry(offer.lane.clone()).or_default()[offer.queue as usize] = group;
        }
        if self.cursors.len() > 2 * line.lanes.len() {
            self.cursors.retain(|lane, _| line.lanes.contains_key(lane));
        }
        if self.served.len() >= MAX_REMEMBERED {
            self.served.clear();
        }
        self.deliveries += 1;
        self.served.insert(group, self.deliveries);
        Some(chosen)
    }
}

/// How far round from `cursor` a group is. The cursor's own is the farthest.
pub(super) fn distance(cursor: u64, group: u64) -> u64 {
    group.wrapping_sub(cursor).wrapping_sub(1)
}

/// The first call of each group, once round from `cursor`.
pub(super) fn fronts(queue: &BTreeSet<Place>, cursor: u64) -> impl Iterator<Item = Place> {
    let after = |group: u64| queue.range(Place::before(group.wrapping_add(1))..).next().or(queue.first()).copied();
    let mut last = None::<u64>;
    std::iter::from_fn(move || {
        let next = after(last.unwrap_or(cursor))?;
        let is_farther = last.is_none_or(|last| distance(cursor, next.group) > distance(cursor, last));
        is_farther.then(|| last = Some(next.group)).map(|()| next)
    })
}
