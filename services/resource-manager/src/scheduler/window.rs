//! Says which waiting calls belong in memory: those at the front of each queue, in the order of their turns.
//!
//! A parked call comes back within one window of the front, and one in memory is parked beyond two.

use std::collections::{BTreeSet, HashSet, VecDeque};

use itertools::Itertools;
use tidegate_proto::internal::scheduler::v1::{CallQueue, ParkedCall};

use super::Scheduler;
use super::rotation::{distance, fronts};
use crate::state::TaskId;
use crate::state::job::CALL_OVERHEAD;
use crate::state::lane::{Lane, LaneKey, Place, QUEUES};
use crate::state::line::Line;
use crate::time::SECOND;

const LARGEST_WINDOW: u64 = 4 << 20;
/// All back ends' windows together take this part of the memory for jobs.
const WINDOWS_IN_MEMORY: u64 = 64;
/// How long before its group's rate allows it a call comes back.
const LEAD: u64 = SECOND;
/// A lane with no more calls than this takes no share of its back end's window.
const FEW_CALLS: u32 = 8;
/// Bounds the time that goes into passing groups that must wait, and keys that have no other call.
const MOST_LOOKED_AT: usize = 10_000;

/// A waiting call, with the memory that all before it would take.
struct Upcoming {
    job: u64,
    parked: Option<ParkedCall>,
    bytes: u64,
    before: u64,
}

type Tasks<'a> = Box<dyn Iterator<Item = TaskId> + 'a>;

impl Scheduler {
    /// The parked calls whose turn is near, the nearest first.
    pub(super) fn near_the_front(&self, line: &Line) -> Vec<ParkedCall> {
        if line.parkable.len() > FEW_CALLS as usize && in_memory(line) > self.most_in_memory() * 3 / 4 {
            return Vec::new();
        }
        let (window, mut calls) = (self.window_of_a_lane(line), Vec::new());
        for tasks in self.queues_of(line, 1) {
            let mut parked = self.within(window, tasks).filter(|call| call.parked.is_some()).peekable();
            // Many at a time cost less than one after each delivery.
            if parked.peek().is_some_and(|first| first.before <= window / 2) {
                calls.extend(parked.filter_map(|call| call.parked));
            }
        }
        calls
    }

    /// The calls to park, the newest first.
    pub(super) fn beyond_windows(&self) -> Vec<u64> {
        let (window, mut kept) = (self.window(), HashSet::new());
        let (crowded, others): (Vec<_>, Vec<_>) =
            self.state.index.call_lines().map(|(_, line)| line).partition(|line| in_memory(line) > window);
        if crowded.is_empty() {
            return Vec::new();
        }
        // The next calls of a key may be for another back end than its head.
        for line in crowded.iter().chain(&others) {
            let of_a_lane = self.window_of_a_lane(line);
            let near = self.queues_of(line, 2).flat_map(|tasks| self.within(2 * of_a_lane, tasks));
            let mut bytes = 0;
            let all = near.chain(self.within(2 * window, self.delayed_in(line))).filter(|call| call.parked.is_none());
            for (count, call) in all.enumerate() {
                bytes += call.bytes;
                if count > 2 * FEW_CALLS as usize && bytes > self.most_in_memory() {
                    break;
                }
                kept.insert(call.job);
            }
        }
        let numbers = crowded.iter().flat_map(|line| line.parkable.iter().rev()).filter(|it| !kept.contains(it));
        numbers.copied().filter(|number| self.expires_like_a_parked_call(&self.state.jobs[number])).collect()
    }

    fn window(&self) -> u64 {
        let backends = self.state.index.call_lines().count().max(1) as u64;
        // A snapshot copies them, so a small disk bounds them too.
        ((self.settings.job_memory / WINDOWS_IN_MEMORY).min(self.disk.slack() / 4) / backends).clamp(1, LARGEST_WINDOW)
    }

    fn window_of_a_lane(&self, line: &Line) -> u64 {
        let lanes = line.lanes.values().filter(|lane| lane.unfinished > FEW_CALLS).count();
        (self.window() / lanes.max(1) as u64).max(1)
    }

    /// A window has at least one call, so a back end with many lanes and large calls needs this bound too.
    fn most_in_memory(&self) -> u64 {
        self.settings.job_memory / 8
    }

    /// The calls that fit in `window`.
    fn within(&self, window: u64, tasks: Tasks<'_>) -> impl Iterator<Item = Upcoming> {
        let mut before = 0;
        tasks.map_while(move |(job, index)| {
            let parked = self.state.parked(job);
            let bytes = parked.map_or_else(|| self.state.jobs[&job].group(index).call_bytes, |call| call.bytes.into());
            let call = Upcoming { job, parked, bytes: CALL_OVERHEAD + bytes, before };
            before += call.bytes;
            (call.before < window).then_some(call)
        })
    }

    /// The calls of each queue in the order of their turns, for a walk of so many `windows`.
    fn queues_of<'a>(&'a self, line: &'a Line, windows: usize) -> impl Iterator<Item = Tasks<'a>> {
        line.lanes.iter().cartesian_product(QUEUES).flat_map(move |((key, lane), queue)| {
            let (gate, at) = (self.gate(key), self.now.at);
            let (rate, concurrency) = gate.limits.map_or((0.0, 0), |it| (it.group_rate, it.group_concurrency));
            // More than it can send soon would only be parked again.
            let depth = if rate > 0.0 { windows * (2.0 * rate).ceil() as usize } else { usize::MAX };
            let soon = self.in_turn(key, lane, queue, depth, move |group| !gate.is_group_resting(group, at + LEAD));
            let soon: Tasks = match queue {
                CallQueue::Unspecified => Box::new(soon.chain(self.next_in_their_keys(lane))),
                _ => Box::new(soon),
            };
            // Groups at their limits may fill that window, and must not keep the others out.
            let now = (rate > 0.0 || concurrency > 0).then(|| -> Tasks {
                Box::new(self.in_turn(key, lane, queue, 1, move |group| gate.obstacle_of(group, at).is_none()))
            });
            [Some(soon), now].into_iter().flatten()
        })
    }

    /// Up to `depth` calls of each group that `is_wanted`, parked or not.
    fn in_turn<'a>(
        &self,
        key: &LaneKey,
        lane: &'a Lane,
        queue: CallQueue,
        depth: usize,
        is_wanted: impl Fn(u64) -> bool + 'a,
    ) -> impl Iterator<Item = TaskId> + 'a {
        let cursor = self.paces.get(&key.backend).map_or(0, |pace| pace.rotation.cursor(key, queue));
        let (ready, parked) = (&lane.ready[queue as usize], &lane.parked[queue as usize]);
        let is_nearer = move |a: &Place, b: &Place| distance(cursor, a.group) <= distance(cursor, b.group);
        let groups = fronts(ready, cursor).merge_by(fronts(parked, cursor), is_nearer).map(|first| first.group).dedup();
        round_robin(groups.take(MOST_LOOKED_AT).filter(move |group| is_wanted(*group)).map(move |group| {
            let calls = |queue: &'a BTreeSet<Place>| {
                queue.range(Place::before(group)..).take_while(move |place| place.group == group)
            };
            calls(ready).merge(calls(parked)).take(depth).map(|place| place.task())
        }))
    }

    /// The calls that follow a lane's heads. They come after its ready calls, as they will when their turn comes.
    fn next_in_their_keys<'a>(&'a self, lane: &'a Lane) -> impl Iterator<Item = TaskId> {
        let key_of = |place: &Place| match self.state.parked(place.job) {
            Some(call) => call.order_key,
            None => self.state.jobs[&place.job].group(place.index).order_key,
        };
        let waiting = lane.ready[0].iter().chain(&lane.parked[0]).take(MOST_LOOKED_AT).map(key_of);
        let keys = lane.delivering.iter().map(|(key, _)| *key).chain(waiting).filter(|key| *key != 0);
        round_robin(keys.map(|key| {
            let followers = self.state.index.order_keys.members(key).skip(1);
            followers.take_while(|call| call.joins_at <= self.now.at).map(|call| call.task())
        }))
    }

    /// The calls in memory that wait for a time, the soonest first. One that is parked comes back when that has come.
    fn delayed_in(&self, line: &Line) -> Tasks<'_> {
        let ready_at = |number: &u64| {
            let job = &self.state.jobs[number];
            (job.due_at(job.group(0)).max(job.task(0).ready_at), *number)
        };
        let delayed = line.parkable.iter().map(ready_at).filter(|(at, _)| *at > self.now.at);
        Box::new(delayed.sorted_unstable().map(|(_, number)| (number, 0)))
    }
}

fn in_memory(line: &Line) -> u64 {
    line.parkable_bytes + CALL_OVERHEAD * line.parkable.len() as u64
}

/// The first item of each of `lists`, then the second of each, and so on.
fn round_robin<I: Iterator>(lists: impl Iterator<Item = I>) -> impl Iterator<Item = I::Item> {
    let (mut lists, mut begun) = (lists.fuse(), VecDeque::new());
    std::iter::from_fn(move || {
        loop {
            let mut list = lists.next().or_else(|| begun.pop_front())?;
            if let Some(item) = list.next() {
                begun.push_back(list);
                return Some(item);
            }
        }
    })
}
