//! Turns a back end's addresses into its replicas, and keeps them up with DNS.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use tidegate_rpc::Address;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::backend::Backend;
use super::lookups::Lookups;
use super::monitor;
use super::replica::Replica;

/// The least time between look-ups that a lost replica or a failure brings forward.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const LOOKUP_LIMIT: Duration = Duration::from_secs(15);

/// Finds every address of a host and port.
pub type Resolver = Arc<dyn Fn(String, u16) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> + Send + Sync>;

pub fn system_resolver() -> Resolver {
    Arc::new(|host, port| async move { Ok(tokio::net::lookup_host((host, port)).await?.collect()) }.boxed())
}

#[derive(Default)]
pub(super) struct EndpointSet {
    /// The host names that have been looked up.
    names: BTreeMap<Address, Lookups>,
    monitored: BTreeMap<Address, (Arc<Replica>, AbortOnDropHandle<()>)>,
}

impl EndpointSet {
    pub(super) fn problems(&self) -> impl Iterator<Item = String> {
        self.names.iter().filter_map(|(name, lookups)| Some(format!("cannot resolve {name}: {}", lookups.problem()?)))
    }
}

fn host_name(address: &Address) -> Option<(String, u16)> {
    match address {
        Address::Tcp { host, port, .. } if address.ip().is_none() => Some((host.clone(), *port)),
        _ => None,
    }
}

impl Backend {
    /// Whether some host name has yet to be looked up for the first time.
    pub(super) fn is_resolving(&self) -> bool {
        let endpoints = self.endpoints.lock();
        let config = self.config();
        let mut names = config.addresses.iter().filter(|address| host_name(address).is_some());
        names.any(|name| !endpoints.names.contains_key(name))
    }

    /// Brings the replicas in line with the configuration and the look-ups so far. Those that stay keep their state.
    pub(super) fn update_replicas(&self) {
        self.update_replicas_in(&mut self.endpoints.lock());
    }

    fn update_replicas_in(&self, endpoints: &mut EndpointSet) {
        let config = self.config();
        let configured = |address: &Address| config.addresses.iter().any(|listed| listed.0 == *address);
        endpoints.names.retain(|name, _| configured(name));

        let mut before = std::mem::take(&mut endpoints.monitored);
        for listed in &config.addresses {
            let found = match host_name(listed) {
                Some(_) => endpoints.names.get(listed).map(|lookups| lookups.addresses().to_vec()).unwrap_or_default(),
                None => vec![listed.0.clone()],
            };
            for address in found {
                endpoints.monitored.entry(address).or_insert_with_key(|address| {
                    before.remove(address).unwrap_or_else(|| {
                        let replica = Arc::new(Replica::new(address.clone(), listed.authority(), self.context.clone()));
                        (replica.clone(), AbortOnDropHandle::new(tokio::spawn(monitor::watch(replica))))
                    })
                });
            }
        }
        self.replicas.store(Arc::new(endpoints.monitored.values().map(|(replica, _)| replica.clone()).collect()));
        self.context.changed.notify_waiters();
    }

    /// Stops every monitor. Calls that hold a replica go on.
    pub(super) fn stop_monitors(&self) {
        self.endpoints.lock().monitored.clear();
    }

    pub(super) async fn follow_dns(self: Arc<Self>) {
        let config = self.config();
        let names: Vec<_> = config.addresses.iter().filter_map(|name| Some((&name.0, host_name(name)?))).collect();
        while !names.is_empty() {
            join_all(names.iter().map(|(name, (host, port))| self.look_up(name, host, *port))).await;
            let failing = self.endpoints.lock().problems().next().is_some();
            let sooner = async {
                sleep(MIN_INTERVAL).await;
                if !failing {
                    self.context.lost.notified().await;
                }
            };
            let _ = timeout(config.dns_interval.get(), sooner).await;
        }
    }

    async fn look_up(&self, name: &Address, host: &str, port: u16) {
        let lookup = timeout(LOOKUP_LIMIT, (self.context.environment.resolver)(host.to_owned(), port)).await;
        let sockets = lookup.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let found = sockets.map(|sockets| sockets.into_iter().map(Address::from).collect());
        // Held to the end, so that no call finds the name resolved and its replicas missing.
        let mut endpoints = self.endpoints.lock();
        let lookups = endpoints.names.entry(name.clone()).or_default();
        let (was_failing, had_addresses) = (lookups.problem().is_some(), !lookups.addresses().is_empty());
        lookups.record(found, self.config().dns_interval.get(), Instant::now());
        match lookups.problem() {
            Some(cause) if !was_failing || (had_addresses && lookups.addresses().is_empty()) => {
                tracing::warn!(backend = self.name(), %name, cause, "cannot resolve");
            }
            None if was_failing => tracing::info!(backend = self.name(), %name, "the name resolves again"),
            _ => {}
        }
        self.update_replicas_in(&mut endpoints);
    }
}
