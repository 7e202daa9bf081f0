//! The least that a proxy built on `h2` can do: it passes each call to one back end, and checks and counts nothing.
//!
//! Beside the gateway in a benchmark, it shows how much of a call's cost is the library's. It has no backpressure.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::Poll;

use bytes::Bytes;
use clap::Parser;
use futures_util::StreamExt;
use futures_util::future::try_join;
use futures_util::stream::FuturesUnordered;
use h2::client::SendRequest;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::{Request, Response};
use tokio::net::{TcpListener, TcpStream};

const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Error = Box<dyn std::error::Error + Send + Sync>;

#[derive(Parser)]
struct Args {
    listen: SocketAddr,
    backend: SocketAddr,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let args = Args::parse();
    let stream = TcpStream::connect(args.backend).await?;
    stream.set_nodelay(true)?;
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let (backend, connection) = builder.handshake(stream).await?;
    tokio::spawn(connection);
    let listener = TcpListener::bind(args.listen).await?;
    loop {
        tokio::spawn(serve(listener.accept().await?.0, backend.clone()));
    }
}

/// As in the gateway, the calls run inside their connection's task, so that their frames leave in one write.
async fn serve(stream: TcpStream, backend: SendRequest<Bytes>) -> Result<(), Error> {
    stream.set_nodelay(true)?;
    let mut builder = h2::server::Builder::new();
    builder.initial_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let (mut connection, mut calls) = (builder.handshake(stream).await?, FuturesUnordered::new());
    poll_fn(|cx| {
        loop {
            while let Poll::Ready(Some(_)) = calls.poll_next_unpin(cx) {}
            let before = calls.len();
            while let Poll::Ready(next) = connection.poll_accept(cx) {
                let Some((request, respond)) = next.transpose()? else { return Poll::Ready(Ok(())) };
                calls.push(relay(request, respond, backend.clone()));
            }
            if calls.len() == before {
                return Poll::Pending;
            }
        }
    })
    .await
}

async fn relay(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    mut backend: SendRequest<Bytes>,
) -> Result<(), h2::Error> {
    let (head, body) = request.into_parts();
    let (response, upload) = backend.send_request(Request::from_parts(head, ()), false)?;
    let download = async {
        let (head, body) = response.await?.into_parts();
        copy(body, respond.send_response(Response::from_parts(head, ()), false)?).await
    };
    try_join(copy(body, upload), download).await.map(drop)
}

async fn copy(mut from: RecvStream, mut to: SendStream<Bytes>) -> Result<(), h2::Error> {
    while let Some(data) = from.data().await.transpose()? {
        if from.is_end_stream() {
            return to.send_data(data, true);
        }
        from.flow_control().release_capacity(data.len())?;
        to.send_data(data, false)?;
    }
    match from.trailers().await? {
        Some(trailers) => to.send_trailers(trailers),
        None => to.send_data(Bytes::new(), true),
    }
}
