//! Internal to Tidegate: the gateway. It offers no stable Rust API.
//!
//! `spec` reads the configuration, `compile` makes its live objects, and `control` puts them in force as a snapshot.
//! A connection enters at `listeners`, and `proxy` holds the life of each call. docs/architecture.md has the whole map.

mod body;
mod buffers;
mod builtin;
mod compile;
mod console;
mod control;
mod durable;
mod envelope;
mod flags;
mod forward;
mod intake;
mod limits;
mod listeners;
mod metadata;
mod metrics;
mod observe;
mod proxy;
mod quota;
mod replies;
mod routing;
mod schema;
mod secret_files;
mod security;
mod spec;
mod stall;
mod state;
#[cfg(test)]
mod tests;
mod transcode;
mod transport;
mod upstream;
mod workers;

use std::num::NonZeroUsize;
use std::sync::Arc;

use tidegate_rpc::{Node, Running};

use self::compile::Settings;
use self::control::Control;
pub use self::control::{Handle, StartError};
pub use self::flags::Config;
pub use self::observe::AccessLogError;
pub use self::secret_files::SecretFileCheck;
pub use self::spec::{ConfigError, json_schema};
use self::workers::Workers;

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
    let text = config.file.as_deref().map(spec::read).transpose()?;
    let settings = Settings::load(&text.unwrap_or_default(), config, None)?;
    Ok(settings.spec.guard_problems(|backend| settings.schemas.get(backend).map(Arc::as_ref)))
}
