//! The flags of the resource manager.

use std::time::Duration;

use bytesize::ByteSize;
use tidegate_resource_manager::Config;
use tidegate_rpc::Address;

use crate::values;

/// With the time to take a new epoch, a standby is active within 5 s.
const DEFAULT_LEASE: Duration = Duration::from_secs(3);
const DEFAULT_RETENTION: Duration = Duration::from_hours(24);
const DEFAULT_FAILED_RETENTION: Duration = Duration::from_hours(7 * 24);

#[derive(clap::Args)]
#[group(id = "resource-manager")]
#[command(next_help_heading = "Resource manager")]
pub(crate) struct Options {
    /// How long an ended job or durable call is kept, unless it says otherwise [default: 24h]
    #[arg(long, env = "TIDEGATE_RETENTION", value_name = "DURATION", value_parser = values::duration)]
    retention: Option<Duration>,
    /// The same for one that has failed [default: --retention if that is given, or else 7d]
    #[arg(long, env = "TIDEGATE_FAILED_RETENTION", value_name = "DURATION", value_parser = values::duration)]
    failed_retention: Option<Duration>,
    /// The most memory that unfinished jobs may take; pending calls and deliveries each get half as much
    #[arg(long, env = "TIDEGATE_JOB_MEMORY", value_name = "SIZE", default_value = "1GiB")]
    job_memory: ByteSize,
    /// How long an executor may be silent before its tasks count as lost
    #[arg(long, env = "TIDEGATE_EXECUTOR_TIMEOUT", value_name = "DURATION", default_value = "8s")]
    #[arg(value_parser = values::duration)]
    executor_timeout: Duration,
    /// How far the resource manager's journal may outgrow twice its jobs before a snapshot replaces it
    #[arg(long, env = "TIDEGATE_SNAPSHOT_AFTER", value_name = "SIZE", default_value = "16MiB")]
    snapshot_after: ByteSize,
}

impl Options {
    pub(crate) fn config(&self, journal: Vec<Address>) -> Config {
        Config {
            journal,
            lease: DEFAULT_LEASE,
            executor_timeout: self.executor_timeout,
            retention: self.retention.unwrap_or(DEFAULT_RETENTION),
            failed_retention: self.failed_retention.or(self.retention).unwrap_or(DEFAULT_FAILED_RETENTION),
            job_memory: self.job_memory.as_u64(),
            snapshot_after: self.snapshot_after.as_u64(),
        }
    }
}

#[derive(clap::Args)]
#[group(id = "serve-resource-manager")]
#[command(
    after_help = "Example:\n  tidegate serve resource-manager --listen 0.0.0.0:7402 --journal j1:7401,j2:7401,j3:7401"
)]
pub(crate) struct Args {
    /// The journal's nodes
    #[arg(long, env = "TIDEGATE_JOURNAL", value_name = "ADDRESS,..", value_delimiter = ',', required = true)]
    journal: Vec<Address>,
    /// How long the active manager may be silent before a standby takes over
    #[arg(long, env = "TIDEGATE_LEASE", value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = humantime::format_duration(DEFAULT_LEASE).to_string())]
    lease: Duration,
    #[command(flatten)]
    options: Options,
}

impl Args {
    pub(crate) fn config(&self) -> Config {
        Config { lease: self.lease, ..self.options.config(self.journal.clone()) }
    }
}
