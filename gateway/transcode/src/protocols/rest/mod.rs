//! REST by `google.api.http`, and plain JSON at `POST /package.Service/Method`.

mod field_mask;
mod parameters;
mod request;
mod response;

use std::sync::Arc;

use gateway_transport::body::Body;
use http::header::{ACCEPT, ACCEPT_ENCODING};
use http::{Response, StatusCode};
use prost_reflect::{FieldDescriptor, MessageDescriptor};
use tonic::{Code, Status};

pub(super) use self::parameters::{asks_for_google_json, is_parameter, query_pairs};
use self::response::{END_OF_EVENTS, EVENT_STREAM};
use super::converted::AnsweredBy;
use super::dialect::Dialect;
use super::exchange::{Exchange, Requests};
use super::late_types::Latest;
use super::{HttpConfig, cors, json, media, refusal};
use crate::schema::{Binding, BodyRule, HiddenTypes, Method, Routed, SchemaSnapshot, Schemas, Types};

/// A method, and the way in which a request reached it.
#[derive(Clone)]
struct Target {
    method: Arc<Method>,
    /// The place of the HTTP rule that matched. There is none for the method's own path.
    binding: Option<usize>,
    config: Arc<HttpConfig>,
    schemas: Schemas,
    hidden: HiddenTypes,
    answered_by: Option<AnsweredBy>,
}

impl Target {
    /// The same, as a later schema has its method.
    fn with(mut self, method: Arc<Method>) -> Self {
        let other = self.binding.and_then(|place| method.bindings.get(place));
        if other.map(|it| &it.template) == self.binding().map(|it| &it.template) {
            self.method = method;
        }
        self
    }

    fn types(&self) -> Result<&Types, Status> {
        json::types(&self.method)
    }

    fn binding(&self) -> Option<&Binding> {
        self.binding.map(|place| &self.method.bindings[place])
    }

    fn body_rule(&self) -> &BodyRule {
        self.binding().map_or(&BodyRule::Whole, |binding| &binding.body)
    }
}

pub(super) async fn serve(mut exchange: Exchange, dialect: Dialect) -> Result<Response<Body>, Status> {
    let head = &exchange.head;
    let snapshot = exchange
        .schemas
        .when(|snapshot| matches!(route(snapshot, &head.method, head.uri.path()), Routed::Found(_)))
        .await;
    let target = match route(&snapshot, &head.method, head.uri.path()) {
        Routed::Found((method, Some(_))) if snapshot.is_closed(&method.path) => {
            // The guard's refusal, and the metrics, would name a method that the caller of a rule does not know.
            return Err(refusal::closed(format_args!("{} {}", head.method, head.uri.path())));
        }
        Routed::Found((method, binding)) => {
            let hidden = snapshot.hidden_types(&method.path);
            let (config, schemas) = (exchange.config.clone(), exchange.schemas.clone());
            Target { method, binding, config, schemas, hidden, answered_by: None }
        }
        Routed::OtherMethods(allowed) => return Err(refusal::http_method(head, &Vec::from_iter(allowed).join(", "))),
        Routed::Unknown => return Err(refusal::unknown_path(Code::NotFound, head, &snapshot)),
    };
    // A stream may outlive many schemas.
    drop(snapshot);
    cors::refuse_unasked(&target.config, head)?;
    let events = target.method.server_streaming && media::accepts(&head.headers, ACCEPT, EVENT_STREAM);
    if events && head.headers.get("last-event-id").is_some_and(|id| id == END_OF_EVENTS) {
        // A browser reconnects whenever events end, until it is told this. The call must not run again.
        let mut response = Response::new(Body::empty());
        *response.status_mut() = StatusCode::NO_CONTENT;
        return Ok(response);
    }
    let accepts_gzip = media::accepts(&head.headers, ACCEPT_ENCODING, "gzip");

    let (builder, body) = (request::Builder::new(target.clone(), head), exchange.read_body(&target.method.path));
    let latest = Latest::of(&target.method);
    let encoder = latest.clone();
    let framed = async move { builder?.build(body.await?, &encoder).await };
    let (headers, mut messages) =
        exchange.call(&target.method.path, Requests::whole(framed), Some((&target.method, &latest))).await;
    let target = Target { answered_by: messages.answered_by.take(), ..target };
    Ok(if target.method.server_streaming {
        response::stream(target, dialect, headers, messages, events).await
    } else {
        response::single(target, dialect, headers, messages, accepts_gzip).await
    })
}

pub(super) fn route(
    snapshot: &SchemaSnapshot,
    http_method: &http::Method,
    path: &str,
) -> Routed<(Arc<Method>, Option<usize>)> {
    let named = snapshot.method(path);
    if let Some(method) = named.filter(|_| http_method == http::Method::POST) {
        return Routed::Found((method.clone(), None));
    }
    match snapshot.route(http_method, path) {
        Routed::Found((method, binding)) => Routed::Found((method, Some(binding))),
        _ if named.is_some() => Routed::OtherMethods(["POST".to_owned()].into()),
        Routed::OtherMethods(allowed) => Routed::OtherMethods(allowed),
        Routed::Unknown => Routed::Unknown,
    }
}

/// Whether a rule's body, which is `field` or else all of `message`, is raw bytes rather than JSON.
pub(super) fn is_http_body(message: &MessageDescriptor, field: Option<&FieldDescriptor>) -> bool {
    let is_raw = |message: &MessageDescriptor| message.full_name() == "google.api.HttpBody";
    field.map_or_else(|| is_raw(message), |field| !field.is_list() && field.kind().as_message().is_some_and(is_raw))
}
