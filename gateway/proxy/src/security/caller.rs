//! A verified caller, and what it is verified from.

use std::sync::{Arc, LazyLock};

use http::{Extensions, HeaderMap, HeaderValue, Method, Uri};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tidegate_rpc::auth::{Holder, Tokens};
use tidegate_rpc::tls::ClientName;

use crate::origin::Origin;

const MAX_SUBJECT_BYTES: usize = 512;
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b',');

/// `PROVIDER:SUBJECT`, in visible ASCII.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller(HeaderValue);

impl Caller {
    /// `None` if the subject is empty or too long. Escaping keeps different subjects different.
    pub(super) fn new(provider: &str, subject: &str) -> Option<Self> {
        let fits = (1..=MAX_SUBJECT_BYTES).contains(&subject.len());
        let text = fits.then(|| format!("{provider}:{}", utf8_percent_encode(subject, ESCAPED)))?;
        HeaderValue::try_from(text).ok().map(Self)
    }

    pub fn as_str(&self) -> &str {
        self.0.to_str().expect("it was made of visible ASCII")
    }

    /// The holder of one of Tidegate's own tokens.
    pub fn holding(token: &Holder) -> Self {
        Self::new(super::TOKEN, token.name()).expect("a token's name is short and plain")
    }
}

impl From<Caller> for HeaderValue {
    fn from(caller: Caller) -> Self {
        caller.0
    }
}

/// What a caller has shown, and the tokens to hold it against.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub(super) headers: &'a HeaderMap,
    pub(super) certificate: Option<&'a ClientName>,
    pub(super) tokens: Option<&'a Tokens>,
    pub(super) acting_as: Option<&'a ActingAs>,
    pub(super) origin: Option<Origin>,
    /// What it asks for.
    pub(super) method: &'a Method,
    pub(super) uri: &'a Uri,
}

/// In the extensions of a schedule's call, which shows no secret: the token that set the schedule.
#[derive(Clone)]
pub struct ActingAs(pub Arc<Holder>);

impl<'a> Evidence<'a> {
    /// The listener has put any client certificate's name in the request's `extensions`.
    pub fn of(headers: &'a HeaderMap, extensions: &'a Extensions, tokens: Option<&'a Tokens>) -> Self {
        static ROOT: LazyLock<Uri> = LazyLock::new(Uri::default);
        let (certificate, acting_as, origin) = (extensions.get(), extensions.get(), extensions.get().copied());
        Self { headers, certificate, tokens, acting_as, origin, method: &Method::POST, uri: &ROOT }
    }

    pub(crate) fn about(self, method: &'a Method, uri: &'a Uri) -> Self {
        Self { method, uri, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_subject_makes_one_plain_header_value() {
        assert_eq!(Caller::new("users", "Zoë, 5%\r\nx: y").unwrap().as_str(), "users:Zo%C3%AB%2C%205%25%0D%0Ax:%20y");
        assert_eq!(Caller::new("users", ""), None);
        assert_eq!(Caller::new("users", &"a".repeat(MAX_SUBJECT_BYTES + 1)), None);
    }
}
