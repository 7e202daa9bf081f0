//! What a route asks of each call.

use std::sync::Arc;

use gateway_spec::{CallerRule, RouteConfig};
use http::Request;
use tidegate_rpc::auth::Tokens;
use tidegate_rpc::{Reason, Refusal};
use tokio::time::Instant;

use super::provider::{Verified, identify};
use super::rate::{RateLimits, Who};
use super::{Caller, Evidence, HeaderEdits, Provider, Providers};
use crate::origin::Origin;

#[derive(Debug)]
pub struct Guard {
    providers: Vec<Arc<Provider>>,
    allow: Option<Vec<CallerRule>>,
    deny: Vec<CallerRule>,
    limits: RateLimits,
    /// It stands for no route, and refuses the calls that match none.
    unmatched: bool,
    is_web: bool,
}

impl Guard {
    /// `None` for a route that asks nothing of its callers.
    pub fn of(route: &RouteConfig, providers: &Providers) -> Option<Self> {
        let asks = route.is_guarded() || route.rate_limit.is_some() || route.caller_rate_limit.is_some();
        let provider = |name: &String| providers.get(name).expect("the spec has checked its names").clone();
        asks.then(|| Self::new(route, route.auth.iter().map(provider).collect()))
    }

    /// The guard of the calls that match no route in a guarded configuration.
    pub fn unmatched() -> Self {
        Self { unmatched: true, ..Self::new(&RouteConfig::default(), Vec::new()) }
    }

    fn new(route: &RouteConfig, providers: Vec<Arc<Provider>>) -> Self {
        let limits = RateLimits::new(route.rate_limit, route.caller_rate_limit);
        Self {
            providers,
            allow: route.allow.clone(),
            deny: route.deny.clone(),
            limits,
            unmatched: false,
            is_web: route.is_web(),
        }
    }

    /// Goes on counting where the same route left off before a reload.
    pub fn inherit(&self, old: &Self) {
        self.limits.inherit(&old.limits);
    }

    /// Verifies, judges and counts a call. Returns its caller, which is `None` on a route with no `auth`, and what is to
    /// be changed in its response.
    ///
    /// `verified` is told the caller even if the call is then refused.
    pub(crate) async fn admit<B>(
        &self,
        request: &mut Request<B>,
        origin: Option<Origin>,
        tokens: Option<&Tokens>,
        verified: impl FnOnce(&Caller),
    ) -> Result<(Option<Caller>, HeaderEdits), Refusal> {
        let evidence = Evidence { origin, ..Evidence::of(request.headers(), request.extensions(), tokens) };
        let found = self.verify(evidence.about(request.method(), request.uri()), verified).await?;
        let name = found.caller.as_ref().map(Caller::as_str);
        // Last, so that strangers cannot use up the calls of those who may make them.
        self.limits.count(name.map_or(Who::at(origin.and_then(|it| it.client)), Who::Named), Instant::now())?;

        self.providers.iter().for_each(|provider| provider.conceal(request.headers_mut()));
        found.request.apply(request.headers_mut());
        if self.is_web {
            found.query.apply(request)?;
        }
        Ok((found.caller, found.response))
    }

    /// Verifies and judges whoever shows `evidence`, and counts nothing.
    pub(crate) async fn authorize(&self, evidence: Evidence<'_>) -> Result<(), Refusal> {
        self.verify(evidence, |_| ()).await.map(drop)
    }

    async fn verify(&self, evidence: Evidence<'_>, verified: impl FnOnce(&Caller)) -> Result<Verified, Refusal> {
        let found =
            if self.providers.is_empty() { Verified::default() } else { identify(&self.providers, evidence).await? };
        if let Some(caller) = &found.caller {
            verified(caller);
        }
        self.judge(&found, evidence)?;
        Ok(found)
    }

    fn judge(&self, found: &Verified, evidence: Evidence<'_>) -> Result<(), Refusal> {
        let (path, caller) = (evidence.uri.path(), found.caller.as_ref().map(Caller::as_str));
        if self.unmatched {
            let message = format!(
                "no route matches this call to {path}, so it is refused; the gateway's operator can add one with \
                 `auth` or `open = true`"
            );
            return Err(Reason::NoRoute.refusal(message));
        }
        let method = if self.is_web { evidence.method.as_str() } else { path.rsplit('/').next().unwrap_or_default() };
        let client = evidence.origin.and_then(|origin| origin.client);
        let fits = |rule: &&CallerRule| {
            rule.caller.as_ref().is_none_or(|glob| caller.is_some_and(|caller| glob.matches(caller)))
                && rule.address.is_none_or(|network| client.is_some_and(|client| network.contains(client)))
                && rule.claims.iter().all(|(name, value)| found.claims.as_ref().is_some_and(|it| it.has(name, value)))
        };
        // Some servers find methods in any case, so a denial holds in any case.
        let denies = |rule: &CallerRule| rule.method.as_ref().is_none_or(|glob| glob.matches_any_case(method));
        let allows = |rule: &CallerRule| rule.method.as_ref().is_none_or(|glob| glob.matches(method));
        if !self.deny.iter().filter(fits).any(denies)
            && self.allow.as_ref().is_none_or(|rules| rules.iter().filter(fits).any(allows))
        {
            return Ok(());
        }
        let caller = caller.unwrap_or("an anonymous caller");
        let has_addresses = self.allow.iter().flatten().chain(&self.deny).any(|rule| rule.address.is_some());
        let place = client.filter(|_| has_addresses).map(|client| format!(" at {client}")).unwrap_or_default();
        let verb = if self.is_web { method } else { "call" };
        let message = format!("{caller}{place} may not {verb} {path}; the gateway's operator decides who may");
        Err(Reason::CallerDenied.refusal(message))
    }
}
