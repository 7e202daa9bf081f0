//! `[auth.NAME]`, and the keys of a route that say who may call and how often.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderName, Uri};
use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_rpc::Address;
use tidegate_rpc::auth::Keys;
use tidegate_rpc::tls::{ClientFiles, Connector};

use super::RouteConfig;
use super::error::{Key, Problem, suggest};
use super::route::is_name;
use super::values::{Delay, EditableName, Glob, Loaded, Period, Text};
use crate::metadata::CALLER;
use crate::security::{Algorithm, Guard, Jwks, Jwt, KeySource, Kind, Provider, Providers};

/// Outlasts any ordinary outage of an issuer, but not a key that was withdrawn while its URL was dead.
const JWKS_MAX_AGE: Duration = Duration::from_secs(24 * 60 * 60);

/// A way for callers to prove who they are. Give one of the two tables.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct AuthConfig {
    api_keys: Option<ApiKeysConfig>,
    jwt: Option<JwtConfig>,
}

/// Secrets that the gateway's operator hands out.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ApiKeysConfig {
    /// The keys, as `tidegate token add` writes them.
    file: PathBuf,
    /// The metadata entry that carries the key. Default: "x-api-key".
    header: Option<Text<EditableName>>,
}

/// Tokens that an issuer signs. Give one of `jwks_url`, `key_file` and `secret_file`.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct JwtConfig {
    /// What the claim `iss` must be.
    pub(crate) issuer: String,
    /// The claim `aud` must have one of these.
    pub(crate) audiences: Vec<String>,
    /// Where the issuer publishes its keys: `https://`, or `http://` on this machine.
    jwks_url: Option<String>,
    /// The authorities of that server, as PEM. Default: the system's.
    jwks_ca: Option<PathBuf>,
    /// The age at which those keys are fetched again. Default: "5m".
    jwks_refresh: Option<Period>,
    /// The age at which they stop being believed, if they cannot be fetched again. Default: "24h", or twice
    /// `jwks_refresh` if that is longer.
    jwks_max_age: Option<Period>,
    /// Public keys, as PEM or as a JWK set.
    key_file: Option<PathBuf>,
    /// Shared secrets, one a line.
    secret_file: Option<PathBuf>,
    /// Default: all that suit the kind of key.
    algorithms: Option<Vec<Algorithm>>,
    /// How far the issuer's clock may differ from ours. Default: "30s".
    leeway: Option<Delay>,
    /// The claim that names the caller. Default: "sub".
    caller_claim: Option<String>,
    /// The metadata entry that carries the token. Default: "authorization".
    header: Option<Text<EditableName>>,
}

/// Some callers' calls to some methods.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CallerRule {
    /// Matches the verified caller, `PROVIDER:NAME`, as a glob. Default: anyone.
    pub(crate) caller: Option<Text<Glob>>,
    /// Matches the method name, as a glob. Default: any.
    pub(crate) method: Option<Text<Glob>>,
}

/// How often calls may start, on each gateway.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RateLimit {
    /// So many in each `per`.
    calls: NonZeroU32,
    /// Default: "1s".
    per: Option<Period>,
    /// How many may start at once after a quiet time. Default: `calls`.
    burst: Option<NonZeroU32>,
}

impl RateLimit {
    /// The time that earns one call.
    pub(crate) fn interval(self) -> Duration {
        self.per.unwrap_or(Period::seconds(1)).get() / self.calls.get()
    }

    pub(crate) fn burst(self) -> u32 {
        self.burst.unwrap_or(self.calls).get()
    }
}

/// Reads the files of every provider. Their paths start from `directory`.
pub(super) fn providers(tables: BTreeMap<String, AuthConfig>, directory: &Path) -> Result<Providers, Problem> {
    let provider = |(name, config): (String, AuthConfig)| {
        let key = Key::of("auth");
        key.require_plain(&name)?;
        key.require(!Providers::BUILT_IN.contains(&name.as_str()), &name, "this name is built in; choose another")?;
        let key = key.name(&name);
        let kind = match (config.api_keys, config.jwt) {
            (Some(keys), None) => keys.load(&key.name("api_keys"), directory)?,
            (None, Some(jwt)) => jwt.load(&key.name("jwt"), directory)?,
            _ => return Err(key.problem("give either api_keys or jwt")),
        };
        Ok(Provider::new(&name, kind))
    };
    tables.into_iter().map(provider).collect::<Result<_, _>>().map(Providers::new)
}

impl ApiKeysConfig {
    fn load(self, key: &Key, directory: &Path) -> Result<Kind, Problem> {
        let header = self.header.map_or(HeaderName::from_static("x-api-key"), |name| name.header().clone());
        Ok(Kind::ApiKeys { header, keys: key.name("file").blame(Keys::file(&directory.join(self.file)))? })
    }
}

impl JwtConfig {
    pub(crate) fn algorithms(&self) -> &[Algorithm] {
        self.algorithms.as_deref().unwrap_or(self.possible_algorithms())
    }

    pub(crate) fn leeway(&self) -> Duration {
        self.leeway.unwrap_or(Delay::seconds(30)).get()
    }

    pub(crate) fn caller_claim(&self) -> &str {
        self.caller_claim.as_deref().unwrap_or("sub")
    }

    fn possible_algorithms(&self) -> &'static [Algorithm] {
        if self.secret_file.is_some() { Algorithm::SHARED } else { Algorithm::PUBLIC }
    }

    fn load(self, key: &Key, directory: &Path) -> Result<Kind, Problem> {
        key.require(!self.audiences.is_empty(), "audiences", "no token could pass; name an audience")?;
        key.require(!self.algorithms().is_empty(), "algorithms", "no token could pass; name an algorithm")?;
        let suited = self.algorithms().iter().all(|algorithm| self.possible_algorithms().contains(algorithm));
        key.require(suited, "algorithms", "HS256, HS384 and HS512 go with secret_file, and the others with keys")?;
        for (name, given) in [
            ("jwks_ca", self.jwks_ca.is_some()),
            ("jwks_refresh", self.jwks_refresh.is_some()),
            ("jwks_max_age", self.jwks_max_age.is_some()),
        ] {
            key.require(!given || self.jwks_url.is_some(), name, "this has no effect; add jwks_url")?;
        }
        let keys = match (&self.jwks_url, &self.key_file, &self.secret_file) {
            (Some(url), None, None) => KeySource::Url(Arc::new(self.jwks(url, key, directory)?)),
            (None, Some(file), None) => key.name("key_file").blame(KeySource::public(&directory.join(file)))?,
            (None, None, Some(file)) => key.name("secret_file").blame(KeySource::secrets(&directory.join(file)))?,
            _ => return Err(key.clone().problem("give one of jwks_url, key_file and secret_file")),
        };
        let header = self.header.as_ref().map_or(AUTHORIZATION, |name| name.header().clone());
        Ok(Kind::Jwt { header, jwt: Box::new(Jwt::new(self, keys)) })
    }

    fn jwks(&self, url: &str, key: &Key, directory: &Path) -> Result<Jwks, Problem> {
        let malformed = || key.name("jwks_url").problem("write https://HOST/PATH, with no user or password");
        let url: Uri = url.parse().map_err(|_| malformed())?;
        let authority = url.authority().filter(|authority| !authority.as_str().contains('@')).ok_or_else(malformed)?;
        let connector = match url.scheme_str() {
            Some("https") => {
                let files = ClientFiles { ca: self.jwks_ca.as_ref().map(|ca| directory.join(ca)), key_pair: None };
                Some(key.name("jwks_ca").blame(Connector::new(&files))?)
            }
            Some("http") => {
                let local = format!("{}:80", authority.host()).parse().is_ok_and(|at: Address| at.is_loopback());
                key.require(local, "jwks_url", "anyone on the way could replace the keys; use https://")?;
                key.require(self.jwks_ca.is_none(), "jwks_ca", "this has no effect; use https:// in jwks_url")?;
                None
            }
            _ => return Err(malformed()),
        };
        let refresh = self.jwks_refresh.unwrap_or(Period::seconds(300)).get();
        let max_age = self.jwks_max_age.map_or(JWKS_MAX_AGE.max(2 * refresh), |age| age.get());
        key.require(
            max_age > refresh,
            "jwks_max_age",
            "keys would expire before they are fetched again; make this longer than jwks_refresh",
        )?;
        Ok(Jwks::new(url, connector, refresh, max_age))
    }
}

impl RouteConfig {
    /// Gives the route its guard, if it asks anything of callers.
    pub(super) fn secure(&mut self, key: &Key, providers: &Providers) -> Result<(), Problem> {
        let unforgeable = self.metadata.keys().all(|name| name.0.0 != CALLER);
        let advice = "a route would see the caller's own tidegate-caller, which anyone can send; use auth and allow";
        key.require(unforgeable, "metadata", advice)?;
        let find = |(index, name): (usize, &String)| {
            let unknown = || format!("there is no [auth.{name}]; {}", suggest(name, providers.names()));
            providers.get(name).cloned().ok_or_else(|| key.name("auth").index(index).problem(unknown()))
        };
        let chosen = self.auth.iter().enumerate().map(find).collect::<Result<Vec<_>, _>>()?;
        for (name, rules) in [("allow", self.allow.as_deref().unwrap_or_default()), ("deny", self.deny.as_slice())] {
            for (index, rule) in rules.iter().enumerate() {
                rule.check(&key.name(name).index(index), &self.auth)?;
            }
        }
        if self.is_guarded() || self.rate_limit.is_some() || self.caller_rate_limit.is_some() {
            self.guard = Loaded::new(Arc::new(Guard::new(self, chosen)));
        }
        Ok(())
    }

    /// Whether a service's or method's `name` fits its `glob`. Some servers find names in any case, so another case must
    /// be no way around a restriction.
    pub(crate) fn fits(&self, glob: &Glob, name: &str) -> bool {
        if self.is_guarded() { glob.matches_any_case(name) } else { glob.matches(name) }
    }
}

impl CallerRule {
    /// A denial that can never match would leave a route open in silence.
    fn check(&self, key: &Key, providers: &[String]) -> Result<(), Problem> {
        let bare = self.method.as_ref().is_none_or(|method| is_name(method));
        key.require(bare, "method", "write the method's name alone, such as \"GetOrder\" or \"Get*\"")?;
        let Some(caller) = self.caller.as_ref().map(|glob| glob.as_str()) else { return Ok(()) };
        let first = providers.first().ok_or_else(|| key.name("caller").problem("nobody is verified here; add auth"))?;
        let fixed = caller.split(['*', '?']).next().unwrap_or_default();
        let possible = |name: &String| {
            let prefix = format!("{name}:");
            fixed.starts_with(&prefix) || (fixed != caller && prefix.starts_with(fixed))
        };
        let advice = format!("start with a name from this route's auth, as in \"{first}:NAME\"");
        key.require(providers.iter().any(possible), "caller", &advice)?;
        let escaped = caller.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',');
        key.require(escaped, "caller", "percent-encode spaces, commas and what is not ASCII, as tidegate-caller does")
    }
}
