//! `[[routes]]`.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_proto::internal::calls::v1::RouteLimits;
use tidegate_rpc::call_filter;
use tonic::Code;

use crate::auth::RateLimit;
use crate::backend::BackendConfig;
use crate::caller_rule::CallerRule;
use crate::durable::{DurableConfig, LONGEST};
use crate::error::{Key, Problem, suggest};
use crate::names::{check_service, is_name};
use crate::route_durable::{Durability, ModeOrTable, RouteDurable, mode_or_table};
use crate::values::{Codes, Delay, EditableName, Glob, MetadataName, MetadataValue, Period, Text};
use crate::web_path::{PathPattern, Prefix};

/// Rules for some calls to back ends. The first route that matches a call is the only one that applies.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RouteConfig {
    /// Matches the full service name, as a glob. Default: any.
    pub service: Option<Text<Glob>>,
    /// Matches the method name, as a glob. Default: any.
    pub method: Option<Text<Glob>>,
    /// Matches the path of requests that are not gRPC, for a web back end. `*` is any text; "/a/*" also matches "/a".
    pub path: Option<Text<PathPattern>>,
    /// The start of `path` that the back end does not get. Default: none.
    pub strip_prefix: Option<Text<Prefix>>,
    /// Matches the caller's `:authority`, with or without its port, as a glob in lower case. Default: any.
    pub authority: Option<Text<Glob>>,
    /// Matches calls that have each of these entries, with a value that fits the glob.
    pub metadata: BTreeMap<Text<MetadataName>, Text<Glob>>,
    /// The back end that gets the calls. Default: the one that claims the service.
    pub backend: Option<String>,
    /// Shares the calls among back ends by weight, in place of `backend`.
    pub split: BTreeMap<String, u32>,
    pub mirror: Option<MirrorConfig>,
    /// Metadata to set on requests.
    pub set_metadata: BTreeMap<Text<EditableName>, Text<MetadataValue>>,
    /// Metadata to remove from requests.
    pub remove_metadata: Vec<Text<EditableName>>,
    /// Metadata to set on response headers.
    pub set_response_metadata: BTreeMap<Text<EditableName>, Text<MetadataValue>>,
    /// Metadata to remove from response headers and trailers.
    pub remove_response_metadata: Vec<Text<EditableName>>,
    /// The longest that a call may take, with its whole stream. Default: no limit.
    pub timeout: Option<Period>,
    /// Makes calls wait for a replica, where they would fail at once. Default: false.
    pub wait_for_ready: bool,
    /// Whether the calls may run twice. Default: true with `retry` or `hedge`, and otherwise what the schema says.
    pub idempotent: Option<bool>,
    pub retry: Option<RetryConfig>,
    pub hedge: Option<HedgeConfig>,
    /// Whether unary calls become tasks: a mode, or a table with one. Default: "allow".
    #[serde(deserialize_with = "mode_or_table")]
    #[schemars(with = "ModeOrTable")]
    pub durable: RouteDurable,
    /// Lets anyone call. Once any route has `auth`, `allow` or `deny`, each of the others needs this. Default: false.
    pub open: bool,
    /// Callers must satisfy one of these: names of `auth` tables, "certificate" or "token". Default: none.
    #[serde(deserialize_with = "some_providers")]
    pub auth: Vec<String>,
    /// Only calls that match one of these pass. Default: all.
    pub allow: Option<Vec<CallerRule>>,
    /// Calls that match one of these are refused, whatever `allow` says.
    pub deny: Vec<CallerRule>,
    /// Limits the calls of all callers together.
    pub rate_limit: Option<RateLimit>,
    /// Limits the calls of each verified caller or, with no `auth`, of each IP address.
    pub caller_rate_limit: Option<RateLimit>,
    /// What it matches, in words that no other route has.
    #[serde(skip)]
    pub name: String,
    /// A hash of that, by which its durable calls are counted. 0 for the calls that match no route.
    #[serde(skip)]
    pub id: u64,
    /// For a route with `path`, what stands for `/service/method` in metrics and traces.
    #[serde(skip)]
    pub label: String,
}

/// Sends copies of calls to another back end, and drops its answers.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MirrorConfig {
    /// The back end that gets the copies.
    pub backend: String,
    /// The share of calls that is copied. Default: 100.
    pub percent: Option<f64>,
}

/// Sends a call again after it has failed.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RetryConfig {
    /// The first included. More than 5 counts as 5. Default: 3.
    pub max_attempts: u32,
    /// The codes to retry. Default: UNAVAILABLE.
    pub codes: Codes,
    /// The wait before the first retry. Default: "25ms".
    pub initial_backoff: Period,
    /// The longest wait. Default: "1s".
    pub max_backoff: Period,
    /// How the wait grows. Default: 2.
    pub backoff_multiplier: f64,
    /// Holds response headers until the first message, so that a failure between the two is retried. Default: false.
    pub after_headers: bool,
}

impl Default for RetryConfig {
    fn default() -> Self {
        Self {
            max_attempts: 3,
            codes: Codes::of(&[Code::Unavailable]),
            initial_backoff: Period::millis(25),
            max_backoff: Period::seconds(1),
            backoff_multiplier: 2.0,
            after_headers: false,
        }
    }
}

/// Sends further copies of a slow call, and takes the first answer.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct HedgeConfig {
    /// The first included. More than 5 counts as 5. Default: 2.
    pub max_attempts: u32,
    /// The wait before each further copy; "0s" sends all at once. Default: "100ms".
    pub delay: Delay,
    /// The codes that do not end the call. Default: UNAVAILABLE.
    pub codes: Codes,
}

impl Default for HedgeConfig {
    fn default() -> Self {
        Self { max_attempts: 2, delay: Delay::millis(100), codes: Codes::of(&[Code::Unavailable]) }
    }
}

impl RouteConfig {
    /// Whether it says where its calls go. Otherwise they go to the owner of their service.
    pub fn names_backends(&self) -> bool {
        self.backend.is_some() || !self.split.is_empty()
    }

    /// Whether its calls are durable without asking.
    pub fn is_durable(&self) -> bool {
        matches!(self.durable.mode, Durability::Wait | Durability::Async)
    }

    /// The limit on one delivery to a back end with these settings.
    pub fn attempt_timeout(&self, backend: &DurableConfig) -> Duration {
        self.durable.attempt_timeout.or(self.timeout).unwrap_or(backend.attempt_timeout).get().min(LONGEST)
    }

    pub fn durable_limits(&self) -> Option<RouteLimits> {
        self.durable.limits(&self.name)
    }

    /// Whether a call may run twice, given what the schema says of its method.
    pub fn may_run_twice(&self, by_schema: bool) -> bool {
        self.idempotent.unwrap_or(by_schema || self.retry.is_some() || self.hedge.is_some())
    }

    pub fn check(&self, key: &Key, backends: &BTreeMap<String, BackendConfig>) -> Result<(), Problem> {
        if let Some(service) = &self.service {
            check_service(service).map_err(|message| key.name("service").problem(message))?;
        }
        let bare = self.method.as_ref().is_none_or(|method| is_name(method));
        key.require(bare, "method", "write the method's name alone, such as \"GetOrder\" or \"Get*\"")?;
        let lower = self.authority.as_ref().is_none_or(|glob| !glob.as_str().contains(char::is_uppercase));
        key.require(lower, "authority", "write it in lower case; it then matches any case")?;

        let known = |name: &String, key: Key| {
            let advice = || suggest(name, backends.keys().map(String::as_str));
            backends.get(name).map(drop).ok_or_else(|| key.problem(format!("no back end {name:?}; {}", advice())))
        };
        self.backend.iter().try_for_each(|name| known(name, key.name("backend")))?;
        self.split.keys().try_for_each(|name| known(name, key.name("split").name(name)))?;
        if !self.split.is_empty() {
            key.require(self.backend.is_none(), "split", "give this or backend, not both")?;
            key.require(self.split.values().any(|weight| *weight > 0), "split", "give some back end a weight above 0")?;
        }
        if let Some(mirror) = &self.mirror {
            known(&mirror.backend, key.name("mirror").name("backend"))?;
            let share = mirror.percent.is_none_or(|percent| (0.0..=100.0).contains(&percent));
            key.name("mirror").require(share, "percent", "write a number from 0 to 100")?;
        }
        self.check_protocol(key, backends)?;
        self.durable.check(&key.name("durable"))?;
        self.check_repeats(key)
    }

    /// What it matches on, by which it is known across a reload.
    pub fn conditions(&self) -> Vec<Option<&str>> {
        let globs = [&self.service, &self.method, &self.authority].map(|glob| glob.as_ref().map(|glob| glob.as_str()));
        let entries = self.metadata.iter().flat_map(|(name, glob)| [name.header().as_str(), glob.as_str()]);
        globs.into_iter().chain([self.path.as_ref().map(|path| path.as_str())]).chain(entries.map(Some)).collect()
    }

    fn check_repeats(&self, key: &Key) -> Result<(), Problem> {
        const ATTEMPTS: &str = "this counts the first attempt; write 2 or more, or idempotent = false for no repeats";
        key.require(self.retry.is_none() || self.hedge.is_none(), "hedge", "give this or retry, not both")?;
        let agrees = self.idempotent != Some(false) || (self.retry.is_none() && self.hedge.is_none());
        key.require(agrees, "idempotent", "retry and hedge repeat calls; remove them, or this")?;
        if let Some(retry) = &self.retry {
            let key = key.name("retry");
            key.require(retry.max_attempts > 1, "max_attempts", ATTEMPTS)?;
            key.require(!retry.codes.is_empty(), "codes", "name a code, such as \"UNAVAILABLE\"")?;
            let grows = retry.backoff_multiplier > 0.0 && retry.backoff_multiplier.is_finite();
            key.require(grows, "backoff_multiplier", "write a number above 0, such as 2")?;
        }
        key.name("hedge").require(self.hedge.as_ref().is_none_or(|h| h.max_attempts > 1), "max_attempts", ATTEMPTS)
    }
}

/// Names are stored and shown, so they leave out the values of `metadata`, which may be secrets.
pub(crate) fn name_all(routes: &mut [RouteConfig]) {
    let mut seen = BTreeMap::<String, u32>::new();
    for route in routes {
        let mut name = route.pattern();
        name.extend(route.authority.iter().map(|glob| format!(" at {}", glob.as_str())));
        name.extend(route.metadata.keys().map(|entry| format!(" with {}", entry.header())));
        let count = *seen.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
        route.name = if count == 1 { name } else { format!("{name} #{count}") };
        route.label = route.path.as_ref().map(|path| format!("/(web)/{}", path.as_str())).unwrap_or_default();
        route.id = call_filter::hash(&[&route.name]);
    }
}

/// An empty list reads as "nobody", and would let anybody in.
fn some_providers<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::deserialize(deserializer)?;
    if names.is_empty() {
        let message = "this names no provider; name one, or write `allow = []` for nobody or `open = true` for anyone";
        return Err(serde::de::Error::custom(message));
    }
    Ok(names)
}
