//! Runs the test back end as a process. It prints `listening on ADDRESS`, and drains on SIGTERM.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use tidegate_test_backend::{FILE_DESCRIPTOR_SET, Options, Reflection};
use tokio::signal::unix::{SignalKind, signal};

/// An ordinary gRPC server to put behind the gateway.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "127.0.0.1:0")]
    listen: SocketAddr,
    /// Is put in each reply.
    #[arg(long, default_value = "")]
    name: String,
    #[arg(long, default_value = "both")]
    reflection: Reflection,
    #[arg(long)]
    no_health: bool,
    /// Keep no record of calls, as benchmarks want.
    #[arg(long)]
    no_record: bool,
    #[arg(long)]
    max_streams: Option<u32>,
    #[arg(long)]
    max_age_ms: Option<u64>,
    /// Serve the services of this descriptor set, as mirrors.
    #[arg(long)]
    descriptors: Option<PathBuf>,
    /// Write the descriptor set to this file before listening.
    #[arg(long)]
    write_descriptors: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::io::Result<()> {
    let args = Args::parse();
    let descriptors = args.descriptors.map_or_else(|| Ok(FILE_DESCRIPTOR_SET.to_vec()), std::fs::read)?;
    if let Some(path) = args.write_descriptors {
        std::fs::write(path, &descriptors)?;
    }
    let mut terminate = signal(SignalKind::terminate())?;
    let options = Options {
        reflects_on: None,
        reflection_error: None,
        reflection_rest: Duration::ZERO,
        listen: args.listen,
        name: args.name,
        reflection: args.reflection,
        health: !args.no_health,
        record: !args.no_record,
        max_streams: args.max_streams,
        max_age: args.max_age_ms.map(Duration::from_millis),
        descriptors: descriptors.into(),
    };
    let backend = options.start().await;
    println!("listening on {}", backend.address());
    terminate.recv().await;
    backend.drain().await;
    Ok(())
}
