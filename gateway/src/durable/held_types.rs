//! The types that a step's `Any`s hold, which its back end may have to be asked for.

use std::collections::BTreeSet;

use gateway_proxy::upstream::Backend;
use serde_json::Value;

/// For one call.
const MAX_TYPES: usize = 16;

/// Has the schema of `backend` take in the types that these JSON `texts` name. The error says why it has not.
pub(super) async fn learn<'a>(backend: &Backend, texts: impl IntoIterator<Item = &'a str>) -> Result<(), String> {
    let texts = Vec::from_iter(texts.into_iter().filter(|text| text.contains("@type")).map(str::to_owned));
    let names = gateway_transcode::convert(texts.iter().map(String::len).sum(), move || names_in(&texts)).await;
    if names.is_empty() || backend.learn_types(&names).await {
        return Ok(());
    }
    Err(format!("back end {} has not said whether it knows the types in the call's body", backend.name()))
}

/// Malformed JSON has none. It is refused when the request is made.
fn names_in(texts: &[String]) -> BTreeSet<String> {
    let (mut names, mut next) = (BTreeSet::new(), Vec::from_iter(texts.iter().filter_map(|it| it.parse().ok())));
    while let Some(value) = next.pop().filter(|_| names.len() < MAX_TYPES) {
        match value {
            Value::Array(items) => next.extend(items),
            Value::Object(members) => {
                names.extend(members.get("@type").and_then(|url| url.as_str()?.rsplit('/').next()).map(str::to_owned));
                next.extend(members.into_values());
            }
            _ => {}
        }
    }
    names
}
