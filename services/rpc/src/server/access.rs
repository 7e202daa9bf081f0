//! Checks a caller's token.

use std::sync::Arc;

use tonic::Status;

use super::routes::Target;
use crate::auth::{Access, Scope, Tokens};
use crate::stage::Next;
use crate::{Reason, Request, Response};

pub(super) async fn check(
    tokens: Option<Arc<Tokens>>,
    request: Request,
    mut next: impl Next,
) -> Result<Response, Status> {
    let target = Target::of(&request);
    match tokens {
        Some(tokens) => tokens.check(request.headers(), needed(target, request.uri().path()))?,
        None if target.route.access == Access::Open => {}
        None => {
            let message = "this process has no token, so this API is closed; start it with TIDEGATE_TOKEN";
            return Err(Reason::TokenNotSet.error(message));
        }
    }
    next.call(request).await
}

/// A public service is for the default token as a whole, but each of its methods is also open to one scope.
fn needed(target: &Target, path: &str) -> Access {
    match (target.route.access, target.service) {
        (Access::User, Some(_)) => Access::of(path),
        (Access::User, None) => Access::Scope(Scope::Read),
        (access, _) => access,
    }
}
