//! Makes routes fail closed.
//!
//! A configuration is guarded once any route has `auth`, `allow` or `deny`. From then on nothing is open by omission:
//! each route says who passes, and a call that matches none is refused.

use std::sync::Arc;

use super::error::{Key, Problem, suggest};
use super::values::{Glob, Loaded, Text};
use super::{CallerRule, RouteConfig, Settings};
use crate::schema::Schema;
use crate::security::Guard;

/// Refuses routes that would let callers in without saying so.
pub(super) fn check(routes: &[RouteConfig]) -> Result<(), Problem> {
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

/// The route of the calls that match none of `routes`.
pub(super) fn default_route(routes: &[RouteConfig]) -> RouteConfig {
    if !routes.iter().any(RouteConfig::is_guarded) {
        return RouteConfig::default();
    }
    RouteConfig { allow: Some(Vec::new()), guard: Loaded::new(Arc::new(Guard::unmatched())), ..RouteConfig::default() }
}

impl RouteConfig {
    /// Whether it has `auth`, `allow` or `deny`.
    pub(crate) fn is_guarded(&self) -> bool {
        !self.auth.is_empty() || self.allow.is_some() || !self.deny.is_empty()
    }

    /// Whether no caller at all may call the method `name` by this route.
    pub(crate) fn is_closed(&self, name: &str) -> bool {
        let allows = |rule: &CallerRule| rule.method.as_ref().is_none_or(|glob| glob.matches(name));
        let denies_all = |rule: &CallerRule| {
            is_any(&rule.caller) && rule.method.as_ref().is_none_or(|glob| glob.matches_any_case(name))
        };
        self.allow.as_ref().is_some_and(|rules| !rules.iter().any(allows)) || self.deny.iter().any(denies_all)
    }

    /// Who may call, in one line.
    pub(crate) fn describe_guard(&self) -> String {
        if !self.is_guarded() {
            return "open".to_owned();
        }
        if self.allow.as_ref().is_some_and(Vec::is_empty) {
            return "closed".to_owned();
        }
        let describe = |rule: &CallerRule| match (&rule.caller, &rule.method) {
            (Some(caller), Some(method)) => format!("{} by {}", method.as_str(), caller.as_str()),
            (Some(only), None) | (None, Some(only)) => only.as_str().to_owned(),
            (None, None) => "*".to_owned(),
        };
        let parts = [
            ("auth", self.auth.clone()),
            ("allow", self.allow.iter().flatten().map(describe).collect()),
            ("deny", self.deny.iter().map(describe).collect()),
        ];
        let given = parts.iter().filter(|(_, values)| !values.is_empty());
        given.map(|(key, values)| format!("{key} {}", values.join(", "))).collect::<Vec<_>>().join("; ")
    }

    /// Its service and method, as `status` shows them.
    fn pattern(&self) -> String {
        let [service, method] = [&self.service, &self.method].map(|glob| glob.as_ref().map_or("*", |g| g.as_str()));
        format!("{service}/{method}")
    }

    /// Whether this route matches every call that `later` is written for.
    pub(super) fn shadows(&self, later: &Self) -> bool {
        let covers = |wide: &Option<Text<Glob>>, narrow: &Option<Text<Glob>>| {
            let narrow = narrow.as_ref().map_or("?*", |glob| glob.as_str());
            wide.as_ref().is_none_or(|wide| wide.covers(narrow, self.is_guarded()))
        };
        covers(&self.service, &later.service) && covers(&self.method, &later.method) && self.covers_conditions_of(later)
    }

    /// The same for the authority and the metadata alone.
    fn covers_conditions_of(&self, later: &Self) -> bool {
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

/// Whether `written` is `known` with a letter or two wrong. Another version number is another service.
fn is_slip(written: &str, known: &str) -> bool {
    let digits = |name: &str| name.chars().filter(char::is_ascii_digit).collect::<String>();
    strsim::damerau_levenshtein(written, known) <= 2 && digits(written) == digits(known)
}

fn is_any(glob: &Option<Text<Glob>>) -> bool {
    glob.as_ref().is_none_or(|glob| glob.as_str() == "*")
}

impl Settings {
    pub(crate) fn is_guarded(&self) -> bool {
        self.default_route.is_guarded()
    }

    /// The guards and denials that fit no method. A misspelt one leaves its calls to a later route, or lets them pass.
    ///
    /// `schema_of` gives a back end's schema, if that is known.
    pub(crate) fn guard_problems<'a>(&self, schema_of: impl Fn(&str) -> Option<&'a Schema>) -> Vec<String> {
        let schemas: Vec<_> = self.backends.keys().filter_map(|name| schema_of(name)).collect();
        if schemas.is_empty() {
            return Vec::new();
        }
        let undescribed: Vec<_> = self.backends.keys().filter(|name| schema_of(name).is_none()).collect();
        let mut problems = Vec::new();
        for (index, route) in self.routes.iter().enumerate().filter(|(_, route)| route.is_guarded()) {
            let fits = |glob: &Option<Text<Glob>>, name: &str| glob.as_ref().is_none_or(|g| g.matches_any_case(name));
            let services = || schemas.iter().flat_map(|schema| schema.services().map(move |name| (*schema, name)));
            let fitting: Vec<_> = services().filter(|(_, name)| fits(&route.service, name)).collect();
            let wanted = route.service.as_ref().and_then(|glob| glob.literal());
            let is_misspelt =
                fitting.is_empty() && services().any(|(_, known)| wanted.is_some_and(|it| is_slip(it, known)));
            let uncertain = !is_misspelt && undescribed.iter().any(|it| self.may_serve(it, route, !fitting.is_empty()));
            if uncertain || fitting.iter().any(|(schema, service)| schema.method_names(service).next().is_none()) {
                continue;
            }
            let methods = || fitting.iter().flat_map(|(schema, service)| schema.method_names(service));
            let mut report = |key: &str, wrong: &Option<Text<Glob>>, known: Vec<&str>| {
                let Some(wrong) = wrong.as_ref().map(|glob| glob.as_str()).filter(|wrong| *wrong != "*") else {
                    return;
                };
                let suffix = format!(".{}", wrong.trim_start_matches('.'));
                let advice = match known.iter().find(|name| format!(".{name}").ends_with(&suffix)) {
                    Some(full) => format!("did you mean `{full}`?"),
                    None => suggest(wrong, known),
                };
                problems.push(format!(
                    "routes[{index}].{key}: {wrong:?} fits no known method, so it guards nothing; {advice}"
                ));
            };
            if fitting.is_empty() {
                report("service", &route.service, services().map(|(_, name)| name).collect());
                continue;
            }
            let matched: Vec<_> = methods().filter(|name| fits(&route.method, name)).collect();
            if matched.is_empty() {
                report("method", &route.method, methods().collect());
                continue;
            }
            for (place, rule) in route.deny.iter().enumerate() {
                if !matched.iter().any(|name| fits(&rule.method, name)) {
                    report(&format!("deny[{place}].method"), &rule.method, matched.clone());
                }
            }
            let mut paths =
                fitting.iter().flat_map(|(schema, service)| schema.method_names(service).map(move |it| (*service, it)));
            // A route for any call is a safety net, for the methods that are yet to come.
            let is_specific = !is_any(&route.service) || !is_any(&route.method);
            if is_specific
                && paths.all(|(service, method)| {
                    !fits(&route.method, method) || self.is_opened_before(index, service, method)
                })
            {
                problems.push(format!(
                    "routes[{index}]: earlier routes take every known method that this one fits, so it guards nothing; \
                     move it above them"
                ));
            }
        }
        problems
    }

    /// Whether an open route above the one at `index` takes all the calls to a method that the latter is written for.
    fn is_opened_before(&self, index: usize, service: &str, method: &str) -> bool {
        let fits =
            |route: &RouteConfig, glob: &Option<Text<Glob>>, name| glob.as_ref().is_none_or(|it| route.fits(it, name));
        let first = self.routes[..index].iter().find(|earlier| {
            fits(earlier, &earlier.service, service)
                && fits(earlier, &earlier.method, method)
                && earlier.covers_conditions_of(&self.routes[index])
        });
        first.is_some_and(|earlier| earlier.open)
    }

    /// Whether `backend`, which has no schema, may get calls by `route`. `described` says that a schema has its service.
    fn may_serve(&self, backend: &str, route: &RouteConfig, described: bool) -> bool {
        let service = route.service.as_ref().map_or("*", |glob| glob.as_str());
        if service.starts_with('.') {
            // No path with such a name is accepted.
            return false;
        }
        if route.backend.is_some() || !route.split.is_empty() {
            return route.backend.as_deref() == Some(backend) || route.split.contains_key(backend);
        }
        let (config, is_glob) = (&self.backends[backend], service.contains(['*', '?']));
        let may_fit = |listed: &Text<Glob>| match (listed.literal(), &route.service) {
            (Some(name), Some(glob)) => glob.matches_any_case(name),
            _ => is_glob || listed.matches_any_case(service),
        };
        let takes_unclaimed = config.default || config.services.is_none();
        config.services.iter().flatten().any(may_fit) || (takes_unclaimed && (is_glob || !described))
    }
}
