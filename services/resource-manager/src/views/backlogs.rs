//! Counts the calls that are due by order key or by group, a part at a time so that deliveries go on.

use std::cmp::Reverse;
use std::collections::HashMap;

use itertools::Itertools;
use tidegate_proto::calls::v1::ListBacklogsRequest;

use super::View;
use crate::state::TaskId;

/// How many jobs and parked calls one part looks at.
const PART: usize = 20_000;

/// A call that is due and has not ended.
pub(crate) struct Due {
    /// The hash of its key or its group.
    name: u64,
    rank: Rank,
}

/// The smallest is the first of its backlog.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    is_behind_head: bool,
    due_at: u64,
    task: TaskId,
}

struct Backlog {
    calls: u32,
    oldest: u64,
    first: Rank,
}

#[derive(Default)]
pub(crate) struct Backlogs(HashMap<u64, Backlog>);

impl View<'_> {
    /// The calls of the jobs from the number `from`, and the number to go on from.
    pub(crate) fn due_calls(self, request: &ListBacklogsRequest, from: u64) -> (Vec<Due>, Option<u64>) {
        let (state, at) = (&self.0.state, self.0.now.at);
        let next_parked = state.index.parked.starting_at(from).nth(PART).map(|(_, call)| call.number);
        let next = next_parked.into_iter().chain(state.jobs.range(from..).nth(PART).map(|(number, _)| *number)).min();
        let is_in_part = |number: u64| next.is_none_or(|next| number < next);
        let mut calls = Vec::new();
        let mut add = |backend: &str, (group, key): (u64, u64), awaits_turn: bool, due_at: u64, task: TaskId| {
            let is_due = due_at <= at || (key != 0 && !awaits_turn);
            if is_due && (request.groups || key != 0) && (request.backend.is_empty() || request.backend == backend) {
                let name = if request.groups { group } else { key };
                calls.push(Due { name, rank: Rank { is_behind_head: awaits_turn && !request.groups, due_at, task } });
            }
        };
        for (lane, call) in state.index.parked.starting_at(from).take_while(|(_, call)| is_in_part(call.number)) {
            add(&lane.backend, (call.group, call.order_key), call.awaits_turn, call.due_at, (call.number, 0));
        }
        for (number, job) in state.jobs.range(from..).take_while(|(number, _)| is_in_part(**number)) {
            let pending = job.groups.iter().filter(|it| it.node.unmet == 0 && !job.task(it.tasks.start).has_ended());
            for call in pending.filter(|group| group.call().is_some()) {
                let (names, task) = ((call.fair_group, call.order_key), (*number, call.tasks.start));
                add(call.backend(), names, call.awaits_turn(), job.due_at(call), task);
            }
        }
        (calls, next)
    }
}

impl Backlogs {
    pub(crate) fn add(&mut self, calls: Vec<Due>) {
        for Due { name, rank } in calls {
            let backlog = self.0.entry(name).or_insert(Backlog { calls: 0, oldest: rank.due_at, first: rank });
            backlog.calls += 1;
            (backlog.oldest, backlog.first) = (rank.due_at.min(backlog.oldest), rank.min(backlog.first));
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// The count and the first call of the largest, or of the oldest.
    pub(crate) fn top(&self, limit: usize, oldest_first: bool) -> Vec<(u32, TaskId)> {
        let rank = |it: &&Backlog| (Reverse(if oldest_first { 0 } else { it.calls }), it.oldest, it.first.task);
        self.0.values().k_smallest_by_key(limit, rank).map(|backlog| (backlog.calls, backlog.first.task)).collect()
    }
}
