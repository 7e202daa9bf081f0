//! Makes durable calls to the test back end's mirror, each with a key and a message of its own, which h2load cannot do.
//!
//! A call's key and message follow from its number, so a second run repeats the first. It prints how many calls were
//! made and how many of those were replayed, and fails at the first that gets a wrong answer.

use std::cell::Cell;
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use clap::Parser;
use futures_util::future::try_join_all;
use h2::client::SendRequest;
use prost::Message;
use tidegate_test_backend::{EchoRequest, Script};
use tokio::net::TcpStream;

const METHOD: &str = "/test.mirror.v1.MirrorService/Plain";
const FAILING_METHOD: &str = "/test.echo.v1.EchoService/Echo";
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
    /// Give each call an order key: its number modulo this.
    #[arg(long)]
    order_keys: Option<NonZeroU64>,
    /// Call the echo service instead, and have it answer with this gRPC code.
    #[arg(long)]
    fail_with: Option<i32>,
}

/// The fields of `test.mirror.v1.Thing` that a call sets.
#[derive(Message)]
struct Thing {
    /// The call's number.
    #[prost(fixed64, tag = "9")]
    fixed64_value: u64,
    #[prost(bytes, tag = "13")]
    bytes_value: Vec<u8>,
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
    let method = if args.fail_with.is_some() { FAILING_METHOD } else { METHOD };
    let mut request = http::Request::post(format!("http://{}{method}", args.endpoint))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("grpc-accept-encoding", "identity, deflate, gzip")
        .header("user-agent", "grpc-python/1.76.0 grpc-c/51.0.0 (linux; chttp2)")
        .header("tidegate-durable", &args.mode)
        .header("idempotency-key", [&key[..8], &key[8..12], &key[12..16], &key[16..20], &key[20..]].join("-"))
        .body(())?;
    if let Some(keys) = args.order_keys {
        request.headers_mut().insert("tidegate-order-key", (number % keys).into());
    }
    let (message, mut frame) = (message(args, number, &mut random), vec![0]);
    frame.put_u32(message.len() as u32);
    frame.extend(message);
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
    let waits = args.mode == "wait";
    let code = args.fail_with.filter(|_| waits).unwrap_or(0);
    if ending.get("grpc-status") != Some(&code.into()) || (waits && code == 0 && reply != frame) {
        return Err(format!("call {number} was answered {ending:?}").into());
    }
    Ok(head.headers.contains_key("tidegate-replayed"))
}

fn message(args: &Args, number: u64, random: &mut fastrand::Rng) -> Vec<u8> {
    if let Some(code) = args.fail_with {
        let script = Some(Script { code, ..Script::default() });
        return EchoRequest { script, ..EchoRequest::default() }.encode_to_vec();
    }
    // The number, two tags and a length take the rest.
    let mut bytes_value = vec![0; args.bytes.saturating_sub(10 + prost::length_delimiter_len(args.bytes))];
    random.fill(&mut bytes_value);
    Thing { fixed64_value: number, bytes_value }.encode_to_vec()
}
