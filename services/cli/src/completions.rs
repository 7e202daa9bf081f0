//! `tidegate completions SHELL`: a script that completes commands and flags.

use std::io::Write;
use std::process::ExitCode;

use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(tidegate completions bash)
  tidegate completions zsh > ~/.zfunc/_tidegate
  tidegate completions fish > ~/.config/fish/completions/tidegate.fish")]
pub(crate) struct Args {
    /// The shell that will read it
    shell: Shell,
}

pub(crate) fn print(args: &Args, program: &clap::Command) -> anyhow::Result<ExitCode> {
    // clap_complete would offer the hidden commands too.
    let mut public = clap::Command::new("tidegate")
        .version(env!("CARGO_PKG_VERSION"))
        .args(program.get_arguments().cloned())
        .subcommands(program.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    // It also panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut public, "tidegate", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
