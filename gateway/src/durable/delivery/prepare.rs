//! Settles where a stored call goes and on what terms, by the configuration that is in force now.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use gateway_proxy::edits::edit_request;
use gateway_proxy::routing::{Snapshot, plan_of_stored, rule_of_stored, stored_uri, unfit_for_notices};
use gateway_transport::{envelope, metadata};
use http::HeaderValue;
use tidegate_proto::internal::calls::v1::{CallContext, DeliverRequest, DeliverResponse, Destination};
use tidegate_proto::tasks::v1::Call;
use tidegate_rpc::auth::NOTIFIER;
use tidegate_rpc::deadline::Deadline;
use tidegate_rpc::trace::Context;
use tidegate_rpc::{catalog, version};

use super::{Delivery, STRANDED_SHOWN_FOR};
use crate::durable::answers::held;
use crate::durable::steps::Step;
use crate::durable::target::{self, Target};
use crate::durable::{placement, storable, stored};
use crate::intake::Intake;

/// A step has yet to make its request's body.
type Prepared = (Delivery, http::Request<Bytes>, Option<Box<Step>>);

impl Delivery {
    /// The error is the answer for a call that is not to be sent now.
    pub(super) fn prepare(
        snapshot: &Snapshot,
        intake: &Intake,
        mut order: DeliverRequest,
    ) -> Result<Prepared, DeliverResponse> {
        let destination = match order.destination.take() {
            Some(destination) => destination,
            None if order.backend.is_empty() => return Err(held("its executor is too old; finish the upgrade", None)),
            None => Destination {
                backend: std::mem::take(&mut order.backend),
                hidden_metadata: std::mem::take(&mut order.hidden_metadata),
                ..Destination::default()
            },
        };
        let call = order.call.take().unwrap_or_default();
        let step = (!call.json_body.is_empty() || !destination.wanted.is_empty()).then(|| {
            let values = std::mem::take(&mut order.values);
            Box::new(Step { call: call.clone(), values, destination: destination.clone() })
        });
        let Destination { backend: name, mut hidden_metadata, context, route: stored_route, .. } = destination;
        let mut request = request(&order, &call, context.as_ref())
            .map_err(|fault| held(format!("the stored call cannot be sent: {fault}"), None))?;
        let (plan, service) = (plan_of_stored(snapshot, &call.method), catalog::service_of(&call.method));
        let rule = rule_of_stored(&plan, context.as_ref().unwrap_or(&CallContext::default()), &call.metadata);
        let route = &rule.route;

        let target = match &context {
            Some(context) => target::find(snapshot, rule, &name, service, context),
            None => target::find_by_name(snapshot, &name, service),
        };
        let (backend, route_leads_here) = match target {
            Target::Own { backend, route_leads_here } => (backend, route_leads_here),
            Target::Moved(backend) => {
                let why = format!("it now goes to back end {}, in place of {name}", backend.name());
                return Err(held(why, Some(storable::destination(backend, route))));
            }
            Target::Undiscovered(why) => {
                snapshot.silent().for_each(|(backend, _)| backend.hurry());
                return Err(held(why, None));
            }
            Target::Stranded(mut why) => {
                if name == placement::NO_BACKEND {
                    why = format!("no back end serves {}, which a route's durable.notify names", call.method);
                }
                intake.problems.report(format!("durable calls wait: {why}"), STRANDED_SHOWN_FOR);
                return Err(held(why, None));
            }
        };

        if order.caller == NOTIFIER
            && let Some(fault) = backend.discovered().schema.and_then(|it| unfit_for_notices(it.method(&call.method)?))
        {
            return Err(held(fault, None));
        }
        if route_leads_here && route.id != stored_route && route.durable_limits().is_some() {
            return Err(held(
                format!("it now comes under the limits of route {}", route.name),
                Some(storable::destination(backend, route)),
            ));
        }
        let mut timeout = order.timeout.and_then(|timeout| Duration::try_from(timeout).ok());
        if context.is_some() && !order.timeout_is_fixed {
            let in_force = route.attempt_timeout(&backend.config().durable);
            // The executor has a timer too, which only the resource manager can lengthen.
            if timeout.is_some_and(|timeout| in_force > timeout) {
                return Err(held("its time limit has been raised", Some(storable::destination(backend, route))));
            }
            timeout = Some(in_force);
        }
        if let Some(latest) = order.deadline {
            let left = SystemTime::try_from(latest).ok().and_then(|it| it.duration_since(SystemTime::now()).ok());
            let late =
                || held("it reached a gateway after its deadline; if that goes on, check the machines' clocks", None);
            timeout = Some(left.ok_or_else(late)?.min(timeout.unwrap_or(Duration::MAX)));
        }
        if route_leads_here {
            let version = context.as_ref().filter(|_| backend.config().versions.is_some()).map(|it| it.version);
            edit_request(request.headers_mut(), route);
            version::announce(request.headers_mut(), version);
            hidden_metadata.extend(route.remove_response_metadata.iter().map(|name| name.header().to_string()));
        }
        let (backend, route, context) = (backend.clone(), route.clone(), context.unwrap_or_default());
        let deadline = timeout.map(Deadline::after);
        Ok((Self { backend, path: call.method, route, deadline, hidden_metadata, context }, request, step))
    }
}

/// The call as its back end is to get it, before its route's edits.
fn request(order: &DeliverRequest, call: &Call, context: Option<&CallContext>) -> Result<http::Request<Bytes>, String> {
    let DeliverRequest { job_id, index, attempt, caller, restarts, .. } = order;
    let value = |text: &str| HeaderValue::try_from(text).map_err(|_| format!("{text:?} is not fit for metadata"));
    let mut headers = stored::with_content_type(metadata::from_stored(&call.metadata)?);
    let mut credentials = metadata::from_stored(context.map_or(&[], |context| &context.credentials))?;
    credentials.values_mut().for_each(|value| value.set_sensitive(true));
    headers.extend(credentials);
    if !headers.contains_key(metadata::IDEMPOTENCY_KEY) {
        let made = if *index == 0 { job_id.clone() } else { format!("{job_id}-{index}") };
        headers.insert(metadata::IDEMPOTENCY_KEY, value(&made)?);
    }
    if *restarts > 0 {
        let first = String::from_utf8_lossy(headers[metadata::IDEMPOTENCY_KEY].as_bytes());
        headers.insert(metadata::IDEMPOTENCY_KEY, value(&format!("{first}-r{restarts}"))?);
    }
    // The back end's span belongs under this attempt.
    Context::current().write(&mut headers);
    headers.insert(metadata::JOB, value(job_id)?);
    headers.insert(metadata::ATTEMPT, (*attempt).into());
    if !caller.is_empty() {
        headers.insert(metadata::CALLER, value(caller)?);
    }
    let mut request = http::Request::new(envelope::encode(0, &call.body));
    *request.uri_mut() = stored_uri(context.map_or("", |context| &context.authority), &call.method)
        .map_err(|error| format!("its method or authority is malformed: {error}"))?;
    *request.headers_mut() = headers;
    Ok(request)
}
