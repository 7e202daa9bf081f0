//! What the gateway changes in a call's metadata, each way.

use gateway_spec::RouteConfig;
use gateway_transport::metadata;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use tidegate_rpc::auth::Tokens;

use super::is_spelling_of;
use crate::security::Providers;

/// Removes what only the gateway may say. `addressed` is false if no name is meant for Tidegate.
pub(super) fn remove_vouched(providers: &Providers, headers: &mut HeaderMap, addressed: bool) {
    if addressed || !providers.vouched().is_empty() {
        let own = metadata::VOUCHED;
        let vouched = || own.iter().chain(providers.vouched());
        metadata::remove_where(headers, |name| vouched().any(|it| is_spelling_of(name.as_str(), it.as_str())));
    }
}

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
