//! Internal to Tidegate. It offers no stable Rust API.
//!
//! The configuration as plain data: its shape, and how it is read and checked. It opens no file but the configuration
//! itself, and holds no live object; `compile` makes those. The comments on fields are the JSON Schema's.

#![allow(missing_docs, reason = "only the gateway's other crates use this one, and most names say enough")]

mod algorithm;
mod auth;
mod backend;
mod caller_rule;
mod durable;
mod error;
mod guards;
mod http;
mod listener;
mod names;
mod network;
mod observability;
mod openapi;
mod reload;
mod route;
mod route_durable;
mod tls;
mod values;
mod web;
pub mod web_path;

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_rpc::{Address, text};

use self::auth::AuthConfig;
pub use self::auth::{
    CERTIFICATE, ExternalConfig, JwtConfig, KeyLocation, ProviderSpec, RateLimit, TOKEN, is_this_machine,
};
pub use self::backend::{BackendConfig, Balance, BudgetConfig, EjectionConfig, Protocol, SchemaConfig};
pub use self::caller_rule::{CallerRule, ClaimValue};
pub use self::durable::DurableConfig;
pub use self::error::ConfigError;
pub use self::error::{Key, Problem, suggest};
pub use self::http::HttpConfig;
use self::listener::ListenerConfig;
pub use self::listener::{Offer, Offers, Profile};
pub use self::names::is_any;
pub use self::network::{Proxy, TrustedProxies};
pub use self::observability::ObservabilityConfig;
pub use self::reload::{Version, check_reload};
pub use self::route::{HedgeConfig, RetryConfig, RouteConfig};
pub use self::route_durable::Durability;
pub use self::tls::Transport;
use self::values::{Delay, Period, Size};
pub use self::values::{Glob, Text};

/// The most that `limits.max_metadata_size` can be.
pub const MAX_METADATA_SIZE: usize = 512 << 10;
pub const MAX_FILE_BYTES: u64 = 16 << 20;

/// The configuration of a Tidegate gateway.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "Tidegate configuration")]
struct File {
    listeners: Vec<ListenerConfig>,
    /// What every listener inherits, that of `--listen` too.
    listener_defaults: ListenerConfig,
    /// The back ends, by name.
    backends: BTreeMap<String, BackendConfig>,
    /// The ways in which callers prove who they are, by the names that routes use.
    auth: BTreeMap<String, AuthConfig>,
    routes: Vec<RouteConfig>,
    http: HttpConfig,
    limits: LimitsConfig,
    observability: ObservabilityConfig,
    shutdown: ShutdownConfig,
}

/// Limits of the whole process.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsConfig {
    /// The most bytes of a call's request headers, response headers or trailers. From "1KiB" to "512KiB". Default: "64KiB".
    pub max_metadata_size: Size,
    /// The bytes that wait for slow readers or to be converted, over all calls. Default: "1GiB".
    pub max_buffered_size: Size,
    /// The most of one request that is kept, so that it can be sent again. Default: "2MiB".
    pub max_replay_size_per_call: Size,
    /// The same over all calls. Default: "128MiB".
    pub max_replay_size: Size,
    /// How long a request that the gateway gathers may take over each 16 KiB. Default: "30s".
    pub body_timeout: Period,
}

impl Default for LimitsConfig {
    fn default() -> Self {
        Self {
            max_metadata_size: Size::bytes(64 << 10),
            max_buffered_size: Size::bytes(1 << 30),
            max_replay_size_per_call: Size::bytes(2 << 20),
            max_replay_size: Size::bytes(128 << 20),
            body_timeout: Period::seconds(30),
        }
    }
}

/// What happens on SIGTERM.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShutdownConfig {
    /// How long to go on as usual after readiness has failed, so that load balancers notice. Default: "0s".
    pub delay: Delay,
    /// How long running calls then have to finish. Default: "10s".
    pub grace: Delay,
}

impl Default for ShutdownConfig {
    fn default() -> Self {
        Self { delay: Delay::seconds(0), grace: Delay::seconds(10) }
    }
}

/// The flags that add to the file.
#[derive(Clone, Copy)]
pub struct Flags<'a> {
    pub file: Option<&'a Path>,
    pub listen: Option<&'a Address>,
    pub default_listen: Option<&'a Address>,
    pub backends: &'a [Vec<Address>],
    pub has_client_ca: bool,
}

/// The file and the flags together, checked. Its paths no longer depend on where the file is.
#[derive(Debug)]
pub struct Spec {
    pub listeners: Vec<(Address, Profile)>,
    /// What `listener_defaults` says, even if no listener inherits it.
    pub default_transport: Transport,
    pub backends: BTreeMap<String, BackendConfig>,
    pub providers: BTreeMap<String, ProviderSpec>,
    pub routes: Vec<Arc<RouteConfig>>,
    pub http: HttpConfig,
    pub limits: LimitsConfig,
    pub observability: ObservabilityConfig,
    pub shutdown: ShutdownConfig,
}

/// The JSON Schema of the configuration file.
pub fn json_schema() -> String {
    format!("{:#}\n", schemars::schema_for!(File).as_value())
}

/// The text of a configuration file. It blocks.
pub fn read(path: &Path) -> Result<String, ConfigError> {
    let error = |message| ConfigError::at_line(path, None, message);
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| error(format!("cannot be read: {cause}")))? as u64 > MAX_FILE_BYTES {
        return Err(error(format!("is over the limit of {MAX_FILE_BYTES} bytes")));
    }
    match text::decode(&bytes) {
        Ok(text) => Ok(text.replace("\r\n", "\n")),
        Err(bad) => {
            Err(ConfigError::at_line(path, Some(bad.line), "this is not UTF-8; save the file in that encoding".into()))
        }
    }
}

impl Spec {
    /// Reads `text`, which came from `flags.file`.
    pub fn parse(text: &str, flags: Flags) -> Result<Self, ConfigError> {
        let path = flags.file;
        let malformed = |key: String, error: &toml::de::Error| {
            ConfigError::new(path, text, error.span().map(|span| span.start), key, error::reword(error.message()))
        };
        let document = toml::Deserializer::parse(text).map_err(|error| {
            let repeated = error.span().filter(|_| error.message() == "duplicate key").and_then(|span| text.get(span));
            malformed(repeated.unwrap_or_default().to_owned(), &error)
        })?;
        let file: File = serde_path_to_error::deserialize(document)
            .map_err(|error| malformed(error.path().to_string().trim_matches('.').to_owned(), error.inner()))?;
        file.settle(flags).map_err(|problem| problem.locate(path, text))
    }

    /// Whether any route has `auth`, `allow` or `deny`. Nothing is then open by omission.
    pub fn is_guarded(&self) -> bool {
        self.routes.iter().any(|route| route.is_guarded())
    }

    /// Whether a listener that `serves` so much serves the pages of web back ends.
    pub fn has_pages(&self, serves: Offers) -> bool {
        serves.has(Offer::Backends) && self.routes.iter().any(|route| route.is_web())
    }

    /// The metadata that it reads credentials from, names as credentials, or sets to values that may be secret.
    pub fn secret_metadata(&self) -> HashSet<::http::HeaderName> {
        let read = self.providers.values().filter_map(ProviderSpec::header);
        let mut names: HashSet<_> = read.cloned().collect();
        for backend in self.backends.values() {
            names.extend(backend.credential.iter().map(|own| own.name().clone()));
            let DurableConfig { store_credentials, drop_credentials, .. } = &backend.durable;
            let named = store_credentials.iter().chain(drop_credentials).chain(backend.set_metadata.keys());
            names.extend(named.map(|name| name.header().clone()));
        }
        for route in &self.routes {
            let DurableConfig { store_credentials, drop_credentials, .. } =
                route.durable.over(&DurableConfig::default()).into_owned();
            let named = store_credentials.iter().chain(&drop_credentials).chain(route.set_metadata.keys());
            names.extend(named.chain(&route.remove_metadata).map(|name| name.header().clone()));
            names.extend(route.metadata.keys().map(|name| name.header().clone()));
        }
        names
    }
}

impl File {
    fn settle(mut self, flags: Flags) -> Result<Spec, Problem> {
        for (index, replicas) in flags.backends.iter().enumerate() {
            let name = format!("backend-{}", index + 1);
            let backend = self.backends.entry(name.clone()).or_default();
            let advice =
                "a --backend flag has this name; choose another, or leave out `addresses` to configure that one";
            Key::of("backends").require(backend.addresses.is_empty(), &name, advice)?;
            backend.addresses = replicas.iter().cloned().map(Text).collect();
            backend.is_flag = true;
        }
        self.check_backends()?;
        for (index, route) in self.routes.iter().enumerate() {
            route.check(&Key::of("routes").index(index), &self.backends)?;
        }
        let readable = (1024..=MAX_METADATA_SIZE).contains(&self.limits.max_metadata_size.get());
        Key::of("limits").require(readable, "max_metadata_size", "write a size from \"1KiB\" to \"512KiB\"")?;

        let directory = flags.file.and_then(Path::parent).unwrap_or(Path::new(""));
        self.observability.anchor(directory);
        let providers = auth::providers(std::mem::take(&mut self.auth), directory)?;
        for (index, route) in self.routes.iter().enumerate() {
            route.check_guard(&Key::of("routes").index(index), &providers)?;
        }
        guards::check(&self.routes)?;
        route::name_all(&mut self.routes);
        let can_pose = providers.contains_key("tidegate") && self.routes.iter().any(|it| it.durable.notify.is_some());
        Key::of("auth").require(!can_pose, "tidegate", "notices come from `tidegate:notify`; choose another name")?;
        for (name, backend) in &mut self.backends {
            backend.settle_security(&Key::of("backends").name(name), directory)?;
            backend.settle_protocol(&Key::of("backends").name(name))?;
            backend.schema.anchor(directory);
        }
        let default_transport =
            self.listener_defaults.transport(&Key::of("listener_defaults"), directory, &Transport::AsFlagged, flags)?;
        let listeners = self.listeners(flags, directory, &default_transport)?;
        if let Some(index) = self.routes.iter().position(RouteConfig::is_web) {
            let is_served = listeners.is_empty() || listeners.iter().any(|(_, it)| it.serves.has(Offer::Backends));
            let advice = "no listener would take these requests; add \"backends\" to the `serves` of one";
            Key::of("routes").index(index).require(is_served, "path", advice)?;
        }
        Ok(Spec {
            listeners,
            default_transport,
            backends: self.backends,
            providers,
            routes: self.routes.into_iter().map(Arc::new).collect(),
            http: self.http,
            limits: self.limits,
            observability: self.observability,
            shutdown: self.shutdown,
        })
    }

    fn check_backends(&self) -> Result<(), Problem> {
        let mut defaults: Vec<(&String, &BackendConfig)> = Vec::new();
        for (name, backend) in &self.backends {
            Key::of("backends").require_plain(name)?;
            let key = Key::of("backends").name(name);
            backend.check(&key)?;
            if backend.default {
                if let Some((other, _)) = defaults.iter().find(|(_, other)| other.shares_a_version(backend)) {
                    return Err(key.name("default").problem(format!("{other} is the default too; keep one")));
                }
                defaults.push((name, backend));
            }
        }
        Ok(())
    }

    fn listeners(
        &self,
        flags: Flags,
        directory: &Path,
        inherited: &Transport,
    ) -> Result<Vec<(Address, Profile)>, Problem> {
        let defaults = &self.listener_defaults;
        Key::of("listener_defaults").require(defaults.address.is_none(), "address", "move this to [[listeners]]")?;
        defaults.check(&Key::of("listener_defaults"), defaults)?;
        let (mut listeners, mut seen) = (Vec::new(), HashSet::new());
        for (index, listener) in self.listeners.iter().enumerate() {
            let key = Key::of("listeners").index(index).name("address");
            let address = match &listener.address {
                None | Some(Text(Address::InProcess(_))) => {
                    return Err(key.problem("write \"host:port\" or \"unix:PATH\""));
                }
                Some(Text(address)) if !seen.insert(address) => {
                    return Err(key.problem("this is listed twice; keep one"));
                }
                Some(Text(address)) => address.clone(),
            };
            listener.check(&Key::of("listeners").index(index), defaults)?;
            let transport = listener.transport(&Key::of("listeners").index(index), directory, inherited, flags)?;
            listeners.push((address, listener.profile(defaults, transport)));
        }
        let flagged = flags.listen.or(flags.default_listen.filter(|_| listeners.is_empty()));
        if let Some(address) = flagged.filter(|address| !seen.contains(address)) {
            listeners.insert(0, (address.clone(), defaults.profile(defaults, inherited.clone())));
        }
        Ok(listeners)
    }
}
