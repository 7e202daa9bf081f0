//! Makes an HTTP request's headers fit to be gRPC metadata.
//!
//! HTTP allows names and values that gRPC forbids. A server answers those with INTERNAL or closes its connection, which
//! other calls share. Browsers and CDNs add such headers unasked, so they are dropped, except where the caller clearly
//! meant one for gRPC or for Tidegate, and would be misled.

use base64::Engine;
use http::header::COOKIE;
use http::{HeaderMap, HeaderName, HeaderValue};
use tidegate_rpc::status::BASE64;
use tonic::Status;

use super::refusal;

pub(super) fn make_legal(headers: &mut HeaderMap) -> Result<(), Status> {
    if headers.iter().all(|(name, value)| is_legal(name, value.as_bytes())) {
        return Ok(());
    }
    for (name, value) in &std::mem::take(headers) {
        let bytes = value.as_bytes();
        if name == COOKIE {
            // One bad cookie must not cost a visitor the others.
            let legal = bytes.split(|byte| *byte == b';').map(<[u8]>::trim_ascii).filter(|pair| is_legal(name, pair));
            let joined = legal.collect::<Vec<_>>().join(&b"; "[..]);
            if !joined.trim_ascii().is_empty() {
                append(headers, name, joined.trim_ascii());
            }
            continue;
        }
        // HTTP joins repeated headers with commas, and not every gRPC server splits binary ones again.
        let binary = is_binary(name);
        for part in bytes.split(|byte| binary && *byte == b',').map(<[u8]>::trim_ascii) {
            if is_legal(name, part) {
                append(headers, name, part);
            } else if binary {
                return Err(refusal::malformed(format!("the header {name} is not base64, as its `-bin` says it is")));
            } else if name.as_str().starts_with("tidegate-") || name == "idempotency-key" {
                return Err(refusal::malformed(format!(
                    "the header {name} is not gRPC metadata; send printable ASCII"
                )));
            }
        }
    }
    Ok(())
}

fn append(headers: &mut HeaderMap, name: &HeaderName, value: &[u8]) {
    headers.append(name, HeaderValue::from_bytes(value).expect("it is printable ASCII"));
}

fn is_binary(name: &HeaderName) -> bool {
    name.as_str().ends_with("-bin") && is_legal_name(name)
}

fn is_legal_name(name: &HeaderName) -> bool {
    name.as_str().bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.'))
}

fn is_legal(name: &HeaderName, value: &[u8]) -> bool {
    if is_binary(name) {
        return BASE64.decode(value).is_ok();
    }
    is_legal_name(name) && value.trim_ascii() == value && value.iter().all(|byte| (b' '..=b'~').contains(byte))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_passes_is_legal_and_what_was_legal_stays(
            entries in prop::collection::vec(("cookie|x-[a!]|x-bin", "[AQ=,; \té]{0,6}"), 0..4)
        ) {
            let parsed =
                entries.iter().map(|(name, value)| (name.parse().unwrap(), value.as_bytes().try_into().unwrap()));
            let before: HeaderMap = parsed.collect();
            let mut after = before.clone();
            if make_legal(&mut after).is_ok() {
                prop_assert!(after.iter().all(|(name, value)| is_legal(name, value.as_bytes())));
                for (name, value) in before.iter().filter(|(name, value)| is_legal(name, value.as_bytes())) {
                    prop_assert!(name == COOKIE || after.get_all(name).iter().any(|kept| kept == value));
                }
            }
        }
    }
}
