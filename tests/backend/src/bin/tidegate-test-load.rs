//! Makes durable calls to the test back end's mirror, each with a key and a message of its own, which h2load cannot do.
//!
//! A call's key and message follow from its number, so a second run repeats the first. It prints how many calls were
//! made and how many of those were replayed, and fails at the first that is not answered OK.

use std::cell::Cell;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use clap::Parser;
use futures_util::future::try_join_all;
use h2::client::SendRequest;
use tokio::net::TcpStream;

const METHOD: &str = "/test.mirror.v1.MirrorService/Plain";
const CONNECTIONS: usize = 4;
const WINDOW_BYTES: u32 = 64 << 20;

type Error = Box<dyn std::error::Error>;

#[derive(Parser)]
struct Args {
    endpoint: SocketAddr,
    /// The number of the first call.
    #[arg(long, default_value_t = 0)]
    first: u64,
    #[arg(long, default_value_t = u64::MAX / 2)]
    calls: u64,
    /// Begin no call after so long.
    #[arg(long)]
    seconds: Option<f64>,
    /// Calls a second.
    #[arg(long)]
    rate: Option<f64>,
    #[arg(long, default_value_t = 256)]
    in_flight: usize,
    #[arg(long, default_value_t = 64)]
    bytes: usize,
    #[arg(long, default_value = "wait")]
    mode: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let (args, mut connections) = (Args::parse(), Vec::new());
    for _ in 0..CONNECTIONS {
        let stream = TcpStream::connect(args.endpoint).await?;
        stream.set_nodelay(true)?;
        let mut builder = h2::client::Builder::new();
        let (sender, connection) = builder.initial_connection_window_size(WINDOW_BYTES).handshake(stream).await?;
        tokio::spawn(connection);
        connections.push(sender);
    }
    let (began, made, replayed) = (Instant::now(), Cell::new(0), Cell::new(0));
    let caller = async |sender: &SendRequest<Bytes>| {
        while made.get() < args.calls && args.seconds.is_none_or(|seconds| began.elapsed().as_secs_f64() < seconds) {
            let position = made.replace(made.get() + 1);
            if let Some(rate) = args.rate {
                tokio::time::sleep_until((began + Duration::from_secs_f64(position as f64 / rate)).into()).await;
            }
            let was_replayed = call(sender.clone(), &args, args.first + position).await?;
            replayed.update(|count| count + u64::from(was_replayed));
        }
        Ok::<_, Error>(())
    };
    try_join_all(connections.iter().cycle().take(args.in_flight).map(caller)).await?;
    println!("{} {}", made.get(), replayed.get());
    Ok(())
}

/// Says whether the answer was a stored one. The metadata is what Python's client sends.
async fn call(sender: SendRequest<Bytes>, args: &Args, number: u64) -> Result<bool, Error> {
    let mut random = fastrand::Rng::with_seed(number);
    let key = format!("{:032x}", random.u128(..));
    let request = http::Request::post(format!("http://{}{METHOD}", args.endpoint))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("grpc-accept-encoding", "identity, deflate, gzip")
        .header("user-agent", "grpc-python/1.76.0 grpc-c/51.0.0 (linux; chttp2)")
        .header("tidegate-durable", &args.mode)
        .header("idempotency-key", [&key[..8], &key[8..12], &key[12..16], &key[16..20], &key[20..]].join("-"))
        .body(())?;
    let mut frame = vec![0];
    frame.put_u32(args.bytes as u32);
    frame.resize(frame.len() + args.bytes, 0);
    random.fill(&mut frame[5..]);
    let frame = Bytes::from(frame);

    let (response, mut upload) = sender.ready().await?.send_request(request, false)?;
    upload.send_data(frame.clone(), true)?;
    let (head, mut body) = response.await?.into_parts();
    let mut reply = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        reply.extend_from_slice(&chunk);
    }
    let trailers = body.trailers().await?;
    let ending = trailers.as_ref().unwrap_or(&head.headers);
    if ending.get("grpc-status").is_none_or(|code| code != "0") || (args.mode == "wait" && reply != frame) {
        return Err(format!("call {number} was answered {ending:?}").into());
    }
    Ok(head.headers.contains_key("tidegate-replayed"))
}
