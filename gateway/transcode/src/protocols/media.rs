//! Tells the protocols apart by content type, and reads `Accept` headers.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName};

use super::connect::Codec;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Media {
    GrpcWeb {
        text: bool,
    },
    ConnectStream(Codec),
    Proto,
    Json,
    /// JSON values one after another, as a client stream may be.
    JsonLines,
    /// No content type, or curl's default.
    Unstated,
    /// The other types that a page on any site can send without asking first.
    FormOrText,
    Other,
}

impl Media {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let Some(value) = headers.get(CONTENT_TYPE) else { return Self::Unstated };
        let text = String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
        let mut parts = text.split(';').map(str::trim);
        let essence = parts.next().unwrap_or_default();
        let mut charsets = parts.filter_map(|parameter| parameter.strip_prefix("charset="));
        let utf8 = charsets.all(|charset| matches!(charset.trim_matches('"'), "utf-8" | "utf8" | "us-ascii"));
        let (base, codec) = essence.split_once('+').unwrap_or((essence, ""));
        match (base, codec) {
            ("application/grpc-web", _) => Self::GrpcWeb { text: false },
            ("application/grpc-web-text", _) => Self::GrpcWeb { text: true },
            ("application/connect", "proto") => Self::ConnectStream(Codec::Proto),
            ("application/connect", "json") if utf8 => Self::ConnectStream(Codec::Json),
            ("application/proto", "") => Self::Proto,
            ("application/json", "") | (_, "json") if utf8 => Self::Json,
            ("application/x-ndjson" | "application/jsonl", "") if utf8 => Self::JsonLines,
            ("" | "application/x-www-form-urlencoded", "") => Self::Unstated,
            ("text/plain" | "multipart/form-data", "") => Self::FormOrText,
            _ => Self::Other,
        }
    }
}

/// The items of a comma-separated header.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok()).flat_map(|v| v.split(',')).map(str::trim)
}

/// Whether a header such as `Accept` names `wanted`, and not with a weight of zero.
pub(super) fn accepts(headers: &HeaderMap, name: HeaderName, wanted: &str) -> bool {
    items(headers, name).any(|item| {
        let mut parts = item.split(';').map(str::trim);
        parts.next().is_some_and(|first| first.eq_ignore_ascii_case(wanted))
            && !parts.any(|parameter| parameter.strip_prefix("q=").is_some_and(|weight| weight.parse() == Ok(0.0)))
    })
}
