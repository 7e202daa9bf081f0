//! What `h2` leaves to its user in a caller's request.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use http::header::{CONTENT_LENGTH, EXPECT, HOST};
use http::uri::Authority;
use http::{HeaderMap, Method, Request};

use super::Incoming;
use crate::buffers::SMALL_BUFFER;

const SMALL_BODY_WAIT: Duration = Duration::from_millis(250);

/// Why a request is malformed (RFC 9113, sections 8.2.1, 8.3.1 and 8.5). A back end might read it otherwise than its route.
pub(super) fn fault<B>(request: &Request<B>) -> Option<String> {
    if request.method() == Method::CONNECT && request.uri().authority().is_none() {
        return Some("CONNECT has no :authority".to_owned());
    }
    let is_space = |byte: Option<&u8>| matches!(byte, Some(b' ' | b'\t'));
    request.headers().iter().find_map(|(name, value)| {
        let value = value.as_bytes();
        if is_space(value.first()) || is_space(value.last()) {
            return Some(format!("the value of {name} begins or ends with white space"));
        }
        let authority = request.uri().authority().filter(|_| name == HOST)?;
        let default_port = if request.uri().scheme_str() == Some("https") { 443 } else { 80 };
        let normal = |it: &Authority| (it.host().to_ascii_lowercase(), it.port_u16().unwrap_or(default_port));
        let agrees = Authority::try_from(value).is_ok_and(|host| normal(&host) == normal(authority));
        (!agrees).then(|| "host differs from :authority".to_owned())
    })
}

pub(super) fn has_small_body(headers: &HeaderMap) -> bool {
    let length = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    length.is_some_and(|length: usize| length <= SMALL_BUFFER) && !headers.contains_key(EXPECT)
}

/// Waits a moment for the whole body. An answer that comes sooner resets the stream, and curl then loses the answer.
pub(super) async fn until_sent(body: &mut Incoming) {
    let mut sent = poll_fn(|cx: &mut Context<'_>| {
        body.read_ahead(cx);
        if body.ending().is_some() { Poll::Ready(()) } else { Poll::Pending }
    });
    if (&mut sent).now_or_never().is_none() {
        let _ = Box::pin(tokio::time::timeout(SMALL_BODY_WAIT, sent)).await;
    }
}
