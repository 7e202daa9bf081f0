//! Decodes as protobuf's own libraries do: a field whose wire type is not that of the schema is an unknown field.

use bytes::Bytes;
use prost::DecodeError;
use prost::encoding::{DecodeContext, WireType, decode_key, encode_key, skip_field};
use prost_reflect::{Cardinality, DynamicMessage, Kind, MessageDescriptor};

use super::MAX_DEPTH;
use super::wire::{self, Raw};

/// prost-reflect refuses such a field, so it is given the message again without them.
pub(super) fn decode(message: &MessageDescriptor, bytes: Bytes) -> Result<DynamicMessage, DecodeError> {
    DynamicMessage::decode(message.clone(), bytes.clone()).or_else(|error| {
        let kept = without_misfits(message, &mut &*bytes, None, 0).ok_or(error)?;
        DynamicMessage::decode(message.clone(), Bytes::from(kept))
    })
}

/// Reads to the end of `bytes`, or of the group with the number `group`. Damage gives `None`.
fn without_misfits(
    message: &MessageDescriptor,
    bytes: &mut &[u8],
    group: Option<u32>,
    depth: usize,
) -> Option<Vec<u8>> {
    let mut kept = Vec::new();
    while !bytes.is_empty() && depth <= MAX_DEPTH {
        let from = *bytes;
        let (number, wire_type) = decode_key(bytes).ok()?;
        let field = message.get_field(number).map(|it| (it.kind(), it.is_group(), it.cardinality()));
        let field =
            field.or_else(|| message.get_extension(number).map(|it| (it.kind(), it.is_group(), it.cardinality())));
        match (wire_type, field) {
            (WireType::EndGroup, _) => return (group == Some(number)).then_some(kept),
            (WireType::StartGroup, Some((Kind::Message(inner), true, _))) => {
                encode_key(number, WireType::StartGroup, &mut kept);
                kept.extend(without_misfits(&inner, bytes, Some(number), depth + 1)?);
                encode_key(number, WireType::EndGroup, &mut kept);
            }
            (WireType::LengthDelimited, Some((Kind::Message(inner), false, _))) => {
                let Raw::Delimited(mut payload) = wire::take_value(wire_type, bytes)? else { return None };
                let payload = without_misfits(&inner, &mut payload, None, depth + 1)?;
                wire::put(Some(number), Raw::Delimited(&payload), &mut kept);
            }
            (_, field) => {
                skip_field(wire_type, number, bytes, DecodeContext::default()).ok()?;
                if let Some((kind, false, cardinality)) = field
                    && (wire_type == kind.wire_type()
                        || (wire_type == WireType::LengthDelimited && cardinality == Cardinality::Repeated))
                {
                    kept.extend(&from[..from.len() - bytes.len()]);
                }
            }
        }
    }
    (bytes.is_empty() && group.is_none()).then_some(kept)
}
