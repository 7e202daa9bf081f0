//! The errors with which a request in another protocol is turned away, and the HTTP status of those that have one of their own.

use http::header::{ALLOW, CONTENT_TYPE, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use tidegate_rpc::{Reason, status};
use tonic::{Code, Status};

use crate::schema::{Method, SchemaSnapshot};

pub(super) fn http_status(error: &Status) -> StatusCode {
    match Reason::of(error) {
        Some(Reason::PathUnknown) => StatusCode::NOT_FOUND,
        Some(Reason::HttpMethodNotAllowed) => StatusCode::METHOD_NOT_ALLOWED,
        Some(Reason::BodyTimeout) => StatusCode::REQUEST_TIMEOUT,
        Some(Reason::BodyTooLarge) => StatusCode::PAYLOAD_TOO_LARGE,
        Some(Reason::ContentTypeUnsupported | Reason::EncodingUnsupported) => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        _ => status::to_http(error.code()),
    }
}

/// `code` is what the caller's protocol gives for a method that does not exist.
pub(super) fn unknown_path(code: Code, request: &Parts, snapshot: &SchemaSnapshot) -> Status {
    let (http_method, path) = (&request.method, request.uri.path());
    if !snapshot.silent_backends().is_empty() && !path.starts_with("/tidegate") && !path.starts_with("/_tidegate") {
        let silent = snapshot.silent_backends().join(", ");
        let message = format!("no method is known at {path}, and {silent} has not answered yet; try again shortly");
        return Reason::SchemaPending.error(message);
    }
    let message = format!(
        "no method is known at {http_method} {path}; /_tidegate/openapi.json lists them all. \
         A back end without reflection needs `proto_files` or `descriptor_set` in the configuration"
    );
    Reason::PathUnknown.error_with_code(code, message)
}

pub(super) fn closed(what: impl std::fmt::Display) -> Status {
    Reason::CallerDenied
        .error(format!("no route lets anyone call {what}; the gateway's log names the services that are closed"))
}

pub(super) fn http_method(request: &Parts, allowed: &str) -> Status {
    let message = format!("{} does not take {}; use {allowed}", request.uri.path(), request.method);
    let mut error = Reason::HttpMethodNotAllowed.error(message);
    error.metadata_mut().as_mut().extend(HeaderValue::try_from(allowed).map(|allowed| (ALLOW, allowed)));
    error
}

pub(super) fn too_large(limit: usize) -> Status {
    over_limit(format_args!("{limit} bytes"))
}

pub(super) fn over_limit(limit: std::fmt::Arguments<'_>) -> Status {
    let message = format!("the request is over the limit of {limit}; send less, use gRPC, or raise http.max_body_size");
    Reason::BodyTooLarge.error(message)
}

pub(super) fn content_type(request: &HeaderMap, wanted: &str) -> Status {
    unsupported(format!("the content type is {}; send {wanted}", shown(request.get(CONTENT_TYPE))))
}

pub(super) fn unsupported(message: String) -> Status {
    Reason::ContentTypeUnsupported.error(message)
}

pub(super) fn encoding(name: &str) -> Status {
    let message = format!("the encoding {name:?} is not supported; use gzip or identity");
    Reason::EncodingUnsupported.error(message)
}

pub(super) fn origin(request: &HeaderMap) -> Status {
    let message = format!("the origin {} may not call; add it to http.cors_origins", shown(request.get(ORIGIN)));
    Reason::OriginNotAllowed.error(message)
}

pub(super) fn no_json(method: &Method, reason: &str) -> Status {
    let message = format!("{} has no JSON, because {reason}; call it with binary messages", method.path);
    Reason::JsonUnavailable.error(message)
}

pub(super) fn malformed(message: impl Into<String>) -> Status {
    Reason::RequestMalformed.error(message)
}

pub(super) fn truncated() -> Status {
    malformed("the body ends in the middle of a message; send all of it")
}

fn shown(value: Option<&HeaderValue>) -> String {
    value.map_or_else(|| "missing".to_owned(), |value| format!("{value:?}"))
}
