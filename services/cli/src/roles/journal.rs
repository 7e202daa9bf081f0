//! The flags of a journal node.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use tidegate_journal::{Config, DEFAULT_HEARTBEAT_INTERVAL};
use tidegate_rpc::Address;

use crate::values;

#[derive(clap::Args)]
#[group(id = "journal_options")]
pub(crate) struct Options {
    /// The free space at which users' appends stop [default: 256MiB, or an eighth of a smaller disk]
    #[arg(long, env = "TIDEGATE_DISK_RESERVE", value_name = "SIZE")]
    disk_reserve: Option<ByteSize>,
}

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tidegate serve journal --listen 0.0.0.0:7401 --data-dir /var/lib/tidegate \\\n    \
    --peers j1:7401,j2:7401,j3:7401"
)]
pub(crate) struct Args {
    /// Where the node keeps its files
    #[arg(long, env = "TIDEGATE_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// The nodes of the cluster, this one included; only an empty node needs them [default: this node alone]
    #[arg(long, env = "TIDEGATE_PEERS", value_name = "ADDRESS,..", value_delimiter = ',')]
    peers: Vec<Address>,
    /// How often the leader calls the others, who replace it after 8 to 10 times as long; keep it above a round trip
    #[arg(long, env = "TIDEGATE_HEARTBEAT_INTERVAL", value_name = "DURATION", value_parser = values::duration)]
    #[arg(default_value = humantime::format_duration(DEFAULT_HEARTBEAT_INTERVAL).to_string())]
    heartbeat_interval: Duration,
    #[command(flatten)]
    options: Options,
}

/// It is the same for `up` and `serve journal`, so that either can run on the other's data, or on a restored backup.
pub(crate) fn directory_in(data_dir: &Path) -> PathBuf {
    data_dir.join("journal")
}

impl Options {
    pub(crate) fn config(&self, data_dir: &Path) -> Config {
        Config { disk_reserve: self.disk_reserve.map(|size| size.as_u64()), ..Config::new(directory_in(data_dir)) }
    }
}

impl Args {
    pub(crate) fn config(&self) -> Config {
        let Self { data_dir, peers, heartbeat_interval, options } = self;
        Config { peers: peers.clone(), heartbeat_interval: *heartbeat_interval, ..options.config(data_dir) }
    }
}
