//! The server's side of TLS.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_rustls::TlsAcceptor;

use super::certificates::Certificates;
use super::plaintext::answer_plaintext;
use super::{ClientName, ClientProof, KeyPairFiles, Protocol, VERSIONS_SUPPORTED, pem, provider};
use crate::watched::{Contents, FileError, Watched};
use crate::{Response, Stream};

/// The first byte of every TLS connection.
const HANDSHAKE_RECORD: u8 = 22;
/// How long a refused client has to read why.
const LINGER: Duration = Duration::from_secs(1);
/// Strangers can fail handshakes at will, so they do not get a line of the log each.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// What a server presents, and whom it lets in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerFiles {
    /// The server's own certificate.
    pub key_pair: KeyPairFiles,
    /// For the clients that ask for one of their names.
    pub other_key_pairs: Vec<KeyPairFiles>,
    /// The authorities of client certificates. With none, clients are not asked for one.
    pub client_ca: Option<PathBuf>,
    /// Lets in clients that have no certificate, in spite of `client_ca`.
    pub client_optional: bool,
}

/// Answers TLS handshakes, for HTTP/2 and HTTP/1.1.
#[derive(Clone, Debug)]
pub struct Acceptor {
    /// Expires with the authorities of client certificates.
    trust: Watched<Trust>,
    /// Takes its place then, where clients need no certificate.
    anonymous: Option<Arc<ServerConfig>>,
    needs_certificate: bool,
    last_complaint: Arc<Mutex<Option<Instant>>>,
}

/// Whom one reading of the files lets in.
pub(super) struct Trust {
    config: Arc<ServerConfig>,
    /// Unset if clients are not asked for a certificate.
    pub(super) verifier: Option<Arc<dyn ClientCertVerifier>>,
}

/// A connection after its handshake.
pub struct Accepted {
    /// Its plain bytes.
    pub stream: Stream,
    /// Set if the client proved a certificate that has a name.
    pub client: Option<ClientName>,
    /// To be checked at each call.
    pub proof: ClientProof,
}

impl Acceptor {
    /// Reads the files, and follows them from now on.
    pub fn new(files: &ServerFiles) -> Result<Self, FileError> {
        // The two are followed apart, so that a broken key pair never keeps a withdrawn authority in use.
        let own = Certificates::load(std::iter::once(&files.key_pair).chain(&files.other_key_pairs))?;
        let (own, optional) = (Arc::new(own), files.client_optional);
        let anonymous = optional.then(|| configure(own.clone(), None, true)).transpose()?.map(|trust| trust.config);
        let trust = Watched::load(&files.client_ca, move |files| configure(own.clone(), files.first(), optional))?;
        let needs_certificate = files.client_ca.is_some() && !optional;
        Ok(Self { trust: trust.expiring(), anonymous, needs_certificate, last_complaint: Arc::default() })
    }

    pub(super) fn needs_certificate(&self) -> bool {
        self.needs_certificate
    }

    /// `None` once the authorities of client certificates have expired.
    pub(super) fn trust(&self) -> Option<Arc<Trust>> {
        self.trust.trusted()
    }

    /// Shakes hands within `limit`. A caller that fails, or speaks plaintext, is told why and gives `None`.
    ///
    /// Only the readiness page is served in plaintext, and `probe` answers the request for it.
    pub async fn accept<F>(
        &self,
        stream: Stream,
        limit: Duration,
        probe: impl Fn(http::Request<()>) -> F,
    ) -> Option<Accepted>
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let deadline = Instant::now() + limit;
        // Reads larger than the buffer bypass it, so it costs nothing after this look.
        let mut stream = BufReader::with_capacity(1, stream);
        if *timeout_at(deadline, stream.fill_buf()).await.ok()?.ok()?.first()? != HANDSHAKE_RECORD {
            answer_plaintext(Box::pin(stream), probe, || self.complain(&"the caller spoke plaintext")).await;
            return None;
        }
        let trust = self.trust();
        let Some(config) = trust.as_ref().map(|trust| trust.config.clone()).or_else(|| self.anonymous.clone()) else {
            self.complain(&"the authorities of client certificates have expired; mend their file");
            return None;
        };
        let handshake = TlsAcceptor::from(config).accept(stream).into_fallible();
        match timeout_at(deadline, handshake).await.ok()? {
            Ok(stream) => {
                let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
                let client = chain.first().and_then(ClientName::of);
                let proof = ClientProof::new(chain, trust.as_ref().map(Arc::downgrade).unwrap_or_default());
                Some(Accepted { stream: Box::pin(stream), client, proof })
            }
            Err((error, mut stream)) => {
                self.complain(&error);
                // Closing with unread bytes resets the connection, which would destroy the alert.
                let _: Result<io::Result<_>, _> = timeout(LINGER, async {
                    stream.shutdown().await?;
                    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
                })
                .await;
                None
            }
        }
    }

    fn complain(&self, cause: &dyn std::fmt::Display) {
        let mut last = self.last_complaint.lock();
        if last.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!(%cause, "a TLS handshake failed");
        }
    }
}

fn configure(own: Arc<Certificates>, client_ca: Option<&Contents>, optional: bool) -> Result<Trust, FileError> {
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(file) => {
            let builder = WebPkiClientVerifier::builder_with_provider(pem::authorities(file)?, provider());
            let builder = if optional { builder.allow_unauthenticated() } else { builder };
            builder.build().map_err(|error| file.error(error))?
        }
    };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect(VERSIONS_SUPPORTED)
        .with_client_cert_verifier(verifier.clone())
        .with_cert_resolver(own);
    config.alpn_protocols = vec![Protocol::Http2.alpn(), Protocol::Http1.alpn()];
    if client_ca.is_some() {
        // A resumed session skips the certificate's check, and could be renewed long past its expiry.
        config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
    }
    Ok(Trust { config: Arc::new(config), verifier: client_ca.map(|_| verifier) })
}
