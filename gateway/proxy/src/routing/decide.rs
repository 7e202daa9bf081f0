//! The only place that routes a caller's call and applies its route's guard.
//!
//! | Entry | For | Applies |
//! |---|---|---|
//! | [`decide`] | A call in any protocol, plain or durable | `Guard::admit` |
//! | [`decide_web`] | A request for a web back end | `Guard::admit` |
//! | [`decide_in_job`] | Each call of a job that is being submitted | `Guard::admit` |
//! | [`authorize_stored`] | `GetCall` | `Guard::authorize` |
//!
//! `Guard::admit` is `Guard::authorize` and then the rate limits. A delivery is not authorized again.

use std::sync::Arc;

use gateway_spec::{Durability, RouteConfig};
use gateway_transport::metadata::{self, ATTEMPTS, DELAY, DURABLE, ORDER_KEY};
use http::header::{CONTENT_LENGTH, HOST};
use http::request::Parts;
use http::{HeaderMap, Method, Request};
use tidegate_proto::internal::calls::v1::{CallContext, FetchCallResponse};
use tidegate_rpc::auth::Tokens;
use tidegate_rpc::version::VersionRange;
use tidegate_rpc::{Reason, Refusal, catalog};
use tonic::Code;

use super::matched::{Matched, plan_of_stored, rule_of_stored, stored_uri};
use super::{Choice, DurableOptions, Plan, Rule, Selection, Snapshot, Unclaimed, WebRoute, options};
use crate::edits::{remove_tokens, set_path};
use crate::origin::{Origin, is_spelling_of, remove_forwarding};
use crate::security::{Caller, Evidence, HeaderEdits, Providers};
use crate::settings::Settings;

/// What is known of a call, beside its URI and metadata.
#[derive(Clone, Copy)]
pub struct CallHead<'a> {
    /// The versions that the caller offers.
    pub offered: Option<VersionRange>,
    /// Some of its metadata is meant for Tidegate.
    pub addressed: bool,
    /// `None` for a schedule's call.
    pub origin: Option<Origin>,
    /// Tidegate's own tokens, if it has any.
    pub tokens: Option<&'a Tokens>,
}

/// Hears what is found out about a call, even if the call is then refused.
pub trait Witness {
    fn routed(&mut self, _: &Choice) {}
    fn verified(&mut self, _: &Caller) {}
}

impl Witness for () {}

/// What is done with a call that has passed its guard.
pub enum Decision<'a> {
    Forward(Forward<'a>),
    Durable(Box<(Routed<'a>, DurableOptions)>),
}

/// Where a call goes, and whose it is.
pub struct Forward<'a> {
    pub route: &'a Arc<RouteConfig>,
    pub choice: &'a Choice,
    /// The version that the back end is told, if it is told one.
    pub version: Option<u32>,
    pub caller: Option<Caller>,
    /// What an authorization server wants in the response's headers.
    pub response_edits: HeaderEdits,
}

/// The same for a call that is to be stored.
pub struct Routed<'a> {
    pub forward: Forward<'a>,
    pub matched: Matched,
    pub settings: Arc<Settings>,
    /// It has no verified caller, and other calls to its back end may have one.
    pub others_are_verified: bool,
    /// No back end serves the method now, though `choice` did. Only a repeat may pass, and any other call gets this.
    pub unserved: Option<Refusal>,
}

/// Decides about a call that has come over a connection, before its body is read. It leaves in the request only the
/// metadata that may go on.
pub async fn decide<'a, B>(
    snapshot: &Snapshot,
    plan: &'a Plan,
    request: &mut Request<B>,
    head: CallHead<'_>,
    witness: &mut impl Witness,
) -> Result<Decision<'a>, Refusal> {
    let rule = plan.rule_for(request);
    let matched = (head.addressed || rule.route.is_durable()).then(|| Box::new(Matched::of(&rule.route, request)));
    vouch(snapshot, request, head);
    let (forward, unserved) = admit(snapshot, rule, request, head, matched.is_some(), witness).await?;
    request.headers_mut().remove(CONTENT_LENGTH);
    if let Some(matched) = matched
        && let Some(options) = DurableOptions::of(request.headers(), rule.route.durable.mode)?
    {
        let others_are_verified =
            forward.caller.is_none() && snapshot.has_verified_callers(forward.choice.backend.name());
        let settings = snapshot.settings.clone();
        let routed = Routed { forward, matched: *matched, settings, others_are_verified, unserved };
        return Ok(Decision::Durable(Box::new((routed, options))));
    }
    unserved.map_or(Ok(Decision::Forward(forward)), Err)
}

/// The same for a request that a route with `path` takes. It leaves in the request the path that the guard has judged.
pub async fn decide_web<'a, B>(
    snapshot: &Snapshot,
    web: &'a WebRoute,
    request: &mut Request<B>,
    head: CallHead<'_>,
    witness: &mut impl Witness,
) -> Result<Forward<'a>, Refusal> {
    if let Some(path) = &web.normal_path {
        set_path(request, path.clone())?;
    }
    // A web server may take even `tidegate.caller` for one of ours.
    vouch(snapshot, request, CallHead { addressed: true, ..head });
    let (forward, _) = admit(snapshot, &web.rule, request, head, false, witness).await?;
    let durable = [DURABLE, DELAY, ATTEMPTS, ORDER_KEY];
    let is_durable = |name: &&http::HeaderName| durable.iter().any(|it| is_spelling_of(name.as_str(), it.as_str()));
    if let Some(name) = request.headers().keys().filter(|_| head.addressed).find(is_durable) {
        let message = format!("this request goes to a web back end, so it cannot be durable; leave out {name}");
        return Err(Reason::DurableOff.refusal(message));
    }
    Ok(forward)
}

/// Removes what only the gateway may say. `addressed` is false if no name is meant for Tidegate.
fn remove_vouched(providers: &Providers, headers: &mut HeaderMap, addressed: bool) {
    if addressed || !providers.vouched().is_empty() {
        let own = metadata::VOUCHED;
        let vouched = || own.iter().chain(providers.vouched());
        metadata::remove_where(headers, |name| vouched().any(|it| is_spelling_of(name.as_str(), it.as_str())));
    }
}

/// Puts what the gateway knows of a caller in place of what the caller says.
fn vouch<B>(snapshot: &Snapshot, request: &mut Request<B>, head: CallHead<'_>) {
    remove_vouched(&snapshot.settings.providers, request.headers_mut(), head.addressed);
    head.origin.inspect(|origin| origin.announce(request.headers_mut()));
}

/// Decides about a call in a job as if the job's `submitter` had made it.
pub async fn decide_in_job<'a>(
    snapshot: &Snapshot,
    plan: &'a Plan,
    call: &mut Request<()>,
    offered: Option<VersionRange>,
    submitter: &Parts,
    tokens: Option<&Tokens>,
) -> Result<Routed<'a>, Refusal> {
    // A job's calls are told no address, since the same job may be submitted again from another.
    remove_forwarding(call.headers_mut());
    remove_vouched(&snapshot.settings.providers, call.headers_mut(), true);
    *call.method_mut() = Method::POST;
    let rule = plan.rule_for(call);
    let matched = Matched::of(&rule.route, call);
    let lent = snapshot.settings.providers.lend_credentials(&submitter.headers, call.headers_mut());
    *call.extensions_mut() = submitter.extensions.clone();
    let head = CallHead { offered, addressed: true, origin: submitter.extensions.get().copied(), tokens };
    let (forward, unserved) = admit(snapshot, rule, call, head, false, &mut ()).await?;
    for name in lent {
        call.headers_mut().remove(name);
    }
    if rule.route.durable.mode == Durability::Off {
        return Err(options::forbidden());
    }
    Ok(Routed { forward, matched, settings: snapshot.settings.clone(), others_are_verified: false, unserved })
}

/// Refuses anyone but a stored call's own caller, and that one too unless the call's route would let it in now.
pub async fn authorize_stored(
    snapshot: &Snapshot,
    stored: &FetchCallResponse,
    context: &CallContext,
    evidence: Evidence<'_>,
) -> Result<(), Refusal> {
    let path = stored.call.as_ref().map_or("", |call| &call.method);
    let uri = stored_uri(&context.authority, path).unwrap_or_default();
    let evidence = evidence.about(&Method::POST, &uri);
    snapshot.settings.providers.require_caller(&stored.caller, evidence).await?;
    let plan = plan_of_stored(snapshot, path);
    if let Some(guard) = &rule_of_stored(&plan, context, &stored.metadata).guard {
        guard.authorize(evidence).await?;
    }
    Ok(())
}

/// The steps of every new call: choose its back end, pass its guard, and remove what must not go on.
///
/// A call that `may_repeat` a durable one is let through to a back end that no longer serves its method, along with the
/// refusal for the case that it is no repeat.
async fn admit<'a, B>(
    snapshot: &Snapshot,
    rule: &'a Rule,
    request: &mut Request<B>,
    head: CallHead<'_>,
    may_repeat: bool,
    witness: &mut impl Witness,
) -> Result<(Forward<'a>, Option<Refusal>), Refusal> {
    let service = catalog::service_of(request.uri().path());
    let chosen = choose(snapshot, rule, head.offered, service).inspect(|(choice, _)| witness.routed(choice));
    // The guard's refusal comes first, so that no error tells a stranger about the back ends.
    let (caller, response_edits) = match &rule.guard {
        Some(guard) => Box::pin(guard.admit(request, head.origin, head.tokens, |it| witness.verified(it))).await?,
        None => Default::default(),
    };
    let ((choice, version), unserved) = match (chosen, &rule.former_owner) {
        (Err(refusal), Some(former)) if may_repeat => ((former, None), Some(refusal)),
        (chosen, _) => (chosen?, None),
    };
    request.headers_mut().remove(HOST);
    remove_tokens(head.tokens, request.headers_mut());
    Ok((Forward { route: &rule.route, choice, version, caller, response_edits }, unserved))
}

/// The back end for a call to `service`, and the version that it is to be told.
fn choose<'a>(
    snapshot: &Snapshot,
    rule: &'a Rule,
    offered: Option<VersionRange>,
    service: &str,
) -> Result<(&'a Choice, Option<u32>), Refusal> {
    let choices = rule.choices.as_ref().map_err(|why| why.refusal(snapshot, service, Code::Unimplemented))?;
    let Selection { choice, version } = Selection::among(choices.iter(), offered, service).map_err(|mismatch| {
        let pending =
            snapshot.silent().any(|(backend, _)| backend.config().spoken_versions().choose(offered).is_some());
        if pending { Unclaimed::Undiscovered.refusal(snapshot, service, Code::Unavailable) } else { mismatch }
    })?;
    // A back end that knows nothing of versions hears of them only if its caller began it.
    Ok((choice, (offered.is_some() || choice.declares_versions).then_some(version)))
}
