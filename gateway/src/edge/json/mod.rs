//! ProtoJSON, by prost-reflect, with a short cut beside it, limits around it, and errors that name the field.

mod any;
mod direct;
pub(super) mod numbers;
mod survey;
pub(super) mod wire;

use std::io;

use base64::Engine;
use bytes::Bytes;
use prost_reflect::{DeserializeOptions, DynamicMessage, MessageDescriptor, ReflectMessage, SerializeOptions};
use serde_json::Value;
use serde_json::ser::Formatter;
use tidegate_rpc::status;
use tonic::{Code, Status};

pub(super) use self::survey::{MAX_DEPTH, survey};
use super::{HttpConfig, refusal};
use crate::replies;
use crate::schema::layout::Layout;
use crate::schema::{Method, Types};

/// prost limits the nesting of a message, but starts again inside each `Any`, and copies what the `Any` holds.
const MAX_NESTED_ANYS: usize = 8;
const MAX_REPLY_DEPTH: usize = 2 * MAX_DEPTH;

pub(super) fn types(method: &Method) -> Result<&Types, Status> {
    method.types.as_ref().map_err(|reason| refusal::no_json(method, reason))
}

/// A text without its byte order mark and surrounding space.
pub(super) fn trim(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii_end()
}

/// The wire format of an ordinary request that leaves alone the fields numbered `taken`. [`read`] takes any other.
pub(super) fn read_directly(
    layout: Option<&Layout>,
    text: &[u8],
    taken: impl Iterator<Item = u32>,
    config: &HttpConfig,
) -> Option<Vec<u8>> {
    let text = trim(text);
    let is_plain = !text.is_empty() && survey(text, config).is_ok_and(|survey| !survey.has_risky_numbers);
    direct::read(layout.filter(|_| is_plain)?, text, taken)
}

/// Reads a request. No text at all is the empty message.
pub(super) fn read(message: &MessageDescriptor, text: &[u8], config: &HttpConfig) -> Result<DynamicMessage, Status> {
    let text = trim(text);
    if text.is_empty() {
        return Ok(DynamicMessage::new(message.clone()));
    }
    if matches!(text, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err(invalid("the body is in UTF-16; save it as UTF-8".to_owned()));
    }
    if !survey(text, config)?.has_risky_numbers {
        let mut deserializer = serde_json::Deserializer::from_slice(text);
        let read = DynamicMessage::deserialize_with_options(message.clone(), &mut deserializer, &read_options(config));
        if let Ok(read) = read
            && deserializer.end().is_ok()
        {
            return Ok(read);
        }
    }
    read_value(message, serde_json::from_slice(text).map_err(not_json)?, config)
        .map_err(|cause| invalid(format!("the JSON is not a valid {}: {cause}", message.full_name())))
}

/// The slow way, which is exact about numbers and says where a fault is.
pub(super) fn read_value(
    message: &MessageDescriptor,
    mut value: Value,
    config: &HttpConfig,
) -> Result<DynamicMessage, String> {
    numbers::check_message(message, &mut value)?;
    let mut track = serde_path_to_error::Track::new();
    let deserializer = serde_path_to_error::Deserializer::new(value, &mut track);
    let read = DynamicMessage::deserialize_with_options(message.clone(), deserializer, &read_options(config));
    let mut read = read.map_err(|error| {
        let path = track.path();
        if path.iter().next().is_none() { error.to_string() } else { format!("{path}: {error}") }
    })?;
    any::after_reading(&mut read);
    Ok(read)
}

fn read_options(config: &HttpConfig) -> DeserializeOptions {
    DeserializeOptions::new().deny_unknown_fields(!config.ignore_unknown_fields)
}

pub(super) fn not_json(error: serde_json::Error) -> Status {
    invalid(format!("the body is malformed JSON: {error}"))
}

fn invalid(message: String) -> Status {
    status::error(Code::InvalidArgument, "JSON_INVALID", message)
}

/// Reads base64 in either alphabet, padded or not.
pub(super) fn base64(text: &[u8]) -> Result<Vec<u8>, String> {
    let standard = text.iter().map(|byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => *other,
    });
    status::BASE64.decode(standard.collect::<Vec<_>>()).map_err(|error| format!("it is not base64: {error}"))
}

pub(super) fn decode_reply(message: &MessageDescriptor, bytes: Bytes) -> Result<DynamicMessage, Status> {
    DynamicMessage::decode(message.clone(), bytes)
        .map_err(|error| replies::malformed(format!("is not a valid {}: {error}", message.full_name())))
}

/// The JSON of a whole reply, from its wire format.
pub(super) fn write_reply(types: &Types, reply: Bytes, config: &HttpConfig) -> Result<Vec<u8>, Status> {
    let layout = types.output_layout().filter(|_| !config.emit_default_values);
    match layout.and_then(|layout| direct::write(layout, &reply, config.use_proto_names)) {
        Some(text) => Ok(text),
        None => write(&decode_reply(&types.output, reply)?, config),
    }
}

/// Writes a message on one line.
pub(super) fn write(message: &DynamicMessage, config: &HttpConfig) -> Result<Vec<u8>, Status> {
    match serialize(message, config) {
        Ok(text) if !any::may_be_miswritten(&text) => Ok(text),
        _ => {
            let mut message = message.clone();
            any::before_writing(&mut message);
            Ok(any::after_writing(&serialize(&message, config)?))
        }
    }
}

fn serialize(message: &DynamicMessage, config: &HttpConfig) -> Result<Vec<u8>, Status> {
    let options = SerializeOptions::new()
        .skip_default_fields(!config.emit_default_values)
        .use_proto_field_name(config.use_proto_names);
    let mut serializer = serde_json::Serializer::with_formatter(Vec::with_capacity(256), Shallow::default());
    message.serialize_with_options(&mut serializer, &options).map_err(|error| {
        let message = format!("the reply cannot be written as JSON: {error}; ask for binary messages");
        status::error(Code::Internal, "REPLY_NOT_JSON", message)
    })?;
    Ok(serializer.into_inner())
}

pub(super) fn reply_as_value(method: &Method, reply: Bytes, config: &HttpConfig) -> Option<prost_types::Value> {
    let text = write_reply(types(method).ok()?, reply, config).ok()?;
    let value = prost_types::Value::default().descriptor();
    read(&value, &text, config).ok()?.transcode_to().ok()
}

/// Compact JSON that stops before its nesting could exhaust the stack or the memory.
#[derive(Default)]
struct Shallow {
    objects: usize,
    /// The depth of each open object that has an `@type`.
    anys: Vec<usize>,
    in_key: bool,
}

impl Formatter for Shallow {
    fn begin_object<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.objects += 1;
        if self.objects > MAX_REPLY_DEPTH || self.anys.len() > MAX_NESTED_ANYS {
            return Err(io::Error::other("it is nested too deeply"));
        }
        writer.write_all(b"{")
    }

    fn end_object<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        self.anys.pop_if(|depth| *depth == self.objects);
        self.objects -= 1;
        writer.write_all(b"}")
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.in_key = first;
        if first { Ok(()) } else { writer.write_all(b",") }
    }

    fn write_string_fragment<W: ?Sized + io::Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        if std::mem::take(&mut self.in_key) && fragment == "@type" {
            self.anys.push(self.objects);
        }
        writer.write_all(fragment.as_bytes())
    }
}
