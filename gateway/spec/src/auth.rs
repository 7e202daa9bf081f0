//! `[auth.NAME]`, and the keys of a route that say who may call and how often.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderName, Uri};
use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_rpc::Address;
use tidegate_rpc::tls::ClientFiles;

use crate::algorithm::Algorithm;
use crate::error::{Key, Problem};
use crate::names::is_name;
use crate::values::{Delay, EditableName, Glob, Period, Text};

/// The provider that names a caller by its TLS client certificate.
pub const CERTIFICATE: &str = "certificate";
/// The provider that takes Tidegate's own tokens.
pub const TOKEN: &str = "token";
/// The providers that need no `[auth]` table.
pub(crate) const BUILT_IN: [&str; 2] = [CERTIFICATE, TOKEN];
/// Outlasts any ordinary outage of an issuer, but not a key that was withdrawn while its URL was dead.
const JWKS_MAX_AGE: Duration = Duration::from_secs(24 * 60 * 60);

/// A way for callers to prove who they are. Give one of the two tables.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct AuthConfig {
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
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JwtConfig {
    /// What the claim `iss` must be.
    pub issuer: String,
    /// The claim `aud` must have one of these or, in a token with no `aud`, `client_id`.
    pub audiences: Vec<String>,
    /// Where the issuer publishes its keys: `https://`, or `http://` on this machine.
    jwks_url: Option<String>,
    /// The authorities of that server, as PEM. Default: the system's.
    jwks_ca: Option<PathBuf>,
    /// The age at which those keys are fetched again. Default: "5m".
    jwks_refresh: Option<Period>,
    /// The age at which they stop being believed, if they cannot be fetched again. Default: "24h", or twice
    /// `jwks_refresh` if that is longer.
    jwks_max_age: Option<Period>,
    /// Public keys or certificates as PEM, or a JWK set.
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
pub struct CallerRule {
    /// Matches the verified caller, `PROVIDER:NAME`, as a glob. Default: anyone.
    pub caller: Option<Text<Glob>>,
    /// Matches the method name, as a glob. Default: any.
    pub method: Option<Text<Glob>>,
}

/// How often calls may start, on each gateway.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    /// So many in each `per`.
    calls: NonZeroU32,
    /// Default: "1s".
    per: Option<Period>,
    /// How many may start at once after a quiet time. Default: `calls`.
    burst: Option<NonZeroU32>,
}

impl RateLimit {
    /// The time that earns one call.
    pub fn interval(self) -> Duration {
        self.per.unwrap_or(Period::seconds(1)).get() / self.calls.get()
    }

    pub fn burst(self) -> u32 {
        self.burst.unwrap_or(self.calls).get()
    }
}

/// An `[auth.NAME]` table, checked. `header` carries the credential.
#[derive(Debug)]
pub enum ProviderSpec {
    ApiKeys { header: HeaderName, file: PathBuf },
    Jwt { header: HeaderName, config: Box<JwtConfig>, keys: KeyLocation },
}

/// Where the keys that sign JWTs are found.
#[derive(Debug)]
pub enum KeyLocation {
    Url { url: Uri, tls: Option<ClientFiles>, refresh: Duration, max_age: Duration },
    PublicFile(PathBuf),
    SecretFile(PathBuf),
}

/// Checks every provider, and makes its paths start from `directory`.
pub(crate) fn providers(
    tables: BTreeMap<String, AuthConfig>,
    directory: &Path,
) -> Result<BTreeMap<String, ProviderSpec>, Problem> {
    let provider = |(name, config): (String, AuthConfig)| {
        let key = Key::of("auth");
        key.require_plain(&name)?;
        key.require(!BUILT_IN.contains(&name.as_str()), &name, "this name is built in; choose another")?;
        let key = key.name(&name);
        let provider = match (config.api_keys, config.jwt) {
            (Some(ApiKeysConfig { file, header }), None) => ProviderSpec::ApiKeys {
                header: header.map_or(HeaderName::from_static("x-api-key"), |name| name.header().clone()),
                file: directory.join(file),
            },
            (None, Some(jwt)) => jwt.settle(&key.name("jwt"), directory)?,
            _ => return Err(key.problem("give either api_keys or jwt")),
        };
        Ok((name, provider))
    };
    tables.into_iter().map(provider).collect()
}

/// Whether the host of a URL is a loopback address or `localhost`.
pub fn is_this_machine(host: &str) -> bool {
    format!("{host}:80").parse().is_ok_and(|address: Address| address.is_loopback())
}

impl JwtConfig {
    pub fn algorithms(&self) -> &[Algorithm] {
        self.algorithms.as_deref().unwrap_or(self.possible_algorithms())
    }

    pub fn leeway(&self) -> Duration {
        self.leeway.unwrap_or(Delay::seconds(30)).get()
    }

    pub fn caller_claim(&self) -> &str {
        self.caller_claim.as_deref().unwrap_or("sub")
    }

    fn possible_algorithms(&self) -> &'static [Algorithm] {
        if self.secret_file.is_some() { Algorithm::SHARED } else { Algorithm::PUBLIC }
    }

    fn settle(self, key: &Key, directory: &Path) -> Result<ProviderSpec, Problem> {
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
            (Some(url), None, None) => self.jwks(url, key, directory)?,
            (None, Some(file), None) => KeyLocation::PublicFile(directory.join(file)),
            (None, None, Some(file)) => KeyLocation::SecretFile(directory.join(file)),
            _ => return Err(key.clone().problem("give one of jwks_url, key_file and secret_file")),
        };
        let header = self.header.as_ref().map_or(AUTHORIZATION, |name| name.header().clone());
        Ok(ProviderSpec::Jwt { header, config: Box::new(self), keys })
    }

    fn jwks(&self, url: &str, key: &Key, directory: &Path) -> Result<KeyLocation, Problem> {
        let malformed = || key.name("jwks_url").problem("write https://HOST/PATH, with no user or password");
        let url: Uri = url.parse().map_err(|_| malformed())?;
        let authority = url.authority().filter(|authority| !authority.as_str().contains('@')).ok_or_else(malformed)?;
        let tls = match url.scheme_str() {
            Some("https") => {
                Some(ClientFiles { ca: self.jwks_ca.as_ref().map(|ca| directory.join(ca)), key_pair: None })
            }
            Some("http") => {
                let local = is_this_machine(authority.host());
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
        Ok(KeyLocation::Url { url, tls, refresh, max_age })
    }
}

impl CallerRule {
    /// A denial that can never match would leave a route open in silence.
    pub fn check(&self, key: &Key, providers: &[String]) -> Result<(), Problem> {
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
