//! What the gateway changes in a call's metadata, each way.

use gateway_spec::RouteConfig;
use gateway_transport::metadata;
use http::HeaderMap;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, HOST};
use tidegate_rpc::auth::Tokens;

/// Removes what must not reach a back end.
pub(super) fn clean(tokens: Option<&Tokens>, headers: &mut HeaderMap, addressed: bool) {
    headers.remove(HOST);
    headers.remove(CONTENT_LENGTH);
    if addressed {
        for name in metadata::VOUCHED {
            headers.remove(name);
        }
    }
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
