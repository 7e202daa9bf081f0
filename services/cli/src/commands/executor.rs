//! `tidegate executor`: shows and controls the task executors.

use std::process::ExitCode;
use std::time::Duration;

use bytesize::ByteSize;
use tidegate_proto::resource_manager::v1::*;

use super::tasks::words;
use crate::connection::Connection;
use crate::{output, values};

const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// List the executors, and how much of each is in use
    #[command(after_help = "Example:\n  tidegate executor list --json")]
    List {
        /// Print each as a line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Give an executor no more tasks, and let those that it has finish
    #[command(after_help = "Example:\n  tidegate executor drain 3f9c2a7d01be --grace 10m --wait")]
    Drain {
        /// The executor
        id: String,
        /// Stop what still runs after this long, so that it runs elsewhere
        #[arg(long, value_name = "DURATION", value_parser = values::duration)]
        grace: Option<Duration>,
        /// Return only when it has no tasks left
        #[arg(long)]
        wait: bool,
    },
    /// Count an executor's tasks as lost now, and give it no more
    #[command(after_help = "Example:\n  tidegate executor block 3f9c2a7d01be")]
    Block {
        /// The executor
        id: String,
    },
    /// Undo a drain or a block
    #[command(after_help = "Example:\n  tidegate executor resume 3f9c2a7d01be")]
    Resume {
        /// The executor
        id: String,
    },
}

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let mut manager = connection.client()?.resource_manager();
    let executors = match args {
        Args::List { json } => {
            let executors = manager.list_executors(ListExecutorsRequest {}).await?.into_inner().executors;
            if json {
                return executors.iter().try_for_each(output::json).map(|()| ExitCode::SUCCESS);
            }
            executors
        }
        Args::Drain { id, grace, wait } => {
            let request =
                DrainExecutorRequest { executor_id: id.clone(), grace: grace.map(TryInto::try_into).transpose()? };
            let mut executor = manager.drain_executor(request).await?.into_inner().executor;
            while wait && executor.as_ref().is_some_and(may_have_tasks) {
                tokio::time::sleep(DRAIN_CHECK_INTERVAL).await;
                executor =
                    manager.get_executor(GetExecutorRequest { executor_id: id.clone() }).await?.into_inner().executor;
            }
            Vec::from_iter(executor)
        }
        Args::Block { id } => Vec::from_iter(
            manager.block_executor(BlockExecutorRequest { executor_id: id }).await?.into_inner().executor,
        ),
        Args::Resume { id } => Vec::from_iter(
            manager.resume_executor(ResumeExecutorRequest { executor_id: id }).await?.into_inner().executor,
        ),
    };
    let header = ["EXECUTOR", "ADDRESS", "STATE", "SLOTS", "CALLS", "CPU", "MEMORY", "RESOURCES", "LABELS"];
    output::table(&header, executors.into_iter().map(row))?;
    Ok(ExitCode::SUCCESS)
}

fn may_have_tasks(executor: &Executor) -> bool {
    matches!(executor.state(), ExecutorState::Draining | ExecutorState::Disconnected)
}

fn row(executor: Executor) -> Vec<String> {
    let state = words::state(executor.state().as_str_name());
    let (info, used) = (executor.info.unwrap_or_default(), executor.used.unwrap_or_default());
    let all = info.capacity.unwrap_or_default();
    let cores = |millis: u32| f64::from(millis) / 1000.0;
    let resource = |(name, count)| format!("{name}={}/{count}", used.resources.get(name).unwrap_or(&0));
    vec![
        info.executor_id,
        info.address,
        state,
        format!("{}/{}", used.slots, all.slots),
        format!("{}/{}", used.calls, all.calls),
        format!("{}/{}", cores(used.cpu_millis), cores(all.cpu_millis)),
        format!("{}/{}", ByteSize(used.memory_bytes), ByteSize(all.memory_bytes)),
        all.resources.iter().map(resource).collect::<Vec<_>>().join(","),
        info.labels.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(","),
    ]
}
