//! One way to call a method: at its own path, or by an HTTP rule.

use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use serde_json::{Value, json};
use tidegate_rpc::catalog;

use super::Terms;
use super::components::Components;
use crate::protocols::dialect::JSON;
use crate::protocols::rest::is_http_body;
use crate::schema::link::Annotations;
use crate::schema::{Binding, BodyRule, Method, Types, field_path};

/// A method that the document has.
pub(super) struct Listed<'a> {
    pub(super) method: &'a Method,
    pub(super) types: &'a Types,
    pub(super) bindings: Vec<&'a Binding>,
    pub(super) terms: Terms,
}

impl<'a> Listed<'a> {
    pub(super) fn service(&self) -> &'a str {
        catalog::service_of(&self.method.path)
    }

    /// The fields along each path that `binding` takes from the URL's path.
    pub(super) fn bound(&self, binding: &Binding) -> Vec<Vec<FieldDescriptor>> {
        binding.template.variables.iter().filter_map(|it| field_path(&self.types.input, &it.field).ok()).collect()
    }

    /// `parameters` are those of its path and its query.
    pub(super) fn operation(
        &self,
        (id, tag): (String, &str),
        binding: Option<&Binding>,
        mut parameters: Vec<Value>,
        components: &mut Components,
    ) -> Value {
        let Self { method, types, terms, .. } = self;
        let mut content =
            |message: &MessageDescriptor, field: Option<&FieldDescriptor>, streaming, required: Vec<_>| {
                if binding.is_some() && is_http_body(message, field) {
                    return json!({ "*/*": {} });
                }
                let mut schema = match field {
                    Some(field) => components.field(field),
                    None => components.message(message),
                };
                components.require_too(&mut schema, &required);
                json!({ if streaming { "application/x-ndjson" } else { JSON }: { "schema": schema } })
            };
        let description = match method.server_streaming {
            true => "One reply on each line, then an error if the call fails. Accept text/event-stream to get events.",
            false => "The reply.",
        };
        let response_body = binding.and_then(|binding| binding.response_body.as_ref());
        let reply = content(&types.output, response_body, method.server_streaming, Vec::new());
        let mut operation = json!({
            "operationId": id,
            "tags": [tag],
            "summary": types.method.name(),
            "responses": {
                "200": { "description": description, "content": reply },
                "default": { "$ref": "#/components/responses/Error" },
            },
        });
        let body = binding.map_or(&BodyRule::Whole, |binding| &binding.body);
        if *body != BodyRule::None {
            let required = self.required_in_body(binding);
            let is_required = !required.is_empty() || body.field().is_some_and(|it| Annotations::of(it).required);
            let content = content(&types.input, body.field(), method.client_streaming, required);
            operation["requestBody"] = json!({ "content": content, "required": is_required });
        }
        let of_service = types.method.parent_service().service_descriptor_proto().options.clone();
        let of_method = types.method.method_descriptor_proto().options.as_ref();
        if of_method.is_some_and(|it| it.deprecated()) || of_service.is_some_and(|it| it.deprecated()) {
            operation["deprecated"] = true.into();
        }
        terms.apply(&mut operation, &mut parameters);
        if !parameters.is_empty() {
            operation["parameters"] = parameters.into();
        }
        components.describe(operation, &types.method.parent_file(), types.method.path())
    }

    /// The fields that the top of the body must have. A PATCH sends only those that it changes.
    fn required_in_body(&self, binding: Option<&Binding>) -> Vec<FieldDescriptor> {
        let message =
            match binding.and_then(|it| it.body.field()).map(|field| (field.kind(), field.supports_presence())) {
                None => self.types.input.clone(),
                Some((Kind::Message(message), true)) if !binding.is_some_and(is_patch) => message,
                Some(_) => return Vec::new(),
            };
        let bound = binding.map(|binding| self.bound(binding).concat()).unwrap_or_default();
        message.fields().filter(|field| Annotations::of(field).required && !bound.contains(field)).collect()
    }
}

pub(super) fn is_patch(binding: &Binding) -> bool {
    binding.http_method == Some(http::Method::PATCH)
}
