//! Makes routes fail closed.
//!
//! A configuration is guarded once any route has `auth`, `allow` or `deny`. From then on nothing is open by omission:
//! each route says who passes, and a call that matches none is refused.

use std::collections::{BTreeMap, BTreeSet};

use tidegate_rpc::auth::CALLER;

use crate::auth::{BUILT_IN, ProviderSpec};
use crate::caller_rule::CallerRule;
use crate::error::{Key, Problem, suggest};
use crate::route::RouteConfig;
use crate::values::{Glob, Text};

/// Refuses routes that would let callers in without saying so.
pub(crate) fn check(routes: &[RouteConfig]) -> Result<(), Problem> {
    let Some(first_guard) = routes.iter().position(RouteConfig::is_guarded) else { return Ok(()) };
    for (index, route) in routes.iter().enumerate() {
        let key = Key::of("routes").index(index);
        if !route.is_guarded() {
            if route.open {
                continue;
            }
            return Err(key.problem(format!(
                "the route for {} does not say who may call, and every route must, since routes[{first_guard}] has a \
                 guard. Only the first route that matches applies, so add `auth = [..]` to this one, or `open = true` \
                 to let anyone call",
                route.pattern()
            )));
        }
        key.require(!route.open, "open", "give this, or auth, allow and deny, not both")?;
        if let Some(earlier) = routes[..index].iter().position(|earlier| earlier.shadows(route)) {
            return Err(key.problem(format!(
                "the guard for {} would never run, because routes[{earlier}] ({}) takes all its calls first; move this \
                 route above that one, or remove it",
                route.pattern(),
                routes[earlier].pattern()
            )));
        }
    }
    Ok(())
}

impl RouteConfig {
    /// Checks the keys that say who may call.
    pub(crate) fn check_guard(&self, key: &Key, providers: &BTreeMap<String, ProviderSpec>) -> Result<(), Problem> {
        let unforgeable = self.metadata.keys().all(|name| name.header() != CALLER);
        let advice = "a route would see the caller's own tidegate-caller, which anyone can send; use auth and allow";
        key.require(unforgeable, "metadata", advice)?;
        for name in self.metadata.keys().map(|name| name.header()) {
            let is_vouched = providers.values().any(|provider| provider.vouches_for().contains(&name));
            let advice = format!("a route would see the caller's own {name}, which anyone can send; use allow");
            key.require(!is_vouched && name != "tidegate-client-address", "metadata", &advice)?;
        }
        let known: BTreeSet<_> = providers.keys().map(String::as_str).chain(BUILT_IN).collect();
        if let Some((index, name)) = self.auth.iter().enumerate().find(|(_, name)| !known.contains(name.as_str())) {
            let message = format!("there is no [auth.{name}]; {}", suggest(name, known));
            return Err(key.name("auth").index(index).problem(message));
        }
        for (name, rules) in [("allow", self.allow.as_deref().unwrap_or_default()), ("deny", self.deny.as_slice())] {
            for (index, rule) in rules.iter().enumerate() {
                rule.check(&key.name(name).index(index), &self.auth, providers)?;
            }
        }
        Ok(())
    }

    /// Whether a service's or method's `name` fits its `glob`. Some servers find names in any case, so another case must
    /// be no way around a restriction.
    pub fn fits(&self, glob: &Glob, name: &str) -> bool {
        if self.is_guarded() { glob.matches_any_case(name) } else { glob.matches(name) }
    }

    /// Whether it has `auth`, `allow` or `deny`.
    pub fn is_guarded(&self) -> bool {
        !self.auth.is_empty() || self.allow.is_some() || !self.deny.is_empty()
    }

    /// Whether no caller at all may call the method `name` by this route.
    pub fn is_closed(&self, name: &str) -> bool {
        let allows = |rule: &CallerRule| rule.method.as_ref().is_none_or(|glob| glob.matches(name));
        let denies_all = |rule: &CallerRule| {
            rule.is_for_anyone() && rule.method.as_ref().is_none_or(|glob| glob.matches_any_case(name))
        };
        self.allow.as_ref().is_some_and(|rules| !rules.iter().any(allows)) || self.deny.iter().any(denies_all)
    }

    /// Who may call, in one line.
    pub fn describe_guard(&self) -> String {
        if !self.is_guarded() {
            return "open".to_owned();
        }
        if self.allow.as_ref().is_some_and(Vec::is_empty) {
            return "closed".to_owned();
        }
        let parts = [
            ("auth", self.auth.clone()),
            ("allow", self.allow.iter().flatten().map(CallerRule::to_string).collect()),
            ("deny", self.deny.iter().map(CallerRule::to_string).collect()),
        ];
        let given = parts.iter().filter(|(_, values)| !values.is_empty());
        given.map(|(key, values)| format!("{key} {}", values.join(", "))).collect::<Vec<_>>().join("; ")
    }

    /// Its path, or its service and method, as `status` shows them.
    pub(crate) fn pattern(&self) -> String {
        if let Some(path) = &self.path {
            return path.as_str().to_owned();
        }
        let [service, method] = [&self.service, &self.method].map(|glob| glob.as_ref().map_or("*", |g| g.as_str()));
        format!("{service}/{method}")
    }

    /// Whether this route matches every call that `later` is written for.
    pub(crate) fn shadows(&self, later: &Self) -> bool {
        let covers = |wide: &Option<Text<Glob>>, narrow: &Option<Text<Glob>>| {
            let narrow = narrow.as_ref().map_or("?*", |glob| glob.as_str());
            wide.as_ref().is_none_or(|wide| wide.covers(narrow, self.is_guarded()))
        };
        let covers_calls = match (&self.path, &later.path) {
            (None, None) => covers(&self.service, &later.service) && covers(&self.method, &later.method),
            (Some(wide), Some(narrow)) => wide.covers(narrow, self.is_guarded()),
            _ => false,
        };
        covers_calls && self.covers_conditions_of(later)
    }

    /// The same for the authority and the metadata alone.
    pub fn covers_conditions_of(&self, later: &Self) -> bool {
        let covers_authority = |wide: &Text<Glob>| {
            let narrow = later.authority.as_ref().map_or("?*", |glob| glob.as_str());
            let host = narrow.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map(|(host, _)| host);
            wide.covers(narrow, false) || host.is_some_and(|host| wide.covers(host, false))
        };
        let covers_entry = |(name, wide): (_, &Text<Glob>)| {
            later.metadata.get(name).is_some_and(|narrow| wide.covers(narrow.as_str(), false))
        };
        self.authority.as_ref().is_none_or(covers_authority) && self.metadata.iter().all(covers_entry)
    }
}
