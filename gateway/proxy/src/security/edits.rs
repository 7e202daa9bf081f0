//! What a provider changes in a request that it lets in, and in its response.

use http::{HeaderMap, HeaderName, HeaderValue, Request};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tidegate_rpc::Refusal;

use crate::edits::set_target;

#[derive(Clone)]
pub(super) enum Edit {
    Append(HeaderValue),
    AddIfAbsent(HeaderValue),
    Set(HeaderValue),
    ReplaceIfPresent(HeaderValue),
    Remove,
}

#[derive(Clone, Default)]
pub struct HeaderEdits(pub(super) Vec<(HeaderName, Edit)>);

impl HeaderEdits {
    pub fn apply(self, headers: &mut HeaderMap) {
        for (name, edit) in self.0 {
            match (edit, headers.contains_key(&name)) {
                (Edit::Append(value), _) => drop(headers.try_append(name, value)),
                (Edit::Set(value), _) | (Edit::AddIfAbsent(value), false) | (Edit::ReplaceIfPresent(value), true) => {
                    drop(headers.try_insert(name, value));
                }
                (Edit::Remove, _) => drop(headers.remove(name)),
                (Edit::AddIfAbsent(_) | Edit::ReplaceIfPresent(_), _) => {}
            }
        }
    }
}

/// Query parameters by name. One with no value is removed.
#[derive(Default)]
pub(super) struct QueryEdits(pub(super) Vec<(String, Option<String>)>);

impl QueryEdits {
    pub(super) fn apply<B>(self, request: &mut Request<B>) -> Result<(), Refusal> {
        if self.0.is_empty() {
            return Ok(());
        }
        let is_kept = |pair: &&str| {
            let name = pair.split('=').next().unwrap_or_default().replace('+', " ");
            !pair.is_empty()
                && self.0.iter().all(|(edited, _)| *edited != percent_decode_str(&name).decode_utf8_lossy())
        };
        let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        let set =
            self.0.iter().filter_map(|(name, value)| Some(format!("{}={}", encode(name), encode(value.as_ref()?))));
        let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
        let query = query.split('&').filter(is_kept).map(str::to_owned).chain(set).collect::<Vec<_>>().join("&");
        let target = if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") };
        set_target(request, target)
    }
}
