//! An issuer's keys, fetched from its URL.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gateway_spec::is_this_machine;
use http::header::ACCEPT;
use http::{StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use reqwest::redirect;
use tidegate_rpc::tls::{self, Connector};
use tidegate_rpc::{BoxError, Reason, Refusal};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::key_set::KeySet;

const FETCH_LIMIT: Duration = Duration::from_secs(5);
/// Anyone can send a token that no key fits, so that causes a fetch only this often.
const COOL_DOWN: Duration = Duration::from_secs(5);
/// The same while there are no keys at all.
const FIRST_COOL_DOWN: Duration = Duration::from_secs(1);
/// While fetches fail they are repeated this often with no call, so that the problem ends when the outage does.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
const MAX_BYTES: usize = 1 << 20;
const USABLE_KEYS: &str = "RSA (2048 to 8192 bits), P-256, P-384 or Ed25519";

/// Fetches when keys are needed, not on a timer, so an unused provider and `tidegate check` call nobody.
pub struct Jwks {
    url: Uri,
    /// `None` for `http://`.
    connector: Option<Connector>,
    refresh: Duration,
    /// Keys that could not be fetched again for this long are not believed.
    max_age: Duration,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// The last good answer, and its time.
    keys: Option<(Arc<KeySet>, Instant)>,
    /// When the last fetch ended.
    tried: Option<Instant>,
    /// Why the last fetch brought no keys.
    failure: Option<String>,
    /// What the log has said of the present outage.
    logged: Option<Outage>,
    /// Cancelled when the running fetch ends.
    fetching: Option<CancellationToken>,
}

/// What is left while an issuer's keys cannot be fetched.
#[derive(Clone, Copy, PartialEq)]
enum Outage {
    /// The last keys are still in use.
    Stale,
    /// They are too old, or there never were any.
    Expired,
    /// The issuer answers, but with no key that can be used.
    Empty,
}

impl Jwks {
    pub fn new(url: Uri, connector: Option<Connector>, refresh: Duration, max_age: Duration) -> Self {
        Self { url, connector, refresh, max_age, cache: Mutex::default() }
    }

    pub(super) fn inherit(self: &Arc<Self>, old: &Self) {
        // The set itself is shared: its tokens were checked against these very keys.
        if self.url == old.url {
            let (keys, was_failing) = {
                let old = old.cache.lock();
                (old.keys.clone(), old.failure.is_some())
            };
            self.cache.lock().keys = keys;
            // The new settings may have mended it. If not, the problem must not vanish with the reload.
            if was_failing {
                self.start_fetch();
            }
        }
    }

    /// `None` unless the last fetch brought no keys.
    fn outage(&self) -> Option<Outage> {
        let cache = self.cache.lock();
        match (&cache.failure, self.unexpired(&cache)) {
            (Some(_), Some(_)) => Some(Outage::Stale),
            (Some(_), None) => Some(Outage::Expired),
            (None, _) => cache.keys.as_ref().is_some_and(|(keys, _)| keys.is_empty()).then_some(Outage::Empty),
        }
    }

    /// Whether its tokens are refused because no keys can be fetched.
    pub fn is_expired(&self) -> bool {
        matches!(self.outage(), Some(Outage::Expired | Outage::Empty))
    }

    pub fn problem(&self) -> Option<String> {
        if self.outage() == Some(Outage::Empty) {
            return Some(format!("{self:?} lists no signing key of {USABLE_KEYS}; its issuer's tokens are refused"));
        }
        let cache = self.cache.lock();
        let cause = cache.failure.as_ref()?;
        let effect = match self.unexpired(&cache) {
            Some((_, fetched)) => {
                let left = Duration::from_secs(self.max_age.saturating_sub(fetched.elapsed()).as_secs());
                format!("the last ones stay in use for {} more", humantime::format_duration(left))
            }
            None if cache.keys.is_some() => "the last ones have expired, so its tokens are refused".to_owned(),
            None => "its tokens are refused".to_owned(),
        };
        Some(format!("cannot fetch an issuer's keys from {self:?}: {cause}; {effect}"))
    }

    /// The last keys and their time, unless they are too old.
    fn unexpired(&self, cache: &Cache) -> Option<(Arc<KeySet>, Instant)> {
        cache.keys.clone().filter(|(_, fetched)| fetched.elapsed() < self.max_age)
    }

    /// Whether `test` holds for the issuer's keys. If those at hand fail it, newer ones are sought.
    pub(super) async fn any(self: &Arc<Self>, test: impl Fn(&KeySet) -> bool) -> Result<bool, Refusal> {
        let (known, failing) = {
            let cache = self.cache.lock();
            (self.unexpired(&cache), cache.failure.is_some())
        };
        if let Some((keys, fetched)) = &known {
            let age = fetched.elapsed();
            if age >= self.refresh {
                self.start_fetch();
            }
            // After a long quiet, a key may have been withdrawn long ago. But an issuer that is down holds up nobody.
            if (age < 2 * self.refresh || failing) && test(keys) {
                return Ok(true);
            }
        }
        if let Some(fetching) = self.start_fetch() {
            Box::pin(fetching.cancelled_owned()).await;
        }
        let (keys, _) = self.unexpired(&self.cache.lock()).ok_or_else(|| {
            let message = "the gateway cannot fetch the keys of the JWT's issuer; try again, and see its log";
            Reason::JwksUnavailable.refusal(message)
        })?;
        Ok(test(&keys))
    }

    /// The running fetch, unless the last one was too recent. It is a task, so that no caller's leaving ends it.
    fn start_fetch(self: &Arc<Self>) -> Option<CancellationToken> {
        let mut cache = self.cache.lock();
        let pause = self.refresh.min(if cache.keys.is_some() { COOL_DOWN } else { FIRST_COOL_DOWN });
        if cache.fetching.is_none() && cache.tried.is_none_or(|tried| tried.elapsed() >= pause) {
            let ended = cache.fetching.insert(CancellationToken::new()).clone().drop_guard();
            let jwks = self.clone();
            tokio::spawn(async move {
                jwks.record(
                    timeout(FETCH_LIMIT, jwks.fetch()).await.unwrap_or_else(|_| Err("no answer in time".into())),
                );
                drop(ended);
                if jwks.outage().is_some() {
                    tokio::spawn(Self::retry(Arc::downgrade(&jwks)));
                }
            });
        }
        cache.fetching.clone()
    }

    /// Does nothing if a call has caused a fetch meanwhile, or a reload has replaced the provider.
    async fn retry(jwks: Weak<Self>) {
        sleep(RETRY_INTERVAL).await;
        let is_due = |jwks: &Arc<Self>| jwks.cache.lock().tried.is_some_and(|tried| tried.elapsed() >= RETRY_INTERVAL);
        if let Some(jwks) = jwks.upgrade().filter(is_due) {
            jwks.start_fetch();
        }
    }

    fn record(&self, fetched: Result<KeySet, BoxError>) {
        let (mut cache, now) = (self.cache.lock(), Instant::now());
        match fetched {
            Ok(keys) => (cache.keys, cache.failure) = (Some((Arc::new(keys), now)), None),
            Err(cause) => cache.failure = Some(cause.to_string()),
        }
        (cache.tried, cache.fetching) = (Some(now), None);
        drop(cache);
        let outage = self.outage();
        let logged = std::mem::replace(&mut self.cache.lock().logged, outage);
        if logged != outage {
            match self.problem() {
                Some(problem) => tracing::warn!("{problem}"),
                None => tracing::info!(url = ?self, "an issuer's keys can be fetched again"),
            }
        }
    }

    async fn fetch(&self) -> Result<KeySet, BoxError> {
        // A redirect could lead to plaintext, or to a host that the operator never named.
        let mut client = reqwest::Client::builder().user_agent("tidegate").redirect(redirect::Policy::none());
        client = match &self.connector {
            Some(connector) => client.tls_backend_preconfigured(connector.config()),
            None => client.tls_certs_only([]),
        };
        // Plaintext is allowed only to this machine, and must not leave it for a proxy.
        if self.url.host().is_some_and(is_this_machine) {
            client = client.no_proxy();
        }
        let request = client.build()?.get(self.url.to_string());
        let response = request.header(ACCEPT, "application/jwk-set+json, application/json").send().await;
        // The error's own text has the URL, whose query may hold a credential.
        let response = response.map_err(|error| tls::cause_of(&error.without_url(), "jwks_ca"))?;
        if response.status() != StatusCode::OK {
            return Err(format!("it answered {}, and only 200 is taken", response.status()).into());
        }
        let body = Limited::new(reqwest::Body::from(response), MAX_BYTES).collect().await;
        Ok(KeySet::jwks(&body.map_err(|error| tls::cause_of(&*error, "jwks_ca"))?.to_bytes())?)
    }
}

/// Leaves out the query, which may hold a credential.
impl fmt::Debug for Jwks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.url.authority().map_or("", |authority| authority.as_str()), self.url.path())
    }
}
