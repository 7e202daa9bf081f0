//! A role's log, on stderr.

use std::io::{IsTerminal, stderr};

use tracing_subscriber::EnvFilter;

/// Heard only when the filter names them. One warns of every missed heartbeat, the other of any stranger's odd frames.
const NOISY_LIBRARIES: [&str; 2] = ["openraft", "h2"];

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub(crate) struct Logs {
    /// A level, or a filter such as warn,tidegate_gateway=debug
    #[arg(long, env = "TIDEGATE_LOG", value_name = "FILTER", default_value = "warn,tidegate=info")]
    log: String,
    /// How each line of the log is written
    #[arg(long, env = "TIDEGATE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

impl Logs {
    pub(crate) fn start(&self) -> anyhow::Result<()> {
        let mut filter =
            EnvFilter::try_new(&self.log).map_err(|error| anyhow::anyhow!("--log is malformed: {error}"))?;
        for library in NOISY_LIBRARIES.into_iter().filter(|library| !self.log.contains(library)) {
            filter = filter.add_directive(format!("{library}=off").parse()?);
        }
        // Reporting a failed write to stderr would itself panic.
        let subscriber =
            tracing_subscriber::fmt().log_internal_errors(false).with_env_filter(filter).with_writer(stderr);
        match self.log_format {
            Format::Text => subscriber.with_ansi(stderr().is_terminal()).with_target(false).init(),
            Format::Json => subscriber.json().flatten_event(true).init(),
        }
        Ok(())
    }
}
