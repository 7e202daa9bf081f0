//! The operations of a method: one at its own path, and one for each HTTP rule.

use std::collections::{HashMap, VecDeque};

use prost_reflect::{FieldDescriptor, MessageDescriptor};
use serde_json::{Map, Value, json};

use super::components::Components;
use crate::protocols::dialect::JSON;
use crate::protocols::rest::{is_http_body, is_parameter};
use crate::schema::template::{Segment, Template};
use crate::schema::{Binding, BodyRule, Method, Types, field_path};

/// Nested messages can have more query parameters than anyone would read. The shallowest are listed.
const MAX_QUERY_FIELDS: usize = 200;
const HTTP_METHODS: [&str; 8] = ["get", "put", "post", "delete", "options", "head", "patch", "trace"];

/// OpenAPI forbids two paths that differ only in the names of their parameters, so paths are kept by their shape.
#[derive(Default)]
pub(super) struct Paths(HashMap<String, Path>);

struct Path {
    text: String,
    /// The name of each wildcard, in order.
    names: Vec<String>,
    operations: Map<String, Value>,
}

impl Paths {
    pub(super) fn add(&mut self, method: &Method, types: &Types, components: &mut Components) {
        let id = types.method.full_name();
        let operations = Map::from_iter([("post".to_owned(), operation(id, method, types, None, components))]);
        self.0.insert(method.path.clone(), Path { text: method.path.clone(), names: Vec::new(), operations });

        for (place, binding) in method.bindings.iter().enumerate() {
            let http_method = match &binding.http_method {
                Some(http_method) => http_method.as_str().to_ascii_lowercase(),
                None => if binding.body == BodyRule::None { "get" } else { "post" }.to_owned(),
            };
            if !HTTP_METHODS.contains(&http_method.as_str()) {
                continue;
            }
            let template = &binding.template;
            let path = self.0.entry(render(template, std::iter::repeat(""))).or_insert_with(|| {
                let names: Vec<_> = wildcards(template).map(|segment| wildcard_name(template, segment)).collect();
                Path { text: render(template, names.iter().map(String::as_str)), names, operations: Map::new() }
            });
            if !path.operations.contains_key(&http_method) {
                let mut operation = operation(&format!("{id}-{}", place + 1), method, types, Some(binding), components);
                let mut parameters = path_parameters(template, &path.names, &types.input, components);
                parameters.extend(query_parameters(binding, &types.input, components));
                operation["parameters"] = parameters.into();
                path.operations.insert(http_method, operation);
            }
        }
    }

    pub(super) fn finish(self) -> Map<String, Value> {
        self.0.into_values().map(|path| (path.text, path.operations.into())).collect()
    }
}

fn operation(
    id: &str,
    method: &Method,
    types: &Types,
    binding: Option<&Binding>,
    components: &mut Components,
) -> Value {
    let mut content = |message: &MessageDescriptor, field: Option<&FieldDescriptor>, streaming| {
        if binding.is_some() && is_http_body(message, field) {
            return json!({ "*/*": {} });
        }
        let schema = match field {
            Some(field) => components.field(field),
            None => components.message(message),
        };
        json!({ if streaming { "application/x-ndjson" } else { JSON }: { "schema": schema } })
    };
    let description = match method.server_streaming {
        true => "One reply on each line, then an error if the call fails. Accept text/event-stream to get events.",
        false => "The reply.",
    };
    let response_body = binding.and_then(|binding| binding.response_body.as_ref());
    let mut operation = json!({
        "operationId": id,
        "tags": [types.method.parent_service().full_name()],
        "summary": types.method.name(),
        "responses": {
            "200": { "description": description, "content": content(&types.output, response_body, method.server_streaming) },
            "default": { "$ref": "#/components/responses/Error" },
        },
    });
    let body = binding.map_or(&BodyRule::Whole, |binding| &binding.body);
    if *body != BodyRule::None {
        operation["requestBody"] = json!({ "content": content(&types.input, body.field(), method.client_streaming) });
    }
    if types.method.method_descriptor_proto().options.as_ref().is_some_and(|options| options.deprecated()) {
        operation["deprecated"] = true.into();
    }
    if method.path.starts_with("/tidegate.") && !method.path.starts_with("/tidegate.handshake.") {
        operation["security"] = json!([{ "token": [] }]);
    }
    components.describe(operation, &types.method.parent_file(), types.method.path())
}

/// The places of a template's `*` and `**` segments.
fn wildcards(template: &Template) -> impl Iterator<Item = usize> {
    (0..template.segments.len()).filter(|place| !matches!(template.segments[*place], Segment::Literal(_)))
}

/// `{name=shelves/*/books/*}` becomes `shelves/{name-1}/books/{name-2}`, since clients escape a parameter's slashes.
fn wildcard_name(template: &Template, segment: usize) -> String {
    match template.variables.iter().find(|variable| variable.segments.contains(&segment)) {
        Some(variable) if variable.segments.len() == 1 => variable.field.clone(),
        Some(variable) => {
            let number =
                wildcards(template).filter(|place| (variable.segments.start..=segment).contains(place)).count();
            format!("{}-{number}", variable.field)
        }
        None => format!("segment-{}", segment + 1),
    }
}

fn render<'a>(template: &Template, mut names: impl Iterator<Item = &'a str>) -> String {
    let segments = template.segments.iter().map(|segment| match segment {
        Segment::Literal(text) => format!("/{text}"),
        _ => format!("/{{{}}}", names.next().unwrap_or_default()),
    });
    segments.chain((!template.verb.is_empty()).then(|| format!(":{}", template.verb))).collect()
}

fn path_parameters(
    template: &Template,
    names: &[String],
    input: &MessageDescriptor,
    components: &mut Components,
) -> Vec<Value> {
    let parameter = |(segment, name): (usize, &String)| {
        let mut parameter = json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
        let variable = template.variables.iter().find(|variable| variable.segments == (segment..segment + 1));
        let Some(field) = variable.and_then(|variable| field_path(input, &variable.field).ok()?.pop()) else {
            return parameter;
        };
        parameter["schema"] = components.field(&field);
        components.describe(parameter, &field.parent_file(), field.path())
    };
    wildcards(template).zip(names).map(parameter).collect()
}

fn query_parameters(binding: &Binding, input: &MessageDescriptor, components: &mut Components) -> Vec<Value> {
    if binding.body == BodyRule::Whole {
        return Vec::new();
    }
    let bound = binding.template.variables.iter().filter_map(|variable| field_path(input, &variable.field).ok());
    let taken: Vec<_> = bound.chain(binding.body.field().map(|field| vec![field.clone()])).collect();
    let mut waiting: VecDeque<_> = input.fields().map(|field| vec![field]).collect();
    let (mut parameters, mut nested) = (Vec::new(), 0);
    while let Some(path) = waiting.pop_front() {
        let Some(field) = path.last().filter(|field| !field.is_map() && !taken.contains(&path)) else { continue };
        if is_parameter(field) {
            let name: Vec<_> = path.iter().map(|field| components.name_of(field)).collect();
            let parameter = json!({ "name": name.join("."), "in": "query", "schema": components.field(field) });
            parameters.push(components.describe(parameter, &field.parent_file(), field.path()));
        } else if let Some(message) = field.kind().as_message()
            && !field.is_list()
            && message.package_name() != "google.protobuf"
            && path.iter().all(|earlier| earlier.parent_message() != message)
        {
            for child in message.fields().take(MAX_QUERY_FIELDS - nested) {
                waiting.push_back([path.as_slice(), &[child]].concat());
                nested += 1;
            }
        }
    }
    parameters
}
