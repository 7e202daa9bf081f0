//! Encodes a message anew for another revision of its type, by the names of its fields, as if its JSON were read again.

use bytes::Bytes;
use prost_reflect::{DynamicMessage, EnumDescriptor, Kind, MessageDescriptor, ReflectMessage, Value};

use super::wire;
use crate::schema::compatibility::{extension_namesake, has_number, may_be_alike, namesake};
use crate::schema::revision::ANY;

/// Each `Any` is decoded anew, so the decoder's own limit on depth does not cover what it holds.
const MAX_DEPTH: u32 = 128;

/// A field that `to` knows by neither name nor number is left out, as its server would pass over it. The error names
/// a field that cannot be given. What an `Any` holds must be of a type that `to` knows, or else of one that `is_opaque`.
pub fn recode(
    encoded: Bytes,
    from: &MessageDescriptor,
    to: &MessageDescriptor,
    is_opaque: &dyn Fn(&str) -> bool,
) -> Result<Bytes, String> {
    Recoder { depth: 0, is_opaque }.encoded(encoded, from, to)
}

#[derive(Clone, Copy)]
struct Recoder<'a> {
    /// In messages, through any `Any`.
    depth: u32,
    is_opaque: &'a dyn Fn(&str) -> bool,
}

impl Recoder<'_> {
    fn encoded(self, encoded: Bytes, from: &MessageDescriptor, to: &MessageDescriptor) -> Result<Bytes, String> {
        let message = DynamicMessage::decode(from.clone(), encoded).map_err(|error| error.to_string())?;
        Ok(wire::encode(&self.message(&message, to)?).into())
    }

    fn message(self, message: &DynamicMessage, to: &MessageDescriptor) -> Result<DynamicMessage, String> {
        let (from, mut made, inner) = (message.descriptor(), DynamicMessage::new(to.clone()), self.deeper()?);
        if !may_be_alike(&from, to) {
            return Err(format!("{} is a {} there", from.full_name(), to.full_name()));
        }
        for field in from.fields() {
            // An enum at its default is not sent, and its name may stand for another number there.
            let is_default_enum = field.kind().as_enum().is_some() && !field.supports_presence() && !field.is_list();
            let (is_set, name) = (wire::is_set(message, &field), field.full_name());
            if !is_set && !is_default_enum {
                continue;
            }
            let given = match namesake(&field, to) {
                Some(other) => (inner.value(name, &message.get_field(&field), &field.kind(), &other.kind()))
                    .and_then(|value| made.try_set_field(&other, value).map_err(|_| other_type(name))),
                None => leave_out(name, field.number(), to),
            };
            if is_set {
                given?;
            }
        }
        for (extension, value) in message.extensions() {
            let name = extension.full_name();
            let Some(other) = extension_namesake(&extension, to) else {
                leave_out(name, extension.number(), to)?;
                continue;
            };
            let value = inner.value(name, value, &extension.kind(), &other.kind())?;
            value.is_valid_for_extension(&other).then_some(()).ok_or_else(|| other_type(name))?;
            made.set_extension(&other, value);
        }
        if from.full_name() == ANY {
            inner.held(&from, &mut made)?;
        }
        Ok(made)
    }

    fn deeper(self) -> Result<Self, String> {
        (self.depth < MAX_DEPTH).then(|| Self { depth: self.depth + 1, ..self }).ok_or("it is nested too deeply".into())
    }

    /// Recodes what `any` holds.
    fn held(self, from: &MessageDescriptor, any: &mut DynamicMessage) -> Result<(), String> {
        let url = any.get_field_by_number(1).and_then(|url| url.as_str().map(str::to_owned)).unwrap_or_default();
        let name = url.rsplit('/').next().unwrap_or_default();
        let types = [from, &any.descriptor()].map(|it| it.parent_pool().get_message_by_name(name));
        match (types, any.get_field_by_number_mut(2)) {
            ([Some(from), Some(to)], Some(Value::Bytes(held))) => *held = self.encoded(held.clone(), &from, &to)?,
            ([Some(_), None], _) if !(self.is_opaque)(name) => return Err(format!("it has not described {name}")),
            _ => {}
        }
        Ok(())
    }

    fn value(self, name: &str, value: &Value, from: &Kind, to: &Kind) -> Result<Value, String> {
        Ok(match (value, from, to) {
            (Value::List(items), ..) => {
                Value::List(items.iter().map(|item| self.value(name, item, from, to)).collect::<Result<_, _>>()?)
            }
            (Value::Map(entries), Kind::Message(from), Kind::Message(to)) if to.is_map_entry() => {
                let [keys, values] = [MessageDescriptor::map_entry_key_field, MessageDescriptor::map_entry_value_field]
                    .map(|part| (part(from).kind(), part(to).kind()));
                let entry = |(key, value): (&prost_reflect::MapKey, _)| {
                    let key = self.value(name, &key.clone().into(), &keys.0, &keys.1)?.into_map_key();
                    Ok((key.ok_or_else(|| other_type(name))?, self.value(name, value, &values.0, &values.1)?))
                };
                Value::Map(entries.iter().map(entry).collect::<Result<_, String>>()?)
            }
            (Value::Message(inner), _, Kind::Message(to)) => Value::Message(self.message(inner, to)?),
            (Value::EnumNumber(number), Kind::Enum(from), Kind::Enum(to)) => {
                Value::EnumNumber(enum_number(*number, from, to)?)
            }
            (Value::F32(number), _, Kind::Double) => Value::F64((*number).into()),
            _ if from == to => value.clone(),
            _ => integer(value, to).ok_or_else(|| other_type(name))?,
        })
    }
}

fn leave_out(name: &str, number: u32, to: &MessageDescriptor) -> Result<(), String> {
    if has_number(to, number) { Err(format!("the number of {name} is another field's there")) } else { Ok(()) }
}

fn other_type(name: &str) -> String {
    format!("{name} has another type there")
}

fn enum_number(number: i32, from: &EnumDescriptor, to: &EnumDescriptor) -> Result<i32, String> {
    // A caller who gave a number with no name meant that number.
    let Some(value) = from.get_value(number) else { return Ok(number) };
    let mut aliases = from.values().filter(|it| it.number() == number);
    match aliases.find_map(|it| to.get_value_by_name(it.name())) {
        Some(namesake) => Ok(namesake.number()),
        None if to.get_value(number).is_none() => Ok(number),
        None => Err(format!("the number of {} is another value's there", value.full_name())),
    }
}

/// An integer in another kind, if it fits. JSON takes one as a string, too.
fn integer(value: &Value, to: &Kind) -> Option<Value> {
    let number: i128 = match *value {
        Value::I32(number) => number.into(),
        Value::I64(number) => number.into(),
        Value::U32(number) => number.into(),
        Value::U64(number) => number.into(),
        Value::String(ref text) => text.parse().ok().filter(|number: &i128| number.to_string() == *text)?,
        _ => return None,
    };
    match to {
        Kind::String => Some(Value::String(number.to_string())),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => number.try_into().ok().map(Value::I32),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => number.try_into().ok().map(Value::I64),
        Kind::Uint32 | Kind::Fixed32 => number.try_into().ok().map(Value::U32),
        Kind::Uint64 | Kind::Fixed64 => number.try_into().ok().map(Value::U64),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{compile, encoded, written};
    use super::*;
    use crate::schema::{Compatibility, Schema};

    fn schema(fields: &str) -> Schema {
        compile("proto3", fields)
    }

    /// The JSON that `to` reads, when `from` has encoded `text`.
    fn recoded(from: &Schema, text: &str, to: &Schema) -> Result<String, String> {
        let [own, other] = [from, to].map(|schema| schema.method("/S/Do").unwrap().input().unwrap());
        written(to, &recode(encoded(from, text)?.into(), own, other, &|_| false)?)
    }

    #[test]
    fn values_follow_their_names_at_any_depth() {
        let old = schema(
            "enum E { CARD = 0; CASH = 1; } message Held { string a = 1; string b = 2; }
             message M { string a = 1; int32 b = 2; E e = 3; repeated M more = 4; map<int32, E> by = 5;
                         google.protobuf.Any any = 6; double zero = 7; }",
        );
        let new = schema(
            "enum E { CASH = 0; CARD = 1; } message Held { string b = 1; string a = 2; }
             message M { double zero = 1; google.protobuf.Any any = 2; map<sint64, E> by = 3; repeated M more = 4;
                         E e = 5; sint64 b = 6; string a = 7; }",
        );
        let text = r#"{"a":"x","b":-5,"more":[{"e":"CASH","a":"y"}],"by":{"-1":"CASH"},"any":{"@type":"t/Held","a":"z"},"zero":-0.0}"#;
        let read = r#"{"zero":-0.0,"any":{"@type":"t/Held","a":"z"},"by":{"-1":"CASH"},"more":[{"a":"y"}],"e":"CARD","b":"-5","a":"x"}"#;
        assert_eq!(recoded(&old, text, &new).unwrap(), read);
    }

    #[test]
    fn each_change_of_a_field_is_followed_passed_over_or_refused() {
        let old = schema("enum E { NONE = 0; ONE = 1; } message M { int64 big = 1; E e = 2; }");
        let (text, conflict) = (r#"{"big":"5000000000","e":"ONE"}"#, |name: &str| Compatibility::Conflict(name.into()));
        for (values, fields, compatibility, outcome) in [
            ("ONE = 1; TWO = 2;", "int64 big = 1; E e = 2; bool more = 3;", Compatibility::Full, Ok(text)),
            ("ONE = 1;", "int64 large = 1 [json_name = 'big']; E e = 2;", Compatibility::Full, Ok(text)),
            ("", "E e = 2;", Compatibility::Partial, Ok(r#"{"e":1}"#)),
            ("ONE = 7;", "int64 big = 1; E e = 2;", conflict("ONE"), Ok(text)),
            ("UNO = 1;", "int64 big = 1; E e = 2;", conflict("ONE"), Err("ONE is another value's")),
            ("ONE = 1;", "int64 large = 1; E e = 2;", conflict("M.big"), Err("M.big is another field's")),
            ("ONE = 1;", "int32 big = 1; E e = 2;", conflict("M.big"), Err("M.big has another type")),
            ("ONE = 1;", "string big = 1; E e = 2;", conflict("M.big"), Ok(text)),
            (
                "ONE = 1;",
                "repeated int64 big = 1; E e = 2;",
                conflict("M.big"),
                Ok(r#"{"big":["5000000000"],"e":"ONE"}"#),
            ),
            ("ONE = 1;", "map<int64, int64> big = 1; E e = 2;", conflict("M.big"), Err("M.big has another type")),
        ] {
            let new = schema(&format!("enum E {{ NONE = 0; {values} }} message M {{ {fields} }}"));
            assert_eq!(old.method("/S/Do").unwrap().read_by(new.method("/S/Do").unwrap()), compatibility, "{fields}");
            match (recoded(&old, text, &new), outcome) {
                (Ok(read), Ok(expected)) => assert_eq!(read, expected),
                (Err(fault), Err(cause)) => assert!(fault.contains(cause), "{fault}"),
                other => panic!("{fields}: {other:?}"),
            }
        }
    }
}
