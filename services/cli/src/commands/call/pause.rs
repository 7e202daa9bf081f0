//! Pauses and resumes deliveries.

use std::io::{self, Write};

use clap::builder::NonEmptyStringValueParser as NonEmpty;
use tidegate_proto::calls::v1::{Pause, PauseCallsRequest, ResumeCallsRequest};

use super::Calls;
use crate::commands::tasks::words;
use crate::output::printable;

#[derive(clap::Args)]
#[group(required = true)]
pub(crate) struct Args {
    /// The calls to this back end
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    backend: Option<String>,
    /// The calls to these methods, such as Charge or 'shop.v1.Payments/*'
    #[arg(long, value_name = "GLOB", value_parser = NonEmpty::new())]
    method: Option<String>,
}

pub(super) async fn pause(args: Args, mut client: Calls) -> anyhow::Result<()> {
    let (backend, method) = (args.backend.unwrap_or_default(), args.method.unwrap_or_default());
    print(&client.pause_calls(PauseCallsRequest { backend, method }).await?.into_inner().pauses)
}

pub(super) async fn resume(args: Args, mut client: Calls) -> anyhow::Result<()> {
    let (backend, method) = (args.backend.unwrap_or_default(), args.method.unwrap_or_default());
    let response = client.resume_calls(ResumeCallsRequest { backend, method }).await?.into_inner();
    if response.was_paused {
        writeln!(io::stdout(), "Resumed")?;
    } else if response.pauses.is_empty() {
        writeln!(io::stdout(), "Nothing is paused")?;
    }
    print(&response.pauses)?;
    anyhow::ensure!(
        response.was_paused || response.pauses.is_empty(),
        "there is no such pause; name one as it was made"
    );
    Ok(())
}

fn print(pauses: &[Pause]) -> anyhow::Result<()> {
    Ok(pauses.iter().try_for_each(|pause| writeln!(io::stdout(), "{}", printable(&describe(pause))))?)
}

/// With the command that ends it.
pub(crate) fn describe(pause: &Pause) -> String {
    let flags = [("backend", &pause.backend), ("method", &pause.method)].into_iter().filter(|(_, it)| !it.is_empty());
    let flag = |(name, value): (_, &String)| format!(" --{name} {}", shlex::try_quote(value).unwrap_or_default());
    format!(
        "Paused since {}, until `tidegate call resume{}`",
        words::time(pause.start_time),
        flags.map(flag).collect::<String>()
    )
}
