//! Accepts connections and runs HTTP on each.

use std::future::ready;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use super::drain::GRACE;
use crate::one_task::{OneTask, Spawner};
use crate::tls::{Acceptor, ClientProof, Standing};
use crate::{Body, Listener, Reason, Request, Response, Stream, error_page, http2};

const MAX_CONNECTIONS: usize = 10_000;
/// A connection that has sent no request by then gives up its place.
const FIRST_REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// Time for the statuses of interrupted calls to be written.
const FLUSH_TIME: Duration = Duration::from_millis(500);

type Stack = BoxCloneSyncService<Request, Response, Status>;

pub(super) async fn serve(
    mut listener: Listener,
    acceptor: Option<Acceptor>,
    stack: Stack,
    shutdown: CancellationToken,
) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = shutdown.cancelled() => break,
            Some(_) = connections.join_next() => {}
            stream = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                connections.spawn(serve_connection(stream, acceptor.clone(), stack.clone(), shutdown.clone()));
            }
        }
    }
    drop(listener);
    connections.join_all().await;
}

async fn serve_connection(mut stream: Stream, acceptor: Option<Acceptor>, stack: Stack, shutdown: CancellationToken) {
    let mut proof = ClientProof::default();
    if let Some(acceptor) = &acceptor {
        let probe = |request: http::Request<()>| {
            let answer = stack.clone().oneshot(request.map(|()| Body::empty()));
            async move { answer.await.unwrap_or_else(|error| error_page(&error)) }
        };
        let accepting = Box::pin(acceptor.accept(stream, FIRST_REQUEST_LIMIT, probe));
        let Some(Some(accepted)) = shutdown.run_until_cancelled(accepting).await else { return };
        (stream, proof) = (accepted.stream, accepted.proof);
    }
    let (task, spawner) = OneTask::new();
    task.run(serve_http(stream, (proof, acceptor), builder(spawner), stack, shutdown)).await;
}

async fn serve_http(
    stream: Stream,
    (proof, acceptor): (ClientProof, Option<Acceptor>),
    builder: auto::Builder<Spawner>,
    stack: Stack,
    shutdown: CancellationToken,
) {
    let (used, distrusted) = (AtomicBool::new(false), Notify::new());
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        used.store(true, Ordering::Relaxed);
        let standing = proof.standing(acceptor.as_ref());
        if standing != Standing::Good {
            distrusted.notify_one();
        }
        if standing == Standing::Refused {
            return ready(Ok(Standing::refusal().into_http())).left_future();
        }
        // tonic takes a CANCELLED request stream for one that ended well.
        let aborted =
            |error| Reason::CallerLeft.error_with_code(Code::Aborted, format!("the request was cut short: {error}"));
        stack.clone().oneshot(request.map(|body| Body::new(body.map_err(aborted)))).right_future()
    });
    let unused = async {
        sleep(FIRST_REQUEST_LIMIT).await;
        if used.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    };

    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = shutdown.cancelled() => {}
        () = unused => {}
        () = distrusted.notified() => {
            // Its running calls may go on for as long as they need.
            connection.as_mut().graceful_shutdown();
            tokio::select! {
                _ = &mut connection => return,
                () = shutdown.cancelled() => {}
            }
        }
    }
    connection.as_mut().graceful_shutdown();
    let _ = timeout(GRACE + FLUSH_TIME, connection).await;
}

fn builder(spawner: Spawner) -> auto::Builder<Spawner> {
    let mut builder = auto::Builder::new(spawner);
    builder.http1().timer(TokioTimer::new()).header_read_timeout(FIRST_REQUEST_LIMIT);
    builder
        .http2()
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .initial_stream_window_size(http2::STREAM_WINDOW)
        .initial_connection_window_size(http2::CONNECTION_WINDOW)
        .max_concurrent_streams(http2::MAX_STREAMS)
        // A gateway passes on the cancels of all its callers at once.
        .max_pending_accept_reset_streams(http2::MAX_STREAMS as usize)
        .max_header_list_size(http2::MAX_HEADER_BYTES)
        .keep_alive_interval(Duration::from_secs(30))
        .keep_alive_timeout(Duration::from_secs(20));
    builder
}
