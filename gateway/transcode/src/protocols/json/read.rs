//! From parsed JSON to a message.

use std::collections::{HashMap, HashSet};

use gateway_spec::suggest;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value};

use super::fault::{Fault, UnknownType, excerpt};
use super::reference::Reference;
use super::tree::{Json, Member};
use super::{MAX_DEPTH, base64, numbers, well_known, wire};
use crate::schema::layout::{Form, is_null_value};
use crate::schema::{HiddenTypes, field_named};

/// In a job, a call's `body` may be written as the request itself, which then goes into its `json_body`.
const CALL_BODY: &str = "tidegate.tasks.v1.Call.body";

#[derive(Clone, Copy)]
pub(super) struct Reader<'h> {
    /// Skips the names of fields and enum values that the schema lacks.
    pub(super) ignore_unknown: bool,
    /// How many messages are around the next one. The entry of a map is a message too.
    pub(super) depth: usize,
    pub(super) hidden: &'h HiddenTypes,
}

impl Reader<'_> {
    pub(super) const STRICT: Reader<'static> = Reader { ignore_unknown: false, depth: 0, hidden: HiddenTypes::NONE };

    pub(super) fn message(self, descriptor: &MessageDescriptor, json: &Json<'_>) -> Result<DynamicMessage, Fault> {
        let (reader, mut message) = (self.deeper()?, DynamicMessage::new(descriptor.clone()));
        let mut set = |number, value| message.try_set_field_by_number(number, value).map_err(|_| Fault::unusual_type());
        let inner = |number| {
            let field = descriptor.get_field(number).ok_or_else(Fault::unusual_type)?;
            reader.field(&field.kind(), field.is_list(), json)?.ok_or_else(Fault::unusual_type)
        };
        match (Form::of(descriptor), json) {
            (Form::Fields, Json::Object(members)) => return reader.fields(descriptor, members.iter()),
            (Form::Any, Json::Object(members)) if members.is_empty() => {}
            (Form::Any, Json::Object(members)) => {
                let (url, held) = reader.any(descriptor, members)?;
                set(1, Value::String(url.to_owned()))?;
                set(2, Value::Bytes(wire::encode(&held).into()))?;
            }
            (_, Json::Reference(_)) => return Err(json.is_not("a value").into()),
            (Form::Fields | Form::Any, _) => return Err(json.is_not("a map").into()),
            (form @ (Form::Timestamp | Form::Duration), Json::String(text)) => {
                let read = if form == Form::Timestamp { well_known::read_timestamp } else { well_known::read_duration };
                let (seconds, nanos) = read(text)?;
                set(1, Value::I64(seconds))?;
                set(2, Value::I32(nanos))?;
            }
            (Form::FieldMask, Json::String(text)) => {
                set(1, Value::List(well_known::read_field_mask(text)?.into_iter().map(Value::String).collect()))?;
            }
            (Form::Timestamp | Form::Duration | Form::FieldMask, _) => return Err(json.is_not("a string").into()),
            (Form::Wrapper | Form::Collection, _) => set(1, inner(1)?)?,
            (Form::Value, Json::Null) => set(1, inner(1)?)?,
            (Form::Value, Json::Number(text)) => set(2, Value::F64(numbers::untyped(text)?))?,
            (Form::Value, Json::String(_)) => set(3, inner(3)?)?,
            (Form::Value, Json::Bool(_)) => set(4, inner(4)?)?,
            (Form::Value, Json::Object(_)) => set(5, inner(5)?)?,
            (Form::Value, Json::Array(_)) => set(6, inner(6)?)?,
        }
        Ok(message)
    }

    fn deeper(self) -> Result<Self, Fault> {
        if self.depth > MAX_DEPTH {
            return Err(format!("its messages are nested more than {MAX_DEPTH} deep; flatten it").into());
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    fn fields<'j>(
        self,
        descriptor: &MessageDescriptor,
        members: impl Iterator<Item = &'j Member<'j>>,
    ) -> Result<DynamicMessage, Fault> {
        let (mut message, mut seen) = (DynamicMessage::new(descriptor.clone()), HashSet::new());
        for (name, json) in members {
            let is_call_body = |field: FieldDescriptor| field.full_name() == CALL_BODY;
            let as_text;
            let (name, json) = match json {
                Json::Object(_) if name == "body" && field_named(descriptor, name).is_ok_and(is_call_body) => {
                    as_text = Json::String(serde_json::to_string(json).map_err(|error| error.to_string())?.into());
                    ("jsonBody", &as_text)
                }
                Json::String(text)
                    if name == "body"
                        && text.starts_with('{')
                        && field_named(descriptor, name).is_ok_and(is_call_body) =>
                {
                    return Err(
                        Fault::from("write the request as an object, or give its text as jsonBody").in_member(name)
                    );
                }
                _ => (name.as_ref(), json),
            };
            let mut read = |number, kind: Kind, is_list| {
                if !seen.insert(number) {
                    return Err(Fault::from("the field is given twice; send it once").in_member(name));
                }
                if matches!(json, Json::Null) && (is_list || !holds_null(&kind)) {
                    return Ok(None);
                }
                self.field(&kind, is_list, json).map_err(|fault| fault.in_member(name))
            };
            if let Ok(field) = field_named(descriptor, name) {
                let Some(value) = read(field.number(), field.kind(), field.is_list())? else { continue };
                if let Some(oneof) = field.containing_oneof()
                    && let Some(rival) = oneof.fields().find(|other| message.has_field(other))
                {
                    let cause = format!("{} is set too, and {} takes only one", rival.json_name(), oneof.name());
                    return Err(Fault::from(cause).in_member(name));
                }
                message.try_set_field(&field, value).map_err(|_| Fault::unusual_type())?;
            } else if let Some(extension) =
                descriptor.get_extension_by_json_name(name).filter(|it| !self.hidden.contains(it.full_name()))
            {
                if let Some(value) = read(extension.number(), extension.kind(), extension.is_list())? {
                    *message.get_extension_mut(&extension) = value;
                }
            } else if !self.ignore_unknown {
                return Err(unknown_field(name));
            }
        }
        Ok(message)
    }

    /// The type URL of an `Any`, and the message that it holds.
    fn any<'j>(self, any: &MessageDescriptor, members: &'j [Member<'j>]) -> Result<(&'j str, DynamicMessage), Fault> {
        let url = match only(members, "@type")? {
            Json::String(url) => url,
            other => return Err(Fault::from(other.is_not("a string")).in_member("@type")),
        };
        let held = well_known::packed_type(any, url)?;
        if self.hidden.contains(held.full_name()) {
            return Err(UnknownType(held.full_name().to_owned()).into());
        }
        let mut others = members.iter().filter(|(name, _)| name != "@type");
        // Some libraries write an `Empty` as if it had JSON of its own.
        let has_value = Form::of(&held) != Form::Fields
            || (held.full_name() == "google.protobuf.Empty" && members.iter().any(|(name, _)| name == "value"));
        if !has_value {
            return Ok((url, self.fields(&held, others)?));
        }
        if let Some((name, _)) = others.find(|(name, _)| name != "value" && !self.ignore_unknown) {
            return Err(unknown_field(name));
        }
        Ok((url, self.message(&held, only(members, "value")?).map_err(|fault| fault.in_member("value"))?))
    }

    /// All of a field. It is `None` for an enum's name that is skipped, and for a reference to what is not set.
    pub(super) fn field(self, kind: &Kind, is_list: bool, json: &Json<'_>) -> Result<Option<Value>, Fault> {
        match (kind.as_message().filter(|message| message.is_map_entry()), json) {
            (_, Json::Reference(reference)) => self.referred(kind, is_list, reference),
            (_, Json::Array(items)) if is_list => {
                let mut values = Vec::with_capacity(items.len());
                for (place, item) in items.iter().enumerate() {
                    values.extend(self.value(kind, item).map_err(|fault| fault.in_item(place))?);
                }
                Ok(Some(Value::List(values)))
            }
            _ if is_list => Err(json.is_not("a list").into()),
            (Some(entry), Json::Object(members)) => Ok(Some(Value::Map(self.deeper()?.map(entry, members)?))),
            _ => self.value(kind, json),
        }
    }

    fn referred(self, kind: &Kind, is_list: bool, reference: &Reference) -> Result<Option<Value>, Fault> {
        reference.check_type(kind, is_list)?;
        match reference.json.as_deref() {
            None if is_list => Ok(Some(Value::List(Vec::new()))),
            None if kind.as_message().is_some_and(|it| it.is_map_entry()) => Ok(Some(Value::Map(HashMap::new()))),
            None => Ok(Some(Value::default_value(kind))),
            Some("") => Ok(None),
            Some(text) => self.field(kind, is_list, &Json::parse(text.as_bytes()).map_err(|error| error.to_string())?),
        }
    }

    fn map(self, entry: &MessageDescriptor, members: &[Member<'_>]) -> Result<HashMap<MapKey, Value>, Fault> {
        let (key_kind, value_kind) = (entry.map_entry_key_field().kind(), entry.map_entry_value_field().kind());
        let mut entries = HashMap::with_capacity(members.len());
        for (name, json) in members {
            let key = map_key(&key_kind, name).map_err(|fault| fault.in_member(name))?;
            let value = self.value(&value_kind, json).map_err(|fault| fault.in_member(name))?;
            if value.is_some_and(|value| entries.insert(key, value).is_some()) {
                return Err(Fault::from("the key is given twice; send it once").in_member(name));
            }
        }
        Ok(entries)
    }

    /// One value. It is `None` for an enum's name that is skipped.
    fn value(self, kind: &Kind, json: &Json<'_>) -> Result<Option<Value>, Fault> {
        let number = |text| numbers::parse(kind, text).unwrap_or_else(|| Err(json.is_not("another type")));
        Ok(Some(match (kind, json) {
            (_, Json::Reference(reference)) => {
                self.referred(kind, false, reference)?.ok_or_else(|| reference.unset())?
            }
            (Kind::Message(message), _) => Value::Message(self.message(message, json)?),
            (Kind::Bool, Json::Bool(value)) => Value::Bool(*value),
            (Kind::Bool, _) => return Err(json.is_not("true or false").into()),
            (Kind::String, Json::String(text)) => Value::String(text.to_string()),
            (Kind::Bytes, Json::String(text)) => Value::Bytes(base64(text.as_bytes())?.into()),
            (Kind::String | Kind::Bytes, _) => return Err(json.is_not("a string").into()),
            (Kind::Enum(values), Json::Null) if is_null_value(values) => Value::EnumNumber(0),
            (Kind::Enum(values), Json::Number(text)) => Value::EnumNumber(numbers::enum_number(values, text)?),
            (Kind::Enum(values), Json::String(name)) => match values.get_value_by_name(name) {
                Some(value) => Value::EnumNumber(value.number()),
                None if self.ignore_unknown => return Ok(None),
                None => {
                    let known: Vec<_> = values.values().collect();
                    let advice = suggest(&excerpt(name), known.iter().map(|value| value.name()));
                    return Err(format!("unrecognized enum value '{}'; {advice}", excerpt(name)).into());
                }
            },
            (Kind::Enum(_), _) => return Err(json.is_not("the name or number of an enum value").into()),
            (_, Json::Number(text)) => number(text)?,
            (_, Json::String(text)) => number(text)?,
            _ => return Err(json.is_not("a number").into()),
        }))
    }
}

/// Whether `null` is a value of this kind. For any other, it means that the field is not set.
fn holds_null(kind: &Kind) -> bool {
    kind.as_enum().is_some_and(is_null_value) || kind.as_message().is_some_and(|one| Form::of(one) == Form::Value)
}

fn map_key(kind: &Kind, text: &str) -> Result<MapKey, Fault> {
    match numbers::parse(kind, text) {
        Some(number) => number?.into_map_key().ok_or_else(Fault::unusual_type),
        None if *kind == Kind::Bool => text.parse().map(MapKey::Bool).map_err(|_| "a key must be true or false".into()),
        None => Ok(MapKey::String(text.to_owned())),
    }
}

/// The value of the one member that is called `wanted`.
fn only<'j>(members: &'j [Member<'j>], wanted: &str) -> Result<&'j Json<'j>, Fault> {
    let mut found = members.iter().filter(|(name, _)| name == wanted);
    match (found.next(), found.next()) {
        (Some((_, json)), None) => Ok(json),
        (Some(_), Some(_)) => Err(Fault::from("the field is given twice; send it once").in_member(wanted)),
        (None, _) => Err(format!("expected '{wanted}' field").into()),
    }
}

fn unknown_field(name: &str) -> Fault {
    format!("unrecognized field name '{}'", excerpt(name)).into()
}
