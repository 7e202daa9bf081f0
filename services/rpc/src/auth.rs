//! Bearer tokens for Tidegate's own APIs.

use std::fmt;
use std::str::FromStr;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use subtle::ConstantTimeEq;
use tonic::{Code, Status};

use crate::status;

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

    fn is_in(&self, authorization: &HeaderValue) -> bool {
        authorization.as_bytes().split_at_checked(SCHEME.len()).is_some_and(|(scheme, secret)| {
            scheme.eq_ignore_ascii_case(SCHEME.as_bytes()) && bool::from(secret.trim_ascii().ct_eq(self.reveal()))
        })
    }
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

/// Who may make a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Anyone.
    Open,
    /// A holder of either token.
    User,
    /// Another role.
    Cluster,
}

/// The tokens that a process accepts.
#[derive(Clone, Debug)]
pub struct Tokens {
    user: Token,
    cluster: Token,
}

impl Tokens {
    /// Without a `cluster` token, the `user` token also serves between roles.
    pub fn new(user: Token, cluster: Option<Token>) -> Self {
        Self { cluster: cluster.unwrap_or_else(|| user.clone()), user }
    }

    /// The token that a role presents to another.
    pub fn cluster(&self) -> &Token {
        &self.cluster
    }

    /// Whether an `authorization` value holds one of these tokens.
    pub fn holds(&self, authorization: &HeaderValue) -> bool {
        self.user.is_in(authorization) | self.cluster.is_in(authorization)
    }

    /// Refuses a call whose headers do not grant `access`.
    pub fn check(&self, headers: &HeaderMap, access: Access) -> Result<(), Status> {
        let refuse = |code, reason, message| Err(status::error(code, reason, message));
        match (access, headers.get(AUTHORIZATION)) {
            (Access::Open, _) => Ok(()),
            (_, None) => refuse(
                Code::Unauthenticated,
                "TOKEN_MISSING",
                "this call needs the metadata `authorization: Bearer TOKEN`; `tidegate token` prints the token",
            ),
            (_, Some(value)) if !self.holds(value) => refuse(
                Code::Unauthenticated,
                "TOKEN_WRONG",
                "the token is not this cluster's; `tidegate token` prints the right one on the server's machine",
            ),
            (Access::Cluster, Some(value)) if !self.cluster.is_in(value) => refuse(
                Code::PermissionDenied,
                "CLUSTER_TOKEN_NEEDED",
                "only roles may make this call; give every role the same TIDEGATE_CLUSTER_TOKEN",
            ),
            _ => Ok(()),
        }
    }
}
