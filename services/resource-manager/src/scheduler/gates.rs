//! What holds back a lane, or a group within it: a pause, and the limits of its route.

use std::collections::HashMap;

use tidegate_proto::internal::calls::v1::RouteLimits;
use tidegate_proto::internal::scheduler::v1::PauseRecord;

use super::spacing::{Spacing, gap_of};
use crate::state::State;
use crate::state::lane::LaneKey;

/// Fewer than this are never worth sweeping.
const FEW_RATES: usize = 1024;

/// When each route and each of its groups may next have a delivery. A takeover starts them afresh.
#[derive(Default)]
pub(super) struct Rates {
    /// By route, and by group or else for all of the route.
    spacings: HashMap<(u64, Option<u64>), Spacing>,
    left_by_last_sweep: usize,
}

/// Why a call that is ready is not delivered.
pub(crate) enum Obstacle<'a> {
    Pause(&'a PauseRecord),
    RouteConcurrency(u32),
    RouteRate(f64),
    GroupConcurrency(u32),
    GroupRate(f64),
}

/// The way out of one lane.
#[derive(Clone, Copy)]
pub(crate) struct Gate<'a> {
    state: &'a State,
    rates: &'a Rates,
    lane: &'a LaneKey,
    pub(crate) limits: Option<&'a RouteLimits>,
}

impl Rates {
    pub(super) fn gate<'a>(&'a self, state: &'a State, lane: &'a LaneKey) -> Gate<'a> {
        Gate { state, rates: self, lane, limits: state.routes.get(&lane.route) }
    }

    pub(super) fn take(&mut self, state: &State, route: u64, group: u64, at: u64) {
        let Some(limits) = state.routes.get(&route) else { return };
        for (group, rate) in [(None, limits.limits.unwrap_or_default().rate), (Some(group), limits.group_rate)] {
            if rate > 0.0 {
                self.spacings.entry((route, group)).or_default().take(gap_of(rate), at);
            }
        }
        if self.spacings.len() > FEW_RATES.max(2 * self.left_by_last_sweep) {
            self.spacings.retain(|_, spacing| !spacing.is_spent(at));
            self.left_by_last_sweep = self.spacings.len();
        }
    }
}

impl<'a> Gate<'a> {
    pub(super) fn priority(self) -> i32 {
        self.limits.map_or(0, |limits| limits.priority)
    }

    /// What stops the whole lane.
    pub(crate) fn obstacle(self, at: u64) -> Option<Obstacle<'a>> {
        if let Some(pause) = self.state.pauses.holding(self.lane) {
            return Some(Obstacle::Pause(pause));
        }
        let limits = self.limits?.limits?;
        if limits.concurrency > 0 && self.state.index.routes.get(&self.lane.route)?.assigned >= limits.concurrency {
            return Some(Obstacle::RouteConcurrency(limits.concurrency));
        }
        self.is_resting(None, limits.rate, at).then_some(Obstacle::RouteRate(limits.rate))
    }

    pub(crate) fn obstacle_of(self, group: u64, at: u64) -> Option<Obstacle<'a>> {
        let RouteLimits { group_concurrency, group_rate, .. } = *self.limits?;
        let running = || self.state.index.routes.get(&self.lane.route)?.groups.get(&group).copied();
        if group_concurrency > 0 && running().is_some_and(|running| running >= group_concurrency) {
            return Some(Obstacle::GroupConcurrency(group_concurrency));
        }
        self.is_group_resting(group, at).then_some(Obstacle::GroupRate(group_rate))
    }

    pub(super) fn is_group_resting(self, group: u64, at: u64) -> bool {
        self.limits.is_some_and(|limits| self.is_resting(Some(group), limits.group_rate, at))
    }

    fn is_resting(self, group: Option<u64>, rate: f64, at: u64) -> bool {
        rate > 0.0 && self.rates.spacings.get(&(self.lane.route, group)).is_some_and(|it| !it.is_due(gap_of(rate), at))
    }
}
