//! Lists calls, and the order keys and groups that have a backlog.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use indicatif::ProgressBar;
use tidegate_proto::calls::v1::{Backlog, CallInfo, ListBacklogsRequest, ListCallsRequest};

use super::Calls;
use super::filter::Filter;
use crate::commands::tasks::words;
use crate::output;

const TABLE_ROWS: usize = 50;
const PAGE: usize = 1000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The most calls to show [default: 50 in a table, otherwise all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// Print only their ids
    #[arg(long, conflicts_with = "json")]
    ids: bool,
    /// Print each as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filter: Filter,
}

#[derive(clap::Args)]
pub(crate) struct Backlogs {
    /// Count only the calls to this back end
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// List the oldest first
    #[arg(long)]
    oldest: bool,
    /// The most to show
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1000))]
    limit: u32,
    /// Print each as a line of JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn calls(args: Args, mut client: Calls) -> anyhow::Result<()> {
    let is_table = !args.json && !args.ids;
    let mut left = args.limit.map_or(if is_table { TABLE_ROWS } else { usize::MAX }, |limit| limit as usize);
    let mut request = ListCallsRequest { filter: Some(args.filter.into()), ..ListCallsRequest::default() };
    let (mut rows, mut unreadable, searching) = (Vec::new(), 0, ProgressBar::new_spinner().with_message("searching"));
    loop {
        request.page_size = left.min(PAGE) as u32;
        let page = client.list_calls(request.clone()).await?.into_inner();
        (left, unreadable) = (left - page.calls.len(), unreadable + page.unreadable);
        for call in page.calls {
            match (args.json, args.ids) {
                (true, _) => output::json(&call)?,
                (_, true) => writeln!(io::stdout(), "{}", call.job_id)?,
                _ => rows.push(row(call)),
            }
        }
        request.page_token = page.next_page_token;
        if left == 0 || request.page_token.is_empty() {
            break;
        } else if is_table {
            searching.tick();
        }
    }
    searching.finish_and_clear();
    if is_table {
        output::table(&["CALL", "ACCEPTED", "METHOD", "STATE", "CODE", "KEY", "ORDER KEY", "DETAIL"], rows)?;
        if !request.page_token.is_empty() {
            writeln!(io::stderr(), "tidegate: there may be older calls; raise --limit to see them")?;
        }
    }
    if unreadable > 0 {
        writeln!(io::stderr(), "tidegate: {unreadable} left out, since no schema at hand reads their requests")?;
    }
    Ok(())
}

fn row(call: CallInfo) -> Vec<String> {
    let (state, accepted) = (words::state(call.state().as_str_name()), words::time(call.submit_time));
    let id = if call.in_job { format!("{} --task {}", call.job_id, call.index) } else { call.job_id };
    vec![id, accepted, call.method, state, call.code, call.idempotency_key, call.order_key, call.detail]
}

pub(super) async fn backlogs(args: Backlogs, groups: bool, mut client: Calls) -> anyhow::Result<()> {
    let (backend, limit) = (args.backend.unwrap_or_default(), args.limit);
    let request = ListBacklogsRequest { groups, oldest_first: args.oldest, backend, limit };
    let response = client.list_backlogs(request).await?.into_inner();
    if args.json {
        return response.backlogs.iter().try_for_each(output::json);
    }
    let row = |Backlog { name, calls, first }| {
        let first: CallInfo = first.unwrap_or_default();
        let since = first.submit_time.and_then(|time| SystemTime::try_from(time).ok()?.elapsed().ok());
        let age = words::duration(Duration::from_secs(since.unwrap_or_default().as_secs()));
        let doing = if first.detail.is_empty() { words::state(first.state().as_str_name()) } else { first.detail };
        let name = if name.is_empty() { "(anonymous)".to_owned() } else { name };
        vec![name, calls.to_string(), first.job_id, age, first.method, doing]
    };
    let header = [if groups { "GROUP" } else { "ORDER KEY" }, "CALLS", "FIRST", "AGE", "METHOD", "DETAIL"];
    output::table(&header, response.backlogs.into_iter().map(row))?;
    if response.total > limit {
        writeln!(io::stderr(), "tidegate: these are {limit} of {}; raise --limit to see more", response.total)?;
    }
    Ok(())
}
