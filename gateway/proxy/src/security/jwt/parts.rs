//! What is needed of a token to check its signature.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// The library's own header refuses a token over the type of any field, even one that nothing here reads.
#[derive(Deserialize)]
pub(super) struct Header {
    pub(super) alg: String,
    pub(super) kid: Option<String>,
    crit: Option<IgnoredAny>,
}

pub(super) struct Parts<'a> {
    pub(super) header: Header,
    pub(super) whole: &'a str,
    pub(super) signed: &'a str,
    pub(super) signature: &'a str,
}

impl<'a> Parts<'a> {
    pub(super) fn of(token: &'a [u8]) -> Option<Self> {
        let whole = str::from_utf8(token).ok()?;
        let (signed, signature) = whole.rsplit_once('.')?;
        let header: Header = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(signed.split_once('.')?.0).ok()?).ok()?;
        // No extension is understood, so none may be critical.
        header.crit.is_none().then_some(Self { header, whole, signed, signature })
    }
}
