//! Facts about a call's headers.

use bytes::Bytes;
use http::header::{CONNECTION, TE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use tidegate_proto::tasks::v1::Header;
use tidegate_rpc::Reason;
pub use tidegate_rpc::auth::CALLER;
pub use tidegate_rpc::is_grpc;
pub use tidegate_rpc::status::PUSHBACK;
use tidegate_rpc::version::VERSION;
use tonic::Status;

/// Asks for a durable call.
pub const DURABLE: HeaderName = HeaderName::from_static("tidegate-durable");
pub const DELAY: HeaderName = HeaderName::from_static("tidegate-delay");
pub const ATTEMPTS: HeaderName = HeaderName::from_static("tidegate-attempts");
pub const ORDER_KEY: HeaderName = HeaderName::from_static("tidegate-order-key");
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
/// Tells a caller that its key was known, so the answer is that of an earlier call.
pub const REPLAYED: HeaderName = HeaderName::from_static("tidegate-replayed");
/// Names the executor that a call to `TaskExecutorService` is for.
pub const EXECUTOR: HeaderName = HeaderName::from_static("tidegate-executor");

pub const JOB: HeaderName = HeaderName::from_static("tidegate-job");
pub const ATTEMPT: HeaderName = HeaderName::from_static("tidegate-attempt");
/// Tells a back end that nobody waits for its answer.
pub const MIRRORED: HeaderName = HeaderName::from_static("tidegate-mirror");
/// The client's IP address, as the gateway believes it.
pub const CLIENT_ADDRESS: HeaderName = HeaderName::from_static("tidegate-client-address");
/// What only Tidegate may tell a back end.
pub const VOUCHED: [HeaderName; 5] = [JOB, ATTEMPT, CALLER, MIRRORED, CLIENT_ADDRESS];

pub const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
pub const PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");

/// A copy of a request's URI and metadata.
pub fn head_of<B>(request: &Request<B>) -> Request<()> {
    let mut head = Request::new(());
    (*head.uri_mut(), *head.headers_mut()) = (request.uri().clone(), request.headers().clone());
    head
}

/// Whether a header concerns one connection alone, whatever `Connection` lists (RFC 9110, section 7.6.1).
pub fn is_hop_by_hop(name: &HeaderName) -> bool {
    [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE].contains(name) || name == "keep-alive" || name == "proxy-connection"
}

/// Removes those, and the ones that `Connection` lists.
pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    if headers.keys().any(is_hop_by_hop) {
        let listed = tokens(headers, CONNECTION).filter(|name| !name.eq_ignore_ascii_case(b"keep-alive"));
        let listed: Vec<_> = listed.filter_map(|name| HeaderName::from_bytes(name).ok()).collect();
        remove_where(headers, |name| is_hop_by_hop(name) || listed.contains(name));
    }
}

pub fn remove_where(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    for name in headers.keys().filter(|name| is_unwanted(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// The entries of a header that is a list with commas.
pub fn tokens(headers: &HeaderMap, name: HeaderName) -> impl DoubleEndedIterator<Item = &[u8]> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|list| list.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

/// As HTTP/2 counts it: each name and value, and 32 bytes more.
pub fn size(headers: &HeaderMap) -> usize {
    headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum()
}

/// Whether any name is meant for Tidegate. One pass is cheaper than a look-up for each.
pub fn addresses_tidegate(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| after_prefix(name).is_some())
}

/// Refuses a name that is meant for Tidegate and means nothing to it, since ignoring a misspelt one changes the call.
pub fn refuse_unknown(headers: &HeaderMap) -> Result<(), Status> {
    let for_callers = [DURABLE, DELAY, ATTEMPTS, ORDER_KEY, VERSION, EXECUTOR];
    // Back ends pass their metadata on to the calls that they make, so what Tidegate told them is removed instead.
    let is_known = |name: &HeaderName| for_callers.contains(name) || VOUCHED.contains(name);
    let mut unknown = headers.keys().filter(|name| !is_known(name));
    let Some((name, word)) = unknown.find_map(|name| Some((name, after_prefix(name)?))) else { return Ok(()) };
    let likeness =
        |known: &HeaderName| strsim::normalized_damerau_levenshtein(word, after_prefix(known).unwrap_or_default());
    let nearest = for_callers.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(name);
    let message = format!("the metadata {name} means nothing to Tidegate; did you mean {nearest}?");
    Err(Reason::MetadataUnknown.error(message))
}

/// What follows `tidegate-`, or `tidegate_` as it is easily typed in languages whose names have underscores.
fn after_prefix(name: &HeaderName) -> Option<&str> {
    name.as_str().strip_prefix("tidegate")?.strip_prefix(['-', '_'])
}

/// Stored metadata as headers, or the words for what is wrong with it.
pub fn from_stored(stored: &[Header]) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    for Header { name, value } in stored {
        let entry = HeaderName::try_from(name).ok().zip(HeaderValue::from_maybe_shared(value.clone()).ok());
        let (name, value) = entry.ok_or_else(|| format!("its metadata {name:?} has a malformed name or value"))?;
        headers.try_append(name, value).map_err(|_| "it has too much metadata")?;
    }
    Ok(headers)
}

/// One entry as the journal keeps it.
pub fn to_stored(name: &HeaderName, value: &HeaderValue) -> Header {
    Header { name: name.to_string(), value: Bytes::copy_from_slice(value.as_bytes()) }
}
