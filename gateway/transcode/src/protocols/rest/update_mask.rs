//! The mask of a PATCH that has none: the fields that its body names.

use prost_reflect::{DynamicMessage, FieldDescriptor, MessageDescriptor, Value};
use serde_json::{Map, Value as Json};

use crate::schema::field_named;
use crate::schema::layout::Form;

/// Sets the field `mask` of `request`. `body` has been read as a `resource` already.
pub(super) fn fill(request: &mut DynamicMessage, mask: &FieldDescriptor, resource: &MessageDescriptor, body: &[u8]) {
    let mut paths = Vec::new();
    add_paths(Some(resource), &serde_json::from_slice(body).unwrap_or_default(), "", &mut paths);
    paths.sort_unstable();
    if !paths.is_empty()
        && let Value::Message(mask) = request.get_field_mut(mask)
    {
        mask.set_field_by_number(1, Value::List(paths.into_iter().map(Value::String).collect()));
    }
}

/// With no `message`, the members are the keys of a `Struct`.
fn add_paths(message: Option<&MessageDescriptor>, members: &Map<String, Json>, prefix: &str, paths: &mut Vec<String>) {
    for (name, json) in members {
        // An unknown field has been ignored, so it changes nothing.
        let Ok(field) = message.map(|message| field_named(message, name)).transpose() else { continue };
        let path = format!("{prefix}{}", field.as_ref().map_or_else(|| quoted(name), |field| field.name().to_owned()));
        let Some(inner) = json.as_object().filter(|inner| !inner.is_empty()) else {
            paths.push(path);
            continue;
        };
        let kind = field.as_ref().map(FieldDescriptor::kind);
        match kind.as_ref().and_then(|kind| kind.as_message()) {
            Some(message) if message.is_map_entry() || Form::of(message) == Form::Any => paths.push(path),
            message => add_paths(message.filter(|it| Form::of(it) == Form::Fields), inner, &format!("{path}."), paths),
        }
    }
}

/// A key as AIP-161 has it in a mask, so that a dot or a star in it names nothing else.
fn quoted(key: &str) -> String {
    let is_plain = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if is_plain { key.to_owned() } else { format!("`{}`", key.replace('`', "``")) }
}

#[test]
fn a_key_that_is_no_plain_name_is_quoted() {
    let mut paths = Vec::new();
    add_paths(None, &serde_json::from_str(r#"{"*": 1, "a": {"b": 1}, "a.b": 1}"#).unwrap(), "st.", &mut paths);
    assert_eq!(paths, ["st.`*`", "st.a.b", "st.`a.b`"]);
}
