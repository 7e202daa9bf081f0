//! What a call's route matched it on, which scopes its idempotency key and finds its route again later.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use gateway_spec::{Durability, RouteConfig};
use gateway_transport::metadata;
use http::uri::Authority;
use http::{HeaderName, HeaderValue, Request, Uri};
use sha2::{Digest, Sha256};
use tidegate_proto::internal::calls::v1::CallContext;
use tidegate_proto::tasks::v1::Header;
use tidegate_rpc::catalog;

use super::plan::matches;
use super::{Plan, Rule, Snapshot};

const SALT_BYTES: usize = 16;

pub struct Matched {
    authority: Option<Authority>,
    by_authority: bool,
    metadata: Vec<(HeaderName, HeaderValue)>,
}

impl Matched {
    /// It must see the request before the route's guard does, which removes API keys.
    pub(super) fn of<B>(route: &RouteConfig, request: &Request<B>) -> Self {
        let names = route.metadata.keys().map(|name| name.header());
        let entries =
            names.flat_map(|name| request.headers().get_all(name).iter().map(|value| (name.clone(), value.clone())));
        Self {
            authority: request.uri().authority().cloned(),
            by_authority: route.authority.is_some(),
            metadata: entries.collect(),
        }
    }

    /// A hash of the values that were matched, salted with `key`. Empty if there are none.
    pub fn hash_for_key(&self, key: &str) -> Bytes {
        let host = self
            .authority
            .as_ref()
            .filter(|_| self.by_authority)
            .map(|it| it.host().trim_end_matches('.').to_ascii_lowercase());
        if host.is_none() && self.metadata.is_empty() {
            return Bytes::new();
        }
        let host = host.iter().map(|host| (":authority", host.as_bytes()));
        let metadata = self.metadata.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
        hash(key.as_bytes(), host.chain(metadata)).into()
    }

    /// The part of a call's context by which [`rule_of_stored`] finds its route.
    pub fn context(&self, route: &RouteConfig, is_credential: impl Fn(&HeaderName) -> bool) -> CallContext {
        let storable = self.metadata.iter().filter(|(name, _)| !is_credential(name));
        CallContext {
            authority: self.authority.as_ref().map(ToString::to_string).unwrap_or_default(),
            matched_metadata: storable.map(|(name, value)| metadata::to_stored(name, value)).collect(),
            route_conditions: conditions(route, &fastrand::u128(..).to_le_bytes()).into(),
            ..CallContext::default()
        }
    }
}

/// What is done now with calls to `path`, which was checked when its call was stored.
pub fn plan_of_stored(snapshot: &Snapshot, path: &str) -> Arc<Plan> {
    snapshot.plan(path, catalog::service_of(path), path.rsplit('/').next().unwrap_or_default())
}

/// The rule that is in force now for a stored call with this `metadata`.
pub fn rule_of_stored<'a>(plan: &'a Plan, context: &CallContext, metadata: &[Header]) -> &'a Rule {
    let mut request = Request::new(());
    *request.uri_mut() = stored_uri(&context.authority, "/").unwrap_or_default();
    *request.headers_mut() = metadata::from_stored(metadata).unwrap_or_default();
    request.headers_mut().extend(metadata::from_stored(&context.matched_metadata).unwrap_or_default());
    // Conditions that matched before match still, though a credential that met one of them was not kept.
    plan.first_rule(|route| matches(route, &request) || has_same_conditions(route, context))
}

/// Whether `route` asks for the same authority and metadata as the one that accepted a call.
pub fn has_same_conditions(route: &RouteConfig, context: &CallContext) -> bool {
    conditions(route, context.route_conditions.get(..SALT_BYTES).unwrap_or_default()) == context.route_conditions
}

/// The address of a stored call.
pub fn stored_uri(authority: &str, path: &str) -> Result<Uri, http::Error> {
    let uri = Uri::builder().path_and_query(path);
    if authority.is_empty() { uri.build() } else { uri.scheme("http").authority(authority).build() }
}

/// `salt`, then a hash of the route's globs, any of which may spell out a secret. Empty if it has none.
fn conditions(route: &RouteConfig, salt: &[u8]) -> Vec<u8> {
    if route.authority.is_none() && route.metadata.is_empty() {
        return Vec::new();
    }
    let authority = route.authority.iter().map(|glob| (":authority", glob.as_str().as_bytes()));
    let metadata = route.metadata.iter().map(|(name, glob)| (name.header().as_str(), glob.as_str().as_bytes()));
    [salt, &hash(salt, authority.chain(metadata))].concat()
}

fn hash<'a>(salt: &[u8], entries: impl Iterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut hash = Sha256::new();
    let mut add = |part: &[u8]| {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    };
    add(salt);
    for (name, value) in entries {
        add(name.as_bytes());
        add(value);
    }
    hash.finalize().to_vec()
}

/// A warning for each route whose coming, going or change gives some calls' idempotency keys another space.
pub fn key_space_changes(old: &[Arc<RouteConfig>], new: &[Arc<RouteConfig>]) -> BTreeSet<String> {
    let (old, new) = (key_spaces(old), key_spaces(new));
    let warning = |(calls, _): &(String, _)| {
        format!(
            "the idempotency keys of calls to {calls} now have another space, because a route's `auth`, `authority` or \
             `metadata` has changed; a repeat of a call from before this reload may run again"
        )
    };
    old.symmetric_difference(&new).map(warning).collect()
}

/// The calls of each route that scopes keys, with what it scopes them by.
fn key_spaces(routes: &[Arc<RouteConfig>]) -> BTreeSet<(String, (Vec<u8>, bool))> {
    let spaces = routes.iter().filter(|route| !route.is_web() && route.durable.mode != Durability::Off).map(|route| {
        let [service, method] = [&route.service, &route.method].map(|glob| glob.as_ref().map_or("*", |it| it.as_str()));
        (format!("/{service}/{method}"), (conditions(route, &[]), !route.auth.is_empty()))
    });
    spaces.filter(|(_, (conditions, verifies))| !conditions.is_empty() || *verifies).collect()
}
