//! Gives each route its guard.

use std::collections::HashMap;
use std::sync::Arc;

use gateway_proxy::security::{Guard, Providers};
use gateway_proxy::settings::Route;
use gateway_spec::{RouteConfig, Spec};

/// A route that matches the same calls as one of `previous` goes on with that one's counts.
pub(super) fn compile(spec: &Spec, providers: &Providers, previous: &[Route]) -> Vec<Route> {
    // In reverse, so that the first of two routes with the same conditions stays in the map.
    let old_guards: HashMap<_, _> =
        previous.iter().rev().filter_map(|route| Some((route.config.conditions(), route.guard.as_ref()?))).collect();
    let compile = |config: &Arc<RouteConfig>| {
        let guard = Guard::of(config, providers);
        if let (Some(guard), Some(old)) = (&guard, old_guards.get(&config.conditions())) {
            guard.inherit(old);
        }
        Route { config: config.clone(), guard: guard.map(Arc::new) }
    };
    spec.routes.iter().map(compile).collect()
}

/// The route of the calls that match no other.
pub(super) fn default_route(spec: &Spec) -> Route {
    if !spec.is_guarded() {
        return Route { config: Arc::default(), guard: None };
    }
    let closed = RouteConfig { allow: Some(Vec::new()), ..RouteConfig::default() };
    Route { config: Arc::new(closed), guard: Some(Arc::new(Guard::unmatched())) }
}
