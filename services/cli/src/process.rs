//! The flags that every long-running process takes.

use tidegate_rpc::Address;

use crate::connection::DEFAULT_ADDRESS;
use crate::logs::Logs;
use crate::tls::RoleTls;
use crate::traces::Traces;

/// The flags of `up` and of every role.
#[derive(clap::Args)]
pub(crate) struct Process {
    /// The address to listen on [default: --default-listen]
    #[arg(long, env = "TIDEGATE_LISTEN", value_name = "ADDRESS")]
    pub(crate) listen: Option<Address>,
    /// The address to listen on when neither --listen nor a configuration file names one
    #[arg(long, env = "TIDEGATE_DEFAULT_LISTEN", value_name = "ADDRESS", default_value = DEFAULT_ADDRESS)]
    pub(crate) default_listen: Address,
    /// The cluster's name; roles refuse peers of another
    #[arg(long, env = "TIDEGATE_CLUSTER", value_name = "NAME", default_value = "default")]
    pub(crate) cluster: String,
    #[command(flatten)]
    pub(crate) logs: Logs,
    #[command(flatten)]
    pub(crate) tls: RoleTls,
    #[command(flatten)]
    pub(crate) traces: Traces,
}
