//! One quick pass over a JSON text, which refuses what would be too costly to parse.

use tonic::Status;

use super::invalid;
use crate::protocols::{HttpConfig, refusal};

/// The nesting that protobuf libraries accept.
pub(in crate::protocols) const MAX_DEPTH: usize = 100;
/// A parsed value takes far more memory than its text, so values are limited too: one for this many bytes of the limit.
const BYTES_PER_VALUE: usize = 16;

#[derive(Debug, Default, PartialEq)]
pub(in crate::protocols) struct Survey {
    /// The depth of its deepest object or array.
    pub(super) depth: usize,
}

pub(in crate::protocols) fn survey(text: &[u8], config: &HttpConfig) -> Result<Survey, Status> {
    let max_values = config.max_body_size / BYTES_PER_VALUE;
    let (mut survey, mut depth, mut values, mut rest) = (Survey::default(), 0_usize, 0, text);
    while let Some((first, after)) = rest.split_first() {
        rest = match first {
            b'"' => after.get(string_length(after) + 1..).unwrap_or_default(),
            b'{' | b'[' | b',' => {
                depth += usize::from(*first != b',');
                survey.depth = survey.depth.max(depth);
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
pub(super) fn string_length(text: &[u8]) -> usize {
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
