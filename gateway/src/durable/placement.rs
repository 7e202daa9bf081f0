//! What a route's `durable` table adds to a call once its body is known: its order key, its group and its notice.

use std::sync::Arc;

use bytes::Bytes;
use gateway_proxy::routing::{Forward, MAX_KEY_BYTES, Selection, Snapshot, plan_of_stored, rule_of_stored};
use gateway_proxy::upstream::{Backend, SchemaSource};
use gateway_spec::RouteConfig;
use gateway_transcode::schema::{Method, ScalarPath};
use prost_reflect::{DynamicMessage, MessageDescriptor};
use tidegate_proto::internal::calls::v1::{CallContext, Destination, Notice};
use tidegate_proto::tasks::v1::Call;
use tidegate_rpc::{Reason, Refusal, catalog, version};

use super::storable;
use crate::state::State;

/// Stands for the back end of a notice until one serves its method. No real one can have this name.
pub(super) const NO_BACKEND: &str = "(none)";

/// `method` is that by which the call's body is to be read.
pub(super) async fn place(
    state: &State,
    to: &Forward<'_>,
    method: Option<Arc<Method>>,
    call: &Call,
    into: &mut Destination,
) -> Result<(), Refusal> {
    into.notice = notice(&state.snapshot.load(), to.route);
    if to.route.durable.fields().next().is_some() {
        let (backend, route, call, mut placed) =
            (to.choice.backend.clone(), to.route.clone(), call.clone(), into.clone());
        let size = call.body.len();
        let read = move || read_keys(&backend, &route, method.as_deref(), &call, &mut placed).map(|()| placed);
        *into = gateway_transcode::convert(size, read).await?;
    }
    Ok(())
}

/// Sets the order key and the group that the route takes from the request, if it does.
pub(super) fn read_keys(
    backend: &Backend,
    route: &RouteConfig,
    method: Option<&Method>,
    call: &Call,
    into: &mut Destination,
) -> Result<(), Refusal> {
    let durable = &route.durable;
    if durable.fields().next().is_none() {
        return Ok(());
    }
    let paths = [("order_by", durable.order_by.clone()), ("group_by", durable.group_by.clone())];
    let input = method.and_then(Method::input).ok_or_else(|| undescribed(backend, &call.method))?;
    let [order_key, group] = read(input, call.body.clone(), paths)?;
    if durable.order_by.is_some() {
        (into.order_is_by_field, into.order_key) = (!order_key.is_empty(), order_key);
    }
    into.group = group;
    Ok(())
}

/// A call whose key cannot be read is refused, since it would otherwise run out of order.
fn undescribed(backend: &Backend, path: &str) -> Refusal {
    let (backend, discovered) = (backend.name(), backend.discovered());
    let need = format!("the route of {path} orders or groups calls by a field, and back end {backend}");
    if discovered.source == SchemaSource::Unknown || discovered.former_methods.contains(path) {
        Reason::SchemaPending.refusal(format!("{need} does not describe the method now; try again"))
    } else {
        Reason::FieldUnknown.refusal(format!("{need} has no schema for the method; check its name, or give one"))
    }
}

/// The values at `paths`, each of which comes with the key that named it. They are empty where there is none.
fn read(input: &MessageDescriptor, body: Bytes, paths: [(&str, Option<String>); 2]) -> Result<[String; 2], Refusal> {
    let request = DynamicMessage::decode(input.clone(), body)
        .map_err(|error| Reason::FieldInvalid.refusal(format!("the request is no {}: {error}", input.full_name())))?;
    let [first, second] = paths.map(|(key, path)| {
        let Some(path) = path else { return Ok(String::new()) };
        let field = ScalarPath::new(input, &path).map_err(|fault| {
            Reason::FieldUnknown.refusal(format!("this route's durable.{key} is wrong: {fault}; tell its operator"))
        })?;
        let text = field.text(&request).unwrap_or_default();
        if text.len() > MAX_KEY_BYTES {
            let message =
                format!("{path} has {} bytes, and its route's durable.{key} allows {MAX_KEY_BYTES}", text.len());
            return Err(Reason::FieldInvalid.refusal(message));
        }
        Ok(text)
    });
    Ok([first?, second?])
}

/// Routed as a call with no authority or metadata. If that changes, its delivery finds out, as any other's does.
pub(super) fn notice(snapshot: &Snapshot, route: &RouteConfig) -> Option<Box<Notice>> {
    let method = route.durable.notify.as_ref()?;
    let plan = plan_of_stored(snapshot, method);
    let rule = rule_of_stored(&plan, &CallContext::default(), &[]);
    let chosen = Selection::among(rule.choices.iter().flatten(), None, catalog::service_of(method)).ok();
    let context = CallContext {
        named_by_route: rule.route.names_backends(),
        version: chosen.as_ref().map_or(version::FIRST.min(), |chosen| chosen.version),
        described: chosen.as_ref().is_some_and(|chosen| chosen.choice.streams.is_some()),
        ..CallContext::default()
    };
    let destination = match chosen {
        Some(chosen) => storable::destination(&chosen.choice.backend, &rule.route),
        None => Destination { backend: NO_BACKEND.to_owned(), ..Destination::default() },
    };
    let destination = Some(Box::new(Destination { context: Some(context), ..destination }));
    Some(Box::new(Notice { method: method.clone(), destination }))
}
