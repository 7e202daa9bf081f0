//! The errors with which the edge turns a request away, and the HTTP status of those that have one of their own.

use http::header::{ALLOW, CONTENT_TYPE, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use tidegate_rpc::status;
use tonic::{Code, Status};

use crate::schema::{Method, Snapshot};
use crate::stall::BODY_TIMEOUT;

const PATH_UNKNOWN: &str = "PATH_UNKNOWN";
const HTTP_METHOD_NOT_ALLOWED: &str = "HTTP_METHOD_NOT_ALLOWED";
const BODY_TOO_LARGE: &str = "BODY_TOO_LARGE";
const CONTENT_TYPE_UNSUPPORTED: &str = "CONTENT_TYPE_UNSUPPORTED";
const ENCODING_UNSUPPORTED: &str = "ENCODING_UNSUPPORTED";

pub(super) fn http_status(error: &Status) -> StatusCode {
    match status::reason(error) {
        Some(PATH_UNKNOWN) => StatusCode::NOT_FOUND,
        Some(HTTP_METHOD_NOT_ALLOWED) => StatusCode::METHOD_NOT_ALLOWED,
        Some(BODY_TIMEOUT) => StatusCode::REQUEST_TIMEOUT,
        Some(BODY_TOO_LARGE) => StatusCode::PAYLOAD_TOO_LARGE,
        Some(CONTENT_TYPE_UNSUPPORTED | ENCODING_UNSUPPORTED) => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        _ => status::to_http(error.code()),
    }
}

/// `code` is what the caller's protocol gives for a method that does not exist.
pub(super) fn unknown_path(code: Code, request: &Parts, snapshot: &Snapshot) -> Status {
    let (http_method, path) = (&request.method, request.uri.path());
    if !snapshot.silent_backends().is_empty() && !path.starts_with("/tidegate") && !path.starts_with("/_tidegate") {
        let silent = snapshot.silent_backends().join(", ");
        let message = format!("no method is known at {path}, and {silent} has not answered yet; try again shortly");
        return status::error(Code::Unavailable, "SCHEMA_PENDING", message);
    }
    let message = format!(
        "no method is known at {http_method} {path}; /_tidegate/openapi.json lists them all. \
         A back end without reflection needs `proto_files` or `descriptor_set` in the configuration"
    );
    status::error(code, PATH_UNKNOWN, message)
}

pub(super) fn http_method(request: &Parts, allowed: &str) -> Status {
    let message = format!("{} does not take {}; use {allowed}", request.uri.path(), request.method);
    let mut error = status::error(Code::Unimplemented, HTTP_METHOD_NOT_ALLOWED, message);
    error.metadata_mut().as_mut().extend(HeaderValue::try_from(allowed).map(|allowed| (ALLOW, allowed)));
    error
}

pub(super) fn too_large(limit: usize) -> Status {
    over_limit(format_args!("{limit} bytes"))
}

pub(super) fn over_limit(limit: std::fmt::Arguments<'_>) -> Status {
    let message = format!("the request is over the limit of {limit}; send less, use gRPC, or raise http.max_body_size");
    status::error(Code::ResourceExhausted, BODY_TOO_LARGE, message)
}

pub(super) fn content_type(request: &HeaderMap, wanted: &str) -> Status {
    unsupported(format!("the content type is {}; send {wanted}", shown(request.get(CONTENT_TYPE))))
}

pub(super) fn unsupported(message: String) -> Status {
    status::error(Code::InvalidArgument, CONTENT_TYPE_UNSUPPORTED, message)
}

pub(super) fn encoding(name: &str) -> Status {
    let message = format!("the encoding {name:?} is not supported; use gzip or identity");
    status::error(Code::Unimplemented, ENCODING_UNSUPPORTED, message)
}

pub(super) fn origin(request: &HeaderMap) -> Status {
    let message = format!("the origin {} may not call; add it to http.cors_origins", shown(request.get(ORIGIN)));
    status::error(Code::PermissionDenied, "ORIGIN_NOT_ALLOWED", message)
}

pub(super) fn no_json(method: &Method, reason: &str) -> Status {
    let message = format!("{} has no JSON, because {reason}; call it with binary messages", method.path);
    status::error(Code::Unimplemented, "JSON_UNAVAILABLE", message)
}

pub(super) fn malformed(message: impl Into<String>) -> Status {
    status::error(Code::InvalidArgument, "REQUEST_MALFORMED", message)
}

pub(super) fn truncated() -> Status {
    malformed("the body ends in the middle of a message; send all of it")
}

fn shown(value: Option<&HeaderValue>) -> String {
    value.map_or_else(|| "missing".to_owned(), |value| format!("{value:?}"))
}
