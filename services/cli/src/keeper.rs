//! The hidden command by which an executor runs this program as a keeper of its tasks.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidegate_task_executor::{Account, KeeperCommand};

use crate::supervisor::INHERITED_FILE_LIMIT;

pub(crate) const NAME: &str = "keep-tasks";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(long)]
    run_as: Option<Account>,
    #[arg(long)]
    open_files: Option<u64>,
    cgroup: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    // Commands get the limit that we were started with: some break, or crawl, under the raised one.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: args.open_files, ..getrlimit(Resource::Nofile) });
    tidegate_task_executor::run_keeper(args.cgroup, args.run_as).context("a task's keeper failed")?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn command() -> anyhow::Result<KeeperCommand> {
    let open_files = INHERITED_FILE_LIMIT.current.map(|limit| format!("--open-files={limit}").into());
    Ok(KeeperCommand { program: own_program()?, args: std::iter::once(NAME.into()).chain(open_files).collect() })
}

/// On Linux, a path that stays this very program when its file is replaced by an upgrade.
fn own_program() -> anyhow::Result<PathBuf> {
    let link = PathBuf::from("/proc/self/exe");
    if link.exists() { Ok(link) } else { std::env::current_exe().context("cannot find this program's own file") }
}
