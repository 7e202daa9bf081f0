//! Protobuf's wire format, field by field.

use bytes::Buf;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, ReflectMessage, Value};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Raw<'a> {
    Varint(u64),
    Fixed32(u32),
    Fixed64(u64),
    Delimited(&'a [u8]),
}

/// Takes a field's number and value from the front of `bytes`. A group gives `None`, as damage does.
pub(super) fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<(u32, Raw<'a>)> {
    let (number, wire_type) = decode_key(bytes).ok()?;
    Some((number, take_value(wire_type, bytes)?))
}

pub(super) fn take_value<'a>(wire_type: WireType, bytes: &mut &'a [u8]) -> Option<Raw<'a>> {
    match wire_type {
        WireType::Varint => decode_varint(bytes).ok().map(Raw::Varint),
        WireType::ThirtyTwoBit => bytes.try_get_u32_le().ok().map(Raw::Fixed32),
        WireType::SixtyFourBit => bytes.try_get_u64_le().ok().map(Raw::Fixed64),
        WireType::LengthDelimited => {
            let length = usize::try_from(decode_varint(bytes).ok()?).ok()?;
            let (payload, rest) = (*bytes).split_at_checked(length)?;
            *bytes = rest;
            Some(Raw::Delimited(payload))
        }
        WireType::StartGroup | WireType::EndGroup => None,
    }
}

/// Appends a value, after its key if it has a field's `number`. The items of a packed list have none.
pub(super) fn put(number: Option<u32>, value: Raw<'_>, bytes: &mut Vec<u8>) {
    if let Some(number) = number {
        let wire_type = match value {
            Raw::Varint(_) => WireType::Varint,
            Raw::Fixed32(_) => WireType::ThirtyTwoBit,
            Raw::Fixed64(_) => WireType::SixtyFourBit,
            Raw::Delimited(_) => WireType::LengthDelimited,
        };
        encode_key(number, wire_type, bytes);
    }
    match value {
        Raw::Varint(bits) => encode_varint(bits, bytes),
        Raw::Fixed32(bits) => bytes.extend(bits.to_le_bytes()),
        Raw::Fixed64(bits) => bytes.extend(bits.to_le_bytes()),
        Raw::Delimited(payload) => {
            encode_varint(payload.len() as u64, bytes);
            bytes.extend_from_slice(payload);
        }
    }
}

impl Raw<'_> {
    /// An integer or an enum's number, if it is in the range of `kind`.
    pub(super) fn integer(kind: &Kind, number: i128) -> Option<Self> {
        let zigzag = |number: i64| ((number << 1) ^ (number >> 63)) as u64;
        Some(match kind {
            Kind::Int32 | Kind::Enum(_) => Self::Varint(i64::from(i32::try_from(number).ok()?) as u64),
            Kind::Int64 => Self::Varint(i64::try_from(number).ok()? as u64),
            Kind::Uint32 => Self::Varint(u32::try_from(number).ok()?.into()),
            Kind::Uint64 => Self::Varint(number.try_into().ok()?),
            Kind::Sint32 => Self::Varint(zigzag(i32::try_from(number).ok()?.into())),
            Kind::Sint64 => Self::Varint(zigzag(number.try_into().ok()?)),
            Kind::Fixed32 => Self::Fixed32(number.try_into().ok()?),
            Kind::Fixed64 => Self::Fixed64(number.try_into().ok()?),
            Kind::Sfixed32 => Self::Fixed32(i32::try_from(number).ok()? as u32),
            Kind::Sfixed64 => Self::Fixed64(i64::try_from(number).ok()? as u64),
            _ => return None,
        })
    }

    /// Whether a scalar field without presence leaves this out.
    pub(super) fn is_default(self) -> bool {
        matches!(self, Self::Varint(0) | Self::Fixed32(0) | Self::Fixed64(0) | Self::Delimited([]))
    }
}

/// Whether a field is to be sent. prost-reflect keeps a -0.0, but says that it is the default value.
pub(super) fn is_set(message: &DynamicMessage, field: &FieldDescriptor) -> bool {
    let is_negative = || match *message.get_field(field) {
        Value::F32(number) => number.is_sign_negative(),
        Value::F64(number) => number.is_sign_negative(),
        _ => false,
    };
    message.has_field(field)
        || (!field.supports_presence() && matches!(field.kind(), Kind::Float | Kind::Double) && is_negative())
}

/// Encodes a message that was read from JSON. prost-reflect would drop -0.0, and write maps in random order.
pub(in crate::protocols) fn encode(message: &DynamicMessage) -> Vec<u8> {
    let mut bytes = Vec::new();
    for field in message.descriptor().fields().filter(|field| is_set(message, field)) {
        Encoding::of(&field).put(&message.get_field(&field), &mut bytes);
    }
    for (extension, value) in message.extensions() {
        let (number, kind) = (Some(extension.number()), extension.kind());
        Encoding { number, kind, is_group: extension.is_group(), is_packed: extension.is_packed() }
            .put(value, &mut bytes);
    }
    bytes
}

/// How the values of a field or an extension are encoded.
struct Encoding {
    number: Option<u32>,
    kind: Kind,
    is_group: bool,
    is_packed: bool,
}

impl Encoding {
    fn of(field: &FieldDescriptor) -> Self {
        Self {
            number: Some(field.number()),
            kind: field.kind(),
            is_group: field.is_group(),
            is_packed: field.is_packed(),
        }
    }

    fn put(&self, value: &Value, bytes: &mut Vec<u8>) {
        match (value, &self.kind) {
            (Value::Message(message), _) => match self.number {
                Some(number) if self.is_group => {
                    encode_key(number, WireType::StartGroup, bytes);
                    bytes.extend(encode(message));
                    encode_key(number, WireType::EndGroup, bytes);
                }
                number => put(number, Raw::Delimited(&encode(message)), bytes),
            },
            (Value::List(items), kind) if self.is_packed => {
                let mut packed = Vec::new();
                for item in items.iter().filter_map(|item| scalar(kind, item)) {
                    put(None, item, &mut packed);
                }
                put(self.number, Raw::Delimited(&packed), bytes);
            }
            (Value::List(items), _) => items.iter().for_each(|item| self.put(item, bytes)),
            (Value::Map(entries), Kind::Message(entry)) => {
                let (start, fields) = (bytes.len(), [entry.map_entry_key_field(), entry.map_entry_value_field()]);
                for (key, value) in entries {
                    let mut pair = Vec::new();
                    for (field, value) in fields.iter().zip([&key.clone().into(), value]) {
                        if field.supports_presence() || !scalar(&field.kind(), value).is_some_and(Raw::is_default) {
                            Self::of(field).put(value, &mut pair);
                        }
                    }
                    put(self.number, Raw::Delimited(&pair), bytes);
                }
                sort_fields(&mut bytes[start..], |_| true);
            }
            (value, kind) => {
                if let Some(raw) = scalar(kind, value) {
                    put(self.number, raw, bytes);
                }
            }
        }
    }
}

/// Gives `None` for a message, a list or a map.
fn scalar<'v>(kind: &Kind, value: &'v Value) -> Option<Raw<'v>> {
    match value {
        Value::Bool(value) => Some(Raw::Varint((*value).into())),
        Value::I32(number) | Value::EnumNumber(number) => Raw::integer(kind, (*number).into()),
        Value::I64(number) => Raw::integer(kind, (*number).into()),
        Value::U32(number) => Raw::integer(kind, (*number).into()),
        Value::U64(number) => Raw::integer(kind, (*number).into()),
        Value::F32(number) => Some(Raw::Fixed32(number.to_bits())),
        Value::F64(number) => Some(Raw::Fixed64(number.to_bits())),
        Value::String(text) => Some(Raw::Delimited(text.as_bytes())),
        Value::Bytes(bytes) => Some(Raw::Delimited(bytes)),
        Value::Message(_) | Value::List(_) | Value::Map(_) => None,
    }
}

/// Puts fields in the order of their numbers, and the entries of a map in the order of their keys.
///
/// So a message has the same bytes however its JSON was ordered, and a durable call that is sent again is known by them.
pub(in crate::protocols) fn sort_fields(bytes: &mut [u8], is_map: impl Fn(u32) -> bool) {
    let unsorted = bytes.to_vec();
    let (mut fields, mut rest) = (Vec::new(), unsorted.as_slice());
    while let (from, Some((number, value))) = (rest, take_field(&mut rest)) {
        let key = if is_map(number) { map_key(value) } else { None };
        fields.push(((number, key), &from[..from.len() - rest.len()]));
    }
    fields.sort_by_key(|(order, _)| *order);
    let mut end = 0;
    for (_, field) in fields {
        bytes[end..][..field.len()].copy_from_slice(field);
        end += field.len();
    }
}

fn map_key(entry: Raw<'_>) -> Option<Raw<'_>> {
    let Raw::Delimited(mut entry) = entry else { return None };
    take_field(&mut entry).filter(|(number, _)| *number == 1).map(|(_, key)| key)
}
