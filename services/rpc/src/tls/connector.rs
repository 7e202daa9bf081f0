//! The client's side of TLS.

use std::io::{self, IoSlice};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustls::ClientConfig;
use rustls::client::{Resumption, WebPkiServerVerifier};
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::pinned::Pinning;
use super::{KeyPairFiles, Protocol, VERSIONS_SUPPORTED, explain, pem, provider};
use crate::Stream;
use crate::watched::{Contents, FileError, Watched};

/// Whom a client trusts, and what it presents.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClientFiles {
    /// The authorities of servers' certificates. With none, the system's are trusted.
    pub ca: Option<PathBuf>,
    /// Presented to servers that ask for a certificate.
    pub key_pair: Option<KeyPairFiles>,
}

/// Starts TLS handshakes.
#[derive(Clone, Debug)]
pub struct Connector(Watched<ClientConfig>);

/// In TLS 1.3 a client's handshake ends before the server has judged its certificate. This is that verdict.
pub struct Welcome(oneshot::Receiver<io::Result<()>>);

impl Welcome {
    /// Ends when the stream's reader has met the server's first data, or its refusal.
    pub async fn wait(self) -> io::Result<()> {
        self.0.await.unwrap_or_else(|_| Err(explain::for_client(io::ErrorKind::UnexpectedEof.into())))
    }
}

impl Connector {
    /// Reads the files, and follows them from now on.
    pub fn new(files: &ClientFiles) -> Result<Self, FileError> {
        Self::load(files, false)
    }

    /// The same, but the system's authorities are trusted beside those of the files.
    pub fn with_system_authorities(files: &ClientFiles) -> Result<Self, FileError> {
        Self::load(files, true)
    }

    fn load(files: &ClientFiles, trusts_system: bool) -> Result<Self, FileError> {
        let paths = files.ca.iter().chain(files.key_pair.iter().flat_map(KeyPairFiles::paths));
        let authority_files = usize::from(files.ca.is_some());
        let config = Watched::load(paths, move |files| {
            let (ca, key_pair) = files.split_at(authority_files);
            let builder = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()
                .expect(VERSIONS_SUPPORTED);
            let builder = match ca.first() {
                Some(file) => builder.dangerous().with_custom_certificate_verifier(verifier(file, trusts_system)?),
                None => builder.with_root_certificates(pem::system_authorities()),
            };
            let mut config = match key_pair {
                [certificate, key] => builder.with_client_cert_resolver(pem::key_pair(certificate, key)?),
                _ => builder.with_no_client_auth(),
            };
            // Connections are few and long, so each may as well check the certificate.
            config.resumption = Resumption::disabled();
            Ok(config)
        });
        config.map(Self)
    }

    /// Trusts the system's authorities, and has no certificate.
    pub fn system() -> Self {
        Self::new(&ClientFiles::default()).expect("no file is read")
    }

    /// The settings as the files stand now, for a client that makes its own connections.
    pub fn config(&self) -> ClientConfig {
        ClientConfig::clone(&self.0.get())
    }

    /// Shakes hands with a server that must prove the name or IP address `host`. The caller sets the time limit.
    pub async fn connect(&self, host: &str, stream: Stream, protocol: Protocol) -> io::Result<(Stream, Welcome)> {
        let name = ServerName::try_from(host.to_owned())
            .map_err(|_| io::Error::other(format!("{host:?} cannot be the name in a TLS certificate")))?;
        let connector = TlsConnector::from(self.0.get());
        let handshake = connector.with_alpn(vec![protocol.alpn()]).connect(name, stream);
        let stream = Box::pin(handshake).await.map_err(explain::for_client)?;
        let (verdict, welcome) = oneshot::channel();
        Ok((Box::pin(Judged { stream, verdict: Some(verdict) }), Welcome(welcome)))
    }
}

fn verifier(authorities: &Contents, trusts_system: bool) -> Result<Arc<Pinning>, FileError> {
    let mut roots = pem::authorities(authorities)?;
    if trusts_system {
        Arc::make_mut(&mut roots).extend(pem::system_authorities().roots.iter().cloned());
    }
    let usual = WebPkiServerVerifier::builder_with_provider(roots, provider()).build();
    Ok(Arc::new(Pinning { usual: usual.map_err(|it| authorities.error(it))?, pinned: pem::certificates(authorities)? }))
}

/// Reports and explains the outcome of its first read.
struct Judged {
    stream: TlsStream<Stream>,
    verdict: Option<oneshot::Sender<io::Result<()>>>,
}

impl AsyncRead for Judged {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, into));
        let Some(verdict) = self.verdict.take() else { return Poll::Ready(read) };
        let read = read.map_err(explain::for_client);
        let _ = verdict.send(read.as_ref().copied().map_err(|error| io::Error::new(error.kind(), error.to_string())));
        Poll::Ready(read)
    }
}

impl AsyncWrite for Judged {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
