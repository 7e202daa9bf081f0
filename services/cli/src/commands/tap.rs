//! `tidegate tap`: shows live calls with their messages.

use std::io::{self, Write, stderr, stdout};
use std::process::ExitCode;
use std::time::Duration;

use tidegate_proto::gateway::v1::gateway_service_client::GatewayServiceClient;
use tidegate_proto::gateway::v1::{TapRequest, TappedCall, TappedGateway, gateway_service_server};
use tidegate_rpc::Class;

use crate::connection::Connection;
use crate::output::{self, printable};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate tap --method 'shop.v1.Orders/*' --code INTERNAL")]
pub(crate) struct Args {
    /// Only this method: a glob for its name or, with a slash, for its whole path
    #[arg(long, value_name = "GLOB")]
    method: Option<String>,
    /// Only calls for this back end
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Only calls that end with one of these codes, such as INTERNAL
    #[arg(long, value_name = "CODE,..", value_delimiter = ',')]
    code: Vec<String>,
    /// Print each call's metadata too
    #[arg(long)]
    metadata: bool,
    /// Print each call, or each part of a long one, as a line of JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(args: Args, connection: &Connection) -> anyhow::Result<ExitCode> {
    let (method, backend) = (args.method.unwrap_or_default(), args.backend.unwrap_or_default());
    let channel = connection.client()?.channel(gateway_service_server::SERVICE_NAME).class(Class::Bulk);
    let request = TapRequest { method, backend, codes: args.code };
    let mut responses = GatewayServiceClient::new(channel).tap(request).await?.into_inner();
    while let Some(response) = responses.message().await? {
        if let Some(TappedGateway { node_id, host, addresses }) = response.gateway {
            let place = printable(&format!("{host} ({}, id {node_id:.8})", addresses.join(", ")));
            writeln!(stderr(), "tidegate: showing the calls of the gateway on {place}, and of no other")?;
        }
        if response.dropped_calls > 0 {
            let count = response.dropped_calls;
            writeln!(stderr(), "tidegate: {count} calls came too fast to be shown; --method lets fewer in")?;
        }
        match response.call {
            Some(call) if args.json => writeln!(stdout(), "{}", output::printable_json(&as_json(call)?.to_string()))?,
            Some(call) => print(call, args.metadata)?,
            None => {}
        }
    }
    anyhow::bail!("the gateway ended the tap")
}

/// With each content's whole numbers as they were.
fn as_json(mut call: TappedCall) -> anyhow::Result<serde_json::Value> {
    let contents: Vec<_> = call.messages.iter_mut().map(|message| message.content.take()).collect();
    let mut json: serde_json::Value = serde_json::from_str(output::to_json(&call)?.get())?;
    for (place, content) in contents.into_iter().enumerate().filter_map(|(place, it)| Some((place, it?))) {
        json["messages"][place]["content"] = output::as_json(content);
    }
    Ok(json)
}

fn print(call: TappedCall, with_metadata: bool) -> io::Result<()> {
    let mut out = stdout().lock();
    let time = call.start_time.and_then(|time| time.try_into().ok()).map(humantime::format_rfc3339_millis);
    let outcome = match call.duration.and_then(|it| Duration::try_from(it).ok()) {
        Some(took) => format!("{} in {:.1}ms", call.code, took.as_secs_f64() * 1e3),
        None => "under way".to_owned(),
    };
    let mut line =
        format!("#{} {} {} {outcome}", call.number, time.map(|it| it.to_string()).unwrap_or_default(), call.method);
    let facts = [
        ("protocol", &call.protocol),
        ("caller", &call.caller),
        ("peer", &call.peer),
        ("backend", &call.backend),
        ("replica", &call.replica),
        ("job", &call.job_id),
    ];
    line.extend(facts.iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| format!(" {name}={value}")));
    writeln!(out, "{}", printable(&line))?;
    for (name, value) in call.metadata.iter().filter(|_| with_metadata) {
        writeln!(out, "  {}: {}", printable(name), printable(value))?;
    }
    for message in call.messages {
        let unshown = || format!("({} bytes; {})", message.size, message.not_shown);
        let text = message.content.map_or_else(unshown, |content| output::as_json(content).to_string());
        writeln!(out, "  {} {}", if message.is_reply { '<' } else { '>' }, printable(&text))?;
    }
    if call.dropped_messages > 0 {
        writeln!(out, "  ({} more messages)", call.dropped_messages)?;
    }
    if !call.error.is_empty() {
        writeln!(out, "  ! {}", printable(&call.error))?;
    }
    Ok(())
}
