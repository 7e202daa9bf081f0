//! Checks a caller's token, then its version.

use std::sync::Arc;

use tonic::Status;

use super::routes::Target;
use crate::auth::{Access, Scope, Tokens};
use crate::stage::{Next, Stage};
use crate::version::{self, VERSION, VersionRange};
use crate::{Reason, Request, Response};

#[derive(Clone)]
pub(super) struct Guard(pub(super) Option<Arc<Tokens>>);

impl Stage for Guard {
    async fn call(self, request: Request, mut next: impl Next) -> Result<Response, Status> {
        let target = Target::of(&request);
        match &self.0 {
            Some(tokens) => tokens.check(request.headers(), needed(target, request.uri().path()))?,
            None if target.route.access == Access::Open => {}
            None => {
                let message = "this process has no token, so this API is closed; start it with TIDEGATE_TOKEN";
                return Err(Reason::TokenNotSet.error(message));
            }
        }
        let Some(service) = target.service else { return next.call(request).await };
        let version = version::served(service).negotiate(VersionRange::from_headers(request.headers())?, service)?;
        let mut response = next.call(request).await?;
        response.headers_mut().insert(VERSION, version.into());
        Ok(response)
    }
}

/// A public service is for the default token as a whole, but each of its methods is also open to one scope.
fn needed(target: &Target, path: &str) -> Access {
    match (target.route.access, target.service) {
        (Access::User, Some(_)) => Access::of(path),
        (Access::User, None) => Access::Scope(Scope::Read),
        (access, _) => access,
    }
}
