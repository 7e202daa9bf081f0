//! The `tls` tables of listeners and back ends, and a back end's `credential`.

use std::path::{Path, PathBuf};

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use rustls::pki_types::ServerName;
use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_rpc::auth::TokenSource;
use tidegate_rpc::tls::{Acceptor, ClientFiles, Connector, KeyPairFiles, ServerFiles};

use super::BackendConfig;
use super::error::{Key, Problem};
use super::values::{EditableName, Loaded, Text};

/// Makes a listener speak TLS. The files are PEM.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListenerTls {
    /// The certificate, and then any intermediate ones.
    cert: PathBuf,
    /// Its private key.
    key: PathBuf,
    /// Lets in only callers that have a certificate from these authorities.
    client_ca: Option<PathBuf>,
    /// Also lets in callers that have no certificate. Default: false.
    #[serde(default)]
    client_optional: bool,
}

/// What a listener speaks.
#[derive(Clone, Debug)]
pub(crate) enum Transport {
    /// TLS if the process has `--tls-cert`, and the listener is TCP.
    AsFlagged,
    Plaintext,
    Tls(Acceptor),
}

impl ListenerTls {
    pub(super) fn load(&self, key: &Key, directory: &Path) -> Result<Acceptor, Problem> {
        let has_effect = !self.client_optional || self.client_ca.is_some();
        key.require(has_effect, "client_optional", "this has no effect; add client_ca")?;
        key.blame(Acceptor::new(&ServerFiles {
            key_pair: KeyPairFiles { certificate: directory.join(&self.cert), key: directory.join(&self.key) },
            client_ca: self.client_ca.as_ref().map(|ca| directory.join(ca)),
            client_optional: self.client_optional,
        }))
    }
}

/// Calls every replica by TLS. The files are PEM.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct BackendTls {
    /// The authorities of the replicas' certificates. Default: the system's.
    ca: Option<PathBuf>,
    /// A certificate for replicas that ask for one.
    cert: Option<PathBuf>,
    /// Its private key.
    key: Option<PathBuf>,
    /// The name that their certificates must have. Default: the host in `addresses`.
    pub(crate) server_name: Option<String>,
}

impl BackendTls {
    fn load(&self, key: &Key, directory: &Path) -> Result<Connector, Problem> {
        let named = self.server_name.as_deref().is_none_or(|name| ServerName::try_from(name).is_ok());
        key.require(named, "server_name", "write a host name or an IP address, with no scheme or port")?;
        let [ca, certificate, private] = [&self.ca, &self.cert, &self.key].map(|p| Some(directory.join(p.as_ref()?)));
        key.require(certificate.is_some() == private.is_some(), "key", "cert and key go together; give both")?;
        let key_pair = certificate.zip(private).map(|(certificate, key)| KeyPairFiles { certificate, key });
        key.blame(Connector::new(&ClientFiles { ca, key_pair }))
    }
}

/// A secret for every call to the back end, health checks and reflection included. It is never journaled.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CredentialConfig {
    /// Its first line is the secret.
    file: PathBuf,
    /// The metadata entry that carries it. Default: "authorization", where it follows "Bearer ".
    header: Option<Text<EditableName>>,
    #[serde(skip)]
    source: Loaded<TokenSource>,
}

impl CredentialConfig {
    /// The metadata entry that carries it.
    pub(crate) fn name(&self) -> HeaderName {
        self.header.as_ref().map_or(AUTHORIZATION, |name| name.header().clone())
    }

    pub(crate) fn present(&self, headers: &mut HeaderMap) {
        let Some(token) = self.source.get().map(TokenSource::first) else { return };
        let name = self.name();
        let mut value = if name == AUTHORIZATION {
            token.header()
        } else {
            HeaderValue::from_bytes(token.reveal()).expect("a token is visible ASCII")
        };
        value.set_sensitive(true);
        headers.insert(name, value);
    }
}

impl BackendConfig {
    /// Reads the files of `tls` and `credential`. One `https://` address stands for an empty `tls` table.
    pub(super) fn secure(&mut self, key: &Key, directory: &Path) -> Result<(), Problem> {
        if self.tls.is_none() && self.addresses.iter().any(|address| address.is_tls()) {
            let alike = self.addresses.iter().all(|address| address.is_tls());
            key.require(alike, "addresses", "write https:// before every replica, or before none")?;
            self.tls = Some(BackendTls::default());
        }
        if let Some(tls) = &self.tls {
            self.connector = Loaded::new(tls.load(&key.name("tls"), directory)?);
        }
        if let Some(credential) = &mut self.credential {
            let source = TokenSource::file(&directory.join(&credential.file));
            credential.source = Loaded::new(key.name("credential").name("file").blame(source)?);
        }
        Ok(())
    }
}
