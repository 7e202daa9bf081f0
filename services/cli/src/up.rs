//! `tidegate up`: every role in one process, behind the gateway's one port.

use std::path::PathBuf;
use std::process::ExitCode;

use tidegate_rpc::{Address, DataDir, Listener, Node};

use crate::connection::default_data_dir;
use crate::process::Process;
use crate::supervisor::Supervisor;
use crate::{secret_files, token, welcome};

const JOURNAL: &str = "journal";
const RESOURCE_MANAGER: &str = "resource-manager";
const TASK_EXECUTOR: &str = "task-executor";
const GATEWAY: &str = "gateway";

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate up --backend 127.0.0.1:50051,127.0.0.1:50052")]
pub(crate) struct Args {
    /// Where the journal, tasks' output and the token are kept [default: tidegate in the XDG state directory]
    #[arg(long, env = "TIDEGATE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    gateway: crate::roles::gateway::Options,
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    journal: crate::roles::journal::Options,
    #[command(flatten)]
    manager: crate::roles::resource_manager::Options,
    #[command(flatten)]
    executor: crate::roles::task_executor::Options,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.process.logs.start()?;
    let mut supervisor = Supervisor::new()?;
    let data_dir = DataDir::lock(&args.data_dir.clone().map_or_else(default_data_dir, Ok)?)?;
    let started = start(args, &data_dir, &mut supervisor).await;
    supervisor.run(started).await
}

async fn start(args: Args, data_dir: &DataDir, supervisor: &mut Supervisor) -> anyhow::Result<()> {
    let token = token::from_environment()?.map_or_else(|| token::stored_or_new(data_dir), Ok)?;
    let gateway = Node::new(&args.process.cluster, local(GATEWAY), Some(token::accepted(token)?));
    let gateway = args.process.tls.secure(gateway)?;
    let gateway = args.process.traces.start(gateway, &args.process.tls)?;

    let (node, listener) = sibling(&gateway, JOURNAL);
    let config = args.journal.config(data_dir.path());
    let disk_reserve = config.disk_reserve;
    supervisor.add(JOURNAL, &node, tidegate_journal::start(config, node.clone(), listener).await?);

    let (node, listener) = sibling(&gateway, RESOURCE_MANAGER);
    let config = args.manager.config(vec![local(JOURNAL)]);
    let (manager_is_ready, running) = tidegate_resource_manager::start(config, node.clone(), listener).await?;
    supervisor.add(RESOURCE_MANAGER, &node, running);

    let (node, listener) = sibling(&gateway, TASK_EXECUTOR);
    let mut executor = args.executor.config(data_dir.path(), vec![local(RESOURCE_MANAGER)], vec![local(GATEWAY)])?;
    executor.output.disk_reserve = disk_reserve;
    secret_files::check(executor.run_as.as_ref(), &args.process.tls, &[token::stored_file(data_dir.path())])?;

    let mut config = args.gateway.config(&args.process, vec![local(JOURNAL)], vec![local(RESOURCE_MANAGER)]);
    config.secret_file_check = executor.run_as.clone().map(secret_files::check_for_gateway);
    config.durable_side = Some(manager_is_ready);
    let listening = crate::roles::gateway::start(config, &gateway, supervisor).await?;

    // Last, so that a start that fails has begun no task. It stops after the gateway, whose last calls need it.
    let running = tidegate_task_executor::start(executor, node.clone(), listener).await?;
    supervisor.add_before_last(TASK_EXECUTOR, &node, running);
    welcome::print(&listening, data_dir.path(), &args.process.tls)
}

fn local(role: &str) -> Address {
    Address::InProcess(role.to_owned())
}

fn sibling(node: &Node, role: &str) -> (Node, Listener) {
    (node.sibling(local(role)), node.peers.listen(role))
}
