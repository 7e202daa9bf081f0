//! What an authorization server's answer means for a call.

use gateway_transport::metadata;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use tidegate_rpc::{Reason, Refusal, status};

use super::messages::{CheckResponse, DeniedHttpResponse, HeaderValueOption, OkHttpResponse};
use crate::security::edits::{Edit, QueryEdits};
use crate::security::provider::Verified;
use crate::security::{Caller, HeaderEdits};

/// So much of a denial's body becomes the message of a gRPC error.
const MAX_MESSAGE_BYTES: usize = 1024;
const MAX_HEADERS: usize = 1000;

/// The outer error says why the answer is of no use.
pub(super) fn read(answer: CheckResponse) -> Result<Result<Verified, Refusal>, String> {
    // The status decides. Where a server has left it out, only an `ok_response` lets the call in.
    match (answer.status.map(|status| status.code == 0), answer.ok_response, answer.denied_response) {
        _ if answer.error_response.is_some() => Err("it reports an error of its own".to_owned()),
        (Some(false), _, denied) | (_, _, denied @ Some(_)) => denial(denied.unwrap_or_default()).map(Err),
        (Some(true), ok, None) | (None, ok @ Some(_), None) => grant(ok.unwrap_or_default()).map(Ok),
        (None, None, None) => Err("its answer is empty".to_owned()),
    }
}

/// Takes the caller's name from what the server has set `header` to.
pub(super) fn name_caller(granted: Verified, provider: &str, header: &HeaderName) -> Result<Verified, String> {
    let named = granted.request.0.iter().rev().find_map(|(name, edit)| match edit {
        Edit::Set(value) | Edit::Append(value) if name == header => str::from_utf8(value.as_bytes()).ok(),
        _ => None,
    });
    let caller = named.and_then(|subject| Caller::new(provider, subject));
    let caller = caller.ok_or_else(|| format!("it allows a call without a name of 1 to 512 bytes in {header}"))?;
    Ok(Verified { caller: Some(caller), ..granted })
}

fn grant(ok: OkHttpResponse) -> Result<Verified, String> {
    let mut request = edits(ok.headers, |option, value| match option.append {
        Some(true) => Edit::Append(value),
        _ => Edit::Set(value),
    })?;
    let removed = ok.headers_to_remove.iter().filter_map(|name| name.parse().ok()).filter(is_editable);
    request.0.extend(removed.map(|name| (name, Edit::Remove)));
    let response = edits(ok.response_headers_to_add, |option, value| match (option.append, option.append_action) {
        (Some(true), _) | (None, 0) => Edit::Append(value),
        (None, 1) => Edit::AddIfAbsent(value),
        (None, 3) => Edit::ReplaceIfPresent(value),
        _ => Edit::Set(value),
    })?;
    let removed = ok.query_parameters_to_remove;
    let set = ok.query_parameters_to_set.into_iter().filter(|pair| !removed.contains(&pair.key));
    let mut query: Vec<_> = set.map(|pair| (pair.key, Some(pair.value))).collect();
    query.extend(removed.into_iter().map(|name| (name, None)));
    Ok(Verified { request, response, query: QueryEdits(query), ..Verified::default() })
}

fn denial(denied: DeniedHttpResponse) -> Result<Refusal, String> {
    let given =
        denied.status.and_then(|status| u16::try_from(status.code).ok()).filter(|code| (200..600).contains(code));
    let http_status = given.and_then(|code| StatusCode::from_u16(code).ok()).unwrap_or(StatusCode::FORBIDDEN);
    let message = match &denied.body[..denied.body.floor_char_boundary(MAX_MESSAGE_BYTES)] {
        "" => "the authorization server denies this call".to_owned(),
        body => body.to_owned(),
    };
    let mut page = Response::new(denied.body);
    *page.status_mut() = http_status;
    edits(denied.headers, |_, value| Edit::Append(value))?.apply(page.headers_mut());
    if !page.body().is_empty() {
        page.headers_mut().entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("text/plain; charset=utf-8"));
    }
    Ok(Reason::AuthorizationDenied.refusal(message).with_code(status::from_http(http_status)).with_page(page))
}

fn edits(
    options: Vec<HeaderValueOption>,
    edit: impl Fn(&HeaderValueOption, HeaderValue) -> Edit,
) -> Result<HeaderEdits, String> {
    if options.len() > MAX_HEADERS {
        return Err(format!("its answer has more than {MAX_HEADERS} headers"));
    }
    let mut edits = Vec::new();
    for option in &options {
        let Some(pair) = option.header.as_ref().filter(|pair| !pair.key.starts_with(':')) else { continue };
        let value = if pair.raw_value.is_empty() { pair.value.as_bytes() } else { &pair.raw_value };
        let header = pair.key.parse().ok().zip(HeaderValue::from_bytes(value.trim_ascii()).ok());
        // To leave it out would let the caller's own header of that name pass.
        let (name, value) = header.ok_or_else(|| format!("its header {:?} is malformed", pair.key))?;
        edits.extend(is_editable(&name).then(|| (name, edit(option, value))));
    }
    Ok(HeaderEdits(edits))
}

/// The others frame the message, or are the word of gRPC or of Tidegate.
fn is_editable(name: &HeaderName) -> bool {
    let is_reserved = ["grpc-", "tidegate-"].iter().any(|prefix| name.as_str().starts_with(prefix));
    !is_reserved && name != HOST && name != CONTENT_LENGTH && !metadata::is_hop_by_hop(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_yes_lets_a_call_in() {
        for (code, ok, denied, passes) in [
            (Some(0), false, false, Some(true)),
            (None, true, false, Some(true)),
            (Some(7), true, false, Some(false)),
            (Some(0), false, true, Some(false)),
            (None, false, true, Some(false)),
            (None, false, false, None),
        ] {
            let answer = CheckResponse {
                status: code.map(|code| super::super::messages::Outcome { code }),
                ok_response: ok.then(Default::default),
                denied_response: denied.then(Default::default),
                error_response: None,
            };
            assert_eq!(read(answer).ok().map(|decision| decision.is_ok()), passes, "{code:?} {ok} {denied}");
        }
    }
}
