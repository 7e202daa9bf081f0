//! Internal to Tidegate: the gateway. It offers no stable Rust API.
//!
//! This crate is the process: `compile` makes the live objects of a spec, and `control` puts them in force as a
//! snapshot. A connection enters at `listeners`, and `dispatch` takes each request to what answers it. The parts are in
//! the four crates beside `src`, and CONTRIBUTING.md has the whole map.

mod builtin;
mod compile;
mod console;
mod control;
mod dispatch;
mod durable;
mod flags;
mod history;
mod intake;
mod listeners;
mod metrics;
mod observe;
mod secret_files;
mod state;
#[cfg(test)]
mod tests;

use std::num::NonZeroUsize;
use std::sync::Arc;

use gateway_proxy::routing::{durable_problems, guard_problems, name_problems};
pub use gateway_spec::{ConfigError, json_schema};
use gateway_transcode::schema::{Publication, Schemas};
use gateway_transport::workers::Workers;
use tidegate_rpc::{Node, Running};

use self::control::Control;
pub use self::control::{Handle, StartError};
pub use self::flags::Config;
pub use self::observe::AccessLogError;
pub use self::secret_files::SecretFileCheck;

/// Listens at once, and also at `in-process:gateway`. It drains and stops on `node.shutdown`.
pub async fn start(config: Config, node: Node) -> Result<(Handle, Running), StartError> {
    let threads = config.threads.or_else(|| std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN);
    let workers = Workers::start(threads).map_err(StartError::Threads)?;
    Control::start(config, node, workers, gateway_proxy::upstream::system_resolver()).await
}

/// Checks the configuration as a start or a reload would, with no use of the network. It blocks.
///
/// It returns the problems that a gateway would start with, and report.
pub fn check(config: &Config) -> Result<Vec<String>, ConfigError> {
    let text = config.file.as_deref().map(gateway_spec::read).transpose()?;
    let settings = compile::load(&text.unwrap_or_default(), config, None)?;
    let schema_of = |backend: &str| settings.schemas.get(backend).map(Arc::as_ref);
    let served = settings.schemas.iter().map(|(name, schema)| {
        let listed = &settings.backends[name].services;
        Arc::new(schema.only(|service| listed.as_ref().is_none_or(|globs| globs.iter().any(|it| it.matches(service)))))
    });
    let (schemas, spec) = (Schemas::default(), &settings.spec);
    schemas.publish(Publication { schemas: served.collect(), ..Publication::default() });
    let of_spec = [name_problems(spec, schema_of), guard_problems(spec, schema_of), durable_problems(spec, schema_of)];
    Ok([of_spec.concat(), schemas.current().problems()].concat())
}
