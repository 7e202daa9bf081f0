//! Cross-origin calls from browsers.
//!
//! tower-http's layer exposes a fixed list of headers, but metadata has any name, and `*` does not work with cookies.

use gateway_transport::body::Body;
use http::header::*;
use http::{Request, Response, StatusCode};
use tonic::Status;

use super::media::Media;
use super::{Dialect, HttpConfig, refusal};

const ANY: HeaderValue = HeaderValue::from_static("*");
/// The longest that Chromium keeps a preflight's answer.
const MAX_AGE_SECONDS: u32 = 7200;

/// The `Access-Control-Allow-Origin` for a request, if its origin is allowed.
pub(super) fn allowed_origin(config: &HttpConfig, request: &HeaderMap) -> Option<HeaderValue> {
    let origin = request.get(ORIGIN)?;
    if config.cors_origins.iter().any(|allowed| allowed == origin) {
        return Some(origin.clone());
    }
    config.cors_origins.iter().any(|allowed| allowed == "*").then_some(ANY)
}

pub(super) fn is_preflight(request: &Request<Body>) -> bool {
    let has = |name| request.headers().contains_key(name);
    request.method() == http::Method::OPTIONS && has(ORIGIN) && has(ACCESS_CONTROL_REQUEST_METHOD)
}

pub(super) fn preflight(request: &HeaderMap, allowed: bool) -> Response<Body> {
    if !allowed {
        return Dialect::Rest.settle(Err(refusal::origin(request)));
    }
    let mut response = Response::new(Body::empty());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    for (asked, granted) in [
        (ACCESS_CONTROL_REQUEST_METHOD, ACCESS_CONTROL_ALLOW_METHODS),
        (ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_ALLOW_HEADERS),
    ] {
        headers.extend(request.get_all(&asked).iter().map(|value| (granted.clone(), value.clone())));
        headers.append(VARY, asked.into());
    }
    headers.insert(ACCESS_CONTROL_MAX_AGE, MAX_AGE_SECONDS.into());
    response
}

/// Refuses a POST that a page on another site could have made without a preflight, and so with its visitor's cookies.
pub(super) fn refuse_unasked(config: &HttpConfig, request: &http::request::Parts) -> Result<(), Status> {
    let headers = &request.headers;
    let unasked = request.method == http::Method::POST
        && headers.contains_key(ORIGIN)
        && matches!(Media::of(headers), Media::Unstated | Media::FormOrText)
        && headers.get("sec-fetch-site").is_none_or(|site| site != "same-origin")
        && allowed_origin(config, headers).is_none_or(|allowed| allowed == ANY);
    if unasked { Err(refusal::content_type(headers, "application/json from a web page")) } else { Ok(()) }
}

/// Says who may read a response. A back end has no say in that.
pub(super) fn finish(config: &HttpConfig, allowed_origin: Option<HeaderValue>, response: &mut HeaderMap) {
    response.remove(ACCESS_CONTROL_ALLOW_ORIGIN);
    response.remove(ACCESS_CONTROL_ALLOW_CREDENTIALS);
    if !config.cors_origins.is_empty() {
        response.append(VARY, ORIGIN.into());
    }
    let Some(origin) = allowed_origin else { return };
    let names: Vec<_> = response.keys().map(HeaderName::as_str).collect();
    let exposed = HeaderValue::try_from(names.join(", ")).expect("header names make a header value");
    response.insert(ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
    if origin != ANY {
        response.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    }
    response.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
}
