//! Protobuf's wire format, field by field.

use bytes::Buf;
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint};
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor, ReflectMessage};

use super::any::ANY;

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

/// prost-reflect alone would write the entries of a map in random order.
pub(in crate::edge) fn encode(message: &DynamicMessage) -> Vec<u8> {
    let mut bytes = message.encode_to_vec();
    sort_maps(&message.descriptor(), &mut bytes);
    bytes
}

/// Puts fields in the order of their numbers, and the entries of a map in the order of their keys.
///
/// So a message has the same bytes however its JSON was ordered, and a durable call that is sent again is known by them.
pub(in crate::edge) fn sort_fields(bytes: &mut [u8], is_map: impl Fn(u32) -> bool) {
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

/// Sorting changes no length, so it is done in place at every depth.
fn sort_maps(message: &MessageDescriptor, bytes: &mut [u8]) {
    let (mut packed, mut has_map, mut end) = (None::<MessageDescriptor>, false, 0_usize);
    loop {
        let mut rest = &bytes[end..];
        let Some((number, value)) = take_field(&mut rest) else { break };
        end = bytes.len() - rest.len();
        let (Raw::Delimited(payload), Some(field)) = (value, message.get_field(number)) else { continue };
        has_map |= field.is_map();
        let inner = match field.kind() {
            Kind::Message(inner) => Some(inner),
            Kind::String if message.full_name() == ANY => {
                let name = str::from_utf8(payload).ok().and_then(|url| url.rsplit('/').next());
                packed = name.and_then(|name| message.parent_pool().get_message_by_name(name));
                None
            }
            _ => packed.take(),
        };
        let payload = end - payload.len()..end;
        if let Some(inner) = inner {
            sort_maps(&inner, &mut bytes[payload]);
        }
    }
    if has_map {
        // It ends early at a group, which is left where it is.
        sort_fields(&mut bytes[..end], |number| message.get_field(number).is_some_and(|field| field.is_map()));
    }
}
