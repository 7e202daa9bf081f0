//! What gateways say about back ends and routes: their limits, and the schemas.

use std::collections::BTreeMap;

use prost::Message;
use tidegate_proto::internal::calls::v1::{BackendLimits, Destination, RouteLimits, SavedSchema};
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{BackendSettings, Counters, RouteSettings};

use super::Scheduler;

/// Past either limit the oldest is forgotten: mostly that of an address, or a release, that is long gone. Revisions
/// have as much again.
const MAX_SCHEMAS: usize = 16_384;
const MAX_SCHEMA_BYTES: usize = 32 << 20;

impl Scheduler {
    /// Changes the limits of the back ends that have had calls. Any other's come with its first call.
    pub(crate) fn set_limits(&mut self, limits: BTreeMap<String, BackendLimits>) {
        if self.state.counters.backends != limits.len() as u32 {
            self.record(Kind::Counters(Counters { backends: limits.len() as u32, ..self.state.counters }));
        }
        for (backend, limits) in limits {
            if self.state.backends.contains_key(&backend) || self.state.line(&backend).is_some() {
                self.record_limits(&backend, limits);
            }
        }
    }

    /// Replaces the limits of all routes.
    pub(crate) fn set_route_limits(&mut self, routes: BTreeMap<u64, RouteLimits>) {
        let gone: Vec<_> = self.state.routes.keys().copied().filter(|route| !routes.contains_key(route)).collect();
        gone.into_iter().for_each(|route| self.record_route(route, None));
        routes.into_iter().for_each(|(route, limits)| self.record_route(route, Some(limits)));
    }

    fn record_route(&mut self, route: u64, limits: Option<RouteLimits>) {
        if self.state.routes.get(&route) != limits.as_ref() {
            self.record(Kind::Route(RouteSettings { route, limits }));
        }
    }

    /// Takes the limits out of a call's destination, and makes them those of all calls to that back end and route.
    pub(super) fn adopt_limits(&mut self, destination: &mut Destination) {
        destination.others_are_verified = false;
        self.record_limits(&destination.backend, destination.limits.take().unwrap_or_default());
        self.record_route(destination.route, destination.route_limits.take());
        if let Some(of_notice) = destination.notice.as_mut().and_then(|notice| notice.destination.as_mut()) {
            self.adopt_limits(of_notice);
        }
    }

    fn record_limits(&mut self, backend: &str, limits: BackendLimits) {
        if self.state.limits(backend) != limits {
            let limits = Some(limits).filter(|limits| *limits != BackendLimits::default());
            self.record(Kind::Backend(BackendSettings { name: backend.to_owned(), limits }));
        }
    }

    /// Gateways save a revision again while they use it, which keeps it among the newest.
    pub(crate) fn save_schema(&mut self, schema: SavedSchema) {
        let is_revision = schema.is_revision();
        if !is_revision && self.state.schema(&schema.source) == Some(&schema) {
            return;
        }
        self.record(Kind::Schema(schema));
        let (newest_first, mut bytes) = (self.state.schemas.iter().rev(), 0);
        let excess = newest_first.filter(|it| it.is_revision() == is_revision).enumerate().filter(|(newer, it)| {
            bytes += it.encoded_len();
            *newer >= MAX_SCHEMAS || bytes > MAX_SCHEMA_BYTES
        });
        for source in Vec::from_iter(excess.map(|(_, it)| it.source.clone())) {
            self.record(Kind::SchemaForgotten(source));
        }
    }
}
