//! The ways in which a caller proves who it is.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};
use tidegate_rpc::auth::{Keys, Scope, bearer};
use tidegate_rpc::watched::Watched;
use tidegate_rpc::{Reason, Refusal};

use super::edits::{Edit, QueryEdits};
use super::jwt::Claims;
use super::{ActingAs, Caller, Evidence, External, HeaderEdits, Jwks, Jwt, Providers};

#[derive(Debug)]
pub struct Provider {
    name: String,
    kind: Kind,
}

#[derive(Debug)]
pub enum Kind {
    ApiKeys {
        header: HeaderName,
        keys: Watched<Keys>,
    },
    Jwt {
        header: HeaderName,
        jwt: Box<Jwt>,
    },
    External(Box<External>),
    Certificate,
    /// One of Tidegate's own, with the scope to submit calls.
    Token,
}

/// What a provider has found out about a caller that it accepts, and what it wants changed.
#[derive(Default)]
pub(super) struct Verified {
    /// An authorization server need not name the caller.
    pub(super) caller: Option<Caller>,
    pub(super) claims: Option<Claims>,
    pub(super) request: HeaderEdits,
    pub(super) query: QueryEdits,
    pub(super) response: HeaderEdits,
}

impl From<Caller> for Verified {
    fn from(caller: Caller) -> Self {
        Self { caller: Some(caller), ..Self::default() }
    }
}

/// Why a provider found no caller. When all fail, the caller hears from the one that got furthest.
pub(super) enum Unverified {
    Absent,
    /// The credential may be meant for another provider.
    Foreign(Refusal),
    Final(Refusal),
}

/// The refusal of a provider whose file has been unusable for so long that its keys have expired.
pub(super) fn keys_expired() -> Unverified {
    let message = "the gateway has no keys to check this credential with; its operator must mend their file";
    Unverified::Foreign(Reason::KeysExpired.refusal(message))
}

/// The caller that the first of `providers` to accept the evidence finds.
pub(super) async fn identify(providers: &[Arc<Provider>], evidence: Evidence<'_>) -> Result<Verified, Refusal> {
    let mut furthest = Unverified::Absent;
    for provider in providers {
        match (provider.verify(evidence).await, &furthest) {
            (Ok(caller), _) => return Ok(caller),
            (Err(refusal), Unverified::Absent) | (Err(refusal @ Unverified::Final(_)), Unverified::Foreign(_)) => {
                furthest = refusal;
            }
            (Err(_), _) => {}
        }
    }
    match furthest {
        Unverified::Foreign(refusal) | Unverified::Final(refusal) => Err(refusal),
        Unverified::Absent => {
            let mut wanted: Vec<_> = providers.iter().map(|provider| provider.wanted()).collect();
            wanted.dedup();
            Err(Reason::CredentialsMissing.refusal(format!("this call needs {}", wanted.join(", or "))))
        }
    }
}

impl Providers {
    /// What is wrong with the servers that they ask. [`tidegate_rpc::watched::problems`] tells of their files.
    pub fn problems(&self) -> Vec<String> {
        let external = self.by_name.values().filter_map(|provider| match &provider.kind {
            Kind::External(server) => server.problem(),
            _ => None,
        });
        self.key_urls().filter_map(Jwks::problem).chain(external).collect()
    }

    pub fn key_urls(&self) -> impl Iterator<Item = &Jwks> {
        self.by_name.values().filter_map(|provider| match &provider.kind {
            Kind::Jwt { jwt, .. } => jwt.key_url(),
            _ => None,
        })
    }
}

impl Provider {
    pub fn new(name: &str, kind: Kind) -> Self {
        Self { name: name.to_owned(), kind }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// The configured header that carries its credential.
    pub(super) fn header(&self) -> Option<&HeaderName> {
        match &self.kind {
            Kind::ApiKeys { header, .. } | Kind::Jwt { header, .. } => Some(header),
            Kind::External(_) | Kind::Certificate | Kind::Token => None,
        }
    }

    /// Removes an API key, which is of no use to a back end. A JWT stays, for its claims.
    pub(super) fn conceal(&self, headers: &mut HeaderMap) {
        // Other credentials may share `authorization`, and are not ours to remove.
        if let Kind::ApiKeys { header, keys } = &self.kind
            && (header != AUTHORIZATION
                || credential(headers, header).is_ok_and(|key| keys.get().holder(key).is_some()))
        {
            headers.remove(header);
        }
    }

    pub(super) fn inherit(&self, old: &Self) {
        if let (Kind::Jwt { jwt, .. }, Kind::Jwt { jwt: old, .. }) = (&self.kind, &old.kind) {
            jwt.inherit(old);
        }
    }

    fn wanted(&self) -> String {
        let place =
            |header: &HeaderName| format!("`{header}{}`", if header == AUTHORIZATION { ": Bearer .." } else { "" });
        match &self.kind {
            Kind::ApiKeys { header, .. } => format!("an API key in the metadata {}", place(header)),
            Kind::Jwt { header, .. } => format!("a JWT in the metadata {}", place(header)),
            Kind::External(_) => "the consent of an authorization server".to_owned(),
            Kind::Certificate => "a TLS client certificate that has a name".to_owned(),
            Kind::Token => format!("a Tidegate token in the metadata {}", place(&AUTHORIZATION)),
        }
    }

    async fn verify(&self, evidence: Evidence<'_>) -> Result<Verified, Unverified> {
        let Evidence { headers, certificate, tokens, acting_as, .. } = evidence;
        let foreign = |reason: Reason, message| Unverified::Foreign(reason.refusal(message));
        match &self.kind {
            Kind::ApiKeys { header, keys } => {
                let key = credential(headers, header)?;
                match keys.trusted().ok_or_else(keys_expired)?.holder(key) {
                    Some(holder) => self.caller(holder.name()).map(Verified::from),
                    None => Err(foreign(
                        Reason::ApiKeyWrong,
                        "the API key is not known; ask the gateway's operator for one",
                    )),
                }
            }
            Kind::Jwt { header, jwt } => {
                let (subject, claims) = jwt.verify(credential(headers, header)?).await?;
                let passed = jwt.config().claims_to_metadata.iter();
                let passed = passed
                    .filter_map(|(claim, name)| Some((name.header().clone(), Edit::Set(claims.as_metadata(claim)?))));
                Ok(Verified {
                    request: HeaderEdits(passed.collect()),
                    claims: Some(claims),
                    ..self.caller(&subject)?.into()
                })
            }
            Kind::External(server) => Box::pin(server.check(&self.name, evidence)).await.map_err(Unverified::Final),
            Kind::Certificate => self.caller(certificate.ok_or(Unverified::Absent)?.as_str()).map(Verified::from),
            Kind::Token => {
                let holder = match acting_as {
                    Some(ActingAs(holder)) => Some(holder.clone()),
                    None => credential(headers, &AUTHORIZATION).map(|_| tokens?.holder(&headers[AUTHORIZATION]))?,
                };
                let holder =
                    holder.ok_or_else(|| foreign(Reason::TokenWrong, "the token is not one of this gateway's"))?;
                holder.require(Scope::SubmitCalls).map_err(Unverified::Final)?;
                Ok(Caller::holding(&holder).into())
            }
        }
    }

    fn caller(&self, subject: &str) -> Result<Caller, Unverified> {
        let message = "the credential's name for the caller must have 1 to 512 bytes";
        Caller::new(&self.name, subject).ok_or_else(|| Unverified::Final(Reason::CallerInvalid.refusal(message)))
    }
}

fn credential<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<&'a [u8], Unverified> {
    let mut values = headers.get_all(name).iter();
    match (values.next(), values.next()) {
        (None, _) => Err(Unverified::Absent),
        (Some(value), None) if name == AUTHORIZATION => bearer(value).ok_or(Unverified::Absent),
        (Some(value), None) => Ok(bearer(value).unwrap_or(value.as_bytes())),
        // A back end might read the one that was not checked.
        (Some(_), Some(_)) => {
            Err(Unverified::Final(Reason::CredentialsRepeated.refusal(format!("send the metadata `{name}` only once"))))
        }
    }
}
