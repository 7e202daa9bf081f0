//! `[[listeners]]` and `[listener_defaults]`.

use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use tidegate_rpc::Address;

use crate::Flags;
use crate::error::{Key, Problem};
use crate::network::{Proxy, TrustedProxies};
use crate::tls::{ListenerTls, Transport};
use crate::values::{Delay, Glob, Period, Size, Text};

/// Where callers connect. A key that is left out comes from `listener_defaults`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListenerConfig {
    /// `host:port`, `[ipv6]:port` or `unix:PATH`. Required, but not allowed in `listener_defaults`.
    pub address: Option<Text<Address>>,
    /// What callers may reach here. Default: everything.
    serves: Option<Vec<Offer>>,
    /// The names, beside `localhost` and addresses, by which browsers may reach it in plaintext on loopback. Globs.
    hosts: Option<Vec<Text<Glob>>>,
    /// The addresses or ranges whose `x-forwarded-*` and PROXY headers are believed, or "unix". Default: nobody's.
    trusted_proxies: Option<Vec<Text<Proxy>>>,
    /// Makes `trusted_proxies` begin each connection with a PROXY header, of version 1 or 2. Default: false.
    proxy_protocol: Option<bool>,
    tls: Option<ListenerTls>,
    /// Speaks no TLS, in spite of `--tls-cert` and `listener_defaults`. Default: false.
    plaintext: Option<bool>,
    /// How long a new connection has for its TLS handshake, and then for its first bytes of HTTP. Default: "10s".
    handshake_timeout: Option<Period>,
    /// How long a request's headers may take to arrive, and an HTTP/1 connection may be idle. Default: "30s".
    header_timeout: Option<Period>,
    /// Connections at once. Default: 16384.
    max_connections: Option<NonZeroU32>,
    /// Calls at once on one connection. Default: 1024.
    max_streams: Option<NonZeroU32>,
    /// The silence after which a caller is pinged. Default: "30s".
    keepalive_interval: Option<Period>,
    /// How long it then has to answer. Default: "20s".
    keepalive_timeout: Option<Period>,
    /// Sends small packets at once (TCP_NODELAY). Default: true.
    nodelay: Option<bool>,
    /// The silence after which the kernel probes a caller; "0s" turns that off. Default: "60s".
    tcp_keepalive: Option<Delay>,
    /// SO_SNDBUF. Default: the kernel's choice.
    send_buffer: Option<Size>,
    /// SO_RCVBUF. Default: the kernel's choice.
    receive_buffer: Option<Size>,
    /// SO_REUSEADDR. Default: true.
    reuse_address: Option<bool>,
    /// SO_REUSEPORT, which lets a new gateway start before the old one stops. Default: false.
    reuse_port: Option<bool>,
}

/// Something that a listener serves. Health, the handshake and `/_tidegate/ready` are always served.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Offer {
    /// The services of the back ends.
    Backends,
    /// Tidegate's own services and pages.
    Tidegate,
    /// gRPC reflection and the OpenAPI document.
    Reflection,
    /// REST, Connect and gRPC-Web, for whatever else is served.
    Http,
}

impl std::fmt::Display for Offer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A set of [`Offer`]s.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offers(u8);

impl Offers {
    pub const ALL: Self = Self(u8::MAX);

    pub fn has(self, offer: Offer) -> bool {
        self.0 & 1 << offer as u8 != 0
    }
}

/// A listener's settings, with every default filled in.
#[derive(Clone, Debug)]
pub struct Profile {
    pub serves: Offers,
    pub hosts: Vec<Text<Glob>>,
    pub trusted_proxies: TrustedProxies,
    pub proxy_protocol: bool,
    pub transport: Transport,
    pub handshake_timeout: Duration,
    pub header_timeout: Duration,
    pub max_connections: usize,
    pub max_streams: u32,
    pub keepalive_interval: Duration,
    pub keepalive_timeout: Duration,
    pub nodelay: bool,
    pub tcp_keepalive: Duration,
    pub send_buffer: Option<usize>,
    pub receive_buffer: Option<usize>,
    pub reuse_address: bool,
    pub reuse_port: bool,
}

impl ListenerConfig {
    pub(crate) fn check(&self, key: &Key, defaults: &Self) -> Result<(), Problem> {
        let Profile { proxy_protocol, trusted_proxies, .. } = self.profile(defaults, Transport::Plaintext);
        let advice = "anyone could choose their address; add trusted_proxies, the addresses of the load balancer";
        key.require(!proxy_protocol || !trusted_proxies.0.is_empty(), "proxy_protocol", advice)?;
        let is_host = |host: &str| !host.is_empty() && !host.contains(['/', ' ']) && !host.contains(char::is_uppercase);
        let plain = self.hosts.iter().flatten().all(|glob| is_host(glob.as_str()));
        key.require(plain, "hosts", "write host names in lower case with no scheme, such as \"app.example.com\"")
    }

    pub(crate) fn transport(
        &self,
        key: &Key,
        directory: &Path,
        inherited: &Transport,
        flags: Flags,
    ) -> Result<Transport, Problem> {
        match (&self.tls, self.plaintext) {
            (Some(_), Some(true)) => Err(key.name("plaintext").problem("give this or tls, not both")),
            (Some(tls), _) => tls.transport(key.name("tls"), directory, inherited.mutual_by(flags)),
            (None, Some(true)) => Ok(Transport::Plaintext),
            (None, Some(false)) if matches!(inherited, Transport::Plaintext) => Ok(Transport::AsFlagged),
            (None, _) => Ok(inherited.clone()),
        }
    }

    pub(crate) fn profile(&self, defaults: &Self, transport: Transport) -> Profile {
        let serves = self.serves.as_ref().or(defaults.serves.as_ref());
        let proxies = self.trusted_proxies.as_ref().or(defaults.trusted_proxies.as_ref());
        Profile {
            trusted_proxies: TrustedProxies(proxies.into_iter().flatten().map(|proxy| proxy.0).collect()),
            proxy_protocol: self.proxy_protocol.or(defaults.proxy_protocol).unwrap_or(false),
            serves: serves.map_or(Offers::ALL, |all| Offers(all.iter().fold(0, |set, offer| set | 1 << *offer as u8))),
            hosts: self.hosts.as_ref().or(defaults.hosts.as_ref()).cloned().unwrap_or_default(),
            transport,
            handshake_timeout: self
                .handshake_timeout
                .or(defaults.handshake_timeout)
                .unwrap_or(Period::seconds(10))
                .get(),
            header_timeout: self.header_timeout.or(defaults.header_timeout).unwrap_or(Period::seconds(30)).get(),
            max_connections: self.max_connections.or(defaults.max_connections).map_or(16_384, |n| n.get() as usize),
            max_streams: self.max_streams.or(defaults.max_streams).map_or(1024, NonZeroU32::get),
            keepalive_interval: self
                .keepalive_interval
                .or(defaults.keepalive_interval)
                .unwrap_or(Period::seconds(30))
                .get(),
            keepalive_timeout: self
                .keepalive_timeout
                .or(defaults.keepalive_timeout)
                .unwrap_or(Period::seconds(20))
                .get(),
            nodelay: self.nodelay.or(defaults.nodelay).unwrap_or(true),
            tcp_keepalive: self.tcp_keepalive.or(defaults.tcp_keepalive).unwrap_or(Delay::seconds(60)).get(),
            send_buffer: self.send_buffer.or(defaults.send_buffer).map(Size::get),
            receive_buffer: self.receive_buffer.or(defaults.receive_buffer).map(Size::get),
            reuse_address: self.reuse_address.or(defaults.reuse_address).unwrap_or(true),
            reuse_port: self.reuse_port.or(defaults.reuse_port).unwrap_or(false),
        }
    }
}

impl Default for Profile {
    fn default() -> Self {
        ListenerConfig::default().profile(&ListenerConfig::default(), Transport::Plaintext)
    }
}
