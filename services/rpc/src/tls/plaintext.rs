//! Answers a caller that speaks plaintext to a TLS port.
//!
//! Health probes have no client certificate and often no TLS, so the readiness page is served. Everything else is told
//! why its connection is of no use.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use http::Method;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::time::timeout;

use crate::page::{error_page, is_grpc};
use crate::{Reason, Response, Stream, status};

const READY_PAGE: &str = "/_tidegate/ready";
const LIMIT: Duration = Duration::from_secs(5);

/// Serves the connection for a short time. `probe` is given a request for the readiness page that has nothing of the
/// caller's but its method, so no stranger can steer it elsewhere. `refused` is told of every other request.
pub(super) async fn answer_plaintext<F>(stream: Stream, probe: impl Fn(http::Request<()>) -> F, refused: impl Fn())
where
    F: Future<Output = Response> + Send + 'static,
{
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let is_probe = request.uri().path() == READY_PAGE && matches!(*request.method(), Method::GET | Method::HEAD);
        let response = if is_probe {
            let mut bare = http::Request::new(());
            (*bare.method_mut(), *bare.uri_mut()) = (request.method().clone(), http::Uri::from_static(READY_PAGE));
            probe(bare).left_future()
        } else {
            refused();
            std::future::ready(refusal(&request)).right_future()
        };
        response.map(Ok::<_, Infallible>)
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().keep_alive(false);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(LIMIT, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(LIMIT, connection).await;
    }
}

fn refusal(request: &http::Request<Incoming>) -> Response {
    let message = "this port speaks TLS, but the call came in plaintext; use https://, or give --tls-ca";
    let refusal = Reason::TlsRequired.error(message);
    if is_grpc(request.headers()) { status::response(&refusal) } else { error_page(&refusal) }
}
