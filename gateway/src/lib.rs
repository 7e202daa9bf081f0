//! Internal to Tidegate: the gateway. It offers no stable Rust API.
//!
//! A connection enters at `listeners` and is served by `engine` on one of the `workers`. `proxy` holds the life of a
//! call: `edge` adapts other protocols to gRPC, `own` answers Tidegate's services, `routing` chooses a back end for the
//! rest, `security` checks the caller, and `upstream` gets the call there. `durable` takes the calls that are journaled
//! first. `observe` counts, logs and traces calls. `control` applies the configuration and stops the gateway.

mod body;
mod config;
mod console;
mod control;
mod durable;
mod edge;
mod engine;
mod envelope;
mod limits;
mod listeners;
mod metadata;
mod meter;
mod observe;
mod own;
mod proxy;
mod replies;
mod routing;
mod schema;
mod security;
mod stall;
mod state;
#[cfg(test)]
mod tests;
mod upstream;
mod workers;

use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use tidegate_rpc::{Address, ListenError, Node, Running};
use tokio::sync::Notify;

use self::config::Settings;
pub use self::config::{ConfigError, SecretFileCheck, json_schema};
use self::control::Control;
use self::state::State;
use self::workers::Workers;

/// The gateway's flags.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// A listener beside those of the file.
    pub listen: Option<Address>,
    /// The listener when there is no other.
    pub default_listen: Option<Address>,
    /// Back ends beside those of the file, each as its replicas.
    pub backends: Vec<Vec<Address>>,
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

/// Why the gateway cannot start, or cannot take a new configuration.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The configuration is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// An address cannot be listened on.
    #[error(transparent)]
    Listen(#[from] ListenError),
    /// The access log cannot be opened.
    #[error("cannot open the access log {}: {cause}; check observability.access_log", path.display())]
    AccessLog {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The system refused a thread.
    #[error("cannot start the gateway's threads: {0}; give a lower --threads")]
    Threads(io::Error),
}

/// Controls a running gateway.
pub struct Handle {
    state: Arc<State>,
    reload: Arc<Notify>,
}

impl Handle {
    /// The addresses listened on, with the ports that were taken for port 0.
    pub fn addresses(&self) -> Vec<Address> {
        self.state.report.lock().listeners.iter().map(|listener| listener.address()).collect()
    }

    /// Reads the configuration again, soon. A bad one is logged and reported, and the old one stays in force.
    pub fn reload(&self) {
        self.reload.notify_one();
    }
}

/// Listens at once, and also at `in-process:gateway`. It drains and stops on `node.shutdown`.
pub async fn start(config: Config, node: Node) -> Result<(Handle, Running), StartError> {
    let threads = config.threads.or_else(|| std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN);
    let workers = Workers::start(threads).map_err(StartError::Threads)?;
    Control::start(config, node, workers, upstream::system_resolver()).await
}

/// Checks the configuration as a start or a reload would, with no use of the network. It blocks.
///
/// It returns the problems that a gateway would start with, and report.
pub fn check(config: &Config) -> Result<Vec<String>, ConfigError> {
    let text = config.file.as_deref().map(config::read).transpose()?;
    let settings = Settings::parse(&text.unwrap_or_default(), config)?;
    Ok(settings.guard_problems(|backend| settings.schemas.get(backend).map(Arc::as_ref)))
}
