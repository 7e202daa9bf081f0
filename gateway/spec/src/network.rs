//! Ranges of IP addresses, for `trusted_proxies` and for rules.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

/// One address, or a range in CIDR notation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Network(IpNet);

impl Network {
    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address.to_canonical())
    }
}

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
            format!("{text:?} is no IP address or range; write one like \"192.0.2.7\", \"10.0.0.0/8\" or \"fd00::/8\"")
        })?;
        if network.addr().to_canonical() != network.addr() {
            return Err(format!("{text:?} would match nobody; write an IPv4 address as such, with no ::ffff:"));
        }
        if network.trunc() != network {
            return Err(format!("{text:?} is ambiguous; write \"{}\" or \"{}\"", network.trunc(), network.addr()));
        }
        Ok(Self(network))
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An entry of `trusted_proxies`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Proxy {
    At(Network),
    /// Whoever connects to a Unix socket.
    Unix,
}

impl FromStr for Proxy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "unix" { Ok(Self::Unix) } else { text.parse().map(Self::At) }
    }
}

/// The peers whose word about a client's address is believed.
#[derive(Clone, Debug, Default)]
pub struct TrustedProxies(pub Vec<Proxy>);

impl TrustedProxies {
    /// `None` stands for a peer on a Unix socket.
    pub fn include(&self, peer: Option<IpAddr>) -> bool {
        self.0.iter().any(|proxy| match (proxy, peer) {
            (Proxy::At(network), Some(peer)) => network.contains(peer),
            (proxy, _) => *proxy == Proxy::Unix && peer.is_none(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_holds_its_addresses_in_either_spelling_and_a_doubtful_one_is_refused() {
        let holds = |range: &str, address: &str| range.parse::<Network>().unwrap().contains(address.parse().unwrap());
        assert!(holds("10.0.0.0/8", "10.1.2.3") && holds("10.0.0.0/8", "::ffff:10.1.2.3") && holds("::1", "::1"));
        assert!(!holds("10.0.0.0/8", "11.0.0.0") && !holds("10.0.0.1", "10.0.0.2") && !holds("::/0", "10.0.0.1"));
        for text in ["10.0.0.1/8", "10.0.0.0/33", "10.*", "lb.internal", "::ffff:10.0.0.1", ""] {
            assert!(text.parse::<Network>().is_err(), "{text}");
        }
    }
}
