//! The gateway's flags.

use std::num::NonZeroU16;
use std::path::PathBuf;

use tidegate_gateway::Config;
use tidegate_rpc::{Address, AddressError, Node};

use crate::process::Process;
use crate::supervisor::Supervisor;

/// The flags that `up` and `serve gateway` share.
#[derive(clap::Args)]
#[group(id = "gateway")]
pub(crate) struct Options {
    /// A back end, with commas between its replicas; repeat the flag, or use a semicolon, for another back end
    #[arg(long, env = "TIDEGATE_BACKEND", value_name = "ADDRESS,..", value_delimiter = ';')]
    #[arg(value_parser = Replicas::parse)]
    backend: Vec<Replicas>,
    /// A TOML file of listeners, back ends and routes; it is read again when it changes, and on SIGHUP
    #[arg(long, env = "TIDEGATE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The threads that carry calls [default: one for each core]
    #[arg(long, env = "TIDEGATE_THREADS", value_name = "N")]
    threads: Option<NonZeroU16>,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate serve gateway --listen :7400 --backend 127.0.0.1:50051,127.0.0.1:50052")]
pub(crate) struct Args {
    #[command(flatten)]
    options: Options,
    /// The journal's nodes
    #[arg(long, env = "TIDEGATE_JOURNAL", value_name = "ADDRESS,..", value_delimiter = ',')]
    journal: Vec<Address>,
    /// The resource managers
    #[arg(long, env = "TIDEGATE_RESOURCE_MANAGER", value_name = "ADDRESS,..", value_delimiter = ',')]
    resource_manager: Vec<Address>,
}

#[derive(Clone)]
pub(crate) struct Replicas(pub(crate) Vec<Address>);

impl Replicas {
    /// Empty text gives none, which is how Compose passes on a variable that is not set.
    pub(crate) fn parse(text: &str) -> Result<Self, AddressError> {
        text.split(',').filter(|part| !part.trim().is_empty()).map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl Options {
    pub(crate) fn config(self, process: &Process, journal: Vec<Address>, resource_manager: Vec<Address>) -> Config {
        Config {
            listen: process.listen.clone(),
            default_listen: Some(process.default_listen.clone()),
            backends: self.backend.into_iter().map(|replicas| replicas.0).filter(|all| !all.is_empty()).collect(),
            has_client_ca: process.tls.has_client_ca(),
            file: self.config,
            journal,
            resource_manager,
            threads: self.threads.map(Into::into),
            secret_file_check: None,
            durable_side: None,
        }
    }
}

impl Args {
    pub(crate) fn has_cluster(&self) -> bool {
        !self.journal.is_empty() || !self.resource_manager.is_empty()
    }

    pub(crate) fn config(self, process: &Process) -> Config {
        self.options.config(process, self.journal, self.resource_manager)
    }
}

/// Returns the addresses listened on.
pub(crate) async fn start(config: Config, node: &Node, supervisor: &mut Supervisor) -> anyhow::Result<Listening> {
    let (handle, running) = tidegate_gateway::start(config, node.clone()).await?;
    let listening = Listening { addresses: handle.addresses(), console_note: handle.console_note() };
    supervisor.add("gateway", node, running);
    supervisor.on_hangup(move || handle.reload());
    Ok(listening)
}

pub(crate) struct Listening {
    pub(crate) addresses: Vec<Address>,
    /// Set if the console is not where it usually is.
    pub(crate) console_note: Option<String>,
}
