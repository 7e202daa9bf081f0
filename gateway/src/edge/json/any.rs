//! The two kinds of `Any` that have no `value`, which prost-reflect gets wrong: one that holds nothing, and one that
//! holds `Empty`. Each passes through prost-reflect under a stand-in type URL.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use prost::Message;
use prost_reflect::{DynamicMessage, ReflectMessage, Value};
use serde_json::{Map, Value as Json, json};

use super::{MAX_NESTED_ANYS, MAX_REPLY_DEPTH};

pub(super) const ANY: &str = "google.protobuf.Any";
const EMPTY: &str = "type.googleapis.com/google.protobuf.Empty";
const FOR_NOTHING: &str = "nothing.invalid/google.protobuf.Empty";
const FOR_EMPTY: &str = "empty.invalid/google.protobuf.Empty";
/// Looking into an `Any` copies what it holds, so it counts as many levels of nesting.
const LEVELS_PER_ANY: usize = MAX_REPLY_DEPTH / MAX_NESTED_ANYS;

/// Makes the JSON of an `Any` into what prost-reflect reads. [`after_reading`] must follow.
pub(super) fn before_reading(any: &mut Map<String, Json>) {
    if any.is_empty() {
        any.insert("@type".to_owned(), FOR_NOTHING.into());
    }
    if any.get("@type").and_then(Json::as_str).is_some_and(|url| url.ends_with("/google.protobuf.Empty")) {
        any.entry("value").or_insert(json!({}));
    }
}

pub(super) fn after_reading(message: &mut DynamicMessage) {
    // No stand-in may be left, and the nesting of a request has been limited already.
    replace_urls(message, &[(FOR_NOTHING, "")], usize::MAX);
}

/// Whether what prost-reflect wrote may have an `Empty` with a `value`.
pub(super) fn may_be_miswritten(text: &[u8]) -> bool {
    static SIGN: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#"Empty","value":{}"#));
    SIGN.find(text).is_some()
}

/// [`after_writing`] must follow.
pub(super) fn before_writing(message: &mut DynamicMessage) {
    replace_urls(message, &[("", FOR_NOTHING), (EMPTY, FOR_EMPTY)], MAX_REPLY_DEPTH);
}

pub(super) fn after_writing(text: &[u8]) -> Vec<u8> {
    let written = |url| format!(r#"{{"@type":"{url}","value":{{}}}}"#);
    let text = String::from_utf8_lossy(text).replace(&written(FOR_NOTHING), "{}");
    text.replace(&written(FOR_EMPTY), &format!(r#"{{"@type":"{EMPTY}"}}"#)).into()
}

/// Changes the type URL of each `Any` in `message` that has no bytes, down to `room` levels.
fn replace_urls(message: &mut DynamicMessage, changes: &[(&str, &str)], room: usize) {
    if message.descriptor().full_name() != ANY {
        return message.fields_mut().for_each(|(_, value)| replace_urls_in(value, changes, room.saturating_sub(1)));
    }
    if !message.has_field_by_number(2)
        && let Some(Value::String(url)) = message.get_field_by_number_mut(1)
        && let Some((_, new)) = changes.iter().find(|(old, _)| old == url)
    {
        return (*new).clone_into(url);
    }
    if let Some(room) = room.checked_sub(LEVELS_PER_ANY)
        && let Some(mut held) = unpack(message)
    {
        replace_urls(&mut held, changes, room);
        message.set_field_by_number(2, Value::Bytes(held.encode_to_vec().into()));
    }
}

fn replace_urls_in(value: &mut Value, changes: &[(&str, &str)], room: usize) {
    match value {
        Value::Message(message) => replace_urls(message, changes, room),
        Value::List(items) => items.iter_mut().for_each(|item| replace_urls_in(item, changes, room)),
        Value::Map(entries) => entries.values_mut().for_each(|entry| replace_urls_in(entry, changes, room)),
        _ => {}
    }
}

fn unpack(any: &DynamicMessage) -> Option<DynamicMessage> {
    let (url, bytes) = (any.get_field_by_number(1)?, any.get_field_by_number(2)?);
    let name = url.as_str()?.rsplit('/').next()?;
    let held = any.descriptor().parent_pool().get_message_by_name(name)?;
    let bytes = bytes.as_bytes()?.clone();
    DynamicMessage::decode(held, bytes).ok()
}

#[cfg(test)]
mod tests {
    use prost_reflect::DescriptorPool;

    use super::*;
    use crate::edge::HttpConfig;

    #[test]
    fn no_stand_in_is_left_inside_another_any() {
        let any = DescriptorPool::global().get_message_by_name(ANY).unwrap();
        let text = br#"{"@type": "type.googleapis.com/google.protobuf.Any", "value": {}}"#;
        let read = crate::edge::json::read(&any, text, &HttpConfig::default()).unwrap();
        assert!(read.has_field_by_number(1) && !read.has_field_by_number(2));
    }
}
