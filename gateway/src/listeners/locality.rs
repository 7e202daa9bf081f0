//! Tells a caller on this machine from a stranger whose request merely arrives over loopback.
//!
//! A web page can point its own host name at 127.0.0.1 (DNS rebinding), and its visitor's browser then calls the
//! gateway as if it were that site. The request still names the site's host, which gives it away. A proxy on this
//! machine passes on anyone's calls, and gives itself away by the headers that it adds.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use gateway_spec::Profile;
use http::header::USER_AGENT;
use http::{HeaderMap, Request};
use tidegate_rpc::Reason;
use tonic::Status;

/// Istio's sidecar connects from this address, also where it relays bytes and so adds no header.
const ISTIO_INBOUND: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 0, 6));

/// Whether the request was made on this machine. `peer` is `None` unless it came by TCP.
pub(super) fn is_from_this_machine<B>(request: &Request<B>, peer: Option<SocketAddr>) -> bool {
    peer.is_none_or(|peer| peer.ip().is_loopback() && peer.ip() != ISTIO_INBOUND) && !is_relayed(request.headers())
}

/// Whether a browser sent the request to a host name that the listener does not know as its own.
pub(super) fn may_be_rebound<B>(request: &Request<B>, profile: &Profile) -> bool {
    is_from_browser(request.headers())
        && !request.uri().authority().is_some_and(|authority| {
            let (host, whole) = (authority.host().to_ascii_lowercase(), authority.as_str().to_ascii_lowercase());
            host == "localhost"
                || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || profile.hosts.iter().any(|glob| glob.matches(&host) || glob.matches(&whole))
        })
}

pub(super) fn host_refusal<B>(request: &Request<B>) -> Status {
    let host = request.uri().host().unwrap_or_default();
    let message = format!(
        "a browser may reach this listener only as localhost or by its address, and not as {host:?}; if that name is \
         yours, add it to the listener's `hosts`"
    );
    Reason::HostNotAllowed.error(message)
}

fn is_from_browser(headers: &HeaderMap) -> bool {
    headers.iter().any(|(name, value)| match name.as_str() {
        "origin" => true,
        _ if name == USER_AGENT => value.as_bytes().starts_with(b"Mozilla/"),
        name => name.starts_with("sec-fetch-"),
    })
}

fn is_relayed(headers: &HeaderMap) -> bool {
    headers.keys().map(|name| name.as_str()).any(|name| {
        matches!(name, "forwarded" | "via" | "x-real-ip" | "true-client-ip" | "cf-connecting-ip")
            || ["x-forwarded-", "x-envoy-", "l5d-"].iter().any(|prefix| name.starts_with(prefix))
    })
}
