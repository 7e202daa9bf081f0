//! Signs JWTs, and publishes the keys for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// The provider `users`, less the source of its keys.
pub(crate) const USERS: &str = "[auth.users.jwt]\nissuer = 'https://issuer.test'\naudiences = ['shop']\n";

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("a clock").as_secs()
}

/// Carol's good claims, with one changed.
pub(crate) fn claims(name: &str, value: Value) -> Value {
    let mut claims = json!({ "iss": "https://issuer.test", "aud": "shop", "sub": "carol", "exp": now() + 3600 });
    claims[name] = value;
    claims
}

pub(crate) fn token(header: &Value, claims: &Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> String {
    let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(sign(signed.as_bytes())))
}

pub(crate) struct SigningKey(u8, Ed25519KeyPair);

impl SigningKey {
    pub(crate) fn new(id: u8) -> Self {
        Self(id, Ed25519KeyPair::from_seed_unchecked(&[id; 32]).expect("a seed"))
    }

    pub(crate) fn sign(&self, claims: &Value) -> String {
        token(&json!({ "alg": "EdDSA", "kid": self.0.to_string() }), claims, |bytes| self.1.sign(bytes).as_ref().into())
    }

    pub(crate) fn good_token(&self) -> String {
        self.sign(&claims("scope", json!("orders")))
    }

    pub(crate) fn jwks(&self) -> String {
        let x = URL_SAFE_NO_PAD.encode(self.1.public_key());
        json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "kid": self.0.to_string(), "x": x }] }).to_string()
    }
}

/// Answers 503 while its `document` is `None`.
pub(crate) struct Publisher {
    pub(crate) url: String,
    pub(crate) document: watch::Sender<Option<String>>,
    fetches: Arc<AtomicUsize>,
    _server: AbortOnDropHandle<()>,
}

impl Publisher {
    pub(crate) async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port");
        let url = format!("http://{}/keys", listener.local_addr().expect("an address"));
        let ((document, current), fetches) = (watch::channel(None::<String>), Arc::new(AtomicUsize::new(0)));
        let counter = fetches.clone();
        let server = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let mut lines = BufReader::new(stream).lines();
                while lines.next_line().await.is_ok_and(|line| line.is_some_and(|line| !line.is_empty())) {}
                let (status, body) = current.borrow().clone().map_or((503, String::new()), |body| (200, body));
                counter.fetch_add(1, Ordering::Relaxed);
                let response = format!("HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{body}", body.len());
                let _ = lines.get_mut().write_all(response.as_bytes()).await;
            }
        });
        Self { url, document, fetches, _server: AbortOnDropHandle::new(server) }
    }

    pub(crate) fn fetches(&self) -> usize {
        self.fetches.load(Ordering::Relaxed)
    }
}
