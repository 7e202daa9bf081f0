//! The configuration file: its shape, and how it is read and checked. The comments on fields are its JSON Schema's.

mod auth;
mod backend;
mod durable;
mod error;
mod guards;
mod listener;
mod observability;
mod reload;
mod route;
mod secrets;
#[cfg(test)]
mod tests;
mod tls;
mod values;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_rpc::Address;

use self::auth::AuthConfig;
pub(crate) use self::auth::{CallerRule, JwtConfig, RateLimit};
pub(crate) use self::backend::{BackendConfig, Balance, BudgetConfig, EjectionConfig, SchemaConfig};
pub use self::error::ConfigError;
use self::error::{Key, Problem};
use self::listener::ListenerConfig;
pub(crate) use self::listener::{Offer, Offers, Profile};
pub(crate) use self::observability::ObservabilityConfig;
pub(crate) use self::reload::{Version, check_reload};
pub(crate) use self::route::{Durability, HedgeConfig, MirrorConfig, RetryConfig, RouteConfig};
pub use self::secrets::SecretFileCheck;
pub(crate) use self::tls::Transport;
pub(crate) use self::values::Size;
use self::values::{Delay, Period, Text};
use crate::edge::HttpConfig;
use crate::engine::METADATA_CEILING;
use crate::schema::Schema;
use crate::security::Providers;

const MAX_FILE_BYTES: u64 = 16 << 20;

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
pub(crate) struct LimitsConfig {
    /// Of a call's request headers, response headers or trailers. From "1KiB" to "512KiB". Default: "64KiB".
    pub(crate) max_metadata_size: Size,
    /// The bytes that wait for slow readers or to be converted, over all calls. Default: "1GiB".
    pub(crate) max_buffered_size: Size,
    /// The most of one request that is kept, so that it can be sent again. Default: "2MiB".
    pub(crate) max_replay_size_per_call: Size,
    /// The same over all calls. Default: "128MiB".
    pub(crate) max_replay_size: Size,
    /// How long a request that the gateway gathers may take over each 16 KiB. Default: "30s".
    pub(crate) body_timeout: Period,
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
pub(crate) struct ShutdownConfig {
    /// How long to go on as usual after readiness has failed, so that load balancers notice. Default: "0s".
    pub(crate) delay: Delay,
    /// How long running calls then have to finish. Default: "10s".
    pub(crate) grace: Delay,
}

impl Default for ShutdownConfig {
    fn default() -> Self {
        Self { delay: Delay::seconds(0), grace: Delay::seconds(10) }
    }
}

/// The file and the flags together, checked.
#[derive(Debug)]
pub(crate) struct Settings {
    pub(crate) listeners: Vec<(Address, Profile)>,
    pub(crate) backends: BTreeMap<String, Arc<BackendConfig>>,
    /// Of the back ends whose schema is in files.
    pub(crate) schemas: BTreeMap<String, Arc<Schema>>,
    pub(crate) providers: Providers,
    pub(crate) routes: Vec<Arc<RouteConfig>>,
    /// For calls that no route matches. In a guarded configuration, its guard refuses them all.
    pub(crate) default_route: Arc<RouteConfig>,
    pub(crate) http: HttpConfig,
    pub(crate) limits: LimitsConfig,
    pub(crate) observability: ObservabilityConfig,
    pub(crate) shutdown: ShutdownConfig,
}

/// The JSON Schema of the configuration file.
pub fn json_schema() -> String {
    format!("{:#}\n", schemars::schema_for!(File).as_value())
}

/// The text of a configuration file. It blocks.
pub(crate) fn read(path: &Path) -> Result<String, ConfigError> {
    let error = |text: &str, offset, message| ConfigError::new(Some(path), text, offset, String::new(), message);
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| error("", None, format!("cannot be read: {cause}")))? as u64 > MAX_FILE_BYTES {
        return Err(error("", None, format!("is over the limit of {MAX_FILE_BYTES} bytes")));
    }
    match String::from_utf8(bytes) {
        Ok(text) => Ok(text.strip_prefix('\u{feff}').unwrap_or(&text).replace("\r\n", "\n")),
        Err(bad) => {
            let (text, offset) = (String::from_utf8_lossy(bad.as_bytes()), bad.utf8_error().valid_up_to());
            Err(error(&text, Some(offset), "this is not UTF-8; save the file in that encoding".to_owned()))
        }
    }
}

impl Settings {
    /// Reads `text`, which came from `flags.file`, and the schema files that it names. It blocks.
    pub(crate) fn parse(text: &str, flags: &crate::Config) -> Result<Self, ConfigError> {
        let path = flags.file.as_deref();
        let malformed = |key: String, error: &toml::de::Error| {
            ConfigError::new(path, text, error.span().map(|span| span.start), key, error::reword(error.message()))
        };
        let document = toml::Deserializer::parse(text).map_err(|error| {
            let repeated = error.span().filter(|_| error.message() == "duplicate key").and_then(|span| text.get(span));
            malformed(repeated.unwrap_or_default().to_owned(), &error)
        })?;
        let file: File = serde_path_to_error::deserialize(document)
            .map_err(|error| malformed(error.path().to_string().trim_matches('.').to_owned(), error.inner()))?;
        let located =
            |Problem { key, message }| ConfigError::new(path, text, key.offset(text), key.to_string(), message);
        let settings = file.settle(flags).map_err(located)?;
        if let (Some(check), Some(path)) = (&flags.secret_file_check, path) {
            check.apply(text, path).map_err(located)?;
        }
        Ok(settings)
    }

    /// Takes over what `old` has fetched and counted.
    pub(crate) fn inherit(&self, old: &Self) {
        self.providers.inherit(&old.providers);
        let guards: HashMap<_, _> = old.routes.iter().rev().filter_map(|route| route.guarded()).collect();
        for (matched, guard) in self.routes.iter().filter_map(|route| route.guarded()) {
            guards.get(&matched).inspect(|old| guard.inherit(old));
        }
    }
}

impl File {
    fn settle(mut self, flags: &crate::Config) -> Result<Settings, Problem> {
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
        let readable = (1024..=METADATA_CEILING as usize / 2).contains(&self.limits.max_metadata_size.get());
        Key::of("limits").require(readable, "max_metadata_size", "write a size from \"1KiB\" to \"512KiB\"")?;

        let directory = flags.file.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        self.observability.anchor(directory);
        let providers = auth::providers(std::mem::take(&mut self.auth), directory)?;
        for (index, route) in self.routes.iter_mut().enumerate() {
            route.secure(&Key::of("routes").index(index), &providers)?;
        }
        guards::check(&self.routes)?;
        let mut schemas = BTreeMap::new();
        for (name, backend) in &mut self.backends {
            backend.secure(&Key::of("backends").name(name), directory)?;
            backend.schema.anchor(directory);
            if let Some(loaded) = backend.schema.load() {
                let key = if backend.schema.descriptor_set.is_some() { "descriptor_set" } else { "proto_files" };
                let key = Key::of("backends").name(name).name("schema").name(key);
                schemas.insert(name.clone(), Arc::new(loaded.map_err(|message| key.problem(message))?));
            }
        }
        Ok(Settings {
            listeners: self.listeners(flags, directory)?,
            backends: self.backends.into_iter().map(|(name, backend)| (name, Arc::new(backend))).collect(),
            schemas,
            providers,
            default_route: Arc::new(guards::default_route(&self.routes)),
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

    fn listeners(&self, flags: &crate::Config, directory: &Path) -> Result<Vec<(Address, Profile)>, Problem> {
        let defaults = &self.listener_defaults;
        Key::of("listener_defaults").require(defaults.address.is_none(), "address", "move this to [[listeners]]")?;
        defaults.check(&Key::of("listener_defaults"))?;
        let inherited = defaults.transport(&Key::of("listener_defaults"), directory, &Transport::AsFlagged)?;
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
            listener.check(&Key::of("listeners").index(index))?;
            let transport = listener.transport(&Key::of("listeners").index(index), directory, &inherited)?;
            listeners.push((address, listener.profile(defaults, transport)));
        }
        let flagged = flags.listen.as_ref().or(flags.default_listen.as_ref().filter(|_| listeners.is_empty()));
        if let Some(address) = flagged.filter(|address| !seen.contains(address)) {
            listeners.insert(0, (address.clone(), defaults.profile(defaults, inherited)));
        }
        Ok(listeners)
    }
}
