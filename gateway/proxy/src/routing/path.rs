//! Accepts only the one spelling of a method's path, so that no other can slip past a route.

use http::Uri;
use tidegate_rpc::{Reason, Refusal};

/// The service and the method of `/package.Service/Method`.
pub fn split_path(uri: &Uri) -> Result<(&str, &str), Refusal> {
    let path = uri.path_and_query().map_or("", |path| path.as_str());
    let parts = path.strip_prefix('/').and_then(|rest| rest.split_once('/'));
    parts.filter(|(service, method)| is_name(service) && is_name(method)).ok_or_else(|| {
        let message = format!("the path {path:?} is malformed; call /package.Service/Method, with no escapes or query");
        Reason::PathMalformed.refusal(message)
    })
}

fn is_name(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_' | b'-' | b'$' | b':');
    !text.is_empty() && !text.starts_with('.') && text.bytes().all(plain)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tonic::Code;

    use super::*;

    #[test]
    fn other_spellings_are_refused() {
        assert_eq!(split_path(&Uri::from_static("http://host/a.v1.S_1/M")).unwrap(), ("a.v1.S_1", "M"));
        for path in ["/", "/S", "/S/", "//S/M", "/S//M", "/S/M/", "/S/M?", "/S/%4d", "/./M", "/../M", "/.S/M", "/S/M;x"]
        {
            assert_eq!(split_path(&path.parse().unwrap()).unwrap_err().code(), Code::Unimplemented, "{path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_is_accepted_is_all_of_the_path(path in "/[a./%?;]{0,3}/?[b./%?;]{0,3}") {
            if let Ok(uri) = path.parse() && let Ok((service, method)) = split_path(&uri) {
                prop_assert_eq!(format!("/{service}/{method}"), path);
                prop_assert!(!method.contains(['/', '%', '?', ';']) && !service.contains(['%', '?', ';']));
            }
        }
    }
}
