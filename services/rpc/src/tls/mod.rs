//! TLS for every listener and every outgoing connection.
//!
//! Certificates, keys and authorities are PEM files that are followed as they change. A change ends no running call,
//! but a client whose authority is withdrawn can start no more.

mod acceptor;
mod certificates;
mod connector;
mod explain;
mod name;
mod pem;
mod pinned;
mod plaintext;
mod proof;

use std::path::PathBuf;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;

pub use self::acceptor::{Accepted, Acceptor, ServerFiles};
pub use self::connector::{ClientFiles, Connector, Welcome};
pub use self::explain::cause_of;
pub use self::name::ClientName;
pub use self::proof::{ClientProof, Standing};

/// A certificate and its key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyPairFiles {
    /// The certificate, and then any intermediate ones.
    pub certificate: PathBuf,
    /// Its private key.
    pub key: PathBuf,
}

impl KeyPairFiles {
    fn paths(&self) -> [&PathBuf; 2] {
        [&self.certificate, &self.key]
    }
}

/// What is spoken inside TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1.
    Http1,
    /// HTTP/2, and so gRPC.
    Http2,
}

impl Protocol {
    fn alpn(self) -> Vec<u8> {
        match self {
            Self::Http1 => b"http/1.1".into(),
            Self::Http2 => b"h2".into(),
        }
    }
}

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

const VERSIONS_SUPPORTED: &str = "aws-lc supports the default versions of TLS";

#[test]
fn the_post_quantum_key_exchange_is_spoken() {
    assert!(provider().kx_groups.iter().any(|group| group.name() == rustls::NamedGroup::X25519MLKEM768));
}
