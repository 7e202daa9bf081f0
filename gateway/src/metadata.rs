//! Facts about a call's headers.

use http::{HeaderMap, HeaderName};
pub(crate) use tidegate_rpc::is_grpc;

/// Asks for a durable call.
pub(crate) const DURABLE: HeaderName = HeaderName::from_static("tidegate-durable");

pub(crate) const JOB: HeaderName = HeaderName::from_static("tidegate-job");
pub(crate) const ATTEMPT: HeaderName = HeaderName::from_static("tidegate-attempt");
pub(crate) const CALLER: HeaderName = HeaderName::from_static("tidegate-caller");
/// Tells a back end that nobody waits for its answer.
pub(crate) const MIRRORED: HeaderName = HeaderName::from_static("tidegate-mirror");
/// What only Tidegate may tell a back end.
pub(crate) const VOUCHED: [HeaderName; 4] = [JOB, ATTEMPT, CALLER, MIRRORED];

pub(crate) const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
pub(crate) const PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");
/// Text, since tonic's metadata takes no `HeaderName`.
pub(crate) const PUSHBACK: &str = "grpc-retry-pushback-ms";

/// As HTTP/2 counts it: each name and value, and 32 bytes more.
pub(crate) fn size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum()
}

/// Whether any name starts with `tidegate-`. One pass is cheaper than a look-up for each.
pub(crate) fn addresses_tidegate(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| name.as_str().starts_with("tidegate-"))
}
