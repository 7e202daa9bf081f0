//! One key, and the algorithms that it can check.

use ring::hmac;
use ring::signature::{self as ring_signature, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm};
use yasna::{ASN1Result, BERReader};

use super::decode;
use crate::spec::Algorithm::{
    self, EdDsa, Es256, Es384, Hs256, Hs384, Hs512, Ps256, Ps384, Ps512, Rs256, Rs384, Rs512,
};

const RSA: &[u64] = &[1, 2, 840, 113_549, 1, 1, 1];
const ELLIPTIC_CURVE: &[u64] = &[1, 2, 840, 10_045, 2, 1];
const P256: &[u64] = &[1, 2, 840, 10_045, 3, 1, 7];
const P384: &[u64] = &[1, 3, 132, 0, 34];
const ED25519: &[u64] = &[1, 3, 101, 112];
/// Starts a curve's point that has both coordinates.
const UNCOMPRESSED: u8 = 4;

pub(super) enum Key {
    Rsa(RsaPublicKeyComponents<Vec<u8>>),
    P256(Vec<u8>),
    P384(Vec<u8>),
    Ed25519(Vec<u8>),
    Secret(Vec<u8>),
}

impl Key {
    /// From a JWK's members. Never a secret, since a JWK set is public.
    pub(super) fn from_jwk<'a>(member: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        // Some issuers pad, or write numbers with a sign byte or without their leading zeros.
        let bytes = |name| decode(member(name)?.trim_end_matches('='));
        let point = |size: usize| {
            let [x, y] = [bytes("x")?, bytes("y")?].map(unsigned);
            let zeros = |number: &[u8]| Some(vec![0; size.checked_sub(number.len())?]);
            Some([vec![UNCOMPRESSED], zeros(&x)?, x, zeros(&y)?, y].concat())
        };
        match (member("kty")?, member("crv")) {
            ("RSA", _) => Self::rsa(bytes("n")?, bytes("e")?),
            ("EC", Some("P-256")) => point(32).map(Self::P256),
            ("EC", Some("P-384")) => point(48).map(Self::P384),
            ("OKP", Some("Ed25519")) => bytes("x").map(Self::Ed25519),
            _ => None,
        }
    }

    /// From a `SubjectPublicKeyInfo` (RFC 5280).
    pub(super) fn from_der(der: &[u8]) -> Option<Self> {
        let ((kind, parameters), (bits, _)) = pair(
            der,
            |reader| reader.read_sequence(|r| Ok((r.next().read_oid()?, r.read_optional(|r| r.read_der())?))),
            |reader| reader.read_bitvec_bytes(),
        )?;
        let curve = parameters.and_then(|der| yasna::parse_der(&der, |reader| reader.read_oid()).ok());
        match (kind.components().as_slice(), curve.as_ref().map(|curve| curve.components().as_slice())) {
            (RSA, _) => {
                let ((n, _), (e, _)) = pair(&bits, |r| r.read_bigint_bytes(), |r| r.read_bigint_bytes())?;
                Self::rsa(n, e)
            }
            (ELLIPTIC_CURVE, Some(P256)) => Some(Self::P256(bits)),
            (ELLIPTIC_CURVE, Some(P384)) => Some(Self::P384(bits)),
            (ED25519, _) => Some(Self::Ed25519(bits)),
            _ => None,
        }
    }

    fn rsa(n: Vec<u8>, e: Vec<u8>) -> Option<Self> {
        let (n, e) = (unsigned(n), unsigned(e));
        (2048..=8192).contains(&(n.len() * 8)).then_some(Self::Rsa(RsaPublicKeyComponents { n, e }))
    }

    /// False for an algorithm of another kind of key, so a public key is never taken for a secret.
    pub(super) fn verifies(&self, algorithm: Algorithm, message: &[u8], signature: &[u8]) -> bool {
        let rsa = |key: &RsaPublicKeyComponents<_>, scheme| key.verify(scheme, message, signature);
        let curve = |key: &[u8], scheme: &'static dyn VerificationAlgorithm| {
            UnparsedPublicKey::new(scheme, key).verify(message, signature)
        };
        let shared = |key: &[u8], scheme| hmac::verify(&hmac::Key::new(scheme, key), message, signature);
        let verdict = match (self, algorithm) {
            (Self::Rsa(key), Rs256) => rsa(key, &ring_signature::RSA_PKCS1_2048_8192_SHA256),
            (Self::Rsa(key), Rs384) => rsa(key, &ring_signature::RSA_PKCS1_2048_8192_SHA384),
            (Self::Rsa(key), Rs512) => rsa(key, &ring_signature::RSA_PKCS1_2048_8192_SHA512),
            (Self::Rsa(key), Ps256) => rsa(key, &ring_signature::RSA_PSS_2048_8192_SHA256),
            (Self::Rsa(key), Ps384) => rsa(key, &ring_signature::RSA_PSS_2048_8192_SHA384),
            (Self::Rsa(key), Ps512) => rsa(key, &ring_signature::RSA_PSS_2048_8192_SHA512),
            (Self::P256(key), Es256) => curve(key, &ring_signature::ECDSA_P256_SHA256_FIXED),
            (Self::P384(key), Es384) => curve(key, &ring_signature::ECDSA_P384_SHA384_FIXED),
            (Self::Ed25519(key), EdDsa) => curve(key, &ring_signature::ED25519),
            (Self::Secret(key), Hs256) => shared(key, hmac::HMAC_SHA256),
            (Self::Secret(key), Hs384) => shared(key, hmac::HMAC_SHA384),
            (Self::Secret(key), Hs512) => shared(key, hmac::HMAC_SHA512),
            _ => return false,
        };
        verdict.is_ok()
    }
}

fn unsigned(number: Vec<u8>) -> Vec<u8> {
    number.into_iter().skip_while(|byte| *byte == 0).collect()
}

/// Reads a DER sequence of two.
fn pair<A, B>(
    der: &[u8],
    first: impl FnOnce(BERReader<'_, '_>) -> ASN1Result<A>,
    second: impl FnOnce(BERReader<'_, '_>) -> ASN1Result<B>,
) -> Option<(A, B)> {
    yasna::parse_der(der, |reader| reader.read_sequence(|r| Ok((first(r.next())?, second(r.next())?)))).ok()
}
