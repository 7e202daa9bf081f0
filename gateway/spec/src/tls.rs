//! The `tls` tables of listeners and back ends, and a back end's `credential`.

use std::path::{Path, PathBuf};

use http::HeaderName;
use http::header::AUTHORIZATION;
use rustls::pki_types::ServerName;
use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_rpc::tls::{ClientFiles, KeyPairFiles, ServerFiles};

use crate::Flags;
use crate::error::{Key, Problem};
use crate::values::{EditableName, Text};

/// Makes a listener speak TLS. The files are PEM.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListenerTls {
    /// The certificate, and then any intermediate ones.
    cert: Option<PathBuf>,
    /// Its private key.
    key: Option<PathBuf>,
    /// Several, in place of `cert` and `key`. A caller gets the one for the name that it asks for, or else the first.
    #[serde(default)]
    certificates: Vec<Certificate>,
    /// Lets in only callers that have a certificate from these authorities.
    client_ca: Option<PathBuf>,
    /// Also lets in callers that have no certificate. Default: false.
    #[serde(default)]
    client_optional: bool,
    /// Asks for no client certificate, in spite of `--tls-client-ca` and `listener_defaults`. Default: false.
    #[serde(default)]
    any_client: bool,
}

/// A certificate and its key.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Certificate {
    /// The certificate, and then any intermediate ones.
    cert: PathBuf,
    /// Its private key.
    key: PathBuf,
}

/// What a listener speaks.
#[derive(Clone, Debug)]
pub enum Transport {
    /// TLS if the process has `--tls-cert`, and the listener is TCP.
    AsFlagged,
    Plaintext,
    /// `key` is where the files were named.
    Tls {
        files: ServerFiles,
        key: Key,
    },
}

impl Transport {
    /// The setting by which it checks clients' certificates, for a default that a listener may replace.
    pub(crate) fn mutual_by(&self, flags: Flags) -> Option<&'static str> {
        match self {
            Self::AsFlagged | Self::Plaintext => flags.has_client_ca.then_some("--tls-client-ca"),
            Self::Tls { files, .. } => files.client_ca.as_ref().map(|_| "listener_defaults.tls.client_ca"),
        }
    }
}

impl ListenerTls {
    /// `mutual` names the setting, if any, by which the TLS that this replaces would check clients' certificates.
    pub(crate) fn transport(&self, key: Key, directory: &Path, mutual: Option<&str>) -> Result<Transport, Problem> {
        key.require(!self.any_client || self.client_ca.is_none(), "any_client", "give this or client_ca, not both")?;
        if let Some(setting) = mutual.filter(|_| self.client_ca.is_none() && !self.any_client) {
            return Err(key.problem(format!(
                "this replaces {setting}, and would let in callers with no certificate; add client_ca, or write \
                 any_client = true"
            )));
        }
        let has_effect = !self.client_optional || self.client_ca.is_some();
        key.require(has_effect, "client_optional", "this has no effect; add client_ca")?;
        let pair = |cert, key| KeyPairFiles { certificate: directory.join(cert), key: directory.join(key) };
        let (key_pair, others) = match (&self.cert, &self.key, self.certificates.as_slice()) {
            (Some(cert), Some(key), []) => (pair(cert, key), &[][..]),
            (None, None, [first, others @ ..]) => (pair(&first.cert, &first.key), others),
            _ => return Err(key.problem("give both cert and key, or else certificates")),
        };
        let files = ServerFiles {
            key_pair,
            other_key_pairs: others.iter().map(|other| pair(&other.cert, &other.key)).collect(),
            client_ca: self.client_ca.as_ref().map(|ca| directory.join(ca)),
            client_optional: self.client_optional,
        };
        Ok(Transport::Tls { files, key })
    }
}

/// Calls every replica by TLS. The files are PEM.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BackendTls {
    /// The authorities of the replicas' certificates. Default: the system's.
    ca: Option<PathBuf>,
    /// A certificate for replicas that ask for one.
    cert: Option<PathBuf>,
    /// Its private key.
    key: Option<PathBuf>,
    /// The name that their certificates must have. Default: the host in `addresses`.
    pub server_name: Option<String>,
}

impl BackendTls {
    pub fn settle(&mut self, key: &Key, directory: &Path) -> Result<(), Problem> {
        let named = self.server_name.as_deref().is_none_or(|name| ServerName::try_from(name).is_ok());
        key.require(named, "server_name", "write a host name or an IP address, with no scheme or port")?;
        for path in [&mut self.ca, &mut self.cert, &mut self.key].into_iter().flatten() {
            *path = directory.join(&path);
        }
        key.require(self.cert.is_some() == self.key.is_some(), "key", "cert and key go together; give both")
    }

    pub fn files(&self) -> ClientFiles {
        let key_pair = self.cert.clone().zip(self.key.clone());
        ClientFiles {
            ca: self.ca.clone(),
            key_pair: key_pair.map(|(certificate, key)| KeyPairFiles { certificate, key }),
        }
    }
}

/// A secret for every call to the back end, health checks and reflection included. It is never journaled.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CredentialConfig {
    /// Its first line is the secret.
    pub file: PathBuf,
    /// The metadata entry that carries it. Default: "authorization", where it follows "Bearer ".
    header: Option<Text<EditableName>>,
}

impl CredentialConfig {
    /// The metadata entry that carries it.
    pub fn name(&self) -> HeaderName {
        self.header.as_ref().map_or(AUTHORIZATION, |name| name.header().clone())
    }
}
