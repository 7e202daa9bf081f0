//! What the gateway changes in a call's metadata each way, and in a request's path.

use gateway_spec::RouteConfig;
use http::header::AUTHORIZATION;
use http::uri::PathAndQuery;
use http::{HeaderMap, Request, Uri};
use tidegate_rpc::auth::Tokens;
use tidegate_rpc::{Reason, Refusal};

/// Removes Tidegate's own tokens, which must reach no other server.
pub(crate) fn remove_tokens(tokens: Option<&Tokens>, headers: &mut HeaderMap) {
    if let Some(tokens) = tokens
        && headers.get_all(AUTHORIZATION).iter().any(|value| tokens.holds(value))
    {
        let others: Vec<_> = headers.get_all(AUTHORIZATION).iter().filter(|v| !tokens.holds(v)).cloned().collect();
        headers.remove(AUTHORIZATION);
        for value in others {
            headers.append(AUTHORIZATION, value);
        }
    }
}

pub fn edit_request(headers: &mut HeaderMap, route: &RouteConfig) {
    for name in &route.remove_metadata {
        headers.remove(name.header());
    }
    for (name, value) in &route.set_metadata {
        headers.insert(name.header(), value.header_value());
    }
}

pub fn edit_response(headers: &mut HeaderMap, route: &RouteConfig) {
    for name in &route.remove_response_metadata {
        headers.remove(name.header());
    }
    for (name, value) in &route.set_response_metadata {
        headers.insert(name.header(), value.header_value());
    }
}

/// Gives `request` another path, and keeps its query.
pub(crate) fn set_path<B>(request: &mut Request<B>, path: String) -> Result<(), Refusal> {
    let target = request.uri().query().map(|query| format!("{path}?{query}")).unwrap_or(path);
    set_target(request, target)
}

/// Gives `request` another path and query.
pub(crate) fn set_target<B>(request: &mut Request<B>, target: String) -> Result<(), Refusal> {
    let mut parts = request.uri().clone().into_parts();
    let malformed = || Reason::RequestMalformed.refusal("the request's path and query are too long, or malformed");
    parts.path_and_query = Some(PathAndQuery::try_from(target).map_err(|_| malformed())?);
    *request.uri_mut() = Uri::from_parts(parts).map_err(|_| malformed())?;
    Ok(())
}
