//! Where a process listens or is reached.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

/// `host:port` with an optional scheme, `unix:PATH`, or `in-process:NAME` for a role in this process.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Address {
    /// A host name or an IP address, and a port.
    Tcp {
        /// In lower case. An IPv6 address has no brackets.
        host: String,
        /// 0 lets a listener take any free port.
        port: u16,
        /// It was written with `https://`.
        tls: bool,
    },
    /// The path of a Unix socket.
    Unix(PathBuf),
    /// The name given to [`Peers::listen`](crate::Peers::listen).
    InProcess(String),
}

/// Text that is not an [`Address`].
#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not an address: {problem}")]
pub struct AddressError {
    text: String,
    problem: &'static str,
}

impl Address {
    /// Whether bytes sent here stay on this machine.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Tcp { host, .. } => host == "localhost" || self.ip().is_some_and(|ip| ip.is_loopback()),
            Self::Unix(_) | Self::InProcess(_) => true,
        }
    }

    /// Whether this stands for every interface, and so cannot be given to a peer.
    pub fn is_wildcard(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_unspecified())
    }

    /// The host, if it is an IP address.
    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Tcp { host, .. } => host.parse().ok(),
            Self::Unix(_) | Self::InProcess(_) => None,
        }
    }

    /// Whether it was written with `https://`.
    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tcp { tls: true, .. })
    }

    /// The same place, with or without `https://`.
    pub fn with_tls(&self, tls: bool) -> Self {
        match self {
            Self::Tcp { host, port, .. } => Self::Tcp { host: host.clone(), port: *port, tls },
            other => other.clone(),
        }
    }

    /// The `:authority` of a call to this address.
    pub fn authority(&self) -> http::uri::Authority {
        let named = matches!(self, Self::Tcp { .. }).then(|| self.with_tls(false).to_string().parse().ok());
        named.flatten().unwrap_or_else(|| http::uri::Authority::from_static("localhost"))
    }

    /// Joins addresses with commas, as flags take them.
    pub fn join(addresses: &[Self]) -> String {
        addresses.iter().map(Self::to_string).collect::<Vec<_>>().join(",")
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self::Tcp { host: socket.ip().to_string(), port: socket.port(), tls: false }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        parse(text.trim()).map_err(|problem| match text.rsplit_once('@') {
            Some((_, place)) => AddressError { text: format!("..@{place}"), problem: "it takes no user or password" },
            None => AddressError { text: text.to_owned(), problem },
        })
    }
}

fn parse(text: &str) -> Result<Address, &'static str> {
    if let Some(path) = text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:")) {
        return if path.is_empty() { Err("write unix:PATH") } else { Ok(Address::Unix(path.into())) };
    }
    if let Some(name) = text.strip_prefix("in-process:") {
        return Ok(Address::InProcess(name.to_owned()));
    }
    let (scheme, rest) = text.split_once("://").unwrap_or(("grpc", text));
    let tls = match scheme.to_ascii_lowercase().as_str() {
        "grpc" | "http" | "dns" => false,
        "grpcs" | "https" => true,
        _ => return Err("the scheme must be grpc, grpcs, http, https, dns or unix"),
    };
    let rest = rest.trim_matches('/');
    let (host, port) = match rest.rsplit_once(':').filter(|_| !rest.ends_with(']')) {
        Some(parts) => parts,
        None if tls && !rest.is_empty() => (rest, "443"),
        None => return Err("write host:port, such as 127.0.0.1:7400"),
    };
    let port = port.parse().map_err(|_| "the port must be a number up to 65535, with nothing after it")?;
    Ok(Address::Tcp { host: parse_host(host)?, port, tls })
}

fn parse_host(host: &str) -> Result<String, &'static str> {
    if let Some(inner) = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        return inner.parse::<Ipv6Addr>().map(|ip| ip.to_string()).map_err(|_| "brackets must hold an IPv6 address");
    }
    match host {
        "" => Ok("0.0.0.0".to_owned()),
        _ if host.contains(',') => Err("give one address here, not a list"),
        _ if host.contains(':') => Err("write an IPv6 address in brackets, such as [::1]:7400"),
        _ if host.len() > 253 || !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) => {
            Err("a host has up to 253 letters, digits, dots, hyphens and underscores")
        }
        _ => Ok(host.to_ascii_lowercase()),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_tls() {
            f.write_str("https://")?;
        }
        match self {
            Self::Tcp { host, port, .. } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port, .. } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::InProcess(name) => write!(f, "in-process:{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn spellings_of_one_address_are_equal() {
        for text in ["db:80", " DB:80 ", "http://db:80/", "grpc://db:80", "dns:///db:80", "HTTP://db:80"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), "db:80", "{text}");
        }
        for text in ["https://db", "grpcs://db:443", "HTTPS://db:443/"] {
            let address = text.parse::<Address>().unwrap();
            assert_eq!((address.to_string().as_str(), address.authority().as_str()), ("https://db:443", "db:443"));
        }
        assert_eq!(":80".parse::<Address>().unwrap().to_string(), "0.0.0.0:80");
        assert_eq!("[0:0::1]:80".parse::<Address>().unwrap().to_string(), "[::1]:80");
        assert_eq!("unix:///run/a".parse::<Address>().unwrap(), Address::Unix("/run/a".into()));
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("db", "host:port"),
            ("db:99999", "65535"),
            ("db:80/path", "nothing after"),
            ("::1:80", "brackets"),
            ("ftp://db:80", "scheme"),
            ("a:1,b:2", "not a list"),
            ("a b:1", "letters"),
        ] {
            let error = text.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn only_this_machine_is_loopback() {
        for (text, loopback) in [("localhost:1", true), ("127.9.9.9:1", true), ("[::1]:1", true), ("127.x:1", false)] {
            assert_eq!(text.parse::<Address>().unwrap().is_loopback(), loopback, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_parses_prints_as_itself(text in "(https?://|unix:)?[\\[\\]a-cA:./é1]{0,6}:?[0-9]{0,5}") {
            if let Ok(address) = text.parse::<Address>() {
                prop_assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
            }
        }
    }
}
