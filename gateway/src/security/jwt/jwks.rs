//! An issuer's keys, fetched from its URL.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, HOST, USER_AGENT};
use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tidegate_rpc::tls::{Connector, Protocol};
use tidegate_rpc::{BoxError, Stream, status};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::key_set::KeySet;

const FETCH_LIMIT: Duration = Duration::from_secs(5);
/// Anyone can send a token that no key fits, so that causes a fetch only this often.
const COOL_DOWN: Duration = Duration::from_secs(5);
/// The same while there are no keys at all.
const FIRST_COOL_DOWN: Duration = Duration::from_secs(1);
const MAX_BYTES: usize = 1 << 20;

/// Fetches when keys are needed, not on a timer, so an unused provider and `tidegate check` call nobody.
pub(crate) struct Jwks {
    url: Uri,
    /// `None` for `http://`.
    connector: Option<Connector>,
    refresh: Duration,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// The last good answer, and its time.
    keys: Option<(Arc<KeySet>, Instant)>,
    /// When the last fetch ended.
    tried: Option<Instant>,
    /// The last fetch brought no keys.
    failing: bool,
    /// Cancelled when the running fetch ends.
    fetching: Option<CancellationToken>,
}

impl Jwks {
    pub(crate) fn new(url: Uri, connector: Option<Connector>, refresh: Duration) -> Self {
        Self { url, connector, refresh, cache: Mutex::default() }
    }

    pub(super) fn inherit(&self, old: &Self) {
        // The set itself is shared: its tokens were checked against these very keys.
        if self.url == old.url {
            // One lock at a time, since the first configuration inherits from itself.
            let keys = old.cache.lock().keys.clone();
            self.cache.lock().keys = keys;
        }
    }

    /// Whether `test` holds for the issuer's keys. If those at hand fail it, newer ones are sought.
    pub(super) async fn any(self: &Arc<Self>, test: impl Fn(&KeySet) -> bool) -> Result<bool, Status> {
        let (known, failing) = {
            let cache = self.cache.lock();
            (cache.keys.clone(), cache.failing)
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
        let (keys, _) = self.cache.lock().keys.clone().ok_or_else(|| {
            let message = "the gateway cannot fetch the keys of the JWT's issuer; try again, and see its log";
            status::error(Code::Unavailable, "JWKS_UNAVAILABLE", message)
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
            });
        }
        cache.fetching.clone()
    }

    fn record(&self, fetched: Result<KeySet, BoxError>) {
        let (mut cache, now) = (self.cache.lock(), Instant::now());
        let failing = fetched.is_err();
        match fetched {
            Ok(keys) => cache.keys = Some((Arc::new(keys), now)),
            Err(cause) if !cache.failing => {
                tracing::warn!(url = ?self, %cause, "cannot fetch an issuer's keys; any known ones stay in use");
            }
            Err(_) => {}
        }
        (cache.tried, cache.failing, cache.fetching) = (Some(now), failing, None);
    }

    async fn fetch(&self) -> Result<KeySet, BoxError> {
        let authority = self.url.authority().ok_or("the URL has no host")?;
        let host = authority.host().trim_matches(['[', ']']);
        let port = authority.port_u16().unwrap_or(if self.connector.is_some() { 443 } else { 80 });
        let mut stream: Stream = Box::pin(TcpStream::connect((host, port)).await?);
        if let Some(connector) = &self.connector {
            (stream, _) = connector.connect(host, stream, Protocol::Http1).await?;
        }
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = Request::get(self.url.path_and_query().map_or("/", |path| path.as_str()))
            .header(HOST, authority.as_str())
            .header(ACCEPT, "application/jwk-set+json, application/json")
            .header(USER_AGENT, "tidegate")
            .body(Empty::<Bytes>::new())?;
        let response = sender.send_request(request).await?;
        if response.status() != StatusCode::OK {
            return Err(format!("it answered {}, and only 200 is taken", response.status()).into());
        }
        Ok(KeySet::jwks(&Limited::new(response.into_body(), MAX_BYTES).collect().await?.to_bytes())?)
    }
}

/// Leaves out the query, which may hold a credential.
impl fmt::Debug for Jwks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.url.authority().map_or("", |authority| authority.as_str()), self.url.path())
    }
}
