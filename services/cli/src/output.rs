//! Writes results to stdout, and puts errors in words.

use std::io::{self, Write};
use std::sync::LazyLock;

use anyhow::Context;
use prost_reflect::{DescriptorPool, DynamicMessage, SerializeOptions};
use prost_types::value::Kind;
use serde_json::Value;
use serde_json::value::RawValue;
use tidegate_rpc::status;
use tonic::Status;

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(tidegate_proto::FILE_DESCRIPTOR_SET).expect("the build script encoded it"));

/// Prints a message of the API as one line of ProtoJSON.
pub(crate) fn json(message: &impl prost::Name) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", to_json(message)?)?)
}

/// A message of the API as ProtoJSON, with its default values.
pub(crate) fn to_json<M: prost::Name>(message: &M) -> anyhow::Result<Box<RawValue>> {
    let descriptor = POOL.get_message_by_name(&M::full_name()).context("the message is not part of the API")?;
    let message = DynamicMessage::decode(descriptor, message.encode_to_vec().as_slice())?;
    let mut line = serde_json::Serializer::new(Vec::new());
    message.serialize_with_options(&mut line, &SerializeOptions::new().skip_default_fields(false))?;
    Ok(RawValue::from_string(printable_json(&String::from_utf8(line.into_inner())?))?)
}

/// One line of JSON, with escapes for the characters that JSON allows in a string and a terminal would obey.
pub(crate) fn printable_json(json: &str) -> String {
    escaped(json, |character| format!("\\u{:04x}", u32::from(character)))
}

/// A `Value` holds only doubles, and the library would print 1200 as 1200.0.
pub(crate) fn as_json(value: prost_types::Value) -> Value {
    match value.kind {
        Some(Kind::NumberValue(number)) if number.fract() == 0.0 && number.abs() < 1e15 => (number as i64).into(),
        Some(Kind::NumberValue(number)) => number.into(),
        Some(Kind::StringValue(text)) => text.into(),
        Some(Kind::BoolValue(value)) => value.into(),
        Some(Kind::StructValue(map)) => map.fields.into_iter().map(|(name, value)| (name, as_json(value))).collect(),
        Some(Kind::ListValue(list)) => list.values.into_iter().map(as_json).collect(),
        Some(Kind::NullValue(_)) | None => Value::Null,
    }
}

/// Prints named values under each other, without those that are empty.
pub(crate) fn facts(facts: &[(&str, String)]) -> io::Result<()> {
    let mut known = facts.iter().filter(|(_, value)| !value.is_empty());
    known.try_for_each(|(name, value)| writeln!(io::stdout(), "{name:<11}{}", printable(value)))
}

/// Prints rows in aligned columns.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
    let mut table = comfy_table::Table::new();
    table.load_preset(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    writeln!(io::stdout(), "{}", table.trim_fmt())
}

/// What follows `kind` in the name of an enum's value: "not serving" for `REPLICA_STATE_NOT_SERVING` and `_STATE_`.
pub(crate) fn enum_words(name: &str, kind: &str) -> String {
    name.split_once(kind).map_or(name, |(_, value)| value).to_lowercase().replace('_', " ")
}

/// Users' text with its control characters escaped, so that it cannot steer a terminal or forge a line.
pub(crate) fn printable(text: &str) -> String {
    escaped(text, |character| character.escape_default().collect())
}

fn escaped(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let turns_text_around = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || turns_text_around {
            shown.push_str(&escape(character))
        } else {
            shown.push(character)
        }
    }
    shown
}

/// An error with its causes. A status is shown by its message and code alone.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut text = String::new();
    for cause in error.chain() {
        let part = match cause.downcast_ref::<Status>() {
            Some(status) => format!("{} ({})", printable(status.message()), status::code_name(status.code())),
            None => cause.to_string(),
        };
        // Many errors already quote their cause.
        if !text.contains(&part) {
            text = if text.is_empty() { part } else { format!("{text}: {part}") };
        }
    }
    text
}

pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

#[test]
fn json_for_a_terminal_has_no_control_character_and_the_same_value() {
    let value = Value::from("\u{1b}[2J\u{9b}2J\u{7f}\u{202e}é\\\u{85}");
    let line = printable_json(&value.to_string());
    assert_eq!(line, r#""\u001b[2J\u009b2J\u007f\u202eé\\\u0085""#);
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), value);
}
