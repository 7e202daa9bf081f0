//! `tidegate call`: cancels and deletes durable calls, by id or for a whole back end.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use tidegate_proto::tasks::v1::{CallFilter, CancelCallsRequest, DeleteCallsRequest, JobState};

use super::job::job_states;
use super::tasks;
use super::tasks::batch::{self, Action};
use super::tasks::console::Console;
use crate::connection::Connection;
use crate::output::printable;

#[derive(clap::Subcommand)]
pub(crate) enum Args {
    /// End calls that are waiting or being delivered; they can be retried while they are kept
    #[command(after_help = "Example:\n  tidegate call cancel --backend orders --dry-run")]
    Cancel(Selection),
    /// Forget ended calls before their retention has passed; a repeat of such a call's key runs again
    #[command(after_help = "Example:\n  tidegate call delete --backend orders --state succeeded")]
    Delete(Selection),
}

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// The calls' job ids
    #[arg(value_name = "ID", required_unless_present = "backend", conflicts_with_all = ["backend", "state", "dry_run"])]
    ids: Vec<String>,
    /// Every call to this back end
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Only those of its calls that are in these states
    #[arg(long, value_delimiter = ',', value_parser = job_states())]
    state: Vec<i32>,
    /// Only count them
    #[arg(long)]
    dry_run: bool,
}

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let console = Console::new();
    let tasks = tasks::client(connection, &console)?;
    let (action, done, Selection { ids, backend, state: states, dry_run }) = match args {
        Args::Cancel(selection) => (Action::Cancel, "cancelled", selection),
        Args::Delete(selection) => (Action::Delete, "deleted", selection),
    };
    let Some(backend) = backend else { return batch::run(action, &ids, &tasks, &console).await };
    let done = if dry_run { format!("would be {done}") } else { done.to_owned() };
    let progress = ProgressBar::no_length().with_style(ProgressStyle::with_template("{human_pos} calls {msg}")?);
    progress.set_message(done.clone());

    let is_pending = |state: &i32| [JobState::Waiting.into(), JobState::Running.into()].contains(state);
    let wants_pending = states.is_empty() || states.iter().any(is_pending);
    let (filter, mut page_token, mut pending) =
        (Some(CallFilter { backend: backend.clone(), states }), String::new(), 0);
    let every_page = async {
        loop {
            let filter = filter.clone();
            page_token = if let Action::Cancel = action {
                let page = tasks.cancel_calls(CancelCallsRequest { filter, dry_run, page_token }).await?;
                progress.inc(page.cancelled.into());
                page.next_page_token
            } else {
                let page = tasks.delete_calls(DeleteCallsRequest { filter, dry_run, page_token }).await?;
                progress.inc(page.deleted.into());
                pending = page.pending;
                page.next_page_token
            };
            if page_token.is_empty() {
                return anyhow::Ok(());
            }
        }
    };
    let outcome = every_page.await;
    let (count, name) = (progress.position(), printable(&backend));
    progress.finish_and_clear();
    if outcome.is_ok() && count == 0 && pending == 0 {
        let is_known = is_known(&backend, connection).await;
        ensure!(is_known, "there is no back end {backend:?}; `tidegate status` shows their names");
    }
    writeln!(io::stdout(), "{count} call{} to back end {name} {done}", if count == 1 { "" } else { "s" })?;
    outcome?;
    if matches!(action, Action::Delete) && count > 0 {
        let tense = if dry_run { "would" } else { "will" };
        console.notices().say(&format!("a repeat of such a call's idempotency key {tense} run again"));
    }
    if pending > 0 && wants_pending {
        let advice = format!("if they are not to be delivered, end them with `tidegate call cancel --backend {name}`");
        console.notices().say(&format!("{pending} more have not ended, and are kept; {advice}"));
    }
    Ok(ExitCode::SUCCESS)
}

/// False only if the gateway says that it has no such back end.
async fn is_known(backend: &str, connection: &Connection) -> bool {
    let Ok(client) = connection.client() else { return true };
    super::status::of_gateway(&client)
        .await
        .map_or(true, |gateway| gateway.backends.iter().any(|it| it.name == backend))
}
