//! The TLS flags, which roles and commands share.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use tidegate_rpc::Node;
use tidegate_rpc::tls::{Acceptor, ClientFiles, Connector, KeyPairFiles, ServerFiles};

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Tls {
    /// Call Tidegate by TLS, and trust the authorities in this PEM file [default: the system's, for https://]
    #[arg(long, global = true, env = "TIDEGATE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A PEM certificate: a role serves TLS with it, and calls use TLS and present it when asked
    #[arg(long, global = true, env = "TIDEGATE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert
    #[arg(long, global = true, env = "TIDEGATE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
}

/// What a role has beside [`Tls`].
#[derive(clap::Args)]
pub(crate) struct RoleTls {
    #[command(flatten)]
    tls: Tls,
    /// Let in only callers that have a certificate from the authorities in this PEM file (mutual TLS)
    #[arg(long, env = "TIDEGATE_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
}

impl Tls {
    /// `None` when no flag asks for TLS.
    pub(crate) fn connector(&self) -> anyhow::Result<Option<Connector>> {
        let files = ClientFiles { ca: self.tls_ca.clone(), key_pair: self.key_pair()? };
        Ok((files != ClientFiles::default()).then(|| Connector::new(&files)).transpose()?)
    }

    fn key_pair(&self) -> anyhow::Result<Option<KeyPairFiles>> {
        match (self.tls_cert.clone(), self.tls_key.clone()) {
            (Some(certificate), Some(key)) => Ok(Some(KeyPairFiles { certificate, key })),
            (None, None) => Ok(None),
            _ => bail!("--tls-cert and --tls-key go together; give both"),
        }
    }
}

impl RoleTls {
    pub(crate) fn secure(&self, node: Node) -> anyhow::Result<Node> {
        let (key_pair, client_ca) = (self.tls.key_pair()?, self.tls_client_ca.clone());
        ensure!(key_pair.is_some() || client_ca.is_none(), "--tls-client-ca needs --tls-cert and --tls-key");
        let files = key_pair.map(|key_pair| ServerFiles {
            key_pair,
            other_key_pairs: Vec::new(),
            client_ca,
            client_optional: false,
        });
        Ok(node.with_tls(files.as_ref().map(Acceptor::new).transpose()?, self.tls.connector()?))
    }

    pub(crate) fn authorities(&self) -> Option<PathBuf> {
        self.tls.tls_ca.clone()
    }

    pub(crate) fn has_client_ca(&self) -> bool {
        self.tls_client_ca.is_some()
    }

    pub(crate) fn key_file(&self) -> Option<PathBuf> {
        self.tls.tls_key.clone()
    }

    /// The flags with which a program on this machine reaches the role, given its names for the CA, certificate and key.
    pub(crate) fn client_flags(&self, names: [&str; 3]) -> anyhow::Result<String> {
        let own =
            [&self.tls.tls_cert, &self.tls.tls_key].map(|path| path.as_ref().filter(|_| self.tls_client_ca.is_some()));
        let paths = [self.tls.tls_ca.as_ref()].into_iter().chain(own);
        let given = names.into_iter().zip(paths).filter_map(|(name, path)| Some((name, path?)));
        given
            .map(|(name, path)| {
                Ok(format!(" {name} {}", shlex::try_quote(&std::path::absolute(path)?.to_string_lossy())?))
            })
            .collect()
    }
}
