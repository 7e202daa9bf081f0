//! The routes and back ends that concern one method, and the choice among them for one call.

use std::sync::Arc;

use gateway_spec::RouteConfig;
use http::Request;
use tidegate_rpc::Refusal;
use tidegate_rpc::version::{self, VersionRange};

use super::Snapshot;
use super::claims::{Claimant, Unclaimed};
use crate::security::Guard;
use crate::settings::Route;
use crate::upstream::Backend;

pub struct Plan {
    /// The routes that depend on the call's authority or metadata, in order.
    conditional: Vec<Rule>,
    otherwise: Rule,
    /// No silent back end is new.
    past_early: bool,
}

pub struct Rule {
    pub route: Arc<RouteConfig>,
    /// Only `decide` applies it.
    pub(super) guard: Option<Arc<Guard>>,
    pub choices: Result<Vec<Choice>, Unclaimed>,
    /// No route named the back ends, and none claimed the service, so a later discovery may change them.
    pub by_default: bool,
    /// If nobody serves the method, a back end that did, as before a deploy that is under way.
    pub(crate) former_owner: Option<Choice>,
}

/// A back end that may get the call, with what its schema says of the method.
pub struct Choice {
    pub backend: Arc<Backend>,
    pub idempotent: bool,
    /// Whether the caller and the back end each send a stream. `None` with no schema.
    pub streams: Option<(bool, bool)>,
    pub(crate) declares_versions: bool,
    pub versions: VersionRange,
    /// `None` outside a split, where the first that fits is taken.
    weight: Option<u32>,
}

/// Where one call goes.
pub struct Selection<'a> {
    pub choice: &'a Choice,
    pub version: u32,
}

impl Plan {
    /// `method` is its name and its whole path.
    pub(super) fn new(snapshot: &Snapshot, service: &str, method: Option<(&str, &str)>) -> Self {
        let path = method.map(|(_, path)| path);
        let (mut conditional, past_early) = (Vec::new(), snapshot.silent().all(|(_, known)| known.overdue));
        for compiled in snapshot.routes_for(service) {
            let route = &compiled.config;
            let certain = match (&route.method, method) {
                (Some(glob), Some((name, _))) if !route.fits(glob, name) => continue,
                (Some(glob), None) => glob.as_str() == "*",
                _ => true,
            };
            let rule = Rule::new(snapshot, compiled, service, path);
            if certain && route.authority.is_none() && route.metadata.is_empty() {
                return Self { conditional, otherwise: rule, past_early };
            }
            conditional.push(rule);
        }
        Self {
            conditional,
            otherwise: Rule::new(snapshot, &snapshot.settings.default_route, service, path),
            past_early,
        }
    }

    pub fn rule_for<B>(&self, request: &Request<B>) -> &Rule {
        self.first_rule(|route| matches(route, request))
    }

    /// The rule of a call that meets the conditions of the routes for which `is_met` holds.
    pub(crate) fn first_rule(&self, is_met: impl Fn(&RouteConfig) -> bool) -> &Rule {
        self.conditional.iter().find(|rule| is_met(&rule.route)).unwrap_or(&self.otherwise)
    }

    /// The routes that a call can take.
    pub fn routes(&self) -> impl Iterator<Item = &RouteConfig> {
        self.conditional.iter().chain([&self.otherwise]).map(|rule| &*rule.route)
    }

    /// Whether the call has a back end that will not be shown wrong when a silent one answers.
    pub fn is_certain_of<B>(&self, request: &Request<B>, offered: Option<VersionRange>) -> bool {
        let rule = self.rule_for(request);
        let owner = rule.choices.iter().flatten().find(|choice| choice.versions.choose(offered).is_some());
        // A default back end takes calls while another is down, and does not make each of them wait for it.
        owner.is_some() && (!rule.by_default || self.past_early)
    }

    /// Every choice of every rule, or why there is none.
    pub fn choices(&self) -> Result<Vec<&Choice>, &Unclaimed> {
        let rules = self.conditional.iter().chain([&self.otherwise]);
        let choices: Vec<_> = rules.flat_map(|rule| rule.choices.iter().flatten()).collect();
        match &self.otherwise.choices {
            Err(unclaimed) if choices.is_empty() => Err(unclaimed),
            _ => Ok(choices),
        }
    }

    /// The back ends that can get a call.
    pub fn backends(&self) -> impl Iterator<Item = &Arc<Backend>> {
        let rules = self.conditional.iter().chain([&self.otherwise]);
        rules.filter_map(|rule| rule.choices.as_ref().ok()).flat_map(|choices| {
            let shadowed = |place: usize| {
                choices[..place].iter().any(|c| c.weight.is_none() && c.versions == choices[place].versions)
            };
            (0..choices.len()).filter(move |place| !shadowed(*place)).map(|place| &choices[place].backend)
        })
    }
}

impl Rule {
    pub(super) fn new(snapshot: &Snapshot, compiled: &Route, service: &str, path: Option<&str>) -> Self {
        let (route, guard) = (compiled.config.clone(), compiled.guard.clone());
        let choice = |claimant: &Claimant, weight| {
            let method = claimant.discovered.schema.as_ref().zip(path).and_then(|(schema, path)| schema.method(path));
            Choice {
                backend: snapshot.backends[&claimant.name].clone(),
                idempotent: method.is_some_and(|method| method.idempotent),
                streams: method.map(|method| (method.client_streaming, method.server_streaming)),
                declares_versions: claimant.config.versions.is_some(),
                versions: claimant.config.spoken_versions(),
                weight,
            }
        };
        let weighted =
            route.split.iter().filter(|(_, weight)| **weight > 0).map(|(name, weight)| (name, Some(*weight)));
        let named = route.backend.iter().map(|name| (name, None)).chain(weighted);
        let named: Vec<_> =
            named.filter_map(|(name, weight)| Some(choice(snapshot.claims.named(name)?, weight))).collect();
        if !named.is_empty() {
            return Self { route, guard, choices: Ok(named), by_default: false, former_owner: None };
        }
        let (owners, by_default) = (snapshot.claims.owners(service), !snapshot.claims.is_claimed(service));
        let choices = owners.map(|owners| owners.into_iter().map(|owner| choice(owner, None)).collect());
        let had_method =
            |claimant: &&Claimant| path.is_some_and(|path| claimant.discovered.former_methods.contains(path));
        let former_owner = choices.is_err().then(|| snapshot.claims.all().iter().find(had_method)).flatten();
        Self { route, guard, choices, by_default, former_owner: former_owner.map(|owner| choice(owner, None)) }
    }
}

impl<'a> Selection<'a> {
    /// Finds the highest version that the caller shares with any of `choices`, or the oldest if it `offered` none, and
    /// one of those that speak it.
    pub fn among(
        choices: impl Iterator<Item = &'a Choice> + Clone,
        offered: Option<VersionRange>,
        service: &str,
    ) -> Result<Self, Refusal> {
        let shared = choices.clone().filter_map(|choice| choice.versions.choose(offered));
        let version = if offered.is_some() { shared.max() } else { shared.min() };
        let fitting = choices.clone().filter(|choice| choice.versions.choose(offered) == version);
        let total: u64 = fitting.clone().filter_map(|choice| choice.weight).map(u64::from).sum();
        let mut ticket = if total == 0 { 0 } else { fastrand::u64(..total) };
        let choice = fitting.into_iter().find(|choice| {
            choice.weight.is_none_or(|weight| ticket.checked_sub(weight.into()).map(|left| ticket = left).is_none())
        });
        choice.zip(version).map(|(choice, version)| Self { choice, version }).ok_or_else(|| {
            let mut served: Vec<_> = choices.map(|choice| choice.versions).collect();
            served.sort_by_key(|range| (range.min(), range.max()));
            served.dedup();
            let served = served.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
            version::mismatch(service, offered.unwrap_or(version::FIRST), served)
        })
    }
}

/// Whether a route names the back ends for every call to its service.
pub(super) fn directs_every_call(route: &RouteConfig) -> bool {
    let every = route.method.as_ref().is_none_or(|glob| glob.as_str() == "*");
    every && route.authority.is_none() && route.metadata.is_empty() && route.names_backends()
}

/// Whether a request has the authority and metadata that `route` asks for.
pub(super) fn matches<B>(route: &RouteConfig, request: &Request<B>) -> bool {
    let by_authority = route.authority.as_ref().is_none_or(|glob| {
        request.uri().authority().is_some_and(|authority| {
            // DNS takes a name with a final dot for the same host.
            let host = authority.host().trim_end_matches('.');
            let with_port = authority.port().filter(|_| host != authority.host()).map(|port| format!("{host}:{port}"));
            [host, authority.host(), authority.as_str()].into_iter().chain(with_port.as_deref()).any(|text| {
                let lower = text.contains(char::is_uppercase).then(|| text.to_ascii_lowercase());
                glob.matches(lower.as_deref().unwrap_or(text))
            })
        })
    });
    by_authority
        && route.metadata.iter().all(|(name, glob)| {
            let mut values = request.headers().get_all(name.header()).iter();
            values.any(|value| value.to_str().is_ok_and(|value| glob.matches(value)))
        })
}
