//! Which requests are for the methods: those below `http.path_prefix`, and those for Tidegate's own at the root too.

use gateway_spec::{HttpConfig, web_path};
use gateway_transport::body::Body;
use http::{Method, Request, Uri};
use tidegate_rpc::Reason;
use tonic::Status;

use super::{Protocol, Transcoder, cors, is_rpc_path, rest};
use crate::schema::Routed;

/// `uri` without the prefix, or `None` if it is outside it.
fn unprefixed(config: &HttpConfig, uri: &Uri) -> Option<Uri> {
    if config.path_prefix.is_none() || web_path::is_own(uri.path()) {
        return Some(uri.clone());
    }
    let rest = uri.path_and_query()?.as_str().strip_prefix(config.prefix()).filter(|rest| rest.starts_with('/'))?;
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(rest.parse().ok()?);
    Uri::from_parts(parts).ok()
}

impl Transcoder {
    pub(super) fn remove_prefix(&self, request: &mut Request<Body>) -> Result<(), Status> {
        if self.config.path_prefix.is_some() {
            *request.uri_mut() = unprefixed(&self.config, request.uri()).ok_or_else(|| {
                let (path, prefix) = (request.uri().path(), self.config.prefix());
                Reason::PathUnknown.error(format!("nothing is served at {path}; the methods are below {prefix}/"))
            })?;
        }
        Ok(())
    }

    /// Whether a request is for a method or an HTTP rule. While a schema is pending, any may be but a GET or a HEAD.
    pub fn claims(&self, request: &Request<Body>) -> bool {
        let Some(uri) = unprefixed(&self.config, request.uri()) else { return false };
        let (method, snapshot) = (request.method(), self.schemas.current());
        if !matches!(Protocol::of(method, &uri, request.headers()), Protocol::Rest(_)) {
            return true;
        }
        match rest::route(&snapshot, method, uri.path()) {
            Routed::Found(_) => true,
            // A page and a rule may share a path, as a form and its action do.
            Routed::OtherMethods(_) => cors::is_preflight(request) || snapshot.method(uri.path()).is_some(),
            Routed::Unknown if cors::is_preflight(request) && is_rpc_path(uri.path()) => true,
            Routed::Unknown => !snapshot.silent_backends().is_empty() && !matches!(*method, Method::GET | Method::HEAD),
        }
    }
}
