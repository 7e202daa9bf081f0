//! `tidegate check`: finds the mistakes in a configuration file.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use tidegate_gateway::Config;

use crate::roles::gateway::Replicas;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tidegate check tidegate.toml")]
pub(crate) struct Args {
    /// The file to check, with the schema files that it names
    #[arg(required_unless_present = "json_schema")]
    file: Option<PathBuf>,
    /// A `--backend` that the gateway will be given, for a file whose routes name it
    #[arg(long, value_name = "ADDRESS,..", value_parser = Replicas::parse)]
    backend: Vec<Replicas>,
    /// The `--tls-client-ca` that the gateway will be given, which a listener's own `tls` must not drop unasked
    #[arg(long, env = "TIDEGATE_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// Print the JSON Schema of the configuration instead
    #[arg(long, conflicts_with = "file")]
    json_schema: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Some(file) = args.file else {
        stdout().write_all(tidegate_gateway::json_schema().as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    };
    let backends = args.backend.into_iter().map(|replicas| replicas.0).collect();
    let has_client_ca = args.tls_client_ca.is_some();
    let config = Config { file: Some(file.clone()), backends, has_client_ca, ..Config::default() };
    let problems = tidegate_gateway::check(&config)?;
    let problems: Vec<_> = problems.iter().map(|problem| format!("{}: {problem}", file.display())).collect();
    anyhow::ensure!(problems.is_empty(), "{}", problems.join("\n"));
    writeln!(stdout(), "{} is valid", file.display())?;
    Ok(ExitCode::SUCCESS)
}
