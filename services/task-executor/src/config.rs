//! An executor's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use tidegate_rpc::Address;

use crate::{Account, KeeperCommand, OutputLimits};

/// An executor's settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// Holds its id and its tasks' output.
    pub data_dir: PathBuf,
    /// The active resource manager and its standbys.
    pub resource_managers: Vec<Address>,
    /// The gateways that it delivers calls through. With none, it is given no calls.
    pub gateways: Vec<Address>,
    /// Slots for commands. With none, it runs no commands.
    pub slots: u32,
    /// The CPU that it offers, in thousandths of a core.
    pub cpu_millis: u32,
    /// The memory that it offers.
    pub memory_bytes: u64,
    /// Counts of the named resources that it offers.
    pub resources: BTreeMap<String, u32>,
    /// What tasks can select it by.
    pub labels: BTreeMap<String, String>,
    /// The `PATH` of tasks that set none.
    pub search_path: String,
    /// The time between SIGTERM and SIGKILL, and that which deliveries have once the executor is stopping.
    pub stop_grace: Duration,
    /// How long the processes that a command leaves behind may go on before they are stopped.
    pub helper_grace: Duration,
    /// Whether to use cgroups where they are available.
    pub cgroups: bool,
    /// The user that commands run as, if not the executor's own.
    pub run_as: Option<Account>,
    /// How much output to keep.
    pub output: OutputLimits,
    /// How to start a keeper.
    pub keeper: KeeperCommand,
}
