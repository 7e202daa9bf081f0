//! The well-known types whose JSON is a string. prost-types converts times, once it is sure to change nothing.

use std::ops::RangeInclusive;

use prost_reflect::MessageDescriptor;
use prost_types::{Duration, Timestamp};

use super::fault::{Fault, UnknownType, excerpt};

/// From the year 1 to the year 9999.
const TIMESTAMP_SECONDS: RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
/// Ten thousand years, either way.
const DURATION_SECONDS: RangeInclusive<i64> = -315_576_000_000..=315_576_000_000;
const MAX_NANOS: i32 = 999_999_999;

/// The type that a type URL names, in the schema that `any` is from.
pub(super) fn packed_type(any: &MessageDescriptor, url: &str) -> Result<MessageDescriptor, Fault> {
    let (_, name) = url.rsplit_once('/').ok_or_else(|| format!("the type URL {:?} has no /", excerpt(url)))?;
    any.parent_pool().get_message_by_name(name).ok_or_else(|| UnknownType(name.to_owned()).into())
}

/// Seconds and nanoseconds. A leap second has no `Timestamp`, so it is refused.
pub(super) fn read_timestamp(text: &str) -> Result<(i64, i32), String> {
    let read = || {
        let (whole, rest) = text.split_at_checked("0000-00-00T00:00:00".len())?;
        let zone = after_fraction(rest)?;
        let is_strict = fits(whole, "0000-00-00T00:00:00") && ["Z", "+00:00", "-00:00"].iter().any(|z| fits(zone, z));
        if !is_strict || whole.ends_with("60") {
            return None;
        }
        text.parse::<Timestamp>().ok().filter(|time| TIMESTAMP_SECONDS.contains(&time.seconds))
    };
    read().map(|time| (time.seconds, time.nanos)).ok_or_else(|| {
        let advice = "send one such as \"2030-01-01T00:00:00Z\", in whole nanoseconds and with no leap second";
        format!("{:?} is not a timestamp of the years 1 to 9999; {advice}", excerpt(text))
    })
}

pub(super) fn write_timestamp(seconds: i64, nanos: i32) -> Result<String, String> {
    if !TIMESTAMP_SECONDS.contains(&seconds) || !(0..=MAX_NANOS).contains(&nanos) {
        return Err(format!("a Timestamp of {seconds} seconds and {nanos} nanos is out of range"));
    }
    Ok(Timestamp { seconds, nanos }.to_string())
}

/// Seconds and nanoseconds.
pub(super) fn read_duration(text: &str) -> Result<(i64, i32), String> {
    let is_exact = after_fraction(text.trim_start_matches(|c: char| c == '-' || c.is_ascii_digit())) == Some("s");
    match text.parse::<Duration>() {
        Ok(Duration { seconds, nanos }) if is_exact && DURATION_SECONDS.contains(&seconds) => Ok((seconds, nanos)),
        _ => {
            let advice = "send seconds, as in \"90s\" or \"1.5s\", with at most nine decimals";
            Err(format!("{:?} is not a duration of up to 10,000 years; {advice}", excerpt(text)))
        }
    }
}

pub(super) fn write_duration(seconds: i64, nanos: i32) -> Result<String, String> {
    let signs_differ = seconds.signum() * i64::from(nanos.signum()) < 0;
    if signs_differ || !DURATION_SECONDS.contains(&seconds) || !(-MAX_NANOS..=MAX_NANOS).contains(&nanos) {
        return Err(format!("a Duration of {seconds} seconds and {nanos} nanos is out of range, or has two signs"));
    }
    Ok(Duration { seconds, nanos }.to_string())
}

/// What follows the fraction of a second, if there is none or it is a whole number of nanoseconds.
fn after_fraction(text: &str) -> Option<&str> {
    let Some(fraction) = text.strip_prefix('.') else { return Some(text) };
    let (digits, rest) = fraction.split_at(fraction.bytes().take_while(u8::is_ascii_digit).count());
    (!digits.is_empty() && digits.trim_end_matches('0').len() <= 9).then_some(rest)
}

/// Whether `text` is `pattern` with any digit for each 0.
fn fits(text: &str, pattern: &str) -> bool {
    text.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte }).eq(pattern.bytes())
}

/// The paths of a field mask, in snake case.
pub(super) fn read_field_mask(text: &str) -> Result<Vec<String>, String> {
    if text.contains('_') {
        return Err(format!("the field mask {:?} has an underscore; write its names in lowerCamelCase", excerpt(text)));
    }
    Ok(text.split(',').filter(|path| !path.is_empty()).map(snake_case).collect())
}

/// One path of a field mask, if reading it back would give the same path.
pub(super) fn write_field_path(path: &str) -> Result<String, String> {
    let camel = lower_camel_case(path);
    if camel.is_empty() || camel.contains(['_', ',']) || snake_case(&camel) != path {
        return Err(format!("the field mask's path {:?} has no spelling in lowerCamelCase", excerpt(path)));
    }
    Ok(camel)
}

pub(in crate::protocols) fn snake_case(text: &str) -> String {
    let mut snake = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_ascii_uppercase() {
            snake.push('_');
        }
        snake.push(letter.to_ascii_lowercase());
    }
    snake
}

/// An underscore that no small letter follows stays.
fn lower_camel_case(text: &str) -> String {
    let (mut camel, mut letters) = (String::with_capacity(text.len()), text.chars().peekable());
    while let Some(letter) = letters.next() {
        let initial = letters.next_if(|next| letter == '_' && next.is_ascii_lowercase());
        camel.push(initial.map_or(letter, |initial| initial.to_ascii_uppercase()));
    }
    camel
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_time_is_read_back_whole_or_not_written(seconds in -400_000_000_000..400_000_000_000_i64, nanos: i32) {
            if let Ok(text) = write_timestamp(seconds, nanos) {
                prop_assert_eq!(read_timestamp(&text), Ok((seconds, nanos)));
            }
            if let Ok(text) = write_duration(seconds, nanos) {
                prop_assert_eq!(read_duration(&text), Ok((seconds, nanos)));
            }
        }

        #[test]
        fn a_path_is_read_back_whole_or_not_written(path in "[abB1_.,é]{0,5}") {
            if let Ok(text) = write_field_path(&path) {
                prop_assert_eq!(read_field_mask(&text), Ok(vec![path]));
            }
        }

        #[test]
        fn noise_is_no_time(text in "(2030-01-01T00:00:0)?[09.:+é-]{0,12}") {
            prop_assert!(read_duration(&text).is_err());
            prop_assert!(read_timestamp(&text).is_err() || text.len() >= "2030-01-01T00:00:00+00:00".len());
        }
    }
}
