//! One secret, and the file that holds it while it is replaced.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use http::HeaderValue;
use subtle::ConstantTimeEq;

use crate::watched::{FileError, Watched};

const SCHEME: &str = "Bearer ";

/// A secret. It is never printed by `Debug`.
#[derive(Clone)]
pub struct Token(HeaderValue);

/// Text that cannot be sent as a token.
#[derive(Debug, thiserror::Error)]
#[error("a token is 1 to 4096 visible ASCII characters, with no spaces")]
pub struct TokenError;

impl Token {
    /// The value of an `authorization` header that presents this token.
    pub fn header(&self) -> HeaderValue {
        self.0.clone()
    }

    /// The secret itself.
    pub fn reveal(&self) -> &[u8] {
        &self.0.as_bytes()[SCHEME.len()..]
    }

    /// Compares in constant time.
    pub(super) fn is(&self, secret: &[u8]) -> bool {
        secret.ct_eq(self.reveal()).into()
    }
}

/// The secret in an `authorization` value of the Bearer scheme.
pub fn bearer(authorization: &HeaderValue) -> Option<&[u8]> {
    let (scheme, secret) = authorization.as_bytes().split_at_checked(SCHEME.len())?;
    scheme.eq_ignore_ascii_case(SCHEME.as_bytes()).then(|| secret.trim_ascii())
}

impl FromStr for Token {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let secret = text.trim();
        if !(1..=4096).contains(&secret.len()) || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(TokenError);
        }
        let mut header = HeaderValue::try_from(format!("{SCHEME}{secret}")).map_err(|_| TokenError)?;
        header.set_sensitive(true);
        Ok(Self(header))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// The tokens of one kind. The first is the one presented, and all are accepted, so one can replace another.
#[derive(Clone, Debug)]
pub struct TokenSource(Watched<Vec<Token>>);

impl TokenSource {
    /// The tokens in a file, one a line. `#` starts a comment line. The file is followed as it changes.
    pub fn file(path: &Path) -> Result<Self, FileError> {
        let tokens = Watched::load([path], |files| {
            let file = &files[0];
            let lines = file.text()?.lines().map(str::trim).zip(1..);
            let lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
            let parse =
                |(line, number): (&str, u32)| line.parse().map_err(|e| file.error(format!("line {number}: {e}")));
            let tokens = lines.map(parse).collect::<Result<Vec<_>, _>>()?;
            if tokens.is_empty() { Err(file.error("it holds no token; # starts a comment line")) } else { Ok(tokens) }
        });
        tokens.map(Self)
    }

    /// The token to present.
    pub fn first(&self) -> Token {
        self.0.get()[0].clone()
    }

    /// Makes these tokens expire when their file stays unusable.
    pub(super) fn expiring(self) -> Self {
        Self(self.0.expiring())
    }

    pub(super) fn accepts(&self, secret: &[u8]) -> bool {
        self.0.trusted().is_some_and(|tokens| is_among(secret, &tokens))
    }

    /// Whether `secret` is one of these tokens, even if they have expired.
    pub(super) fn has(&self, secret: &[u8]) -> bool {
        is_among(secret, &self.0.get())
    }
}

/// Takes as long whichever token matches.
fn is_among(secret: &[u8], tokens: &[Token]) -> bool {
    tokens.iter().fold(false, |found, token| found | token.is(secret))
}

impl From<Token> for TokenSource {
    fn from(token: Token) -> Self {
        Self(Watched::fixed(vec![token]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_commented_out_admits_nobody() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), "# of the test cluster\r\n#old\r\nnew\r\n").unwrap();
        let tokens = TokenSource::file(file.path()).unwrap();
        assert_eq!(tokens.first().reveal(), b"new");
        assert!(!tokens.accepts(b"#old") && !tokens.accepts(b"old"));
    }
}
