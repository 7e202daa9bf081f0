//! A method with its HTTP rules.

use std::sync::{Arc, OnceLock};

use prost::Message;
use prost_reflect::{DescriptorPool, FieldDescriptor, MessageDescriptor, MethodDescriptor};
use prost_types::method_options::IdempotencyLevel;

use super::layout::Layout;
use super::template::Template;

pub struct Method {
    /// Such as `/package.Service/Method`.
    pub path: String,
    pub idempotent: bool,
    pub(crate) side_effect_free: bool,
    pub client_streaming: bool,
    pub server_streaming: bool,
    /// What JSON needs, or the reason why it is unavailable.
    pub types: Result<Types, String>,
    pub(crate) bindings: Vec<Binding>,
}

impl Method {
    /// The type of its requests, if that is known.
    pub fn input(&self) -> Option<&MessageDescriptor> {
        self.types.as_ref().ok().map(|types| &types.input)
    }
}

pub struct Types {
    pub method: MethodDescriptor,
    pub input: MessageDescriptor,
    pub output: MessageDescriptor,
    /// The layouts of the input and the output, made at their first use.
    layouts: [OnceLock<Option<Layout>>; 2],
}

impl Types {
    pub(crate) fn input_layout(&self) -> Option<&Layout> {
        self.layouts[0].get_or_init(|| Layout::new(&self.input)).as_ref()
    }

    pub(crate) fn output_layout(&self) -> Option<&Layout> {
        self.layouts[1].get_or_init(|| Layout::new(&self.output)).as_ref()
    }
}

/// One `google.api.http` rule.
pub(crate) struct Binding {
    /// `None` takes every HTTP method.
    pub(crate) http_method: Option<http::Method>,
    pub(crate) template: Template,
    pub body: BodyRule,
    /// The field of the reply that is the response's body, when it is not the whole reply.
    pub(crate) response_body: Option<FieldDescriptor>,
}

/// What a request's body stands for.
#[derive(Clone, PartialEq)]
pub(crate) enum BodyRule {
    None,
    Whole,
    Field(FieldDescriptor),
}

impl BodyRule {
    pub(crate) fn field(&self) -> Option<&FieldDescriptor> {
        if let Self::Field(field) = self { Some(field) } else { None }
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct RawService {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(message, repeated, tag = "2")]
    pub(super) method: Vec<RawMethod>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct RawMethod {
    #[prost(string, tag = "1")]
    pub(super) name: String,
    #[prost(message, optional, tag = "4")]
    options: Option<RawOptions>,
    #[prost(bool, tag = "5")]
    client_streaming: bool,
    #[prost(bool, tag = "6")]
    server_streaming: bool,
}

#[derive(Clone, PartialEq, Message)]
struct RawOptions {
    #[prost(enumeration = "IdempotencyLevel", tag = "34")]
    idempotency_level: i32,
    #[prost(message, optional, tag = "72295728")]
    http: Option<HttpRule>,
}

#[derive(Clone, PartialEq, Message)]
struct HttpRule {
    #[prost(oneof = "Pattern", tags = "2, 3, 4, 5, 6, 8")]
    pattern: Option<Pattern>,
    #[prost(string, tag = "7")]
    body: String,
    #[prost(message, repeated, tag = "11")]
    additional_bindings: Vec<HttpRule>,
    #[prost(string, tag = "12")]
    response_body: String,
}

#[derive(Clone, PartialEq, prost::Oneof)]
enum Pattern {
    #[prost(string, tag = "2")]
    Get(String),
    #[prost(string, tag = "3")]
    Put(String),
    #[prost(string, tag = "4")]
    Post(String),
    #[prost(string, tag = "5")]
    Delete(String),
    #[prost(string, tag = "6")]
    Patch(String),
    #[prost(message, tag = "8")]
    Custom(CustomPattern),
}

#[derive(Clone, PartialEq, Message)]
struct CustomPattern {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    path: String,
}

/// The methods of the service `name`. A rule that cannot be followed is left out and added to `problems`.
pub(super) fn read_all(
    name: &str,
    service: &RawService,
    pool: Result<&DescriptorPool, &str>,
    problems: &mut Vec<String>,
) -> Vec<Arc<Method>> {
    let described = pool.and_then(|pool| pool.get_service_by_name(name).ok_or("its name is malformed"));
    if let Err(reason) = described {
        problems.push(format!("{name} has no JSON, because {reason}"));
    }
    let read = |(index, raw): (usize, &RawMethod)| {
        let path = format!("/{name}/{}", raw.name);
        let types = described.clone().map_err(str::to_owned).and_then(|service| {
            let method = service.methods().nth(index).ok_or("its service is defined twice")?;
            Ok(Types { input: method.input(), output: method.output(), method, layouts: Default::default() })
        });
        let options = raw.options.clone().unwrap_or_default();
        let rules = options.http.iter().flat_map(|rule| std::iter::once(rule).chain(&rule.additional_bindings));
        let bindings = rules
            .filter_map(|rule| {
                let report = |error| problems.push(format!("an HTTP rule of {path} is left out, because {error}"));
                Binding::new(rule.pattern.as_ref()?, rule, types.as_ref().ok()).map_err(report).ok()
            })
            .collect();
        Arc::new(Method {
            path,
            idempotent: options.idempotency_level() != IdempotencyLevel::IdempotencyUnknown,
            side_effect_free: options.idempotency_level() == IdempotencyLevel::NoSideEffects,
            client_streaming: raw.client_streaming,
            server_streaming: raw.server_streaming,
            types,
            bindings,
        })
    };
    service.method.iter().enumerate().map(read).collect()
}

impl Binding {
    /// Without `types` a binding only matches, so that its callers learn why JSON is unavailable.
    fn new(pattern: &Pattern, rule: &HttpRule, types: Option<&Types>) -> Result<Self, String> {
        let (kind, path) = match pattern {
            Pattern::Get(path) => ("GET", path),
            Pattern::Put(path) => ("PUT", path),
            Pattern::Post(path) => ("POST", path),
            Pattern::Delete(path) => ("DELETE", path),
            Pattern::Patch(path) => ("PATCH", path),
            Pattern::Custom(custom) => (custom.kind.as_str(), &custom.path),
        };
        let http_method = (kind != "*").then(|| kind.to_ascii_uppercase().parse()).transpose();
        let mut binding = Self {
            http_method: http_method.map_err(|_| format!("{kind:?} is not an HTTP method"))?,
            template: Template::parse(path).map_err(|error| format!("in {path:?} {error}"))?,
            body: BodyRule::None,
            response_body: None,
        };
        let Some(types) = types else { return Ok(binding) };
        for variable in &binding.template.variables {
            if field_path(&types.input, &variable.field)?.iter().any(|field| field.is_list() || field.is_map()) {
                return Err(format!("the path variable {} is a repeated field", variable.field));
            }
        }
        binding.body = match rule.body.as_str() {
            "" => BodyRule::None,
            "*" => BodyRule::Whole,
            name => BodyRule::Field(field_named(&types.input, name)?),
        };
        if !matches!(rule.response_body.as_str(), "" | "*") {
            binding.response_body = Some(field_named(&types.output, &rule.response_body)?);
        }
        Ok(binding)
    }
}

/// A field by either spelling of its name.
pub(crate) fn field_named(message: &MessageDescriptor, name: &str) -> Result<FieldDescriptor, String> {
    (message.get_field_by_json_name(name).or_else(|| message.get_field_by_name(name)))
        .ok_or_else(|| format!("{} has no field {name:?}", message.full_name()))
}

/// The fields along a path such as `book.author.name`.
pub(crate) fn field_path(root: &MessageDescriptor, path: &str) -> Result<Vec<FieldDescriptor>, String> {
    let mut fields: Vec<FieldDescriptor> = Vec::new();
    for name in path.split('.') {
        let field = match fields.last() {
            None => field_named(root, name),
            Some(parent) => match parent.kind().as_message() {
                Some(message) => field_named(message, name),
                None => Err(format!("{} has no field {name:?}", parent.full_name())),
            },
        };
        fields.push(field?);
    }
    Ok(fields)
}
