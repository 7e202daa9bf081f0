//! Answers the requests that are not gRPC, such as those for metrics and readiness, in plain text.

use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use tonic::{Code, Status};

use crate::{Body, Response, status};

/// Whether headers announce plain gRPC.
pub fn is_grpc(headers: &HeaderMap) -> bool {
    let suffix = headers.get(CONTENT_TYPE).and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    matches!(suffix, Some([] | [b'+' | b';', ..]))
}

pub(crate) fn text_page(text: String) -> Response {
    let mut response = Response::new(Body::new(text + "\n"));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// An error as a line of text, with the HTTP status that fits its code.
pub fn error_page(status: &Status) -> Response {
    let mut response = text_page(status.message().to_owned());
    *response.status_mut() = status::to_http(status.code());
    response.headers_mut().extend(status.metadata().clone().into_headers());
    if status.code() == Code::Unauthenticated {
        response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}
