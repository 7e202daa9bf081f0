//! A file of named secrets: scoped tokens, or a route's API keys.
//!
//! A line is `NAME SECRET [SCOPE,..]`, where the secret may be given as `sha256:HEX`. `#` starts a comment line.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{Scope, Token};
use crate::watched::{FileError, Watched};
use crate::{Reason, Refusal};

pub(super) const DEFAULT_NAME: &str = "default";
pub(super) const CLUSTER_NAME: &str = "cluster";
const HASHED: &str = "sha256:";

/// Whose secret it is, and what it may do.
#[derive(Debug)]
pub struct Holder {
    name: String,
    scopes: Vec<Scope>,
}

impl Holder {
    /// Checks the name.
    pub fn new(name: &str, scopes: Vec<Scope>) -> Result<Self, &'static str> {
        if !(1..=128).contains(&name.len()) || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.@".contains(&b))
        {
            return Err("a name is 1 to 128 letters, digits and the signs - _ . @");
        }
        if !scopes.is_empty() && [DEFAULT_NAME, CLUSTER_NAME].contains(&name) {
            return Err("the names default and cluster belong to the built-in tokens");
        }
        Ok(Self { name: name.to_owned(), scopes })
    }

    pub(super) fn admin(name: &str) -> Arc<Self> {
        Arc::new(Self { name: name.to_owned(), scopes: vec![Scope::Admin] })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Refuses a holder that lacks `scope`.
    pub fn require(&self, scope: Scope) -> Result<(), Refusal> {
        if self.scopes.contains(&scope) || self.scopes.contains(&Scope::Admin) {
            return Ok(());
        }
        let message = format!("the token {:?} lacks the scope {scope}; use a token that has it", self.name);
        Err(Reason::ScopeMissing.refusal(message))
    }

    /// The line that grants this to `secret` without revealing it.
    pub fn line(&self, secret: &Token) -> String {
        let scopes: Vec<_> = self.scopes.iter().map(Scope::to_string).collect();
        let line = format!("{} {HASHED}{} {}", self.name, hex::encode(digest(secret.reveal())), scopes.join(","));
        line.trim_end().to_owned()
    }
}

/// Holders by the digest of their secret. The time of a look-up tells at most of a digest, never of a secret.
pub struct Keys {
    by_digest: HashMap<[u8; 32], Arc<Holder>>,
    /// A name has two secrets while one replaces the other.
    scopes_by_name: HashMap<String, Vec<Scope>>,
}

impl Keys {
    /// Follows the file at `path`. The keys expire when it stays unusable.
    pub fn file(path: &Path) -> Result<Watched<Self>, FileError> {
        Watched::load([path], |files| Self::parse(files[0].text()?).map_err(|problem| files[0].error(problem)))
            .map(Watched::expiring)
    }

    /// An error gives a line's number, and none of its text.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut keys, mut scopes_by_name) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        let lines = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        for (line, number) in lines {
            let (digest, holder) = parse_line(line).map_err(|problem| format!("line {number}: {problem}"))?;
            scopes_by_name.entry(holder.name.clone()).or_default().extend(&holder.scopes);
            if keys.insert(digest, Arc::new(holder)).is_some() {
                return Err(format!("line {number}: an earlier line has the same secret"));
            }
        }
        Ok(Self { by_digest: keys, scopes_by_name })
    }

    /// Who holds `secret`.
    pub fn holder(&self, secret: &[u8]) -> Option<&Arc<Holder>> {
        self.by_digest.get(&digest(secret)).filter(|_| !secret.is_empty())
    }

    pub(super) fn named(&self, name: &str) -> Option<Arc<Holder>> {
        Some(Arc::new(Holder { name: name.to_owned(), scopes: self.scopes_by_name.get(name)?.clone() }))
    }
}

fn parse_line(line: &str) -> Result<([u8; 32], Holder), String> {
    let (name, secret, scopes) = match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
        [name, secret] => (name, secret, Vec::new()),
        [name, secret, scopes] => (name, secret, scopes.split(',').map(str::parse).collect::<Result<_, _>>()?),
        _ => return Err("write a name, a secret and, for a token, its scopes with commas between them".to_owned()),
    };
    let digest = match secret.strip_prefix(HASHED) {
        Some(hashed) => hex::FromHex::from_hex(hashed).map_err(|_| "sha256: needs 64 hexadecimal digits")?,
        None => digest(secret.parse::<Token>().map_err(|error| error.to_string())?.reveal()),
    };
    Ok((digest, Holder::new(name, scopes)?))
}

fn digest(secret: &[u8]) -> [u8; 32] {
    Sha256::digest(secret).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_line_grants_its_scopes_and_no_others() {
        let line = Holder::new("ci", vec![Scope::Read, Scope::SubmitCalls]).unwrap().line(&"hashed".parse().unwrap());
        let keys = Keys::parse(&format!("# staff\r\n\r\n{line}\r\n  root\tplain admin\r\n")).unwrap();
        let ci = keys.holder(b"hashed").unwrap();
        assert!(ci.require(Scope::SubmitCalls).is_ok() && ci.require(Scope::SubmitCommands).is_err());
        assert!(keys.holder(b"plain").unwrap().require(Scope::JournalWrite).is_ok());
        assert!(keys.holder(line.split(' ').nth(1).unwrap().as_bytes()).is_none(), "a digest is no secret");
    }

    #[test]
    fn the_digest_of_nothing_admits_nobody() {
        let keys = Keys::parse(&format!("oops sha256:{}", hex::encode(digest(b"")))).unwrap();
        assert!(keys.holder(b"").is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_error_names_a_line_and_never_quotes_it(text in "((XYZZY|a|sha256:|read|default|é|#|,)?[ \n]?){0,9}") {
            if let Err(error) = Keys::parse(&text) {
                prop_assert!(error.starts_with("line ") && !error.contains("XYZZY"), "{}", error);
            }
        }
    }
}
