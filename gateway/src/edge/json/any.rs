//! The two kinds of `Any` that have no `value`, which prost-reflect gets wrong: one that holds nothing, and one that
//! holds `Empty`. Each passes through prost-reflect under a stand-in type URL.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use prost_reflect::{DynamicMessage, ReflectMessage, Value};
use serde_json::{Map, Value as Json, json};

pub(super) const ANY: &str = "google.protobuf.Any";
const EMPTY: &str = "type.googleapis.com/google.protobuf.Empty";
const FOR_NOTHING: &str = "nothing.invalid/google.protobuf.Empty";
const FOR_EMPTY: &str = "empty.invalid/google.protobuf.Empty";

/// Makes the JSON of an `Any` into what prost-reflect reads. [`after_reading`] must follow.
pub(super) fn before_reading(any: &mut Map<String, Json>, inside_any: bool) {
    // What an `Any` holds is encoded at once, so a stand-in could not be taken out of it again.
    if any.is_empty() && !inside_any {
        any.insert("@type".to_owned(), FOR_NOTHING.into());
    }
    if any.get("@type").and_then(Json::as_str).is_some_and(|url| url.ends_with("/google.protobuf.Empty")) {
        any.entry("value").or_insert(json!({}));
    }
}

pub(super) fn after_reading(message: &mut DynamicMessage) {
    replace_urls(message, &[(FOR_NOTHING, "")]);
}

/// Whether what prost-reflect wrote may have an `Empty` with a `value`.
pub(super) fn may_be_miswritten(text: &[u8]) -> bool {
    static SIGN: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#"Empty","value":{}"#));
    SIGN.find(text).is_some()
}

/// [`after_writing`] must follow.
pub(super) fn before_writing(message: &mut DynamicMessage) {
    replace_urls(message, &[("", FOR_NOTHING), (EMPTY, FOR_EMPTY)]);
}

pub(super) fn after_writing(text: &[u8]) -> Vec<u8> {
    let written = |url| format!(r#"{{"@type":"{url}","value":{{}}}}"#);
    let text = String::from_utf8_lossy(text).replace(&written(FOR_NOTHING), "{}");
    text.replace(&written(FOR_EMPTY), &format!(r#"{{"@type":"{EMPTY}"}}"#)).into()
}

/// Changes the type URL of each `Any` in `message` that has no bytes.
fn replace_urls(message: &mut DynamicMessage, changes: &[(&str, &str)]) {
    if message.descriptor().full_name() != ANY {
        return message.fields_mut().for_each(|(_, value)| replace_urls_in(value, changes));
    }
    if !message.has_field_by_number(2)
        && let Some(Value::String(url)) = message.get_field_by_number_mut(1)
        && let Some((_, new)) = changes.iter().find(|(old, _)| old == url)
    {
        (*new).clone_into(url);
    }
}

fn replace_urls_in(value: &mut Value, changes: &[(&str, &str)]) {
    match value {
        Value::Message(message) => replace_urls(message, changes),
        Value::List(items) => items.iter_mut().for_each(|item| replace_urls_in(item, changes)),
        Value::Map(entries) => entries.values_mut().for_each(|entry| replace_urls_in(entry, changes)),
        _ => {}
    }
}
