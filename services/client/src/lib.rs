//! Typed clients for Tidegate's services. They present the token, follow the leader and retry what is safe to retry.
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let client = tidegate_client::Client::new(["127.0.0.1:7400".parse()?], Some("secret".parse()?));
//! # Ok(())
//! # }
//! ```

mod calls;
pub mod journal;
mod schedules;
pub mod tasks;

pub use tidegate_rpc::auth::{Token, TokenError};
pub use tidegate_rpc::status::reason;
pub use tidegate_rpc::tls::{ClientFiles, Connector, KeyPairFiles};
pub use tidegate_rpc::watched::FileError;
pub use tidegate_rpc::{Address, AddressError, Channel, Class, Idempotent};
use tidegate_rpc::{Identity, Peers};

/// The way in to one cluster. Clones share their connections, which are made when a call first needs them.
#[derive(Clone)]
pub struct Client {
    peers: Peers,
    endpoints: Vec<Address>,
}

impl Client {
    /// A client of the gateways, or of the nodes of one role, at `endpoints`.
    pub fn new(endpoints: impl Into<Vec<Address>>, token: Option<Token>) -> Self {
        Self { peers: Peers::new(Identity { cluster: None, token }), endpoints: endpoints.into() }
    }

    /// A client that uses TLS as `connector` says. Without one, `https://` endpoints use the system's authorities.
    pub fn with_tls(endpoints: impl Into<Vec<Address>>, token: Option<Token>, connector: Connector) -> Self {
        Self { peers: Peers::with_tls(Identity { cluster: None, token }, connector), endpoints: endpoints.into() }
    }

    /// The transport for a generated client of `service`, which is a full gRPC service name.
    pub fn channel(&self, service: &'static str) -> Channel {
        self.peers.channel(service, self.endpoints.as_slice())
    }
}
