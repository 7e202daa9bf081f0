//! The keys of one issuer at one time.

use std::collections::HashSet;

use jsonwebtoken::jwk::{Jwk, KeyAlgorithm, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, crypto};
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::key;
use super::parts::Parts;

/// Each may have to be tried on a token that names none.
const MAX_KEYS: usize = 100;
const MAX_REMEMBERED: usize = 16_384;
const MIN_SECRET_BYTES: usize = 32;

pub struct KeySet {
    entries: Vec<Entry>,
    /// Digests of tokens that these keys signed. A signature costs several times as much as the rest of a call.
    genuine: Mutex<HashSet<[u8; 32]>>,
}

struct Entry {
    key: DecodingKey,
    id: Option<String>,
    /// The only one that it may be used with.
    algorithm: Option<KeyAlgorithm>,
}

impl From<DecodingKey> for Entry {
    fn from(key: DecodingKey) -> Self {
        Self { key, id: None, algorithm: None }
    }
}

impl KeySet {
    fn new(entries: Vec<Entry>) -> Result<Self, &'static str> {
        if entries.len() > MAX_KEYS {
            return Err("it has more than 100 keys");
        }
        Ok(Self { entries, genuine: Mutex::default() })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// From a JWK set, or PEM `PUBLIC KEY` and `CERTIFICATE` blocks.
    pub(super) fn public(bytes: &[u8]) -> Result<Self, &'static str> {
        let set = if bytes.trim_ascii_start().starts_with(b"{") {
            Self::jwks(bytes)?
        } else {
            let blocks = SubjectPublicKeyInfoDer::pem_slice_iter(bytes).map_while(Result::ok);
            let certificates = CertificateDer::pem_slice_iter(bytes).map_while(Result::ok).take(MAX_KEYS + 1);
            let certificates: Vec<_> = certificates.filter_map(|der| Certificate::from_der(&der).ok()).collect();
            let keys = blocks.filter_map(|der| key::from_der(&der)).chain(key::from_certificates(&certificates));
            Self::new(keys.map(Entry::from).collect())?
        };
        if set.is_empty() {
            return Err("it has no JWK, public key or certificate of RSA (2048 to 8192 bits), P-256, P-384 or Ed25519");
        }
        Ok(set)
    }

    /// Skips the keys that it cannot use, as RFC 7517 asks. An issuer may withdraw all of its keys.
    pub(super) fn jwks(bytes: &[u8]) -> Result<Self, &'static str> {
        let document: Value = serde_json::from_slice(bytes).map_err(|_| "it is not JSON")?;
        let keys = document["keys"].as_array().ok_or("it is not a JWK set, which has a list of `keys`")?;
        let entry = |jwk: &Value| {
            // The library would refuse a key over the type of a member that does not matter here.
            let mut members = jwk.as_object()?.clone();
            members.retain(|name, value| match name.as_str() {
                "kty" | "crv" | "n" | "e" | "x" | "y" | "use" | "alg" | "kid" => value.is_string(),
                name => name == "key_ops" && value.is_array(),
            });
            let jwk = Jwk::deserialize(Value::Object(members)).ok()?;
            let signs = jwk.common.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
                && jwk.common.key_operations.as_ref().is_none_or(|all| all.contains(&KeyOperations::Verify));
            let key = key::from_jwk(&jwk).filter(|_| signs)?;
            Some(Entry { key, id: jwk.common.key_id, algorithm: jwk.common.key_algorithm })
        };
        Self::new(keys.iter().filter_map(entry).collect())
    }

    pub(super) fn secrets(text: &str) -> Result<Self, &'static str> {
        let lines = text.lines().map(str::trim);
        let secrets: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
        if secrets.is_empty() || secrets.iter().any(|secret| secret.len() < MIN_SECRET_BYTES) {
            return Err("each line must be a secret of at least 32 bytes, or a comment that starts with #");
        }
        if text.contains("-----BEGIN") {
            return Err("it holds a PEM key, not a shared secret; give a public key as key_file");
        }
        Self::new(
            secrets.iter().flat_map(|secret| DecodingKey::from_secret(secret.as_bytes())).map(Entry::from).collect(),
        )
    }

    /// Whether one of the keys signed `token`. The library refuses an algorithm that is for another kind of key, so a
    /// public key is never taken for a secret.
    pub(super) fn verifies(&self, token: &Parts, algorithm: Algorithm) -> bool {
        // The claims are checked at every use, and the signature only once.
        let digest = Sha256::digest(token.whole).into();
        if self.genuine.lock().contains(&digest) {
            return true;
        }
        let is_genuine = self.entries.iter().any(|entry| {
            entry.id.as_ref().zip(token.header.kid.as_ref()).is_none_or(|(ours, theirs)| ours == theirs)
                && entry.algorithm.is_none_or(|only| only == algorithm.into())
                && crypto::verify(token.signature, token.signed.as_bytes(), &entry.key, algorithm).unwrap_or(false)
        });
        if is_genuine {
            let mut genuine = self.genuine.lock();
            if genuine.len() >= MAX_REMEMBERED {
                genuine.clear();
            }
            genuine.insert(digest);
        }
        is_genuine
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_jwk_set_gives_only_public_signing_keys() {
        let ed = |extra: &str, value: Value| json!({ "kty": "OKP", "crv": "Ed25519", "x": "AA", extra: value });
        let keys = json!({ "keys": [
            ed("kid", json!("good")), ed("use", json!("enc")), ed("key_ops", json!(["encrypt"])), 7,
            { "kty": "oct", "k": "c2VjcmV0" }, { "kty": "RSA", "n": "AQAB", "e": "AQAB" }, { "kty": "future" },
        ]});
        let set = KeySet::jwks(keys.to_string().as_bytes()).unwrap();
        assert_eq!(set.entries.iter().map(|entry| entry.id.as_deref()).collect::<Vec<_>>(), [Some("good")]);
    }

    #[test]
    fn a_key_is_not_lost_over_a_member_that_does_not_matter() {
        let keys = json!({ "keys": [{ "kty": "OKP", "crv": "Ed25519", "x": "AA", "kid": 7, "x5c": "a" }] });
        assert_eq!(KeySet::jwks(keys.to_string().as_bytes()).unwrap().entries.len(), 1);
    }

    #[test]
    fn a_short_secret_or_a_public_key_is_no_secret() {
        assert!(KeySet::secrets("short").is_err());
        assert!(KeySet::secrets("-----BEGIN PUBLIC KEY----- and so on, all on one line").is_err());
    }

    #[test]
    fn a_comment_is_no_secret() {
        let secret = "s".repeat(MIN_SECRET_BYTES);
        assert_eq!(KeySet::secrets(&format!("# new\n{secret}\n #{secret}")).unwrap().entries.len(), 1);
        assert!(KeySet::secrets(&format!("#{secret}")).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_point_of_any_length_is_whole_or_refused(x in "[AQ_]{0,70}", y in "[AQ_]{0,70}") {
            let jwk = json!({ "kty": "EC", "crv": "P-256", "x": x, "y": y });
            if let Some(key) = key::from_jwk(&Jwk::deserialize(jwk).unwrap()) {
                let point = key.try_get_as_bytes().unwrap();
                prop_assert_eq!(point.len(), 65);
            }
        }
    }
}
