//! Tells a caller why its connection is of no use.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::time::timeout;
use tonic::Status;

use super::outcome::{error_page, is_grpc};
use crate::{Stream, status};

const LIMIT: Duration = Duration::from_secs(5);

/// Answers every request with `refusal`, for a short time.
pub(crate) async fn refuse_all(stream: Stream, refusal: Status) {
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let response = if is_grpc(request.headers()) { status::response(&refusal) } else { error_page(&refusal) };
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().keep_alive(false);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(LIMIT, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(LIMIT, connection).await;
    }
}
