//! One quick pass over a JSON text, which refuses what would be too costly to parse.

use tonic::Status;

use super::invalid;
use crate::edge::{HttpConfig, refusal};

/// The nesting that protobuf libraries accept.
pub(in crate::edge) const MAX_DEPTH: usize = 100;
/// A parsed value takes far more memory than its text, so values are limited too: one for this many bytes of the limit.
const BYTES_PER_VALUE: usize = 16;

#[derive(Debug, Default, PartialEq)]
pub(in crate::edge) struct Survey {
    /// Some number or text may be one that prost-reflect would clamp into its field's range, or a text like `inf`.
    pub(super) has_risky_numbers: bool,
}

pub(in crate::edge) fn survey(text: &[u8], config: &HttpConfig) -> Result<Survey, Status> {
    let max_values = config.max_body_size / BYTES_PER_VALUE;
    let (mut survey, mut depth, mut values, mut rest) = (Survey::default(), 0_usize, 0, text);
    while let Some((first, after)) = rest.split_first() {
        rest = match first {
            b'"' => {
                let (string, after) = after.split_at(string_length(after));
                let may_be_number =
                    matches!(string, [b'0'..=b'9' | b'-' | b'+' | b'.' | b'i' | b'I' | b'n' | b'N', ..]);
                survey.has_risky_numbers |= may_be_number && parse(string).is_some_and(|n| !(n as f32).is_finite());
                after.get(1..).unwrap_or_default()
            }
            b'0'..=b'9' => {
                let is_part = |byte: &&u8| matches!(byte, b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-');
                let (number, after) = rest.split_at(rest.iter().take_while(is_part).count());
                let may_be_large = number.len() > 18 || number.iter().any(|byte| byte.eq_ignore_ascii_case(&b'e'));
                survey.has_risky_numbers |= may_be_large && parse(number).is_some_and(|n| n >= i64::MAX as f64);
                after
            }
            b'{' | b'[' | b',' => {
                depth += usize::from(*first != b',');
                values += 1;
                if depth > MAX_DEPTH {
                    return Err(invalid(format!("the JSON is nested more than {MAX_DEPTH} deep; flatten it")));
                }
                if values > max_values {
                    return Err(refusal::over_limit(format_args!("{max_values} JSON values")));
                }
                after
            }
            b'}' | b']' => {
                depth = depth.saturating_sub(1);
                after
            }
            _ => after,
        };
    }
    Ok(survey)
}

/// The length of a string's contents, up to its closing quote or the end of the text.
fn string_length(text: &[u8]) -> usize {
    let mut length = 0;
    while let Some(found) = text.get(length..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        length += found;
        if text[length] == b'"' {
            return length;
        }
        length += 2;
    }
    text.len()
}

fn parse(number: &[u8]) -> Option<f64> {
    str::from_utf8(number).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_brackets_outside_strings_count(key in r#"[\[\]{}"\\,a]{0,8}"#, depth in MAX_DEPTH - 2..MAX_DEPTH + 3) {
            let value = (0..depth).fold(json!(key), |inner, n| if n % 2 == 0 { json!([key, inner]) } else { json!({ &key: inner }) });
            prop_assert_eq!(survey(value.to_string().as_bytes(), &HttpConfig::default()).is_ok(), depth <= MAX_DEPTH);
        }

        #[test]
        fn short_noise_passes_to_the_parser(text in r#"[\[\]{}"\\,e19.é-]{0,40}"#) {
            prop_assert!(survey(text.as_bytes(), &HttpConfig::default()).is_ok());
        }
    }
}
