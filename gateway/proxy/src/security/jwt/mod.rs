//! JSON Web Tokens (RFC 7519) in compact form. jsonwebtoken takes them apart and checks their signatures.
//!
//! A token chooses among the configured keys, and never brings its own: `jwk`, `jku` and `x5u` are not used.

mod claims;
mod jwks;
mod key;
mod key_set;
mod parts;

use std::sync::Arc;
use std::time::SystemTime;

use gateway_spec::JwtConfig;
use jsonwebtoken::dangerous::insecure_decode_claims;
use tidegate_rpc::Reason;
use tidegate_rpc::watched::{FileError, Watched};

pub(super) use self::claims::Claims;
pub use self::jwks::Jwks;
use self::key_set::KeySet;
use self::parts::Parts;
use super::provider::{Unverified, keys_expired};

#[derive(Debug)]
pub struct Jwt {
    config: JwtConfig,
    keys: KeySource,
}

#[derive(Debug)]
pub enum KeySource {
    File(Watched<KeySet>),
    Url(Arc<Jwks>),
}

impl KeySource {
    /// Public keys, as PEM or as a JWK set.
    pub fn public(path: &std::path::Path) -> Result<Self, FileError> {
        Watched::load([path], |files| KeySet::public(files[0].bytes()).map_err(|e| files[0].error(e)))
            .map(Watched::expiring)
            .map(Self::File)
    }

    /// Shared secrets, one a line.
    pub fn secrets(path: &std::path::Path) -> Result<Self, FileError> {
        Watched::load([path], |files| KeySet::secrets(files[0].text()?).map_err(|e| files[0].error(e)))
            .map(Watched::expiring)
            .map(Self::File)
    }
}

impl Jwt {
    pub fn new(config: JwtConfig, keys: KeySource) -> Self {
        Self { config, keys }
    }

    pub(super) fn inherit(&self, old: &Self) {
        if let (KeySource::Url(jwks), KeySource::Url(old)) = (&self.keys, &old.keys) {
            jwks.inherit(old);
        }
    }

    pub(super) fn key_url(&self) -> Option<&Jwks> {
        match &self.keys {
            KeySource::Url(jwks) => Some(jwks),
            KeySource::File(_) => None,
        }
    }

    pub(super) fn config(&self) -> &JwtConfig {
        &self.config
    }

    /// Whom a token names, and what it says. No error repeats any of the token.
    pub(super) async fn verify(&self, token: &[u8]) -> Result<(String, Claims), Unverified> {
        let foreign = |reason: Reason, message| Unverified::Foreign(reason.refusal(message));
        let malformed = || foreign(Reason::JwtMalformed, "the credential is not a signed JWT");
        // Nothing in them is believed until the signature has been checked, below.
        let claims: Claims = insecure_decode_claims(token).map_err(|_| malformed())?;
        let parts = Parts::of(token).ok_or_else(malformed)?;
        // Before the keys, so that another provider's tokens cause no fetch.
        if !claims.is_from(&self.config.issuer) {
            return Err(foreign(
                Reason::JwtIssuerWrong,
                "the JWT's issuer (iss) is not the one that this route trusts",
            ));
        }
        let algorithms = self.config.algorithms();
        let allowed = algorithms.iter().map(|known| known.name()).find(|name| *name == parts.header.alg);
        let algorithm = allowed.and_then(|name| name.parse().ok()).ok_or_else(|| {
            let names = algorithms.iter().map(|known| known.name()).collect::<Vec<_>>().join(", ");
            Unverified::Final(Reason::JwtAlgorithmWrong.refusal(format!("the JWT's algorithm must be one of {names}")))
        })?;
        let is_signed_by = |keys: &KeySet| keys.verifies(&parts, algorithm);
        let genuine = match &self.keys {
            KeySource::File(keys) => is_signed_by(keys.trusted().ok_or_else(keys_expired)?.as_ref()),
            KeySource::Url(jwks) => jwks.any(is_signed_by).await.map_err(Unverified::Final)?,
        };
        if !genuine {
            let message = "the JWT's signature is not from a key of its issuer; get a new token";
            return Err(Unverified::Final(Reason::JwtSignatureWrong.refusal(message)));
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok((claims.subject(&self.config, now).map_err(Unverified::Final)?, claims))
    }
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::hmac;
    use base64::Engine;
    use base64::engine::general_purpose::URL_SAFE_NO_PAD;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECRET: &str = "0123456789abcdef0123456789abcdef";
    const CLAIMS: &str = r#"{"iss":"i","aud":"a","sub":"s","exp":99999999999}"#;

    fn token(header: &str) -> Vec<u8> {
        let signed = [header, CLAIMS].map(|part| URL_SAFE_NO_PAD.encode(part)).join(".");
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), signed.as_bytes());
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(tag)).into()
    }

    fn accepts(token: &[u8]) -> bool {
        let config = toml::from_str("issuer = 'i'\naudiences = ['a']\nsecret_file = 'unread'").unwrap();
        let jwt = Jwt::new(config, KeySource::File(Watched::fixed(KeySet::secrets(SECRET).unwrap())));
        futures_util::FutureExt::now_or_never(jwt.verify(token)).unwrap().is_ok()
    }

    #[test]
    fn unknown_header_fields_pass_unless_critical() {
        assert!(accepts(&token(r#"{"alg":"HS256","ver":1}"#)));
        assert!(accepts(&token(r#"{"alg":"HS256","nonce":1,"x5c":"a","typ":[]}"#)));
        assert!(!accepts(&token(r#"{"alg":"HS256","crit":["ver"],"ver":1}"#)));
        assert!(!accepts(&token(r#"{"alg":"none","alg":"HS256"}"#)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_changed_token_passes(place: prop::sample::Index, removed in 0..3_usize, added in "[A-Za-z0-9._=é-]{0,2}") {
            let genuine = token(r#"{"alg":"HS256"}"#);
            let (mut changed, start) = (genuine.clone(), place.index(genuine.len() + 1));
            changed.splice(start..genuine.len().min(start + removed), added.bytes());
            prop_assert_eq!(accepts(&changed), changed == genuine);
        }
    }
}
