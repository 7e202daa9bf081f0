//! What the program tells a gateway as it starts.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use tidegate_rpc::Address;

use crate::secret_files::SecretFileCheck;

/// The gateway's flags.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// A listener beside those of the file.
    pub listen: Option<Address>,
    /// The listener when there is no other.
    pub default_listen: Option<Address>,
    /// Back ends beside those of the file, each as its replicas.
    pub backends: Vec<Vec<Address>>,
    /// `--tls-client-ca` is given.
    pub has_client_ca: bool,
    /// The configuration file.
    pub file: Option<PathBuf>,
    /// The journal's nodes, if there are any.
    pub journal: Vec<Address>,
    /// The resource managers, if there are any.
    pub resource_manager: Vec<Address>,
    /// The threads that carry calls. `None` gives one for each core.
    pub threads: Option<NonZeroUsize>,
    /// What the secret files of the configuration must pass.
    pub secret_file_check: Option<SecretFileCheck>,
    /// Whether the resource manager of this process is ready, if it has one.
    pub durable_side: Option<tokio::sync::watch::Receiver<bool>>,
}
