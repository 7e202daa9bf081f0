//! Bearer tokens for Tidegate's own APIs.

mod keys;
mod scope;
mod token;

use std::sync::{Arc, LazyLock};

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use tidegate_proto::internal::schedules::v1::Actor;
use tonic::Status;

pub use self::keys::{Holder, Keys};
pub use self::scope::{Access, Scope};
pub use self::token::{Token, TokenError, TokenSource, bearer};
use crate::watched::Watched;
use crate::{Reason, Refusal};

/// Tells a back end whom the gateway has verified.
pub const CALLER: http::HeaderName = http::HeaderName::from_static("tidegate-caller");
/// The caller of the notice that a durable call has ended.
pub const NOTIFIER: &str = "tidegate:notify";

static DEFAULT: LazyLock<Arc<Holder>> = LazyLock::new(|| Holder::admin(keys::DEFAULT_NAME));
static CLUSTER: LazyLock<Arc<Holder>> = LazyLock::new(|| Holder::admin(keys::CLUSTER_NAME));

/// The tokens that a process accepts.
#[derive(Clone, Debug)]
pub struct Tokens {
    user: TokenSource,
    cluster: Option<TokenSource>,
    scoped: Option<Watched<Keys>>,
}

/// What a look-up of a token by its name found.
pub enum Named {
    /// There is such a token.
    Holder(Arc<Holder>),
    /// There is none.
    Nobody,
    /// The file of tokens has been unusable for too long to tell.
    Unknown,
}

impl Tokens {
    /// Without a `cluster` token, the `user` token also serves between roles.
    pub fn new(user: Token, cluster: Option<Token>) -> Self {
        Self::from_sources(user.into(), cluster.map(Into::into), None)
    }

    /// Tokens that may change while they are in use, with `scoped` ones beside them.
    pub fn from_sources(user: TokenSource, cluster: Option<TokenSource>, scoped: Option<Watched<Keys>>) -> Self {
        // The token between roles never expires, since the cluster would stop and could not be mended by a call.
        let user = if cluster.is_some() { user.expiring() } else { user };
        Self { user, cluster, scoped }
    }

    /// The token that a role presents to another.
    pub fn cluster(&self) -> Token {
        self.between_roles().first()
    }

    fn between_roles(&self) -> &TokenSource {
        self.cluster.as_ref().unwrap_or(&self.user)
    }

    /// Whether an `authorization` value holds one of these tokens. One that has expired is still a secret.
    pub fn holds(&self, authorization: &HeaderValue) -> bool {
        bearer(authorization).is_some_and(|secret| {
            self.user.has(secret)
                || self.between_roles().has(secret)
                || self.scoped.as_ref().is_some_and(|scoped| scoped.get().holder(secret).is_some())
        })
    }

    /// Whose token an `authorization` value holds.
    pub fn holder(&self, authorization: &HeaderValue) -> Option<Arc<Holder>> {
        let secret = bearer(authorization)?;
        if self.user.accepts(secret) {
            Some(DEFAULT.clone())
        } else if self.cluster.as_ref().is_some_and(|cluster| cluster.accepts(secret)) {
            Some(CLUSTER.clone())
        } else {
            self.scoped.as_ref()?.trusted()?.holder(secret).cloned()
        }
    }

    /// Who has the name `name`, with the scopes of all of its secrets.
    pub fn named(&self, name: &str) -> Named {
        match (name, &self.scoped) {
            (keys::DEFAULT_NAME, _) => Named::Holder(DEFAULT.clone()),
            (keys::CLUSTER_NAME, _) if self.cluster.is_some() => Named::Holder(CLUSTER.clone()),
            (_, None) => Named::Nobody,
            (_, Some(scoped)) => match scoped.trusted() {
                Some(keys) => keys.named(name).map_or(Named::Nobody, Named::Holder),
                None => Named::Unknown,
            },
        }
    }

    /// Refuses a call whose headers do not grant `access`.
    pub fn check(&self, headers: &HeaderMap, access: Access) -> Result<(), Status> {
        if access == Access::Open {
            return Ok(());
        }
        let authorization = headers.get(AUTHORIZATION).ok_or_else(|| {
            let message =
                "this call needs the metadata `authorization: Bearer TOKEN`; `tidegate token` prints the token";
            Reason::TokenMissing.error(message)
        })?;
        let holder = self.holder(authorization).ok_or_else(|| {
            let message =
                "the token is not this cluster's; `tidegate token` prints the right one on the server's machine";
            Reason::TokenWrong.error(message)
        })?;
        match access {
            Access::Open | Access::AnyToken => Ok(()),
            Access::Scope(scope) => Ok(holder.require(scope)?),
            Access::User => Ok(holder.require(Scope::Admin)?),
            Access::Cluster if bearer(authorization).is_some_and(|secret| self.between_roles().accepts(secret)) => {
                Ok(())
            }
            Access::Cluster => {
                let message = "only roles may make this call; give every role the same TIDEGATE_CLUSTER_TOKEN";
                Err(Reason::ClusterTokenNeeded.error(message))
            }
        }
    }
}

/// Refuses anyone but an admin and the token `owner`, whose rights the jobs of the schedule `name` have.
pub fn require_owner(name: &str, owner: &str, actor: &Actor) -> Result<(), Refusal> {
    if actor.is_admin || actor.token == owner {
        return Ok(());
    }
    let message = format!("schedule {name:?} acts as the token {owner:?}; use that, or one with the scope admin");
    Err(Reason::ScheduleForeign.refusal(message))
}
