//! The `tidegate` program: every role, and the commands that use them.

mod collector;
mod commands;
mod completions;
mod connection;
#[cfg(test)]
mod help_tests;
mod keeper;
mod logs;
mod output;
mod private_file;
mod process;
mod roles;
mod secret_files;
mod serve;
mod signals;
mod supervisor;
mod tls;
mod token;
mod traces;
mod up;
mod values;
mod welcome;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tokio::runtime::Builder;

use crate::connection::Connection;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The front door for gRPC services: a gateway, a replicated journal and durable tasks.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  tidegate up --backend 127.0.0.1:50051")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Run every role in one process
    Up(up::Args),
    /// Run one role
    #[command(subcommand, after_help = "Example:\n  tidegate serve gateway --listen :7400 --backend 127.0.0.1:50051")]
    Serve(serve::Role),
    /// Run a command as a task, or one for each line of a list
    Run(commands::run::Args),
    /// Submit, show and control jobs
    #[command(subcommand, after_help = "Example:\n  tidegate job list")]
    Job(commands::job::Args),
    /// Submit a job at set times
    #[command(subcommand, after_help = "Example:\n  tidegate schedule set nightly job.toml --cron '0 3 * * *'")]
    Schedule(commands::schedule::Args),
    /// Find, replay and pause durable calls
    #[command(subcommand, after_help = "Example:\n  tidegate call list --state failed")]
    Call(commands::call::Args),
    /// Show and control the task executors
    #[command(subcommand, after_help = "Example:\n  tidegate executor list")]
    Executor(commands::executor::Args),
    /// Append to and read journals, and operate their nodes
    #[command(subcommand, after_help = "Example:\n  tidegate journal append events --create hello")]
    Journal(commands::journal::Args),
    /// Show the gateway's back ends and routes, and the cluster behind it
    Status(commands::status::Args),
    /// Show live calls, with their messages decoded
    Tap(commands::tap::Args),
    /// Check a configuration file, with nothing running
    Check(commands::check::Args),
    /// Print a script that makes a shell complete commands and flags
    Completions(completions::Args),
    #[command(name = keeper::NAME, hide = true)]
    Keeper(keeper::Args),
    /// Print the token that commands on this machine use, or make tokens and API keys
    Token(commands::token::Args),
    /// Make TLS certificates, and the authority that signs them
    Certificate(commands::certificate::Args),
}

fn main() -> ExitCode {
    let Cli { command, connection } = Cli::parse();
    run(command, &connection).unwrap_or_else(|error| {
        // A reader that has had enough, such as `head`, is no fault of ours.
        if output::is_closed_pipe(&error) {
            return ExitCode::from(128 + 13);
        }
        let _ = writeln!(std::io::stderr(), "tidegate: {}", output::describe(&error));
        ExitCode::FAILURE
    })
}

fn run(command: Command, connection: &Connection) -> anyhow::Result<ExitCode> {
    if let Command::Keeper(args) = command {
        return keeper::run(args);
    }
    let runtime = match command {
        Command::Up(_) | Command::Serve(_) => Builder::new_multi_thread().enable_all().build(),
        // These print as they read. While a pager holds that up, their connection must still answer pings.
        Command::Tap(_) | Command::Journal(_) | Command::Call(_) | Command::Job(_) => {
            Builder::new_multi_thread().worker_threads(1).enable_all().build()
        }
        _ => Builder::new_current_thread().enable_all().build(),
    }?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Up(args) => up::run(args).await,
            Command::Serve(role) => serve::run(role).await,
            Command::Run(args) => commands::run::run(args, connection).await,
            Command::Job(args) => commands::job::run(args, connection).await,
            Command::Schedule(args) => commands::schedule::run(args, connection).await,
            Command::Call(args) => commands::call::run(args, connection).await,
            Command::Executor(args) => commands::executor::run(args, connection).await,
            Command::Journal(args) => commands::journal::run(args, connection).await,
            Command::Status(args) => commands::status::run(args, connection).await,
            Command::Tap(args) => commands::tap::run(args, connection).await,
            Command::Check(args) => commands::check::run(args),
            Command::Completions(args) => completions::print(&args, &Cli::command()),
            Command::Keeper(_) => unreachable!("it runs with no runtime"),
            Command::Token(args) => commands::token::run(args, connection),
            Command::Certificate(args) => commands::certificate::run(&args),
        }
    });
    runtime.block_on(traces::finish());
    // A read of stdin or a name lookup may still block a thread.
    runtime.shutdown_background();
    outcome
}
