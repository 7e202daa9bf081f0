//! Serves a caller's HTTP/1 connection.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, HOST, TRANSFER_ENCODING, UPGRADE};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Method, Request, Response, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tidegate_rpc::{Reason, status};

use super::tunnel::{Tunnel, WantsWebSocket};
use super::{METADATA_CEILING, ServerSettings, Wire};
use crate::body::Body;
use crate::metadata::{remove_hop_by_hop, tokens};

/// How long a caller may read none of its answer. HTTP/1 has no pings to find out whether it is still there.
const STALL_LIMIT: Duration = Duration::from_secs(600);

/// Returns the tunnel that the connection has become, if any, with what the caller has already sent into it.
pub(super) async fn serve<A, F>(wire: &Wire, settings: &ServerSettings, answer: A) -> Option<(Tunnel, Bytes)>
where
    A: Fn(Request<Body>) -> F,
    F: Future<Output = Response<Body>>,
{
    wire.limit_stalls(STALL_LIMIT);
    let (tunnel, is_http10) = (&Mutex::new(None), AtomicBool::new(false));
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        is_http10.store(request.version() == Version::HTTP_10, Relaxed);
        let response = as_http2(request).map(&answer);
        async move {
            let mut response = match response {
                Ok(response) => response.await,
                Err(fault) => refuse(fault),
            };
            *tunnel.lock() = Tunnel::take_from(&mut response);
            Ok::<_, Infallible>(response)
        }
    });
    let mut connection = hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(settings.head_limit)
        .max_buf_size(METADATA_CEILING as usize)
        .serve_connection(TokioIo::new(wire.clone()), service);
    let mut ended = settings.retire.run_until_cancelled(&mut connection).await;
    if ended.is_none() {
        Pin::new(&mut connection).graceful_shutdown();
        ended = settings.close.run_until_cancelled(&mut connection).await;
    }
    if is_http10.load(Relaxed) && ended.as_ref().is_none_or(Result::is_err) {
        settings.reset.ask();
    }
    ended?.ok()?;
    let tunnel = tunnel.lock().take()?;
    // A copy, so that the read buffer is freed.
    Some((tunnel, Bytes::copy_from_slice(&connection.into_parts().read_buf)))
}

/// Moves the host into the URI, and drops the headers that concern this connection alone. It refuses what a back end
/// might read otherwise than its route. `hyper` has already settled the body's length.
fn as_http2(request: Request<Incoming>) -> Result<Request<Body>, &'static str> {
    let (mut head, body) = request.into_parts();
    let mut hosts = head.headers.get_all(HOST).iter();
    let host = match (hosts.next().filter(|host| !host.is_empty()), hosts.next()) {
        (None, None) => None,
        (Some(host), None) => {
            let host = Authority::try_from(host.as_bytes()).ok().filter(|host| !host.as_str().contains('@'));
            Some(host.ok_or("its Host is no host name")?)
        }
        (_, Some(_)) => return Err("it has more than one Host"),
    };
    if tokens(&head.headers, TRANSFER_ENCODING).nth(1).is_some() {
        return Err("its Transfer-Encoding is more than `chunked`");
    }
    let lists = |name, token: &[u8]| tokens(&head.headers, name).any(|listed| listed.eq_ignore_ascii_case(token));
    if lists(UPGRADE, b"websocket")
        && lists(CONNECTION, b"upgrade")
        && (&head.method, head.version) == (&Method::GET, Version::HTTP_11)
        && http_body::Body::is_end_stream(&body)
    {
        head.extensions.insert(WantsWebSocket);
    }
    head.headers.remove(HOST);
    remove_hop_by_hop(&mut head.headers);
    if head.uri.authority().is_none() && host.is_some() {
        let mut parts = head.uri.clone().into_parts();
        (parts.scheme, parts.authority) = (Some(Scheme::HTTP), host);
        head.uri = Uri::from_parts(parts).unwrap_or(head.uri);
    }
    let body = body
        .map_err(|error| Reason::CallerLeft.error(format!("the request broke off: {}", status::root_cause(&error))));
    Ok(Request::from_parts(head, Body::new(body)))
}

fn refuse(fault: &str) -> Response<Body> {
    let error = Reason::RequestMalformed.error(format!("the request is malformed: {fault}"));
    let mut response = tidegate_rpc::error_page(&error).map(Body::from);
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}
