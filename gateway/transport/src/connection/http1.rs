//! Serves a caller's HTTP/1 connection.

use std::convert::Infallible;
use std::pin::pin;

use http::header::{CONNECTION, HOST, HeaderName, TE, TRANSFER_ENCODING, UPGRADE};
use http::uri::{Authority, Scheme};
use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tidegate_rpc::{Reason, status};

use super::{METADATA_CEILING, ServerSettings, Wire};
use crate::body::Body;

pub(super) async fn serve<A, F>(wire: &Wire, settings: &ServerSettings, answer: A)
where
    A: Fn(Request<Body>) -> F,
    F: Future<Output = Response<Body>>,
{
    let service = hyper::service::service_fn(|request| {
        let response = answer(as_http2(request));
        async { Ok::<_, Infallible>(response.await) }
    });
    let mut connection = pin!(
        hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(settings.head_limit)
            .max_buf_size(METADATA_CEILING as usize)
            .serve_connection(TokioIo::new(wire.clone()), service)
    );
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = settings.retire.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    settings.close.run_until_cancelled(connection).await;
}

/// Moves the host into the URI, and drops the headers that concern this connection alone.
fn as_http2(request: Request<Incoming>) -> Request<Body> {
    let (mut head, body) = request.into_parts();
    let named = head.headers.get_all(CONNECTION).iter().flat_map(|names| names.as_bytes().split(|byte| *byte == b','));
    let named: Vec<_> = named.filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok()).collect();
    let always = ["keep-alive", "proxy-connection"].map(HeaderName::from_static);
    let host = head.headers.remove(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    for name in named.into_iter().chain(always).chain([CONNECTION, TE, TRANSFER_ENCODING, UPGRADE]) {
        head.headers.remove(name);
    }
    if head.uri.authority().is_none() && host.is_some() {
        let mut parts = head.uri.clone().into_parts();
        (parts.scheme, parts.authority) = (Some(Scheme::HTTP), host);
        head.uri = Uri::from_parts(parts).unwrap_or(head.uri);
    }
    let body = body
        .map_err(|error| Reason::CallerLeft.error(format!("the request broke off: {}", status::root_cause(&error))));
    Request::from_parts(head, Body::new(body))
}
