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
use crate::tls::BackendTls;
use crate::values::{Delay, EditableName, Period, Text};

/// The provider that names a caller by its TLS client certificate.
pub const CERTIFICATE: &str = "certificate";
/// The provider that takes Tidegate's own tokens.
pub const TOKEN: &str = "token";
/// The providers that need no `[auth]` table.
pub(crate) const BUILT_IN: [&str; 2] = [CERTIFICATE, TOKEN];
/// Outlasts any ordinary outage of an issuer, but not a key that was withdrawn while its URL was dead.
const JWKS_MAX_AGE: Duration = Duration::from_secs(24 * 60 * 60);

/// A way for callers to prove who they are. Give one of the three tables.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct AuthConfig {
    api_keys: Option<ApiKeysConfig>,
    jwt: Option<JwtConfig>,
    external: Option<ExternalConfig>,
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
    /// Passes claims on to back ends, each in the metadata entry that is given for it. No caller can set those entries.
    #[serde(default)]
    pub claims_to_metadata: BTreeMap<String, Text<EditableName>>,
}

/// A server that speaks Envoy's `envoy.service.auth.v3.Authorization/Check`, and is asked about every call.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExternalConfig {
    /// `host:port`, `https://host:port` or `unix:PATH`.
    pub address: Text<Address>,
    /// How long it has to answer, after which the call is refused. Default: "1s".
    timeout: Option<Period>,
    /// The header in its answer that names the caller. Default: none, so that callers stay anonymous.
    pub caller_header: Option<Text<EditableName>>,
    /// Sent to it with every question.
    #[serde(default)]
    pub context_extensions: BTreeMap<String, String>,
    pub tls: Option<BackendTls>,
}

impl ExternalConfig {
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Period::seconds(1)).get()
    }

    fn settle(mut self, key: &Key, directory: &Path) -> Result<ProviderSpec, Problem> {
        let is_callable = !matches!(self.address.0, Address::InProcess(_) | Address::Tcp { port: 0, .. });
        key.require(is_callable, "address", "write host:port or unix:PATH")?;
        if let Some(tls) = &mut self.tls {
            let key = key.name("tls");
            key.require(tls.server_name.is_none(), "server_name", "the name is that in `address`; remove this")?;
            tls.settle(&key, directory)?;
        }
        Ok(ProviderSpec::External(Box::new(self)))
    }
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
    External(Box<ExternalConfig>),
}

impl ProviderSpec {
    pub fn header(&self) -> Option<&HeaderName> {
        match self {
            Self::ApiKeys { header, .. } | Self::Jwt { header, .. } => Some(header),
            Self::External(_) => None,
        }
    }

    /// The metadata in which it tells back ends about a caller, and which no caller may therefore send.
    pub fn vouches_for(&self) -> Vec<&HeaderName> {
        match self {
            Self::ApiKeys { .. } => Vec::new(),
            Self::Jwt { config, .. } => config.claims_to_metadata.values().map(|name| name.header()).collect(),
            Self::External(config) => config.caller_header.iter().map(|name| name.header()).collect(),
        }
    }

    pub(crate) fn names_callers(&self) -> bool {
        !matches!(self, Self::External(config) if config.caller_header.is_none())
    }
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
        let provider = match (config.api_keys, config.jwt, config.external) {
            (Some(ApiKeysConfig { file, header }), None, None) => ProviderSpec::ApiKeys {
                header: header.map_or(HeaderName::from_static("x-api-key"), |name| name.header().clone()),
                file: directory.join(file),
            },
            (None, Some(jwt), None) => jwt.settle(&key.name("jwt"), directory)?,
            (None, None, Some(external)) => external.settle(&key.name("external"), directory)?,
            _ => return Err(key.problem("give one of api_keys, jwt and external")),
        };
        Ok((name, provider))
    };
    let providers: BTreeMap<_, _> = tables.into_iter().map(provider).collect::<Result<_, Problem>>()?;
    for (name, provider) in &providers {
        let vouched = provider.vouches_for();
        for (place, header) in vouched.iter().enumerate() {
            let is_credential = *header == AUTHORIZATION || providers.values().any(|it| it.header() == Some(header));
            let is_taken = is_credential
                || ["x-forwarded-for", "idempotency-key"].contains(&header.as_str())
                || vouched[..place].contains(header);
            if is_taken || header.as_str().ends_with("-bin") {
                let message = format!("{header} has another use; choose a name of its own, such as \"x-tenant\"");
                return Err(Key::of("auth").name(name).problem(message));
            }
        }
    }
    Ok(providers)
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
