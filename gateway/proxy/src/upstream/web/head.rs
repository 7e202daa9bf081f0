//! What changes in the head of a web back end's request, and of its response.

use gateway_spec::RouteConfig;
use gateway_transport::WantsWebSocket;
use gateway_transport::body::Body;
use gateway_transport::metadata::{self, CALLER};
use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, PROXY_AUTHORIZATION, TRAILER, TRANSFER_ENCODING, UPGRADE,
};
use http::response::Parts;
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderName, HeaderValue, Method, Request, StatusCode, Uri, Version};
use http_body::Body as _;
use tidegate_rpc::{Refusal, status};

use crate::edits::{edit_request, edit_response, set_path};
use crate::upstream::replica::Replica;
use crate::upstream::settings::BackendSettings;

const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PREFIX: HeaderName = HeaderName::from_static("x-forwarded-prefix");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// Makes the changes that are the same for every replica. A forwarding header that is still there is a trusted proxy's.
pub(super) fn prepare(
    request: &mut Request<Body>,
    route: &RouteConfig,
    caller: Option<HeaderValue>,
    is_tls: bool,
) -> Result<(), Refusal> {
    let host = request.uri().authority().and_then(|host| HeaderValue::try_from(host.as_str()).ok());
    let (is_http2, headers) = (request.version() == Version::HTTP_2, request.headers_mut());
    // Many servers would make `Proxy` the variable HTTP_PROXY. The gateway has answered `Expect` itself.
    metadata::remove_where(headers, |name| {
        [EXPECT, PROXY_AUTHORIZATION, TRAILER].contains(name) || name == "proxy" || metadata::is_hop_by_hop(name)
    });
    if is_http2 {
        // HTTP/2 may split what HTTP/1 has on one line. `h2` holds the body to the first length.
        let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        let cookie = HeaderValue::from_bytes(&cookies.join(&b"; "[..])).ok().filter(|_| cookies.len() > 1);
        let length = headers.get(CONTENT_LENGTH).cloned();
        headers.extend(
            [(COOKIE, cookie), (CONTENT_LENGTH, length)].into_iter().filter_map(|(name, it)| Some((Some(name), it?))),
        );
    }
    headers.entry(FORWARDED_PROTO).or_insert(HeaderValue::from_static(if is_tls { "https" } else { "http" }));
    if let Some(host) = host {
        headers.entry(FORWARDED_HOST).or_insert(host);
    }
    if let Some(prefix) = &route.strip_prefix {
        let outer = headers.get(FORWARDED_PREFIX).and_then(|outer| outer.to_str().ok()).unwrap_or_default();
        if let Ok(whole) = format!("{}{}", outer.trim_end_matches('/'), prefix.as_str()).parse() {
            headers.insert(FORWARDED_PREFIX, whole);
        }
        set_path(request, prefix.strip(request.uri().path()).to_owned())?;
    }
    edit_request(request.headers_mut(), route);
    if let Some(caller) = caller {
        request.headers_mut().insert(CALLER, caller);
    }
    Ok(())
}

/// Makes the request for `uri` one for `replica`, in the form of the connection's version of HTTP.
pub(super) fn address(
    request: &mut Request<Body>,
    uri: &Uri,
    replica: &Replica,
    config: &BackendSettings,
    is_http2: bool,
) {
    let authority = config.authority.as_deref().or(uri.authority()).unwrap_or(&replica.authority);
    let target = uri.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
    let (has_body, is_websocket) =
        (!request.body().is_end_stream(), request.extensions().get::<WantsWebSocket>().is_some());
    let expects_body = expects_body(request.method());
    let headers = request.headers_mut();
    for (name, value) in &config.set_metadata {
        headers.insert(name.header(), value.header_value());
    }
    config.present_credential(headers);
    if is_http2 {
        let scheme = if config.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        let whole = Uri::builder().scheme(scheme).authority(authority.clone()).path_and_query(target).build();
        (*request.uri_mut(), *request.version_mut()) = (whole.unwrap_or_default(), Version::HTTP_2);
        return;
    }
    if let Ok(host) = HeaderValue::try_from(authority.as_str()) {
        headers.insert(HOST, host);
    }
    if is_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
    if has_body && !expects_body {
        // A server that ignores the body would take it for the next request, which no guard has seen.
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if has_body && !headers.contains_key(CONTENT_LENGTH) {
        // Unless it is told, `hyper` drops the body of a GET.
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    (*request.uri_mut(), *request.version_mut()) = (target.into(), Version::HTTP_11);
}

pub(super) fn expects_body(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PUT | Method::PATCH)
}

/// The error says why the response cannot be passed on.
pub(super) fn prepare_response(head: &mut Parts, route: &RouteConfig) -> Result<(), &'static str> {
    if metadata::tokens(&head.headers, TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked")) {
        return Err("a transfer coding other than chunked");
    }
    if head.headers.contains_key(TRANSFER_ENCODING) || head.status == StatusCode::NO_CONTENT {
        head.headers.remove(CONTENT_LENGTH);
    }
    metadata::remove_hop_by_hop(&mut head.headers);
    head.headers.remove(status::ERROR_MARK);
    head.version = Version::default();
    edit_response(&mut head.headers, route);
    Ok(())
}
