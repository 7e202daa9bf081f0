//! The JSON Schema of messages as ProtoJSON writes them, with the comments of their source.

use std::collections::HashMap;

use prost_reflect::{FieldDescriptor, FileDescriptor, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};

use crate::protocols::HttpConfig;
use crate::protocols::json::numbers::is_wrapper;
use crate::schema::standard_types;

pub(super) struct Components {
    use_proto_names: bool,
    /// Back ends may define one name differently. Each definition after the first gets a number.
    definitions: HashMap<String, Vec<Kind>>,
    unwritten: Vec<(String, Kind)>,
    /// The comments of each file, by the path of what they describe. A file is known by the address of its descriptor.
    comments: HashMap<usize, HashMap<Vec<i32>, String>>,
}

impl Components {
    pub(super) fn new(config: &HttpConfig) -> Self {
        let use_proto_names = config.use_proto_names;
        Self { use_proto_names, definitions: HashMap::new(), unwritten: Vec::new(), comments: HashMap::new() }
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
        let status = standard_types().get_message_by_name("google.rpc.Status").expect("it is built in");
        self.message(&status)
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
            Kind::Double => json!({ "type": "number", "format": "double" }),
            Kind::Float => json!({ "type": "number", "format": "float" }),
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => json!({ "type": "integer", "format": "int32" }),
            Kind::Uint32 | Kind::Fixed32 => json!({ "type": "integer", "format": "uint32", "minimum": 0 }),
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => json!({ "type": "string", "format": "int64" }),
            Kind::Uint64 | Kind::Fixed64 => json!({ "type": "string", "format": "uint64" }),
            Kind::Bool => json!({ "type": "boolean" }),
            Kind::String => json!({ "type": "string" }),
            Kind::Bytes => json!({ "type": "string", "contentEncoding": "base64" }),
            Kind::Enum(values) if values.full_name() == "google.protobuf.NullValue" => json!({ "type": "null" }),
            Kind::Enum(values) => self.reference(values.full_name(), kind),
            Kind::Message(message) => {
                match (message.full_name().strip_prefix("google.protobuf."), message.get_field(1)) {
                    (_, Some(field)) if is_wrapper(message) => self.kind(&field.kind()),
                    (Some("Timestamp"), _) => json!({ "type": "string", "format": "date-time" }),
                    (Some("Duration"), _) => json!({ "type": "string", "pattern": r"^-?[0-9]+(\.[0-9]{1,9})?s$" }),
                    (Some("FieldMask"), _) => json!({ "type": "string" }),
                    (Some("Struct" | "Empty"), _) => json!({ "type": "object" }),
                    (Some("ListValue"), _) => json!({ "type": "array", "items": {} }),
                    (Some("Value"), _) => json!({}),
                    (Some("Any"), _) => json!({ "type": "object", "properties": { "@type": { "type": "string" } } }),
                    _ => self.reference(message.full_name(), kind),
                }
            }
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
            0 => name.to_owned(),
            place => format!("{name}-{}", place + 1),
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
                let schema = json!({ "type": "string", "enum": names });
                schemas.insert(key, self.describe(schema, &values.parent_file(), values.path()));
            } else if let Kind::Message(message) = &kind {
                let (file, mut properties) = (message.parent_file(), Map::new());
                for field in message.fields() {
                    let schema = self.field(&field);
                    properties.insert(self.name_of(&field).to_owned(), self.describe(schema, &file, field.path()));
                }
                let schema = json!({ "type": "object", "properties": properties });
                schemas.insert(key, self.describe(schema, &file, message.path()));
            }
        }
        schemas
    }
}
