//! What is stored of a call once its route and back end are settled.

use bytes::Bytes;
use gateway_proxy::routing::{Forward, Routed, order_key};
use gateway_proxy::upstream::Backend;
use gateway_spec::RouteConfig;
use http::HeaderMap;
use tidegate_proto::internal::calls::v1::{CallContext, Destination};
use tidegate_proto::tasks::v1::Call;
use tidegate_rpc::version;
use tonic::Status;

use super::credentials::{self, Rules};
use super::{message, stored};
use crate::intake::to_proto;

pub(super) struct Storable {
    /// It has no body yet.
    pub(super) call: Call,
    pub(super) destination: Destination,
    /// Tells apart callers who have no name, or the same name and other claims.
    pub(super) credentials_hash: Bytes,
}

impl Storable {
    /// Parts the `headers` of a call to `path` into what its deliveries need. The route's `set_metadata` is left to them.
    pub(super) fn of(routed: &Routed, path: &str, mut headers: HeaderMap) -> Result<Self, Status> {
        let Forward { route, choice, version, ref caller, .. } = routed.forward;
        if choice.streams.is_some_and(|(requests, replies)| requests || replies) {
            return Err(message::not_unary(&format!("{path} is a streaming method")));
        }
        let (backend, config) = (choice.backend.name(), choice.backend.config());
        let (durable, order_key) = (&*route.durable.over(&config.durable), order_key(&headers, route)?);
        let rules = Rules {
            route,
            backend: &config,
            durable,
            providers: &routed.settings.providers,
            verified: caller.is_some(),
        };
        let credentials = rules.take(&mut headers).map_err(|names| credentials::refusal(&names, backend))?;
        for name in route.remove_metadata.iter().chain(route.set_metadata.keys()) {
            headers.remove(name.header());
        }
        version::announce(&mut headers, version);

        let context = CallContext {
            named_by_route: route.names_backends(),
            version: version.unwrap_or(choice.versions.min()),
            described: choice.streams.is_some(),
            credentials: credentials.stored,
            dropped_credentials: credentials.dropped,
            flag_addresses: if config.is_flag { config.address_hashes().collect() } else { Vec::new() },
            ..routed.matched.context(route, |name| rules.is_credential(name))
        };
        let destination = Destination {
            context: Some(context),
            others_are_verified: routed.others_are_verified,
            order_key,
            ..destination(&choice.backend, route)
        };
        Ok(Self { call: stored::call(path, headers), destination, credentials_hash: credentials.hash })
    }
}

/// What depends only on the back end and the route.
pub(super) fn destination(backend: &Backend, route: &RouteConfig) -> Destination {
    let durable = &backend.config().durable;
    Destination {
        backend: backend.name().to_owned(),
        hidden_metadata: route.remove_response_metadata.iter().map(|name| name.header().to_string()).collect(),
        attempt_timeout: Some(to_proto(route.attempt_timeout(durable))),
        expiry: Some(to_proto(durable.expiry.get())),
        limits: Some(durable.limits()),
        route: route.id,
        route_limits: route.durable_limits(),
        ..Destination::default()
    }
}
