//! Numbers as ProtoJSON defines them. prost-reflect alone refuses `"1e2"`, and clamps some that are out of range.

use prost_reflect::{Kind, MessageDescriptor, Value};
use serde_json::Value as Json;

use super::any;
use crate::schema::field_named;

/// Reads a number of `kind`. Gives `None` for a kind that is not a number.
pub(in crate::edge) fn parse(kind: &Kind, text: &str) -> Option<Result<Value, String>> {
    let (value, range) = match kind {
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => (integer(text).map(Value::I32), "a whole number of 32 bits"),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => (integer(text).map(Value::I64), "a whole number of 64 bits"),
        Kind::Uint32 | Kind::Fixed32 => (integer(text).map(Value::U32), "a whole number of 32 bits, from 0"),
        Kind::Uint64 | Kind::Fixed64 => (integer(text).map(Value::U64), "a whole number of 64 bits, from 0"),
        Kind::Float => (float(text, f32::is_finite).map(Value::F32), "a number that fits a float"),
        Kind::Double => (float(text, f64::is_finite).map(Value::F64), "a number that fits a double"),
        _ => return None,
    };
    Some(value.ok_or_else(|| format!("{text:?} is malformed or out of range; send {range}")))
}

/// Takes a fraction or an exponent too, if the value is whole, and never rounds.
fn integer<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    if !whole.ends_with(|last: char| last.is_ascii_digit()) {
        return None;
    }
    let fraction = fraction.trim_end_matches('0');
    let digits: i128 = format!("{whole}{fraction}").parse().ok()?;
    let shift = exponent.parse::<i32>().ok()?.checked_sub(fraction.len().try_into().ok()?)?;
    let scale = 10_i128.checked_pow(shift.unsigned_abs())?;
    let value = if shift >= 0 { digits.checked_mul(scale)? } else { (digits % scale == 0).then(|| digits / scale)? };
    value.try_into().ok()
}

fn float<T: std::str::FromStr + Copy>(text: &str, is_finite: fn(T) -> bool) -> Option<T> {
    text.parse().ok().filter(|value| is_finite(*value) || matches!(text, "NaN" | "Infinity" | "-Infinity"))
}

/// Checks each number in `json`, and rewrites it, and each `Any`, in the one form that prost-reflect reads exactly.
/// Other faults are left for prost-reflect to find.
pub(super) fn check_message(message: &MessageDescriptor, json: &mut Json) -> Result<(), String> {
    check(&Kind::Message(message.clone()), json).map_err(|error| error.trim_start_matches(['.', ':', ' ']).to_owned())
}

/// An error starts with the path to the number.
fn check(kind: &Kind, json: &mut Json) -> Result<(), String> {
    match (kind, &mut *json) {
        (Kind::Message(message), _) if is_wrapper(message) => {
            message.get_field(1).map_or(Ok(()), |field| check(&field.kind(), json))
        }
        (Kind::Message(message), Json::Object(object)) => {
            let is_any = message.full_name() == any::ANY;
            if is_any {
                any::before_reading(object);
            }
            let packed = is_any
                .then(|| message.parent_pool().get_message_by_name(object.get("@type")?.as_str()?.rsplit('/').next()?));
            let message = packed.flatten().unwrap_or_else(|| message.clone());
            if message.full_name() == any::ANY {
                let held = object.get_mut("value");
                return held.map_or(Ok(()), |json| check(kind, json)).map_err(|error| format!(".value{error}"));
            }
            if matches!(message.full_name(), "google.protobuf.Struct" | "google.protobuf.Value") {
                return Ok(());
            }
            object.iter_mut().try_for_each(|(name, json)| {
                let kind = match field_named(&message, name) {
                    Ok(field) => field.kind(),
                    Err(_) => return Ok(()),
                };
                check_field(&kind, json).map_err(|error| format!(".{name}{error}"))
            })
        }
        (_, Json::Number(_) | Json::String(_)) => {
            let text = json.as_str().map_or_else(|| json.to_string(), str::to_owned);
            *json = match parse(kind, &text).transpose().map_err(|error| format!(": {error}"))? {
                Some(Value::I32(number)) => number.into(),
                Some(Value::I64(number)) => number.into(),
                Some(Value::U32(number)) => number.into(),
                Some(Value::U64(number)) => number.into(),
                Some(_) => text.into(),
                None => return Ok(()),
            };
            Ok(())
        }
        _ => Ok(()),
    }
}

fn check_field(kind: &Kind, json: &mut Json) -> Result<(), String> {
    match (kind.as_message().filter(|message| message.is_map_entry()), json) {
        (Some(entry), Json::Object(entries)) => entries.iter_mut().try_for_each(|(key, json)| {
            check(&entry.map_entry_value_field().kind(), json).map_err(|error| format!(".{key}{error}"))
        }),
        (_, Json::Array(items)) => (items.iter_mut().enumerate())
            .try_for_each(|(place, json)| check(kind, json).map_err(|error| format!("[{place}]{error}"))),
        (_, json) => check(kind, json),
    }
}

/// Whether a message is one such as `Int64Value`, which JSON writes as the value of its one field.
pub(in crate::edge) fn is_wrapper(message: &MessageDescriptor) -> bool {
    message.parent_file().name() == "google/protobuf/wrappers.proto"
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_whole_numbers_in_range_are_integers() {
        for text in ["100", "1e2", "1.0E+2", "100.00", "1000e-1"] {
            assert_eq!(integer(text), Some(100_i32), "{text}");
        }
        for text in ["", "-", ".", "1.5", "1e-1", "e2", "1e", " 1", "0x1", "1.-1", "2147483648", "1e99999999999", "NaN"]
        {
            assert_eq!(integer::<i32>(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_digit_is_lost_in_any_notation(number: i64) {
            for text in [number.to_string(), format!("{number}.0"), format!("{number:e}"), format!("{number}0e-1")] {
                prop_assert_eq!(integer(&text), Some(number));
            }
        }

        #[test]
        fn what_is_read_as_an_integer_is_the_same_as_a_float(text in "[-+]?[0-9.e-]{0,6}") {
            if let Some(number) = integer::<i32>(&text) {
                prop_assert_eq!(text.parse(), Ok(f64::from(number)));
            }
        }
    }
}
