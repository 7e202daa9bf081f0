//! The listener and the peer that a request came by, and the client behind them.

use std::cell::RefCell;
use std::net::{IpAddr, SocketAddr};

use gateway_spec::{Offer, Offers, TrustedProxies};
use gateway_transport::metadata::{self, CLIENT_ADDRESS};
use http::header::Entry;
use http::{HeaderMap, HeaderName, HeaderValue};
use tidegate_rpc::{Reason, Refusal};

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// Beside `x-forwarded-*`, the headers by which common servers let a proxy say who called, or for what.
const OF_PROXIES: [&str; 9] = [
    "forwarded",
    "x-real-ip",
    "x-client-ip",
    "x-cluster-client-ip",
    "true-client-ip",
    "cf-connecting-ip",
    "x-envoy-external-address",
    "x-original-url",
    "x-rewrite-url",
];

/// Where a request came in.
#[derive(Clone, Copy)]
pub struct Origin {
    pub serves: Offers,
    /// `None` unless it came by TCP. A PROXY header replaces it.
    pub peer: Option<SocketAddr>,
    /// The peer, or whom trusted proxies say that they speak for.
    pub client: Option<IpAddr>,
    pub is_tls: bool,
    /// It was made on this machine, and neither by another site's page nor through a proxy.
    pub this_machine: bool,
}

impl Origin {
    pub fn require(self, offer: Offer, path: &str) -> Result<(), Refusal> {
        if self.serves.has(offer) {
            return Ok(());
        }
        let message = format!("this listener does not serve {path}; call another, or add \"{offer}\" to its `serves`");
        Err(Reason::NotServedHere.refusal(message))
    }

    /// Tells a back end who the client is. [`find_client`] has removed what a stranger said of that.
    pub(crate) fn announce(&self, headers: &mut HeaderMap) {
        let Some(client) = self.client.and_then(header_value) else { return };
        if let Some(peer) = self.peer {
            match headers.entry(FORWARDED_FOR) {
                Entry::Vacant(absent) => drop(absent.insert(client.clone())),
                Entry::Occupied(mut said) => {
                    let peer = peer.ip().to_canonical().to_string();
                    let hops: Vec<_> = said.iter().map(HeaderValue::as_bytes).chain([peer.as_bytes()]).collect();
                    if let Ok(hops) = HeaderValue::from_bytes(&hops.join(&b", "[..])) {
                        said.insert(hops);
                    }
                }
            }
        }
        headers.insert(CLIENT_ADDRESS, client);
    }
}

/// A connection's calls come in runs, so each thread keeps the last that it has made.
fn header_value(address: IpAddr) -> Option<HeaderValue> {
    thread_local!(static LAST: RefCell<Option<(IpAddr, HeaderValue)>> = const { RefCell::new(None) });
    LAST.with_borrow_mut(|last| {
        if last.as_ref().is_none_or(|(known, _)| *known != address) {
            *last = Some((address, address.to_string().try_into().ok()?));
        }
        last.as_ref().map(|(_, value)| value.clone())
    })
}

/// The client's address. Unless `peer` is trusted, what it says about other addresses is removed from `headers`.
pub fn find_client(peer: Option<SocketAddr>, trusted: &TrustedProxies, headers: &mut HeaderMap) -> Option<IpAddr> {
    let mut client = peer.map(|peer| peer.ip().to_canonical());
    if !trusted.include(client) {
        remove_forwarding(headers);
        return client;
    }
    // Each proxy appends its own peer, so whatever stands left of the first stranger is that stranger's word.
    for hop in metadata::tokens(headers, FORWARDED_FOR).rev() {
        let hop = str::from_utf8(hop).unwrap_or_default();
        let Ok(address) = hop.parse().or_else(|_| hop.parse().map(|with_port: SocketAddr| with_port.ip())) else {
            break;
        };
        client = Some(address.to_canonical());
        if !trusted.include(client) {
            break;
        }
    }
    // A proxy that sets a header does not think of its other spelling.
    metadata::remove_where(headers, |name| name.as_str().contains(['_', '.']) && is_forwarding(name));
    client
}

pub(crate) fn remove_forwarding(headers: &mut HeaderMap) {
    metadata::remove_where(headers, is_forwarding);
}

fn is_forwarding(name: &HeaderName) -> bool {
    let name = name.as_str();
    name.starts_with(['x', 'f', 't', 'c'])
        && (name.get(..12).is_some_and(|start| is_spelling_of(start, "x-forwarded-"))
            || OF_PROXIES.iter().any(|known| is_spelling_of(name, known)))
}

/// Servers in the manner of CGI take `_` in a header's name for `-`, and PHP `.` too.
pub(crate) fn is_spelling_of(name: &str, known: &str) -> bool {
    let is_dash = |byte| matches!(byte, b'-' | b'_' | b'.');
    name.len() == known.len() && name.bytes().zip(known.bytes()).all(|(a, b)| a == b || (is_dash(a) && is_dash(b)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn client(peer: &str, lists: &[&str]) -> String {
        let trusted = TrustedProxies(vec!["10.0.0.0/8".parse().unwrap()]);
        let mut headers = lists.iter().map(|list| (FORWARDED_FOR, list.parse().unwrap())).collect();
        find_client(peer.parse().ok(), &trusted, &mut headers).unwrap().to_string()
    }

    #[test]
    fn the_client_is_the_last_address_that_is_not_trusted() {
        assert_eq!(client("192.0.2.1:1", &["10.0.0.2"]), "192.0.2.1");
        assert_eq!(client("10.0.0.1:1", &[]), "10.0.0.1");
        assert_eq!(client("[::ffff:10.0.0.1]:1", &["1.1.1.1", "192.0.2.1:5,10.0.0.2"]), "192.0.2.1");
        assert_eq!(client("10.0.0.1:1", &["[2001:db8::1]:5"]), "2001:db8::1");
        assert_eq!(client("10.0.0.1:1", &["1.1.1.1, unknown, 10.0.0.2"]), "10.0.0.2");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn nothing_that_a_client_sends_through_a_proxy_changes_its_address(forged in "(10\\.0\\.0\\.3|[,: \"\\[\\]1.]){0,9}") {
            prop_assert_eq!(client("10.0.0.1:1", &[&format!("{forged}, 192.0.2.1")]), "192.0.2.1");
        }
    }
}
