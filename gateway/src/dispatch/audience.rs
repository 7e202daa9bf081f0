//! What the callers of one listener may call, for its OpenAPI document.

use std::sync::Arc;

use gateway_proxy::routing::split_path;
use gateway_spec::{CERTIFICATE, Durability, Offer, Offers, ProviderSpec, TOKEN};
use gateway_transcode::schema::{self, Method};
use gateway_transcode::{Audience, Scheme, Terms};
use http::header::AUTHORIZATION;
use tidegate_rpc::catalog;

use crate::builtin;
use crate::state::State;

pub(super) struct Callers {
    pub(super) state: Arc<State>,
    pub(super) serves: Offers,
}

impl Audience for Callers {
    fn offers(&self) -> Offers {
        self.serves
    }

    fn terms(&self, method: &Method) -> Option<Terms> {
        let service = catalog::service_of(&method.path);
        match catalog::is_reserved(service) {
            _ if !self.serves.has(Offer::Http) => None,
            true => {
                builtin::offer_of(service, self.serves).is_none_or(|it| self.serves.has(it)).then(|| self.own(service))
            }
            false => self.routed(method).filter(|_| self.serves.has(Offer::Backends)),
        }
    }
}

impl Callers {
    fn own(&self, service: &str) -> Terms {
        let spec = &self.state.snapshot.load().settings.spec;
        // A durable call's result is for whoever made it.
        let names = if service == builtin::CALLS {
            spec.routes.iter().flat_map(|route| &route.auth).map(String::as_str).collect()
        } else {
            Vec::from_iter((!schema::needs_no_token(service)).then_some(TOKEN))
        };
        Terms { schemes: self.schemes(names), is_open: service == builtin::CALLS, ..Terms::default() }
    }

    fn routed(&self, method: &Method) -> Option<Terms> {
        let uri = method.path.parse().ok()?;
        let (service, name) = split_path(&uri).ok()?;
        let plan = self.state.snapshot.load().plan(&method.path, service, name);
        let routes: Vec<_> = plan.routes().filter(|route| !route.is_closed(name)).collect();
        let is_unary = !method.client_streaming && !method.server_streaming;
        (!routes.is_empty()).then(|| Terms {
            schemes: self.schemes(routes.iter().flat_map(|route| &route.auth).map(String::as_str).collect()),
            is_open: routes.iter().any(|route| route.auth.is_empty()),
            may_be_durable: is_unary
                && self.state.intake.is_some()
                && routes.iter().any(|route| route.durable.mode != Durability::Off),
            is_ordered: routes.iter().all(|route| route.durable.order_by.is_some()),
        })
    }

    fn schemes(&self, mut names: Vec<&str>) -> Vec<(String, Scheme)> {
        let snapshot = self.state.snapshot.load();
        let scheme = |name: &str| match snapshot.settings.spec.providers.get(name) {
            Some(ProviderSpec::ApiKeys { header, .. }) => Scheme::ApiKey(header.clone()),
            Some(ProviderSpec::Jwt { header, .. }) => Scheme::Jwt(header.clone()),
            // Only the server knows what it wants, which is most often a bearer token.
            Some(ProviderSpec::External(_)) => Scheme::ApiKey(AUTHORIZATION),
            None if name == CERTIFICATE => Scheme::Certificate,
            None => Scheme::ApiKey(AUTHORIZATION),
        };
        names.sort_unstable();
        names.dedup();
        names.into_iter().map(|name| (name.to_owned(), scheme(name))).collect()
    }
}
