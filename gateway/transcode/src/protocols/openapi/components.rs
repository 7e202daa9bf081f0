//! The JSON Schema of messages as ProtoJSON writes them, with the comments of their source.

use std::collections::{HashMap, HashSet};

use prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};

use super::names::ShortNames;
use super::operation::{Listed, is_patch};
use crate::protocols::HttpConfig;
use crate::protocols::json::numbers::is_wrapper;
use crate::schema::link::Annotations;
use crate::schema::standard_types;

pub(super) struct Components {
    use_proto_names: bool,
    names: ShortNames,
    /// The messages and fields that may be left out though they are required: in a reply, a PATCH or a path.
    lenient: HashSet<String>,
    /// Back ends may define one name differently. Each definition after the first gets a number.
    definitions: HashMap<String, Vec<Kind>>,
    unwritten: Vec<(String, Kind)>,
    /// The comments of each file, by the path of what they describe. A file is known by the address of its descriptor.
    comments: HashMap<usize, HashMap<Vec<i32>, String>>,
}

fn error_type() -> MessageDescriptor {
    standard_types().get_message_by_name("google.rpc.Status").expect("it is built in")
}

/// The full name of each type that `roots` are or hold, with the length of its package.
fn types_within(roots: impl Iterator<Item = MessageDescriptor>) -> HashMap<String, usize> {
    let (mut waiting, mut found, mut seen): (Vec<_>, _, _) =
        (roots.map(Kind::Message).collect(), HashMap::new(), HashSet::new());
    let address = |message: &MessageDescriptor| std::ptr::from_ref(message.descriptor_proto()).addr();
    while let Some(kind) = waiting.pop() {
        match kind {
            Kind::Enum(values) => _ = found.insert(values.full_name().to_owned(), values.package_name().len()),
            Kind::Message(message) if inline_schema(&message).is_none() && seen.insert(address(&message)) => {
                waiting.extend(message.fields().map(|field| field.kind()));
                if !message.is_map_entry() {
                    found.insert(message.full_name().to_owned(), message.package_name().len());
                }
            }
            _ => {}
        }
    }
    found
}

/// The schema of a well-known type, which gets no name.
fn inline_schema(message: &MessageDescriptor) -> Option<Value> {
    Some(match message.full_name().strip_prefix("google.protobuf.")? {
        _ if is_wrapper(message) => scalar(&message.get_field(1)?.kind()),
        "Timestamp" => json!({ "type": "string", "format": "date-time" }),
        "Duration" => json!({ "type": "string", "pattern": r"^-?[0-9]+(\.[0-9]{1,9})?s$" }),
        "FieldMask" => json!({ "type": "string" }),
        "Struct" | "Empty" => json!({ "type": "object" }),
        "ListValue" => json!({ "type": "array", "items": {} }),
        "Value" => json!({}),
        "Any" => json!({ "type": "object", "properties": { "@type": { "type": "string" } } }),
        _ => return None,
    })
}

fn scalar(kind: &Kind) -> Value {
    match kind {
        Kind::Double => json!({ "type": "number", "format": "double" }),
        Kind::Float => json!({ "type": "number", "format": "float" }),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => json!({ "type": "integer", "format": "int32" }),
        Kind::Uint32 | Kind::Fixed32 => {
            json!({ "type": "integer", "format": "int64", "minimum": 0, "maximum": u32::MAX })
        }
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => {
            json!({ "type": "string", "format": "int64", "pattern": "^-?[0-9]{1,19}$" })
        }
        Kind::Uint64 | Kind::Fixed64 => json!({ "type": "string", "format": "uint64", "pattern": "^[0-9]{1,20}$" }),
        Kind::Bool => json!({ "type": "boolean" }),
        Kind::Bytes => json!({ "type": "string", "format": "byte", "contentEncoding": "base64" }),
        Kind::String | Kind::Enum(_) | Kind::Message(_) => json!({ "type": "string" }),
    }
}

impl Components {
    pub(super) fn new(config: &HttpConfig, listed: &[Listed<'_>]) -> Self {
        let replies = || listed.iter().map(|it| it.types.output.clone()).chain([error_type()]);
        let rules = || listed.iter().flat_map(|it| it.method.bindings.iter().map(move |rule| (it, rule)));
        let patched = rules()
            .filter(|(_, rule)| is_patch(rule))
            .filter_map(|(_, rule)| rule.body.field()?.kind().as_message().cloned());
        let bound = rules().flat_map(|(it, rule)| it.bound(rule).concat()).map(|field| field.full_name().to_owned());
        Self {
            use_proto_names: config.use_proto_names,
            names: ShortNames::new(
                types_within(listed.iter().map(|it| it.types.input.clone()).chain(replies())).into_iter(),
            ),
            lenient: types_within(replies().chain(patched)).into_keys().chain(bound).collect(),
            definitions: HashMap::new(),
            unwritten: Vec::new(),
            comments: HashMap::new(),
        }
    }

    fn is_always_required(&self, field: &FieldDescriptor) -> bool {
        let names = [field.full_name(), field.parent_message().full_name()];
        Annotations::of(field).required && !names.iter().any(|name| self.lenient.contains(*name))
    }

    /// Makes one use of a message's `schema` require those `fields` that its other uses may lack.
    pub(super) fn require_too(&self, schema: &mut Value, fields: &[FieldDescriptor]) {
        let more: Vec<_> = fields.iter().filter(|it| !self.is_always_required(it)).map(|it| self.name_of(it)).collect();
        if !more.is_empty() {
            schema["required"] = more.into();
        }
    }

    /// Adds to `object` the comment of the thing at `path` in `file`, if it has one.
    pub(super) fn describe(&mut self, mut object: Value, file: &FileDescriptor, path: &[i32]) -> Value {
        let file = file.file_descriptor_proto();
        let comments = self.comments.entry(std::ptr::from_ref(file).addr()).or_insert_with(|| {
            let locations = file.source_code_info.iter().flat_map(|source| &source.location);
            let commented = locations.filter_map(|location| {
                let text = location.leading_comments.as_ref().or(location.trailing_comments.as_ref())?;
                let lines: Vec<_> = text.lines().map(|line| line.strip_prefix(' ').unwrap_or(line)).collect();
                Some((location.path.clone(), lines.join("\n").trim().to_owned()))
            });
            commented.collect()
        });
        if let Some(comment) = comments.get(path) {
            object["description"] = comment.as_str().into();
        }
        object
    }

    pub(super) fn name_of<'a>(&self, field: &'a FieldDescriptor) -> &'a str {
        if self.use_proto_names { field.name() } else { field.json_name() }
    }

    pub(super) fn error(&mut self) -> Value {
        self.message(&error_type())
    }

    pub(super) fn message(&mut self, message: &MessageDescriptor) -> Value {
        self.kind(&Kind::Message(message.clone()))
    }

    pub(super) fn field(&mut self, field: &FieldDescriptor) -> Value {
        match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                json!({ "type": "object", "additionalProperties": self.kind(&entry.map_entry_value_field().kind()) })
            }
            kind if field.is_list() => json!({ "type": "array", "items": self.kind(&kind) }),
            kind => self.kind(&kind),
        }
    }

    fn kind(&mut self, kind: &Kind) -> Value {
        match kind {
            Kind::Enum(values) if values.full_name() == "google.protobuf.NullValue" => {
                // Generators make no type for `null` alone. ProtoJSON reads the value's name too.
                json!({ "type": ["string", "null"], "enum": ["NULL_VALUE", null] })
            }
            Kind::Enum(values) => self.reference(values.full_name(), kind),
            Kind::Message(message) => {
                inline_schema(message).unwrap_or_else(|| self.reference(message.full_name(), kind))
            }
            _ => scalar(kind),
        }
    }

    fn reference(&mut self, name: &str, kind: &Kind) -> Value {
        let definitions = self.definitions.entry(name.to_owned()).or_default();
        let known = definitions.iter().position(|definition| match (definition, kind) {
            (Kind::Message(a), Kind::Message(b)) => a == b || a.descriptor_proto() == b.descriptor_proto(),
            (Kind::Enum(a), Kind::Enum(b)) => a == b || a.enum_descriptor_proto() == b.enum_descriptor_proto(),
            _ => false,
        });
        let key = match known.unwrap_or(definitions.len()) {
            0 => self.names.of(name).to_owned(),
            place => format!("{}_{}", self.names.of(name), place + 1),
        };
        if known.is_none() {
            definitions.push(kind.clone());
            self.unwritten.push((key.clone(), kind.clone()));
        }
        json!({ "$ref": format!("#/components/schemas/{key}") })
    }

    /// Every schema that has been referred to, directly or not.
    pub(super) fn finish(mut self) -> Map<String, Value> {
        let mut schemas = Map::new();
        while let Some((key, kind)) = self.unwritten.pop() {
            if let Kind::Enum(values) = &kind {
                let names: Vec<_> = values.values().map(|value| value.name().to_owned()).collect();
                let mut schema = json!({ "type": "string", "enum": names });
                if values.enum_descriptor_proto().options.as_ref().is_some_and(|options| options.deprecated()) {
                    schema["deprecated"] = true.into();
                }
                schemas.insert(key, self.describe(schema, &values.parent_file(), values.path()));
            } else if let Kind::Message(message) = &kind {
                schemas.insert(key, self.object(message));
            }
        }
        schemas
    }

    fn object(&mut self, message: &MessageDescriptor) -> Value {
        let (file, mut object, mut required) =
            (message.parent_file(), json!({ "type": "object", "properties": {} }), Vec::new());
        for field in message.fields() {
            let (mut schema, notes, name) = (self.field(&field), Annotations::of(&field), self.name_of(&field));
            let flags =
                [("readOnly", notes.output_only), ("writeOnly", notes.input_only), ("deprecated", notes.deprecated)];
            flags.into_iter().filter(|(_, is_set)| *is_set).for_each(|(flag, _)| schema[flag] = true.into());
            required.extend(self.is_always_required(&field).then(|| name.to_owned()));
            object["properties"][name] = self.describe(schema, &file, field.path());
        }
        if !required.is_empty() {
            object["required"] = required.into();
        }
        if message.descriptor_proto().options.as_ref().is_some_and(|options| options.deprecated()) {
            object["deprecated"] = true.into();
        }
        self.describe(object, &file, message.path())
    }
}
