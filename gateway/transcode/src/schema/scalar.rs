//! A path to one scalar field of a request, by which calls are ordered, grouped and found.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use gateway_spec::suggest;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, Value};

use super::{field_named, field_path};

pub struct ScalarPath {
    parents: Vec<FieldDescriptor>,
    field: FieldDescriptor,
}

impl ScalarPath {
    /// The error says what is wrong with `path`.
    pub fn new(root: &MessageDescriptor, path: &str) -> Result<Self, String> {
        let mut parents = field_path(root, path).map_err(|fault| format!("{fault}; {}", advice(root, path)))?;
        if let Some(many) = parents.iter().find(|field| field.is_list() || field.is_map()) {
            return Err(format!("{} is repeated, and so has no one value", many.full_name()));
        }
        match parents.pop() {
            Some(field) if field.kind().as_message().is_none() => Ok(Self { parents, field }),
            _ => Err(format!("{path:?} of {} is a message; name a field within it", root.full_name())),
        }
    }

    /// Its value as text, or `None` if it is unset or empty. An enum gives its number, which outlasts a renaming.
    pub fn text(&self, message: &DynamicMessage) -> Option<String> {
        self.value(message).map(|value| as_text(&value)).filter(|text| !text.is_empty())
    }

    /// The same, with the field's default where it is unset.
    pub fn text_or_default(&self, message: &DynamicMessage) -> String {
        as_text(&self.value(message).unwrap_or_else(|| self.field.default_value()))
    }

    /// What [`Self::text`] gives for the value that a person has `typed`.
    pub fn normalize(&self, typed: &str) -> Result<String, String> {
        let (text, expected) = match self.field.kind() {
            Kind::String | Kind::Message(_) => return Ok(typed.to_owned()),
            Kind::Bytes => (BASE64_STANDARD.decode(typed).ok().map(|_| typed.to_owned()), "base64"),
            Kind::Bool => (reprinted::<bool>(typed), "true or false"),
            Kind::Float => (reprinted::<f32>(typed), "a number"),
            Kind::Double => (reprinted::<f64>(typed), "a number"),
            Kind::Enum(values) => {
                let named = values.get_value_by_name(typed).map(|value| value.number().to_string());
                (named.or_else(|| reprinted::<i32>(typed)), "the name or number of one of its values")
            }
            _ => (reprinted::<i128>(typed), "a whole number"),
        };
        text.ok_or_else(|| format!("{} cannot be {typed:?}; give {expected}", self.field.full_name()))
    }

    fn value(&self, mut message: &DynamicMessage) -> Option<Value> {
        for parent in &self.parents {
            message = message.fields().find(|(field, _)| field == parent)?.1.as_message()?;
        }
        message.has_field(&self.field).then(|| message.get_field(&self.field).into_owned())
    }
}

/// For the first name in `path` that is no field.
fn advice(root: &MessageDescriptor, path: &str) -> String {
    let mut message = root.clone();
    for name in path.split('.') {
        match field_named(&message, name).map(|field| field.kind()) {
            Ok(Kind::Message(inner)) => message = inner,
            Ok(_) => break,
            Err(_) => {
                let fields: Vec<_> = message.fields().collect();
                return suggest(name, fields.iter().map(FieldDescriptor::name));
            }
        }
    }
    "end the path there".to_owned()
}

fn reprinted<T: std::str::FromStr + ToString>(typed: &str) -> Option<String> {
    typed.parse::<T>().ok().map(|value| value.to_string())
}

fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
        Value::Bool(value) => value.to_string(),
        Value::I32(number) | Value::EnumNumber(number) => number.to_string(),
        Value::I64(number) => number.to_string(),
        Value::U32(number) => number.to_string(),
        Value::U64(number) => number.to_string(),
        Value::F32(number) => number.to_string(),
        Value::F64(number) => number.to_string(),
        Value::Message(_) | Value::List(_) | Value::Map(_) => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use prost_reflect::ReflectMessage;
    use prost_types::{Api, SourceContext};

    use super::*;

    fn path(path: &str) -> Result<ScalarPath, String> {
        ScalarPath::new(&Api::default().descriptor(), path)
    }

    #[test]
    fn a_value_is_the_text_that_a_person_would_type_for_it() {
        let source_context = Some(SourceContext { file_name: "a.proto".into() });
        let api = Api { source_context, syntax: 1, ..Api::default() }.transcode_to_dynamic();
        assert_eq!(path("sourceContext.file_name").unwrap().text(&api).unwrap(), "a.proto");
        let syntax = path("syntax").unwrap();
        assert_eq!(syntax.text(&api), syntax.normalize("SYNTAX_PROTO3").ok());
        assert!(syntax.normalize("PROTO3").unwrap_err().contains("google.protobuf.Api.syntax cannot be"));

        let empty = Api::default().transcode_to_dynamic();
        assert_eq!((syntax.text(&empty), syntax.text_or_default(&empty)), (None, "0".to_owned()));
        assert_eq!(path("source_context.file_name").unwrap().text(&empty), None);
    }

    #[test]
    fn only_one_scalar_will_do() {
        let faults = [
            ("source_context.file_nam", "did you mean `file_name`?"),
            ("methods.name", "is repeated"),
            ("source_context", "is a message"),
        ];
        for (wrong, fault) in faults {
            assert!(path(wrong).err().unwrap().contains(fault), "{wrong}");
        }
    }
}
