//! The operations of a method: one at its own path, and one for each HTTP rule.

use std::collections::{HashMap, VecDeque};

use prost_reflect::{Kind, MessageDescriptor};
use serde_json::{Map, Value, json};

use super::components::Components;
use super::names::Taken;
use super::operation::Listed;
use crate::protocols::rest::is_parameter;
use crate::schema::link::Annotations;
use crate::schema::template::{Segment, Template};
use crate::schema::{Binding, BodyRule, field_path};

/// Nested messages can have more query parameters than anyone would read. The shallowest are listed.
const MAX_QUERY_FIELDS: usize = 200;
const HTTP_METHODS: [&str; 8] = ["get", "put", "post", "delete", "options", "head", "patch", "trace"];
/// Clients escape a parameter's slashes, and what `**` matches keeps those escapes.
const STAYS_ESCAPED: &str = "An escaped slash stays escaped here. To send a slash from a generated client, \
                             use the operation that ends in `Rpc`.";

/// OpenAPI forbids two paths that differ only in the names of their parameters, so paths are kept by their shape.
#[derive(Default)]
pub(super) struct Paths {
    by_shape: HashMap<String, Path>,
    ids: Taken,
}

struct Path {
    text: String,
    /// The name of each wildcard, in order.
    names: Vec<String>,
    operations: Map<String, Value>,
}

impl Paths {
    /// The first HTTP rule gets the plainest id, since it is how the method is meant to be called.
    pub(super) fn add(&mut self, listed: &Listed<'_>, tag: &str, components: &mut Components) {
        let (Listed { method, types, .. }, mut has_rule) = (listed, false);
        let id = format!("{tag}_{}", types.method.name());
        for &binding in &listed.bindings {
            let http_method = match &binding.http_method {
                Some(http_method) => http_method.as_str().to_ascii_lowercase(),
                None => if binding.body == BodyRule::None { "get" } else { "post" }.to_owned(),
            };
            if !HTTP_METHODS.contains(&http_method.as_str()) {
                continue;
            }
            let template = &binding.template;
            let path = self.by_shape.entry(render(template, std::iter::repeat(""))).or_insert_with(|| {
                let mut taken = Taken::default();
                let names: Vec<_> = wildcards(template).map(|it| taken.free(wildcard_name(template, it))).collect();
                Path { text: render(template, names.iter().map(String::as_str)), names, operations: Map::new() }
            });
            if !path.operations.contains_key(&http_method) {
                let mut parameters = path_parameters(template, &path.names, &types.input, components);
                parameters.extend(query_parameters(binding, listed, components));
                let operation =
                    listed.operation((self.ids.free(id.clone()), tag), Some(binding), parameters, components);
                path.operations.insert(http_method, operation);
                has_rule = true;
            }
        }
        let id = self.ids.free(if has_rule { format!("{id}Rpc") } else { id });
        let new = || Path { text: method.path.clone(), names: Vec::new(), operations: Map::new() };
        let operations = &mut self.by_shape.entry(method.path.clone()).or_insert_with(new).operations;
        operations.insert("post".to_owned(), listed.operation((id, tag), None, Vec::new(), components));
    }

    pub(super) fn finish(self, prefix: &str) -> Map<String, Value> {
        self.by_shape.into_values().map(|path| (format!("{prefix}{}", path.text), path.operations.into())).collect()
    }
}

/// The places of a template's `*` and `**` segments.
fn wildcards(template: &Template) -> impl Iterator<Item = usize> {
    (0..template.segments.len()).filter(|place| !matches!(template.segments[*place], Segment::Literal(_)))
}

/// `{name=shelves/*/books/*}` becomes `shelves/{shelvesId}/books/{booksId}`, since clients escape a parameter's slashes.
fn wildcard_name(template: &Template, segment: usize) -> String {
    let variable = template.variables.iter().find(|variable| variable.segments.contains(&segment));
    match (variable, template.segments[..segment].last()) {
        // Some tools take a dot in a template for an attribute of the parameter.
        (Some(variable), _) if variable.segments.len() == 1 => variable.field.replace('.', "_"),
        (_, Some(Segment::Literal(before))) if before.bytes().all(|it| it.is_ascii_alphanumeric()) => {
            format!("{before}Id")
        }
        _ => "segment".to_owned(),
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
        if let Some(field) = variable.and_then(|variable| field_path(input, &variable.field).ok()?.pop()) {
            parameter["schema"] = components.field(&field);
            if field.kind() == Kind::String {
                parameter["schema"]["minLength"] = 1.into();
            }
            parameter = components.describe(parameter, &field.parent_file(), field.path());
        }
        if template.segments[segment] == Segment::Rest {
            let own = parameter["description"].as_str().into_iter();
            parameter["description"] = Vec::from_iter(own.chain([STAYS_ESCAPED])).join("\n\n").into();
            parameter["schema"]["pattern"] = "^[^/]+$".into();
        }
        parameter
    };
    wildcards(template).zip(names).map(parameter).collect()
}

fn query_parameters(binding: &Binding, listed: &Listed<'_>, components: &mut Components) -> Vec<Value> {
    if binding.body == BodyRule::Whole {
        return Vec::new();
    }
    let mut taken = listed.bound(binding);
    taken.extend(binding.body.field().map(|field| vec![field.clone()]));
    let mut waiting: VecDeque<_> = listed.types.input.fields().map(|field| vec![field]).collect();
    let (mut parameters, mut nested) = (Vec::new(), 0);
    while let Some(path) = waiting.pop_front() {
        let Some(field) = path.last().filter(|it| !taken.contains(&path) && !Annotations::of(it).output_only) else {
            continue;
        };
        let of_map = field.kind().as_message().filter(|_| field.is_map()).map(|it| it.map_entry_value_field());
        if is_parameter(of_map.as_ref().unwrap_or(field)) {
            let name: Vec<_> = path.iter().map(|field| components.name_of(field)).collect();
            let mut parameter = json!({ "name": name.join("."), "in": "query", "schema": components.field(field) });
            let is_filled_in = binding.update_mask.as_ref().is_some_and(|(mask, _)| mask == field);
            let is_required = !is_filled_in && path.iter().all(|field| Annotations::of(field).required);
            let flags = [
                ("required", is_required),
                ("deprecated", Annotations::of(field).deprecated),
                ("explode", field.is_map()),
            ];
            flags.into_iter().filter(|(_, is_set)| *is_set).for_each(|(flag, _)| parameter[flag] = true.into());
            if field.is_map() {
                parameter["style"] = "deepObject".into();
            }
            parameters.push(components.describe(parameter, &field.parent_file(), field.path()));
        } else if let Some(message) = field.kind().as_message()
            && field.supports_presence()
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
