//! A configuration with its live objects, as the gateway's `compile` makes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use gateway_spec::{Profile, RouteConfig, Spec, Transport};
use gateway_transcode::schema::Schema;
use tidegate_rpc::Address;
use tidegate_rpc::tls::Acceptor;

use crate::security::{Guard, Providers};
use crate::upstream::BackendSettings;

/// A configuration that is ready to be put in force.
pub struct Settings {
    pub spec: Spec,
    pub listeners: Vec<(Address, ListenerSettings)>,
    pub backends: BTreeMap<String, Arc<BackendSettings>>,
    /// The schemas that are in files, by their back end's name.
    pub schemas: BTreeMap<String, Arc<Schema>>,
    pub providers: Providers,
    pub routes: Vec<Route>,
    /// For calls that no route matches. In a guarded configuration, its guard refuses them all.
    pub default_route: Route,
}

pub struct Route {
    pub config: Arc<RouteConfig>,
    /// A route that asks nothing of its callers has none, so its calls pay nothing.
    pub guard: Option<Arc<Guard>>,
}

#[derive(Clone, Default)]
pub struct ListenerSettings {
    pub profile: Profile,
    /// Set if the configuration names its certificate.
    pub own_acceptor: Option<Acceptor>,
}

impl ListenerSettings {
    /// `None` if it speaks plaintext. `flagged` is the acceptor of `--tls-cert`.
    pub fn acceptor<'a>(&'a self, address: &Address, flagged: Option<&'a Acceptor>) -> Option<&'a Acceptor> {
        match self.profile.transport {
            Transport::AsFlagged => flagged.filter(|_| matches!(address, Address::Tcp { .. })),
            Transport::Plaintext | Transport::Tls { .. } => self.own_acceptor.as_ref(),
        }
    }
}
