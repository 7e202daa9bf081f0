//! Makes the library's keys from JWKs, public keys and certificates.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::DecodingKey;
use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk};
use x509_cert::Certificate;
use x509_cert::der::Encode;
use x509_cert::der::oid::db::rfc5912::{ID_EC_PUBLIC_KEY, RSA_ENCRYPTION, SECP_256_R_1, SECP_384_R_1};
use x509_cert::der::oid::db::rfc8410::ID_ED_25519;
use x509_cert::spki::SubjectPublicKeyInfoRef;

/// Starts a curve's point that has both coordinates.
const UNCOMPRESSED: u8 = 4;

/// Never a secret, since a JWK set is public.
///
/// Some issuers pad, or write numbers with a sign byte or without their leading zeros. `DecodingKey::from_jwk` would
/// refuse every token of theirs, so the numbers are read here.
pub(super) fn from_jwk(jwk: &Jwk) -> Option<DecodingKey> {
    match &jwk.algorithm {
        AlgorithmParameters::RSA(key) => {
            let (modulus, exponent) = (number(&key.n)?, number(&key.e)?);
            let is_supported = (2048..=8192).contains(&(modulus.len() * 8));
            is_supported.then(|| DecodingKey::from_rsa_raw_components(&modulus, &exponent))
        }
        AlgorithmParameters::EllipticCurve(key) => {
            let size = match key.curve {
                EllipticCurve::P256 => 32,
                EllipticCurve::P384 => 48,
                _ => return None,
            };
            let point = [vec![UNCOMPRESSED], coordinate(&key.x, size)?, coordinate(&key.y, size)?].concat();
            Some(DecodingKey::from_ec_der(&point))
        }
        AlgorithmParameters::OctetKeyPair(key) if key.curve == EllipticCurve::Ed25519 => {
            Some(DecodingKey::from_ed_der(&bytes(&key.x)?))
        }
        _ => None,
    }
}

/// From a `SubjectPublicKeyInfo` (RFC 5280).
pub(super) fn from_der(der: &[u8]) -> Option<DecodingKey> {
    let info = SubjectPublicKeyInfoRef::try_from(der).ok()?;
    let key = info.subject_public_key.as_bytes()?;
    match info.algorithm.oids().ok()? {
        // By way of a JWK, which has the modulus, so that its size is checked.
        (RSA_ENCRYPTION, _) => from_jwk(&Jwk::from_decoding_key(&DecodingKey::from_rsa_der(key), None).ok()?),
        (ID_EC_PUBLIC_KEY, Some(SECP_256_R_1 | SECP_384_R_1)) => Some(DecodingKey::from_ec_der(key)),
        (ID_ED_25519, _) => Some(DecodingKey::from_ed_der(key)),
        _ => None,
    }
}

/// The keys of those `certificates` that have not issued another of them. A chain's authorities do not sign tokens.
pub(super) fn from_certificates(certificates: &[Certificate]) -> impl Iterator<Item = DecodingKey> {
    let all = || certificates.iter().map(Certificate::tbs_certificate);
    let signers =
        all().filter(move |it| !all().any(|other| other.issuer() == it.subject() && other.subject() != it.subject()));
    signers.filter_map(|it| from_der(&it.subject_public_key_info().to_der().ok()?))
}

fn bytes(text: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()
}

/// With no leading zeros.
fn number(text: &str) -> Option<Vec<u8>> {
    Some(bytes(text)?.into_iter().skip_while(|byte| *byte == 0).collect())
}

/// With as many leading zeros as make `size` bytes.
fn coordinate(text: &str, size: usize) -> Option<Vec<u8>> {
    let number = number(text)?;
    Some([vec![0; size.checked_sub(number.len())?], number].concat())
}
