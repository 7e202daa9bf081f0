//! `tidegate call`: finds, replays and pauses durable calls.

mod bulk;
mod filter;
mod list;
mod pause;
mod show;

use std::process::ExitCode;

use tidegate_client::Channel;
use tidegate_proto::calls::v1::call_admin_service_client::CallAdminServiceClient;

pub(super) use self::pause::describe as describe_pause;
use super::tasks::batch::Action;
use crate::connection::Connection;

pub(super) type Calls = CallAdminServiceClient<Channel>;

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// List calls, newest first, with those inside jobs
    #[command(after_help = "Example:\n  tidegate call list --state failed --since 1h")]
    List(list::Args),
    /// Show a call's request, reply and attempts
    #[command(after_help = "Example:\n  tidegate call show $(tidegate call list --limit 1 --ids)")]
    Show(show::Args),
    /// Deliver failed calls again, oldest first
    #[command(after_help = "Example:\n  tidegate call retry --backend orders --code INTERNAL --dry-run")]
    Retry(bulk::Args),
    /// End calls that are waiting or being delivered; they can be retried while they are kept
    #[command(after_help = "Example:\n  tidegate call cancel --backend orders --dry-run")]
    Cancel(bulk::Args),
    /// Forget ended calls before their retention has passed; a repeat of such a call's key runs again
    #[command(after_help = "Example:\n  tidegate call delete --backend orders --state succeeded")]
    Delete(bulk::Args),
    /// Start no more deliveries; calls are still accepted, and do not expire meanwhile
    #[command(after_help = "Example:\n  tidegate call pause --backend orders")]
    Pause(pause::Args),
    /// End a pause
    #[command(after_help = "Example:\n  tidegate call resume --backend orders")]
    Resume(pause::Args),
    /// List the order keys that have a backlog, largest first
    #[command(after_help = "Example:\n  tidegate call keys --oldest")]
    Keys(list::Backlogs),
    /// List the groups that have a backlog, largest first
    #[command(after_help = "Example:\n  tidegate call groups --backend orders")]
    Groups(list::Backlogs),
}

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let calls = connection.client()?.calls();
    match args {
        Args::List(args) => list::calls(args, calls).await?,
        Args::Show(args) => show::run(args, calls).await?,
        Args::Retry(args) => return bulk::run(Action::Retry { no_restart: true }, args, connection).await,
        Args::Cancel(args) => return bulk::run(Action::Cancel, args, connection).await,
        Args::Delete(args) => return bulk::run(Action::Delete, args, connection).await,
        Args::Pause(args) => pause::pause(args, calls).await?,
        Args::Resume(args) => pause::resume(args, calls).await?,
        Args::Keys(args) => list::backlogs(args, false, calls).await?,
        Args::Groups(args) => list::backlogs(args, true, calls).await?,
    }
    Ok(ExitCode::SUCCESS)
}
