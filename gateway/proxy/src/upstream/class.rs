//! Keeps calls whose metadata may make a back end close the connection away from everybody else's.

use gateway_transport::metadata;
use http::{HeaderMap, HeaderName, HeaderValue};

/// A server that states no limit may close the connection some way above this.
const LARGE_METADATA: usize = 16 << 10;
/// grpc-java's default limit, the lowest of the stock servers.
const LEAST_LIMIT: usize = 8 << 10;
/// HPACK's Huffman code has no more than this for any byte of a value (RFC 7541, appendix B).
const LONGEST_CODE_BITS: usize = 28;

/// Calls of different classes never share a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ConnectionClass {
    Usual,
    LargeMetadata,
    /// Some servers take it, and others close the connection.
    MalformedMetadata,
}

impl ConnectionClass {
    pub(super) const COUNT: usize = 3;

    pub(super) fn of(headers: &HeaderMap) -> Self {
        let size = metadata::size(headers);
        if headers.iter().any(|(name, value)| is_malformed(name, value)) || swells(headers, size) {
            Self::MalformedMetadata
        } else if size > LARGE_METADATA {
            Self::LargeMetadata
        } else {
            Self::Usual
        }
    }
}

/// grpc-java decodes binary values along with HPACK, so one that is not base64 fails the connection.
fn is_malformed(name: &HeaderName, value: &HeaderValue) -> bool {
    name.as_str().ends_with("-bin") && !value.as_bytes().split(|byte| *byte == b',').all(is_base64)
}

fn is_base64(text: &[u8]) -> bool {
    let digits = text.strip_suffix(b"==").or(text.strip_suffix(b"=")).unwrap_or(text);
    digits.len() % 4 != 1 && digits.iter().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/'))
}

/// Whether metadata of `size` bytes may be within a server's limit, and yet too long once it is encoded. `h2` always
/// uses the Huffman code, which lengthens rare bytes, and grpc-java allows only a quarter more than its limit for that.
fn swells(headers: &HeaderMap, size: usize) -> bool {
    if size * LONGEST_CODE_BITS / 8 <= LEAST_LIMIT {
        return false;
    }
    let bytes = headers.iter().flat_map(|(name, value)| name.as_str().as_bytes().iter().chain(value.as_bytes()));
    let encoded = bytes.map(|byte| most_code_bits(*byte)).sum::<usize>() / 8;
    encoded > LEAST_LIMIT.max(size + size / 4)
}

fn most_code_bits(byte: u8) -> usize {
    match byte {
        b'0'..=b'9' | b'a'..=b'z' | b' ' | b'%' | b'-' | b'.' | b'/' | b':' | b'=' | b'_' => 7,
        b'A'..=b'Z' | b'&' | b'*' | b',' | b';' => 8,
        b'!' | b'"' | b'\'' | b'(' | b')' | b'+' | b'?' | b'|' => 11,
        b'!'..=b'~' => 19,
        _ => LONGEST_CODE_BITS,
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn class(name: &str, value: &str) -> ConnectionClass {
        let name = HeaderName::from_lowercase(name.as_bytes()).unwrap();
        ConnectionClass::of(&HeaderMap::from_iter([(name, HeaderValue::from_bytes(value.as_bytes()).unwrap())]))
    }

    #[test]
    fn only_what_a_stock_server_chokes_on_is_set_apart() {
        for value in ["!", "A", "AA==AA", "AA, AA", "-_-_", "é"] {
            assert_eq!(
                (class("x-bin", value), class("x-text", value)),
                (ConnectionClass::MalformedMetadata, ConnectionClass::Usual),
                "{value}"
            );
        }
        assert_eq!(class("x-text", &"é".repeat(3000)), ConnectionClass::MalformedMetadata);
        assert_eq!(class("x-text", &r#"{"role":"admin","id":7},"#.repeat(600)), ConnectionClass::Usual);
        assert_eq!(class("x-text", &"X".repeat(20_000)), ConnectionClass::LargeMetadata);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn binary_values_are_usual_padded_or_not_and_joined_or_not(bytes in vec(any::<u8>(), 0..4000)) {
            let joined = format!("{},{}", STANDARD.encode(&bytes), STANDARD_NO_PAD.encode(&bytes));
            prop_assert_eq!(class("x-bin", &joined), ConnectionClass::Usual);
        }
    }
}
