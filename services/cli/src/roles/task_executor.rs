//! The flags of the task executor.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use tidegate_rpc::Address;
use tidegate_task_executor::{Account, Config, OutputLimits};

use crate::{keeper, values};

const FALLBACK_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(clap::Args)]
#[group(id = "task-executor")]
#[command(next_help_heading = "Task executor")]
pub(crate) struct Options {
    /// How many commands run at once [default: the number of cores]
    #[arg(long, env = "TIDEGATE_SLOTS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=4096))]
    slots: Option<u32>,
    /// Run no commands, and only deliver durable calls
    #[arg(long, env = "TIDEGATE_NO_COMMANDS", value_parser = clap::builder::BoolishValueParser::new())]
    no_commands: bool,
    /// Run commands as this user (a name, or UID:GID), who cannot read Tidegate's secrets; needs root
    #[arg(long, env = "TIDEGATE_RUN_AS", value_name = "USER")]
    run_as: Option<Account>,
    /// The cores to offer to tasks that ask for some [default: all]
    #[arg(long, env = "TIDEGATE_CPU", value_name = "CORES", value_parser = values::cpu_millis)]
    cpu: Option<u32>,
    /// The memory to offer to tasks that ask for some [default: all]
    #[arg(long, env = "TIDEGATE_MEMORY", value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// A named resource to offer, such as gpu=2
    #[arg(long, env = "TIDEGATE_RESOURCE", value_name = "NAME=COUNT", value_delimiter = ',')]
    #[arg(value_parser = values::pair::<u32>)]
    resource: Vec<(String, u32)>,
    /// A label that tasks can select this executor by
    #[arg(long, env = "TIDEGATE_LABEL", value_name = "NAME=VALUE", value_delimiter = ',')]
    #[arg(value_parser = values::pair::<String>)]
    label: Vec<(String, String)>,
    /// The time between SIGTERM and SIGKILL when a command is stopped. Deliveries have as long when the executor stops
    #[arg(long, env = "TIDEGATE_STOP_GRACE", value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = values::duration)]
    stop_grace: Duration,
    /// How long the processes that a command leaves behind get to finish, before they are stopped
    #[arg(long, env = "TIDEGATE_HELPER_GRACE", value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = values::duration)]
    helper_grace: Duration,
    /// The most output to keep of one attempt
    #[arg(long, env = "TIDEGATE_MAX_TASK_OUTPUT", value_name = "SIZE", default_value = "1GiB")]
    max_task_output: ByteSize,
    /// The most output to keep in all; the oldest is deleted first
    #[arg(long, env = "TIDEGATE_MAX_TOTAL_OUTPUT", value_name = "SIZE", default_value = "10GiB")]
    max_total_output: ByteSize,
    /// How long to keep output
    #[arg(long, env = "TIDEGATE_OUTPUT_RETENTION", value_name = "DURATION", default_value = "7d")]
    #[arg(value_parser = values::duration)]
    output_retention: Duration,
    /// Make no cgroups, even where that is possible
    #[arg(long, env = "TIDEGATE_NO_CGROUPS", value_parser = clap::builder::BoolishValueParser::new())]
    no_cgroups: bool,
}

#[derive(clap::Args)]
#[group(id = "serve-task-executor")]
#[command(
    after_help = "Example:\n  tidegate serve task-executor --listen 10.0.0.7:7403 --data-dir /var/lib/tidegate \\\n    \
    --resource-manager 10.0.0.2:7402,10.0.0.3:7402 --gateway 10.0.0.1:7400"
)]
pub(crate) struct Args {
    /// Where the executor's id and its tasks' output are kept
    #[arg(long, env = "TIDEGATE_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    /// The resource managers
    #[arg(long, env = "TIDEGATE_RESOURCE_MANAGER", value_name = "ADDRESS,..", value_delimiter = ',', required = true)]
    resource_manager: Vec<Address>,
    /// The gateways to deliver durable calls through; without any, it is given none
    #[arg(long, env = "TIDEGATE_GATEWAY", value_name = "ADDRESS,..", value_delimiter = ',')]
    gateway: Vec<Address>,
    #[command(flatten)]
    options: Options,
}

impl Args {
    pub(crate) fn config(&self) -> anyhow::Result<Config> {
        anyhow::ensure!(
            !self.options.no_commands || !self.gateway.is_empty(),
            "with --no-commands and no --gateway this executor could do nothing; give it a --gateway"
        );
        self.options.config(&self.data_dir, self.resource_manager.clone(), self.gateway.clone())
    }
}

impl Options {
    pub(crate) fn config(
        &self,
        data_dir: &Path,
        resource_managers: Vec<Address>,
        gateways: Vec<Address>,
    ) -> anyhow::Result<Config> {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get) as u32;
        Ok(Config {
            // The same for `up` and `serve task-executor`, so that either can run on the other's data.
            data_dir: data_dir.join("executor"),
            resource_managers,
            gateways,
            slots: if self.no_commands { 0 } else { self.slots.unwrap_or(cores) },
            cpu_millis: self.cpu.unwrap_or(cores * 1000),
            memory_bytes: self.memory.map_or_else(usable_memory, |size| size.as_u64()),
            resources: self.resource.iter().cloned().collect(),
            labels: self.label.iter().cloned().collect(),
            search_path: std::env::var("PATH").unwrap_or_else(|_| FALLBACK_PATH.to_owned()),
            stop_grace: self.stop_grace,
            helper_grace: self.helper_grace,
            cgroups: !self.no_cgroups,
            run_as: self.run_as.clone(),
            output: OutputLimits {
                task_bytes: self.max_task_output.as_u64(),
                total_bytes: self.max_total_output.as_u64(),
                retention: self.output_retention,
                disk_reserve: None,
            },
            keeper: keeper::command()?,
        })
    }
}

/// The machine's, or our container's if that is less. 0 where the system does not say.
fn usable_memory() -> u64 {
    let facts = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let total = facts.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"));
    let installed = total.and_then(|kibibytes| kibibytes.trim().parse::<u64>().ok()).unwrap_or(0) << 10;
    let limit = std::fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    installed.min(limit.trim().parse().unwrap_or(u64::MAX))
}
