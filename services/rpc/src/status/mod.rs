//! Makes, writes and reads gRPC statuses.

mod reason;
mod reasons;
mod refusal;

use std::collections::HashMap;
use std::error::Error;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use tonic::metadata::{MetadataMap, MetadataValue};
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

pub use self::reasons::Reason;
pub use self::refusal::{HTTP_STATUS, Refusal};
use crate::Address;

/// Marks an error as Tidegate's own. Its value is the `reason` of the error's `ErrorInfo`.
pub const ERROR_MARK: &str = "tidegate-error";
/// The trailer in which a server says when to try again. Text, since tonic's metadata takes no `HeaderName`.
pub const PUSHBACK: &str = "grpc-retry-pushback-ms";
/// The `domain` of every `ErrorInfo` that Tidegate makes.
pub const DOMAIN: &str = "tidegate";
/// The base64 of `-bin` metadata: written unpadded, read either way.
pub const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_encode_padding(false).with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

const LEADER_HINT: HeaderName = HeaderName::from_static("tidegate-leader");
/// A message is sent twice, escaped and as base64, and many clients accept only 8 KiB of trailers.
const MAX_MESSAGE_TEXT: usize = 1500;

/// An error that carries `reason`, and so is known as Tidegate's own.
pub(crate) fn marked(code: Code, reason: &'static str, message: impl Into<String>) -> Status {
    let mut message = message.into();
    if message.len() > MAX_MESSAGE_TEXT {
        // Callers' text sits in the middle; the cause and the remedy are at the ends.
        let start = message.floor_char_boundary(MAX_MESSAGE_TEXT / 2);
        let end = message.ceil_char_boundary(message.len() - MAX_MESSAGE_TEXT / 2);
        message.replace_range(start..end, " ... ");
    }
    let mut metadata = MetadataMap::new();
    metadata.insert(ERROR_MARK, MetadataValue::from_static(reason));
    let details = ErrorDetails::with_error_info(reason, DOMAIN, HashMap::new());
    Status::with_error_details_and_metadata(code, message, details, metadata)
}

/// The name of the reason of an error that Tidegate made, to be shown. [`Reason::of`] is for decisions.
pub fn reason(status: &Status) -> Option<&str> {
    status.metadata().get(ERROR_MARK)?.to_str().ok()
}

/// Sends a caller to the `leader`, if one is known. The call must not have had any effect, for it will be sent again.
pub fn not_leader(leader: Option<&Address>) -> Status {
    let Some(leader) = leader else {
        return Reason::NotLeader.error("there is no leader yet; try again shortly");
    };
    let mut status = Reason::NotLeader.error(format!("the leader is at {leader}; call it, or try again"));
    if let Ok(hint) = HeaderValue::try_from(leader.to_string()) {
        status.metadata_mut().as_mut().insert(LEADER_HINT, hint);
    }
    status
}

pub(crate) fn leader_hint(headers: &HeaderMap) -> Option<Address> {
    headers.get(LEADER_HINT)?.to_str().ok()?.parse().ok()
}

/// The trailers that end a call with `status`.
pub fn trailers(status: &Status) -> HeaderMap {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers).expect("percent-encoding and base64 make valid header values");
    trailers
}

/// The Trailers-Only response that ends a call with `status`.
pub fn response<B: Default>(status: &Status) -> http::Response<B> {
    let mut response = http::Response::<B>::default();
    *response.headers_mut() = trailers(status);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

/// The code in some headers or trailers, if they end a call.
pub fn code(headers: &HeaderMap) -> Option<Code> {
    headers.get(Status::GRPC_STATUS).map(|value| Code::from_bytes(value.as_bytes()))
}

/// The status in some headers or trailers. Unlike tonic's reader, it keeps the code when the rest is malformed.
pub fn read(headers: &HeaderMap) -> Option<Status> {
    let code = code(headers)?;
    let mut metadata = headers.clone();
    metadata.remove(Status::GRPC_STATUS);
    let message = metadata.remove(Status::GRPC_MESSAGE);
    let message = message.as_ref().map(|text| percent_encoding::percent_decode(text.as_bytes()).decode_utf8_lossy());
    let details = metadata.remove(Status::GRPC_STATUS_DETAILS).and_then(|details| BASE64.decode(details).ok());
    let metadata = MetadataMap::from_headers(metadata);
    let (message, details) = (message.unwrap_or_default(), details.unwrap_or_default());
    Some(Status::with_details_and_metadata(code, message, details.into(), metadata))
}

/// Makes headers or trailers from outside safe for tonic, which panics on details that are not base64.
pub fn drop_malformed_details(headers: &mut HeaderMap) {
    if headers.get(Status::GRPC_STATUS_DETAILS).is_some_and(|details| BASE64.decode(details).is_err()) {
        headers.remove(Status::GRPC_STATUS_DETAILS);
    }
}

/// The code for an HTTP answer that has no `grpc-status`.
pub fn from_http(status: StatusCode) -> Code {
    match status.as_u16() {
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502 | 503 | 504 => Code::Unavailable,
        _ => Code::Unknown,
    }
}

/// The HTTP status for a code, as `google.rpc.Code` lists them.
pub fn to_http(code: Code) -> StatusCode {
    match code {
        Code::Ok => StatusCode::OK,
        Code::Cancelled => StatusCode::from_u16(499).expect("499 has three digits"),
        Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unknown | Code::Internal | Code::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
    }
}

/// The code for a stream that the peer reset.
pub fn from_reset(reason: h2::Reason) -> Code {
    match reason {
        h2::Reason::REFUSED_STREAM => Code::Unavailable,
        h2::Reason::CANCEL => Code::Cancelled,
        h2::Reason::ENHANCE_YOUR_CALM => Code::ResourceExhausted,
        h2::Reason::INADEQUATE_SECURITY => Code::PermissionDenied,
        _ => Code::Internal,
    }
}

/// A code as gRPC spells it, such as `NOT_FOUND`.
pub fn code_name(code: Code) -> &'static str {
    match code {
        Code::Ok => "OK",
        Code::Cancelled => "CANCELLED",
        Code::Unknown => "UNKNOWN",
        Code::InvalidArgument => "INVALID_ARGUMENT",
        Code::DeadlineExceeded => "DEADLINE_EXCEEDED",
        Code::NotFound => "NOT_FOUND",
        Code::AlreadyExists => "ALREADY_EXISTS",
        Code::PermissionDenied => "PERMISSION_DENIED",
        Code::ResourceExhausted => "RESOURCE_EXHAUSTED",
        Code::FailedPrecondition => "FAILED_PRECONDITION",
        Code::Aborted => "ABORTED",
        Code::OutOfRange => "OUT_OF_RANGE",
        Code::Unimplemented => "UNIMPLEMENTED",
        Code::Internal => "INTERNAL",
        Code::Unavailable => "UNAVAILABLE",
        Code::DataLoss => "DATA_LOSS",
        Code::Unauthenticated => "UNAUTHENTICATED",
    }
}

/// The code with this name, in any case, or with this number.
pub fn code_named(text: &str) -> Option<Code> {
    let mut codes = (0..=16).map(Code::from_i32);
    codes.find(|code| code_name(*code).eq_ignore_ascii_case(text) || text.parse() == Ok(*code as i32))
}

/// The innermost cause of an error, which is the one that says what happened.
pub fn root_cause<'a>(mut error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_survives_the_wire() {
        let sent = Reason::JournalUnknown.error("no \"é%41\"\r\nx: y");
        let received = read(&trailers(&sent)).unwrap();
        assert_eq!((received.code(), received.message()), (Code::NotFound, sent.message()));
        assert_eq!(reason(&received), Some("JOURNAL_UNKNOWN"));
        assert_eq!(received.get_details_error_info().unwrap().reason, "JOURNAL_UNKNOWN");
    }

    #[test]
    fn a_long_message_keeps_its_ends_and_fits_small_clients() {
        let status = Reason::NameInvalid.error(format!("name {} is too long", "é".repeat(50_000)));
        assert!(status.message().starts_with("name é") && status.message().ends_with("é is too long"));
        assert!(trailers(&status).values().map(HeaderValue::len).sum::<usize>() < 7500);
    }

    #[test]
    fn malformed_parts_do_not_hide_the_code() {
        let mut headers = trailers(&Status::aborted(""));
        headers.insert(Status::GRPC_MESSAGE, HeaderValue::from_static("a%FF%zz"));
        headers.insert(Status::GRPC_STATUS_DETAILS, HeaderValue::from_static("!"));
        let status = read(&headers).unwrap();
        assert_eq!((status.code(), status.message()), (Code::Aborted, "a\u{fffd}%zz"));
        drop_malformed_details(&mut headers);
        assert!(Status::from_header_map(&headers).is_some());
    }
}
