//! A method with its HTTP rules.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use prost::Message;
use prost_reflect::{FieldDescriptor, MessageDescriptor, MethodDescriptor};
use prost_types::method_options::IdempotencyLevel;

use super::compatibility::Verdicts;
use super::layout::{Form, Layout};
use super::link::Linked;
use super::revision::Whole;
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
    /// Stands for the method at `path` where its types are not known, so that no others are taken for them.
    pub fn untyped(path: &str) -> Self {
        Self::bare(path, Err("its types are not known".to_owned()))
    }

    pub(super) fn bare(path: &str, types: Result<Types, String>) -> Self {
        let (idempotent, side_effect_free, client_streaming, server_streaming, bindings) = Default::default();
        Self {
            path: path.to_owned(),
            idempotent,
            side_effect_free,
            client_streaming,
            server_streaming,
            types,
            bindings,
        }
    }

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
    pub(super) revision: OnceLock<u64>,
    pub(super) whole: Arc<Whole>,
    pub(super) verdicts: Verdicts,
}

impl Types {
    pub(super) fn new(method: MethodDescriptor, whole: Arc<Whole>) -> Self {
        let (layouts, revision, verdicts) = Default::default();
        Self { input: method.input(), output: method.output(), method, layouts, revision, whole, verdicts }
    }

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
    /// For a PATCH of one message, the request's only `FieldMask` and that message's type.
    pub(crate) update_mask: Option<(FieldDescriptor, MessageDescriptor)>,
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

/// The methods of the service `name`, and their problems. A rule that cannot be followed is left out.
pub(super) fn read_all(name: &str, service: &RawService, linked: &Linked) -> (Vec<Arc<Method>>, Vec<String>) {
    let (mut problems, mut without_json) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    let read = |raw: &RawMethod| {
        let path = format!("/{name}/{}", raw.name);
        let types = (linked.method(name, &raw.name))
            .map(|method| Types::new(method, linked.whole.clone()))
            .inspect_err(|fault| without_json.entry(fault.clone()).or_default().push(raw.name.clone()));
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
    let methods = service.method.iter().map(read).collect();
    let explain =
        |(fault, methods): (_, Vec<_>)| format!("{name} has no JSON for {}, because {fault}", methods.join(", "));
    problems.extend(without_json.into_iter().map(explain));
    (methods, problems)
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
            update_mask: None,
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
        if binding.http_method == Some(http::Method::PATCH) {
            binding.update_mask = binding.body.field().and_then(|body| update_mask(&types.input, body));
        }
        Ok(binding)
    }
}

fn update_mask(input: &MessageDescriptor, body: &FieldDescriptor) -> Option<(FieldDescriptor, MessageDescriptor)> {
    let single = |field: &FieldDescriptor, form| {
        field.kind().as_message().filter(|it| field.supports_presence() && Form::of(it) == form).cloned()
    };
    let mut masks = input.fields().filter(|field| single(field, Form::FieldMask).is_some());
    masks.next().filter(|_| masks.next().is_none()).zip(single(body, Form::Fields))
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
