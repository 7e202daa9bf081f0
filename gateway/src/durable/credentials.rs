//! Whether each credential of a durable call is stored, is dropped, or keeps the call out.

use std::collections::BTreeMap;

use bytes::Bytes;
use gateway_proxy::security::Providers;
use gateway_spec::{BackendConfig, DurableConfig, RouteConfig};
use gateway_transport::metadata;
use http::{HeaderMap, HeaderName};
use sha2::{Digest, Sha256};
use tidegate_proto::tasks::v1::Header;
use tidegate_rpc::{Reason, credentials};
use tonic::Status;

pub(super) struct Rules<'a> {
    pub(super) route: &'a RouteConfig,
    pub(super) backend: &'a BackendConfig,
    /// The back end's, with what the route replaces.
    pub(super) durable: &'a DurableConfig,
    pub(super) providers: &'a Providers,
    /// The route has verified the caller.
    pub(super) verified: bool,
}

#[derive(Default)]
pub(super) struct Credentials {
    pub(super) stored: Vec<Header>,
    /// The names of those that are dropped, though a plain call would have carried them to the back end.
    pub(super) dropped: Vec<String>,
    /// A hash of them all or, for a verified caller, of the claims that are passed on. Empty if there are none.
    pub(super) hash: Bytes,
}

impl Rules<'_> {
    pub(super) fn is_credential(&self, name: &HeaderName) -> bool {
        let durable = self.durable;
        credentials::is_well_known(name.as_str())
            || self.providers.reads(name)
            || self.backend.credential.as_ref().is_some_and(|own| own.name() == name)
            || durable.stores(name)
            || durable.drops(name)
    }

    /// Takes every credential out of `headers`. The error has the names of those that no rule covers.
    pub(super) fn take(&self, headers: &mut HeaderMap) -> Result<Credentials, Vec<String>> {
        let names = headers.keys().filter(|name| self.is_credential(name));
        let names: BTreeMap<_, _> = names.map(|name| (name.to_string(), name.clone())).collect();
        let (mut taken, mut refused, mut hash) = (Credentials::default(), Vec::new(), None);
        for (text, name) in names {
            let values = headers.get_all(&name);
            if !self.verified {
                // HTTP/2 may split the cookies that HTTP/1 sends joined in this way.
                let joined = values.iter().map(|value| value.as_bytes()).collect::<Vec<_>>().join(&b"; "[..]);
                let hash = hash.get_or_insert_with(Sha256::new);
                hash.update([text.as_bytes(), b":", &joined, b"\n"].concat());
            }
            let durable = self.durable;
            if self.never_reaches_backend(&name) {
                // Nothing is lost, so there is nothing to store or to report.
            } else if durable.stores(&name) {
                taken.stored.extend(values.iter().map(|value| metadata::to_stored(&name, value)));
            } else if durable.drops(&name) || self.verified || self.backend.credential.is_some() {
                taken.dropped.push(text);
            } else {
                refused.push(text);
            }
            headers.remove(name);
        }
        // One user may act for several tenants. Another's repeat is refused, so it neither runs nor gets this reply.
        let vouched: BTreeMap<_, _> = self.providers.vouched().iter().map(|name| (name.as_str(), name)).collect();
        for (text, value) in vouched.into_iter().filter_map(|(text, name)| Some((text, headers.get(name)?))) {
            hash.get_or_insert_with(Sha256::new).update([text.as_bytes(), b":", value.as_bytes(), b"\n"].concat());
        }
        taken.hash = hash.map(|hash| Bytes::copy_from_slice(&hash.finalize())).unwrap_or_default();
        if refused.is_empty() { Ok(taken) } else { Err(refused) }
    }

    /// Whether the configuration removes or replaces the caller's value in a plain call too.
    fn never_reaches_backend(&self, name: &HeaderName) -> bool {
        let Self { route, backend, .. } = self;
        let mut edited =
            route.remove_metadata.iter().chain(route.set_metadata.keys()).chain(backend.set_metadata.keys());
        edited.any(|edited| edited.header() == name)
            || backend.credential.as_ref().is_some_and(|own| own.name() == name)
    }
}

/// The error for a call to `backend` with the credentials `names`, which gives the lines that would let it in.
pub(super) fn refusal(names: &[String], backend: &str) -> Status {
    let message = format!(
        "this call has a credential ({}), and Tidegate neither stores nor drops one unasked, so nothing was stored. \
         Leave it out, or have the gateway's operator put this in its --config file:\n\
         [backends.{}]\n\
         durable.store_credentials = {names:?}\n\
         # or, if the back end does not need it: durable.drop_credentials = {names:?}",
        names.join(", "),
        toml_key(backend)
    );
    Reason::CredentialNotStored.error(message)
}

fn toml_key(name: &str) -> String {
    if name.contains('.') { format!("{name:?}") } else { name.to_owned() }
}
