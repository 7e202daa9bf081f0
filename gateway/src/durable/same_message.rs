//! Whether two encodings are of one message. Libraries order fields and map entries as they please.

use bytes::Bytes;
use prost_reflect::{DynamicMessage, MessageDescriptor, ReflectMessage, UnknownField, Value};

const ANY: &str = "google.protobuf.Any";
/// Each `Any` is decoded anew, so the decoder's own limit on depth does not cover them.
const MAX_NESTED_ANYS: u32 = 8;

/// A body that does not parse is the same only as its own bytes.
pub(super) fn same_message(kind: &MessageDescriptor, bodies: [Bytes; 2]) -> bool {
    same_encodings(kind, bodies, MAX_NESTED_ANYS)
}

fn same_encodings(kind: &MessageDescriptor, bodies: [Bytes; 2], anys_left: u32) -> bool {
    bodies[0] == bodies[1]
        || match bodies.map(|body| DynamicMessage::decode(kind.clone(), body)) {
            [Ok(a), Ok(b)] => same_fields(&a, &b, anys_left),
            _ => false,
        }
}

fn same_fields(a: &DynamicMessage, b: &DynamicMessage, anys_left: u32) -> bool {
    let kind = a.descriptor();
    if unknown_fields(a) != unknown_fields(b) {
        return false;
    }
    if anys_left > 0
        && let (Some((packed, a)), Some((other, b))) = (unpack(a), unpack(b))
    {
        return packed == other && same_encodings(&packed, [a, b], anys_left - 1);
    }
    // A field with no presence is compared even at its default, since the library takes -0.0 for that.
    let same_field = |field| match (a.has_field(&field), b.has_field(&field)) {
        (false, false) if field.supports_presence() => true,
        (in_a, in_b) if field.supports_presence() && in_a != in_b => false,
        _ => same_value(&a.get_field(&field), &b.get_field(&field), anys_left),
    };
    let same_extension = |field| match (a.has_extension(&field), b.has_extension(&field)) {
        (true, true) => same_value(&a.get_extension(&field), &b.get_extension(&field), anys_left),
        (in_a, in_b) => in_a == in_b,
    };
    kind.fields().all(same_field) && kind.extensions().all(same_extension)
}

fn same_value(a: &Value, b: &Value, anys_left: u32) -> bool {
    match (a, b) {
        // By bits, so that NaN is itself and -0.0 is not 0.0.
        (Value::F32(a), Value::F32(b)) => a.to_bits() == b.to_bits(),
        (Value::F64(a), Value::F64(b)) => a.to_bits() == b.to_bits(),
        (Value::Message(a), Value::Message(b)) => same_fields(a, b, anys_left),
        (Value::List(a), Value::List(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_value(a, b, anys_left))
        }
        (Value::Map(a), Value::Map(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| same_value(a, b, anys_left)))
        }
        _ => a == b,
    }
}

/// By number. Those with one number keep their order, as the items of a list must.
fn unknown_fields(message: &DynamicMessage) -> Vec<&UnknownField> {
    let mut fields: Vec<_> = message.unknown_fields().collect();
    fields.sort_by_key(|field| field.number());
    fields
}

/// The type and the bytes of what an `Any` holds, if the schema has that type.
fn unpack(any: &DynamicMessage) -> Option<(MessageDescriptor, Bytes)> {
    let kind = any.descriptor();
    let url = any.get_field_by_name("type_url").filter(|_| kind.full_name() == ANY)?;
    let packed = kind.parent_pool().get_message_by_name(url.as_str()?.rsplit('/').next()?)?;
    Some((packed, any.get_field_by_name("value")?.as_bytes()?.clone()))
}

#[cfg(test)]
mod tests {
    use gateway_transcode::schema::standard_types;
    use prost::Message;
    use prost::encoding::bytes::encode as encode_bytes;
    use prost_types::value::Kind;

    use super::*;

    fn same(name: &str, a: &[u8], b: &[u8]) -> bool {
        let kind = standard_types().get_message_by_name(&format!("google.protobuf.{name}")).unwrap();
        same_message(&kind, [a, b].map(Bytes::copy_from_slice))
    }

    /// A `Struct` with its entries in this order.
    fn entries(entries: &[(&str, f64)]) -> Vec<u8> {
        let one = |(key, number): &(&str, f64)| {
            let value = prost_types::Value { kind: Some(Kind::NumberValue(*number)) };
            prost_types::Struct { fields: [(key.to_string(), value)].into() }.encode_to_vec()
        };
        entries.iter().flat_map(one).collect()
    }

    #[test]
    fn the_order_of_map_entries_makes_no_difference_and_their_values_do() {
        let first = entries(&[("a", 0.0), ("b", f64::NAN)]);
        assert!(same("Struct", &first, &entries(&[("b", f64::NAN), ("a", 0.0)])));
        for other in [&[("a", -0.0), ("b", f64::NAN)][..], &[("a", 0.0)], &[("a", 0.0), ("c", f64::NAN)]] {
            assert!(!same("Struct", &first, &entries(other)), "{other:?}");
        }
    }

    #[test]
    fn the_order_of_fields_makes_no_difference_and_that_of_items_does() {
        let (seconds, nanos, zero_nanos, unknown, other_unknown) = ([8, 1], [16, 2], [16, 0], [24, 3], [24, 4]);
        let same_parts = |a: &[[u8; 2]], b: &[[u8; 2]]| same("Duration", &a.concat(), &b.concat());
        assert!(same_parts(&[seconds, nanos, unknown], &[unknown, nanos, seconds]));
        assert!(same_parts(&[seconds], &[zero_nanos, seconds]));
        assert!(!same_parts(&[seconds, unknown], &[seconds]));
        assert!(!same_parts(&[unknown, other_unknown], &[other_unknown, unknown]));
        assert!(!same("FieldMask", b"\n\x01a\n\x01b", b"\n\x01b\n\x01a"));
        assert!(!same("DoubleValue", &[], &[&[9][..], &(-0.0_f64).to_le_bytes()].concat()));
        // `false` in a oneof is not the same as nothing.
        assert!(!same("Value", &[], &[32, 0]));
    }

    #[test]
    fn an_any_is_compared_by_what_it_holds() {
        let any = |name: &str, value: Vec<u8>| {
            prost_types::Any { type_url: format!("type.googleapis.com/{name}"), value }.encode_to_vec()
        };
        let (ab, ba) = (entries(&[("a", 1.0), ("b", 2.0)]), entries(&[("b", 2.0), ("a", 1.0)]));
        assert!(same("Any", &any("google.protobuf.Struct", ab.clone()), &any("google.protobuf.Struct", ba.clone())));
        assert!(!same("Any", &any("not.Known", ab.clone()), &any("not.Known", ba.clone())));
        let deep = |inner: Vec<u8>| {
            (0..1000).fold(any("google.protobuf.Struct", inner), |inner, _| any("google.protobuf.Any", inner))
        };
        assert!(!same("Any", &deep(ab), &deep(ba)));
    }

    #[test]
    fn a_body_that_does_not_parse_is_only_itself() {
        let mut cut = Vec::new();
        encode_bytes(1, &vec![0xff], &mut cut);
        assert!(same("Struct", &cut, &cut) && !same("Struct", &cut, &[]));
    }
}
