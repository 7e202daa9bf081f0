//! Who is calling a back end, whether they may, and how often.
//!
//! A [`Provider`] turns a credential into a [`Caller`]. A route's [`Guard`] asks its providers, applies its rules and
//! counts the call. A route with none of these keys has no guard, so its calls pay nothing.

mod caller;
mod edits;
mod external;
mod guard;
mod jwt;
pub mod local_user;
mod provider;
mod rate;

use std::collections::BTreeMap;
use std::sync::Arc;

use gateway_spec::{CERTIFICATE, TOKEN};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};
use tidegate_rpc::{Reason, Refusal};

pub use self::caller::{ActingAs, Caller, Evidence};
pub use self::edits::HeaderEdits;
pub use self::external::External;
pub use self::guard::Guard;
pub use self::jwt::{Jwks, Jwt, KeySource};
pub use self::provider::{Kind, Provider};

/// The providers of one configuration, by name, with the built-in ones.
#[derive(Debug)]
pub struct Providers {
    by_name: BTreeMap<String, Arc<Provider>>,
    vouched: Vec<HeaderName>,
}

impl Providers {
    pub fn new(configured: Vec<Provider>, vouched: Vec<HeaderName>) -> Self {
        let built_in = [Provider::new(CERTIFICATE, Kind::Certificate), Provider::new(TOKEN, Kind::Token)];
        let by_name = configured.into_iter().chain(built_in).map(|one| (one.name().to_owned(), Arc::new(one)));
        Self { by_name: by_name.collect(), vouched }
    }

    /// The metadata in which they tell back ends about callers. It is removed from every call, on every route.
    pub fn vouched(&self) -> &[HeaderName] {
        &self.vouched
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Provider>> {
        self.by_name.get(name)
    }

    /// Takes over fetched keys, so that a reload does not depend on an issuer being up.
    pub fn inherit(&self, old: &Self) {
        for (name, provider) in &self.by_name {
            old.get(name).inspect(|old| provider.inherit(old));
        }
    }

    /// Whether some provider takes its credential from the metadata `name`.
    pub fn reads(&self, name: &HeaderName) -> bool {
        self.by_name.values().any(|provider| provider.header() == Some(name))
    }

    /// Gives a call in a job each credential of its submitter that it has none of its own for. Returns their names.
    pub(crate) fn lend_credentials(&self, submitter: &HeaderMap, call: &mut HeaderMap) -> Vec<HeaderName> {
        let is_lent = |name: &&HeaderName| (*name == AUTHORIZATION || self.reads(name)) && !call.contains_key(*name);
        let lent: Vec<_> = submitter.keys().filter(is_lent).cloned().collect();
        for name in &lent {
            call.extend(submitter.get_all(name).iter().map(|value| (name.clone(), value.clone())));
        }
        lent
    }

    /// Refuses anyone but `owner`, which is the text of a [`Caller`], or empty for an anonymous one.
    pub(crate) async fn require_caller(&self, owner: &str, evidence: Evidence<'_>) -> Result<(), Refusal> {
        if owner.is_empty() {
            return Ok(());
        }
        if let Some(provider) = owner.split_once(':').and_then(|(name, _)| self.get(name))
            && provider::identify(std::slice::from_ref(provider), evidence)
                .await?
                .caller
                .is_some_and(|it| it.as_str() == owner)
        {
            return Ok(());
        }
        let message = "this call is another caller's; ask with the credentials that made it";
        Err(Reason::NotTheCaller.refusal(message))
    }
}
