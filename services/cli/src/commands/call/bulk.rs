//! Retries, cancels and deletes calls, by id or by a filter.

use std::io::{self, Write};
use std::pin::pin;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressStyle};
use tidegate_proto::calls::v1::*;
use tidegate_proto::tasks::v1::{GetJobRequest, JobState, UndoState};

use super::Calls;
use super::filter::Filter;
use crate::commands::tasks::batch::{self, Action};
use crate::commands::tasks::console::Console;
use crate::commands::tasks::{self, words};
use crate::connection::Connection;
use crate::output::printable;
use crate::signals::StopSignals;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The calls' job ids, or 8 or more of the first digits of each
    #[arg(value_name = "ID", conflicts_with_all = ["filter", "all"])]
    ids: Vec<String>,
    /// Act on every call, with no filter
    #[arg(long)]
    all: bool,
    /// Only count them
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    filter: Filter,
}

pub(super) async fn run(action: Action, args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let Args { ids, all, dry_run, filter } = args;
    let console = Console::new();
    let verb = match action {
        Action::Cancel => "cancelled",
        Action::Retry { .. } => "retried",
        Action::Delete => "deleted",
    };
    match (ids.is_empty(), dry_run) {
        (false, false) => return batch::run(action, &ids, &tasks::of(&connection.client()?, &console), &console).await,
        (false, true) => return foretell(action, verb, ids, connection).await,
        (true, _) => {}
    }
    let done = if dry_run { format!("would be {verb}") } else { verb.to_owned() };
    let progress = ProgressBar::no_length().with_style(ProgressStyle::with_template("{human_pos} calls {msg}")?);
    progress.set_message(done.clone());

    let whose = filter.backend.as_deref().map(|name| format!(" to back end {}", printable(name))).unwrap_or_default();
    let (mut client, filter, mut total) = (connection.client()?.calls(), Some(filter.into()), CallCounts::default());
    let mut request = RetryCallsRequest { filter, all, dry_run, page_token: String::new() };
    let mut signals = StopSignals::new()?;
    let outcome = loop {
        // A signal lets the page end, so that the count is whole. A second does not.
        let (mut work, mut stopped) = (pin!(page(action, &mut client, request.clone())), None);
        let answer = loop {
            tokio::select! {
                answer = &mut work => break answer,
                code = signals.next() => if stopped.replace(code).is_some() {
                    return Ok(code);
                },
            }
        };
        let (counts, next) = match answer {
            Ok(page) => page,
            Err(error) => break Err(error),
        };
        add(&mut total, counts.unwrap_or_default());
        progress.set_position(total.changed.into());
        request.page_token = next;
        if request.page_token.is_empty() {
            break Ok(ExitCode::SUCCESS);
        }
        if let Some(code) = stopped {
            progress.suspend(|| console.notices().say("stopped before the last call; run it again for the rest"));
            break Ok(code);
        }
    };
    progress.finish_and_clear();
    if outcome.is_ok() || total.changed > 0 {
        writeln!(io::stdout(), "{} call{}{whose} {done}", total.changed, if total.changed == 1 { "" } else { "s" })?;
    }
    let code = outcome?;
    if matches!(action, Action::Delete) && total.changed > 0 {
        let tense = if dry_run { "would" } else { "will" };
        console.notices().say(&format!("a repeat of such a call's idempotency key {tense} run again"));
    }
    for (count, why) in [
        (total.pending, "have not ended, and are kept; `tidegate call cancel` ends them"),
        (total.at_most_once, "may have run and are for at most one delivery; name their ids to send them again"),
        (total.in_jobs, "are inside jobs, and are left alone; `tidegate job` acts on whole jobs"),
        (total.unreadable, "cannot be read, and are left alone"),
    ] {
        if count > 0 {
            console.notices().say(&format!("{count} more {why}"));
        }
    }
    Ok(code)
}

async fn page(
    action: Action,
    client: &mut Calls,
    request: RetryCallsRequest,
) -> tonic::Result<(Option<CallCounts>, String)> {
    let RetryCallsRequest { filter, all, dry_run, page_token } = request.clone();
    Ok(match action {
        Action::Retry { .. } => {
            let page = client.retry_calls(request).await?.into_inner();
            (page.counts, page.next_page_token)
        }
        Action::Cancel => {
            let page = client.cancel_calls(CancelCallsRequest { filter, all, dry_run, page_token }).await?.into_inner();
            (page.counts, page.next_page_token)
        }
        Action::Delete => {
            let page = client.delete_calls(DeleteCallsRequest { filter, all, dry_run, page_token }).await?.into_inner();
            (page.counts, page.next_page_token)
        }
    })
}

fn add(total: &mut CallCounts, more: CallCounts) {
    total.changed += more.changed;
    total.in_jobs += more.in_jobs;
    total.at_most_once += more.at_most_once;
    total.pending += more.pending;
    total.unreadable += more.unreadable;
}

/// Says what `action` would do to each of the calls.
async fn foretell(action: Action, verb: &str, ids: Vec<String>, connection: &Connection) -> anyhow::Result<ExitCode> {
    let mut tasks = connection.client()?.tasks().generated();
    for job_id in ids {
        let job = tasks.get_job(GetJobRequest { job_id }).await?.into_inner().job.unwrap_or_default();
        let applies = match action {
            Action::Retry { .. } => {
                matches!(job.state(), JobState::Failed | JobState::Cancelled) && job.undo_state() != UndoState::Undone
            }
            Action::Cancel => job.end_time.is_none(),
            Action::Delete => job.end_time.is_some(),
        };
        let (state, not) = (words::job(&job), if applies { "" } else { "not " });
        writeln!(io::stdout(), "{}  {state}, and would {not}be {verb}", job.job_id)?;
    }
    Ok(ExitCode::SUCCESS)
}
