//! From a message to JSON.

use std::borrow::Cow;
use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::{DynamicMessage, Kind, MapKey, ReflectMessage, Value};
use serde::Serialize;

use super::fault::Fault;
use super::redacted::HIDDEN;
use super::{MAX_DEPTH, numbers, salvage, well_known, wire};
use crate::schema::Secrets;
use crate::schema::layout::{Form, is_null_value};
use crate::schema::link::is_redacted;

/// prost limits the nesting of a message, but starts again inside each `Any`, and copies what the `Any` holds.
const MAX_NESTED_ANYS: usize = 8;
const MAX_REPLY_DEPTH: usize = 2 * MAX_DEPTH;

/// Appends compact JSON to a text, which is of no use after an error.
pub(super) struct Writer<'t> {
    text: &'t mut Vec<u8>,
    use_proto_names: bool,
    emit_default_values: bool,
    /// If set, it hides the values of fields that have `debug_redact`, and of these.
    pub(super) redacts: Option<&'t [Secrets]>,
    /// While it redacts, the first type of an `Any` that it has had to hide.
    pub(super) unknown_type: Option<String>,
    depth: usize,
    anys: usize,
}

impl<'t> Writer<'t> {
    pub(super) fn new(text: &'t mut Vec<u8>, use_proto_names: bool, emit_default_values: bool) -> Self {
        Self { text, use_proto_names, emit_default_values, redacts: None, unknown_type: None, depth: 0, anys: 0 }
    }

    pub(super) fn message(&mut self, message: &DynamicMessage) -> Result<(), Fault> {
        if self.depth == MAX_REPLY_DEPTH || self.anys > MAX_NESTED_ANYS {
            return Err("it is nested too deeply".into());
        }
        self.depth += 1;
        let descriptor = message.descriptor();
        match Form::of(&descriptor) {
            Form::Fields => {
                self.text.push(b'{');
                self.fields(message)?;
                close(self.text, b'}');
            }
            Form::Any => self.any(message)?,
            form @ (Form::Timestamp | Form::Duration) => {
                let time = part(message, 1)?.as_i64().zip(part(message, 2)?.as_i32());
                let (seconds, nanos) = time.ok_or_else(Fault::unusual_type)?;
                let write =
                    if form == Form::Timestamp { well_known::write_timestamp } else { well_known::write_duration };
                self.json(&write(seconds, nanos)?)?;
            }
            Form::FieldMask => self.field_mask(message)?,
            Form::Wrapper | Form::Collection => {
                let field = descriptor.get_field(1).ok_or_else(Fault::unusual_type)?;
                self.value(&field.kind(), &message.get_field(&field))?;
            }
            Form::Value => match message.fields().next() {
                None => self.json(&())?,
                Some((_, Value::F64(number))) => self.untyped_number(*number)?,
                Some((field, value)) => self.value(&field.kind(), value)?,
            },
        }
        self.depth -= 1;
        Ok(())
    }

    /// Each is followed by a comma.
    fn fields(&mut self, message: &DynamicMessage) -> Result<(), Fault> {
        let (of, redacts) = (message.descriptor(), self.redacts);
        let is_hidden = |number, name: &str, options: &dyn Fn() -> DynamicMessage| {
            let marks = |secrets: &Secrets| secrets.has(of.full_name(), number, name);
            redacts.is_some_and(|others| is_redacted(&options()) || others.iter().any(marks))
        };
        for field in of.fields() {
            if wire::is_set(message, &field) || (self.emit_default_values && !field.supports_presence()) {
                let name = if self.use_proto_names { field.name() } else { field.json_name() };
                let is_hidden = is_hidden(field.number(), field.name(), &|| field.options());
                self.field(name, &field.kind(), &message.get_field(&field), is_hidden)?;
            }
        }
        for (extension, value) in message.extensions() {
            let is_hidden = is_hidden(extension.number(), extension.name(), &|| extension.options());
            self.field(extension.json_name(), &extension.kind(), value, is_hidden)?;
        }
        Ok(())
    }

    fn field(&mut self, name: &str, kind: &Kind, value: &Value, is_hidden: bool) -> Result<(), Fault> {
        if is_hidden {
            return self.member(name, &Kind::String, &Value::String(HIDDEN.to_owned()));
        }
        self.member(name, kind, value)
    }

    fn member(&mut self, name: &str, kind: &Kind, value: &Value) -> Result<(), Fault> {
        self.json(&name)?;
        self.text.push(b':');
        self.value(kind, value).map_err(|fault| fault.in_member(name))?;
        self.text.push(b',');
        Ok(())
    }

    fn any(&mut self, any: &DynamicMessage) -> Result<(), Fault> {
        let (url, bytes) = (part(any, 1)?, part(any, 2)?);
        let (name, bytes) = url.as_str().zip(bytes.as_bytes()).ok_or_else(Fault::unusual_type)?;
        self.text.push(b'{');
        let is_unknown = |name: &&str| any.descriptor().parent_pool().get_message_by_name(name).is_none();
        if let Some(unknown) = self.redacts.and_then(|_| Some(name.rsplit_once('/')?.1)).filter(is_unknown) {
            self.unknown_type.get_or_insert_with(|| unknown.to_owned());
            self.member("@type", &Kind::String, &url)?;
            self.member("value", &Kind::String, &Value::String(HIDDEN.to_owned()))?;
        } else if !name.is_empty() || !bytes.is_empty() {
            let descriptor = well_known::packed_type(&any.descriptor(), name)?;
            let held = salvage::decode(&descriptor, bytes.clone())
                .map_err(|error| format!("it is not a valid {}: {error}", descriptor.full_name()))?;
            self.member("@type", &Kind::String, &url)?;
            self.anys += 1;
            if Form::of(&descriptor) == Form::Fields {
                self.fields(&held)?;
            } else {
                self.member("value", &Kind::Message(descriptor), &Value::Message(held))?;
            }
            self.anys -= 1;
        }
        close(self.text, b'}');
        Ok(())
    }

    fn field_mask(&mut self, mask: &DynamicMessage) -> Result<(), Fault> {
        let mut paths = Vec::new();
        for path in part(mask, 1)?.as_list().ok_or_else(Fault::unusual_type)? {
            paths.push(well_known::write_field_path(path.as_str().ok_or_else(Fault::unusual_type)?)?);
        }
        self.json(&paths.join(","))
    }

    pub(super) fn value(&mut self, kind: &Kind, value: &Value) -> Result<(), Fault> {
        match value {
            Value::Bool(value) => self.json(value),
            Value::I32(number) => self.json(number),
            Value::U32(number) => self.json(number),
            Value::I64(number) => self.json(&format_args!("{number}")),
            Value::U64(number) => self.json(&format_args!("{number}")),
            Value::F32(number) if number.is_finite() => self.json(number),
            Value::F64(number) if number.is_finite() => self.json(number),
            Value::F32(number) => self.json(&numbers::non_finite_name((*number).into())),
            Value::F64(number) => self.json(&numbers::non_finite_name(*number)),
            Value::String(text) => self.json(text),
            Value::Bytes(bytes) => self.json(&BASE64_STANDARD.encode(bytes)),
            Value::EnumNumber(0) if kind.as_enum().is_some_and(is_null_value) => self.json(&()),
            Value::EnumNumber(number) => match kind.as_enum().and_then(|values| values.get_value(*number)) {
                Some(value) => self.json(&value.name()),
                None => self.json(number),
            },
            Value::Message(message) => self.message(message),
            Value::List(items) => self.list(kind, items),
            Value::Map(entries) => self.map(kind, entries),
        }
    }

    fn list(&mut self, kind: &Kind, items: &[Value]) -> Result<(), Fault> {
        self.text.push(b'[');
        for (place, item) in items.iter().enumerate() {
            self.value(kind, item).map_err(|fault| fault.in_item(place))?;
            self.text.push(b',');
        }
        close(self.text, b']');
        Ok(())
    }

    fn map(&mut self, entry: &Kind, entries: &HashMap<MapKey, Value>) -> Result<(), Fault> {
        let kind = entry.as_message().and_then(|entry| entry.get_field(2)).ok_or_else(Fault::unusual_type)?.kind();
        let mut entries: Vec<_> = entries.iter().collect();
        entries.sort_unstable_by_key(|(key, _)| *key);
        self.text.push(b'{');
        for (key, value) in entries {
            let key: Cow<'_, str> = match key {
                MapKey::String(key) => key.into(),
                MapKey::Bool(key) => key.to_string().into(),
                MapKey::I32(key) => key.to_string().into(),
                MapKey::I64(key) => key.to_string().into(),
                MapKey::U32(key) => key.to_string().into(),
                MapKey::U64(key) => key.to_string().into(),
            };
            self.member(&key, &kind, value)?;
        }
        close(self.text, b'}');
        Ok(())
    }

    /// The number of a `Value`. There, `"NaN"` would be a string, and a reader that wants an integer refuses `3.0`.
    fn untyped_number(&mut self, number: f64) -> Result<(), Fault> {
        if !number.is_finite() {
            return Err(format!("a Value holds the number {}", numbers::non_finite_name(number)).into());
        }
        let whole = number as i64;
        let is_whole =
            (whole as f64).to_bits() == number.to_bits() && whole.unsigned_abs() <= 1 << f64::MANTISSA_DIGITS;
        if is_whole { self.json(&whole) } else { self.json(&number) }
    }

    fn json(&mut self, value: &impl Serialize) -> Result<(), Fault> {
        serde_json::to_writer(&mut *self.text, value).map_err(|error| error.to_string().into())
    }
}

/// A field of a well-known type.
fn part(message: &DynamicMessage, number: u32) -> Result<Cow<'_, Value>, Fault> {
    message.get_field_by_number(number).ok_or_else(Fault::unusual_type)
}

/// Every member or item is followed by a comma, and the bracket takes the place of the last.
pub(super) fn close(text: &mut Vec<u8>, bracket: u8) {
    text.pop_if(|last| *last == b',');
    text.push(bracket);
}
