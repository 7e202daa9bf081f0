//! What a route asks of each call.

use std::net::SocketAddr;
use std::sync::Arc;

use gateway_spec::{CallerRule, RouteConfig};
use http::Request;
use tidegate_rpc::auth::Tokens;
use tidegate_rpc::{Reason, Refusal};
use tokio::time::Instant;

use super::provider::identify;
use super::rate::{RateLimits, Who};
use super::{Caller, Evidence, Provider, Providers};

#[derive(Debug)]
pub struct Guard {
    providers: Vec<Arc<Provider>>,
    allow: Option<Vec<CallerRule>>,
    deny: Vec<CallerRule>,
    limits: RateLimits,
    /// It stands for no route, and refuses the calls that match none.
    unmatched: bool,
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
        Self { providers, allow: route.allow.clone(), deny: route.deny.clone(), limits, unmatched: false }
    }

    /// Goes on counting where the same route left off before a reload.
    pub fn inherit(&self, old: &Self) {
        self.limits.inherit(&old.limits);
    }

    /// Verifies, judges and counts a call. Its caller is `None` on a route with no `auth`.
    ///
    /// `verified` is told the caller even if the call is then refused.
    pub(crate) async fn admit<B>(
        &self,
        request: &mut Request<B>,
        peer: Option<SocketAddr>,
        tokens: Option<&Tokens>,
        verified: impl FnOnce(&Caller),
    ) -> Result<Option<Caller>, Refusal> {
        let evidence = Evidence::of(request.headers(), request.extensions(), tokens);
        let caller = self.authorize(evidence, request.uri().path(), verified).await?;
        let name = caller.as_ref().map(Caller::as_str);
        // Last, so that strangers cannot use up the calls of those who may make them.
        self.limits.count(name.map_or(Who::at(peer.map(|peer| peer.ip())), Who::Named), Instant::now())?;

        self.providers.iter().for_each(|provider| provider.conceal(request.headers_mut()));
        Ok(caller)
    }

    /// Verifies and judges whoever shows `evidence` as a caller of `path`, and counts nothing.
    pub async fn authorize(
        &self,
        evidence: Evidence<'_>,
        path: &str,
        verified: impl FnOnce(&Caller),
    ) -> Result<Option<Caller>, Refusal> {
        let caller = if self.providers.is_empty() { None } else { Some(identify(&self.providers, evidence).await?) };
        if let Some(caller) = &caller {
            verified(caller);
        }
        self.judge(caller.as_ref().map(Caller::as_str), path)?;
        Ok(caller)
    }

    fn judge(&self, caller: Option<&str>, path: &str) -> Result<(), Refusal> {
        if self.unmatched {
            let message = format!(
                "no route matches this call to {path}, so it is refused; the gateway's operator can add one with \
                 `auth` or `open = true`"
            );
            return Err(Reason::NoRoute.refusal(message));
        }
        let method = path.rsplit('/').next().unwrap_or_default();
        let fits = |rule: &&CallerRule| rule.caller.as_ref().is_none_or(|glob| caller.is_some_and(|c| glob.matches(c)));
        // Some servers find methods in any case, so a denial holds in any case.
        let denies = |rule: &CallerRule| rule.method.as_ref().is_none_or(|glob| glob.matches_any_case(method));
        let allows = |rule: &CallerRule| rule.method.as_ref().is_none_or(|glob| glob.matches(method));
        if !self.deny.iter().filter(fits).any(denies)
            && self.allow.as_ref().is_none_or(|rules| rules.iter().filter(fits).any(allows))
        {
            return Ok(());
        }
        let caller = caller.unwrap_or("an anonymous caller");
        let message = format!("{caller} may not call {path}; the gateway's operator decides who may");
        Err(Reason::CallerDenied.refusal(message))
    }
}
