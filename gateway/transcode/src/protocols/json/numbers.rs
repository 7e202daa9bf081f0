//! Numbers as ProtoJSON defines them, read from their text so that nothing has rounded them before.

use std::str::FromStr;

use prost_reflect::{EnumDescriptor, Kind, MessageDescriptor, Value};

use super::fault::excerpt;
use crate::schema::layout::Form;
use crate::schema::link::is_closed;

/// Reads a number of `kind`. Gives `None` for a kind that is not a number.
pub(in crate::protocols) fn parse(kind: &Kind, text: &str) -> Option<Result<Value, String>> {
    let (value, range) = match kind {
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => (integer(text).map(Value::I32), "a whole number of 32 bits"),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => (integer(text).map(Value::I64), "a whole number of 64 bits"),
        Kind::Uint32 | Kind::Fixed32 => (integer(text).map(Value::U32), "a whole number of 32 bits, from 0"),
        Kind::Uint64 | Kind::Fixed64 => (integer(text).map(Value::U64), "a whole number of 64 bits, from 0"),
        Kind::Float => (float(text).map(Value::F32), "a number that fits a float"),
        Kind::Double => (float(text).map(Value::F64), "a number that fits a double"),
        _ => return None,
    };
    Some(value.ok_or_else(|| out_of_range(text, range)))
}

fn out_of_range(text: &str, range: &str) -> String {
    format!("{:?} is malformed or out of range; send {range}", excerpt(text))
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

/// The nearest value of `T`, unless that is infinite or zero and the text is not.
pub(super) fn float<T: FromStr + Into<f64> + Copy>(text: &str) -> Option<T> {
    let nearest: T = text.parse().ok()?;
    let wide: f64 = nearest.into();
    let is_in_range = if wide == 0.0 {
        !text.bytes().take_while(|byte| !byte.eq_ignore_ascii_case(&b'e')).any(|byte| matches!(byte, b'1'..=b'9'))
    } else {
        wide.is_finite() || text == non_finite_name(wide)
    };
    is_in_range.then_some(nearest)
}

pub(super) fn non_finite_name(number: f64) -> &'static str {
    match number {
        f64::INFINITY => "Infinity",
        f64::NEG_INFINITY => "-Infinity",
        _ => "NaN",
    }
}

/// The number of a `Value`, which is a double. A long integer there is likely to be an id, so it is never rounded.
pub(super) fn untyped(text: &str) -> Result<f64, String> {
    let number: f64 = float(text).ok_or_else(|| out_of_range(text, "a number that fits a double"))?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_integer = !text.contains(['e', 'E']) && fraction.bytes().all(|digit| digit == b'0');
    if is_integer && whole.len() > f64::DIGITS as usize && whole != format!("{number:.0}") {
        return Err(format!("{} would be rounded, since a Value holds a double; send it as a string", excerpt(text)));
    }
    Ok(number)
}

/// Reads an enum's value from its number.
pub(in crate::protocols) fn enum_number(values: &EnumDescriptor, text: &str) -> Result<i32, String> {
    let number = integer(text).filter(|number| takes_number(values, *number));
    number.ok_or_else(|| format!("{} has no value {:?}", values.full_name(), excerpt(text)))
}

pub(super) fn takes_number(values: &EnumDescriptor, number: i32) -> bool {
    values.get_value(number).is_some() || !is_closed(values)
}

/// Whether a message is one such as `Int64Value`, which JSON writes as the value of its one field.
pub(in crate::protocols) fn is_wrapper(message: &MessageDescriptor) -> bool {
    Form::of(message) == Form::Wrapper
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
