//! Shows one call.

use std::io::{self, Write};

use serde_json::Value;
use tidegate_proto::calls::v1::{InspectCallRequest, InspectCallResponse};
use tidegate_proto::tasks::v1::{Attempt, TaskState};

use super::Calls;
use crate::commands::tasks::words;
use crate::output::{self, as_json, printable};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The call's job id, or 8 or more of its first digits
    id: String,
    /// For a call inside a job, its place there
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    task: u32,
    /// Print it as a line of JSON
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(args: Args, mut client: Calls) -> anyhow::Result<()> {
    let mut shown = client.inspect_call(InspectCallRequest { job_id: args.id, index: args.task }).await?.into_inner();
    let (request, response) = (shown.request.take().map(as_json), shown.response.take().map(as_json));
    if args.json {
        let mut whole: Value = serde_json::from_str(output::to_json(&shown)?.get())?;
        (whole["request"], whole["response"]) = (request.into(), response.into());
        return Ok(writeln!(io::stdout(), "{}", output::printable_json(&whole.to_string()))?);
    }
    let InspectCallResponse { call, raw_request, attempts, has_unknown_fields, .. } = shown;
    let (call, raw) = (call.unwrap_or_default(), raw_request.unwrap_or_default());
    let facts = [
        ("Call", if call.in_job { format!("task {} of job {}", call.index, call.job_id) } else { call.job_id.clone() }),
        ("Method", call.method.clone()),
        ("Back end", call.backend.clone()),
        ("State", words::state(call.state().as_str_name())),
        ("Code", call.code.clone()),
        ("Detail", call.detail.clone()),
        ("Caller", call.caller.clone()),
        ("Key", call.idempotency_key.clone()),
        ("Order key", call.order_key.clone()),
        ("Group", call.group.clone()),
        ("Accepted", words::time(call.submit_time)),
        ("Ended", words::time(call.end_time)),
    ];
    for (name, value) in facts.iter().filter(|(_, value)| !value.is_empty()) {
        writeln!(io::stdout(), "{:11}{}", format!("{name}:"), printable(value))?;
    }
    let metadata = raw.metadata.iter().map(|it| format!("{}: {}", it.name, String::from_utf8_lossy(&it.value)));
    section("Metadata", &metadata.collect::<Vec<_>>().join("\n"))?;
    let text = |json: Option<Value>| {
        json.map_or_else(|| "no schema at hand reads it; --json has its bytes".to_owned(), |it| format!("{it:#}"))
    };
    let more = if has_unknown_fields { "\nand fields that its schema lacks; --json has its bytes" } else { "" };
    section(
        if raw.json_body.is_empty() { "Request" } else { "Request, whose references have no values yet" },
        &(text(request) + more),
    )?;
    if call.state() == TaskState::Succeeded {
        section("Reply", &text(response))?;
    }
    if !attempts.is_empty() {
        writeln!(io::stdout())?;
        output::table(&["ATTEMPT", "STARTED", "TOOK", "OUTCOME"], attempts.iter().map(row))?;
    }
    Ok(())
}

fn section(title: &str, text: &str) -> io::Result<()> {
    if !text.is_empty() {
        writeln!(io::stdout(), "\n{title}:")?;
    }
    text.lines().try_for_each(|line| writeln!(io::stdout(), "  {}", printable(line)))
}

fn row(attempt: &Attempt) -> Vec<String> {
    let outcome = attempt.outcome.as_ref().map_or_else(|| "running".to_owned(), words::outcome);
    vec![attempt.number.to_string(), words::time(attempt.start_time), words::run_time(attempt), outcome]
}
