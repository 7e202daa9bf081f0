//! The quotas that a route has of its own, within those of its back end.

use tidegate_proto::internal::calls::v1::RouteLimits;
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use super::quotas::Limit;
use crate::state::pending::Amount;

impl Scheduler {
    pub(super) fn check_route(
        &self,
        route: u64,
        limits: &RouteLimits,
        kinds: &[Limit],
        more: Amount,
    ) -> Result<(), Refusal> {
        let mut quotas = self.route_quotas(route, limits).filter(|(kind, ..)| kinds.contains(kind));
        let Some((kind, _, limit)) = quotas.find(|(kind, used, limit)| used + kind.of(more) > *limit) else {
            return Ok(());
        };
        let message = format!("route {} is at its quota of {}; {}", limits.name, kind.describe(limit), advice(kind));
        Err(if kind == Limit::StoredSize { Reason::StorageFull } else { Reason::BacklogFull }.refusal(message))
    }

    /// Each that is set, with what is used of it and its size.
    pub(crate) fn route_quotas(&self, route: u64, limits: &RouteLimits) -> impl Iterator<Item = (Limit, u64, u64)> {
        let (limits, load) = (limits.limits.unwrap_or_default(), self.state.index.routes.get(&route));
        let (pending, parked) = load.map_or((Amount::default(), 0), |load| (load.pending, load.parked_bytes));
        let stored = self.disk.totals().and_then(|totals| totals.route_bytes.get(&route)).copied().unwrap_or(0);
        let quotas = [
            (Limit::Pending, pending.calls, limits.max_pending.into()),
            (Limit::PendingSize, pending.bytes, limits.max_pending_bytes),
            (Limit::StoredSize, stored + pending.bytes - parked, limits.max_stored_bytes),
        ];
        quotas.into_iter().filter(|(_, _, limit)| *limit > 0)
    }
}

pub(crate) fn advice(kind: Limit) -> String {
    let (remedy, action) = match kind {
        Limit::StoredSize => ("wait for retention to end", "delete"),
        _ => ("wait for its backlog to drain", "cancel"),
    };
    format!("{remedy}, raise the route's durable.max_{}, or use `tidegate call {action} --method GLOB`", kind.name())
}
