//! ProtoJSON, in which a value arrives exactly or is refused.
//!
//! `read` and `write` convert any message, and their errors name the field. `direct` is a short cut beside them.
//! prost-reflect gives the descriptors and the tree of a message. Its own JSON is not used, because it changes values
//! without a word: it rounds integers, cuts times short, drops -0.0 and writes NaN as `null`.

mod direct;
mod fault;
pub(super) mod numbers;
mod read;
mod recode;
pub mod redacted;
mod reference;
mod salvage;
mod survey;
pub mod template;
#[cfg(test)]
mod tests;
mod tree;
mod well_known;
pub(super) mod wire;
mod write;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;
use gateway_transport::replies;
use prost_reflect::{DynamicMessage, MessageDescriptor, ReflectMessage};
use tidegate_rpc::Reason;
use tonic::Status;

pub(super) use self::fault::UnknownType;
use self::read::Reader;
pub use self::recode::recode;
pub(super) use self::survey::{MAX_DEPTH, survey};
use self::tree::Json;
pub(super) use self::well_known::snake_case;
use self::write::Writer;
use super::{HttpConfig, refusal};
use crate::schema::layout::Layout;
use crate::schema::{HiddenTypes, Method, Types};

/// Each level of JSON takes three messages in a `Value`, and the messages around that `Value` take a few more.
const MAX_VALUE_DEPTH: usize = MAX_DEPTH / 3 - 1;

pub(super) fn types(method: &Method) -> Result<&Types, Status> {
    method.types.as_ref().map_err(|reason| refusal::no_json(method, reason))
}

/// A text without its byte order mark and surrounding space.
pub(super) fn trim(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii_end()
}

/// The wire format of an ordinary request that leaves alone the fields numbered `taken`. [`read()`] takes any other.
pub(super) fn read_directly(
    layout: Option<&Layout>,
    text: &[u8],
    taken: impl Iterator<Item = u32>,
    config: &HttpConfig,
) -> Option<Vec<u8>> {
    let (layout, text) = (layout?, trim(text));
    if text.is_empty() || survey(text, config).is_err() {
        return None;
    }
    direct::read(layout, text, taken)
}

/// Reads a request. No text at all is the empty message.
pub(super) fn read(
    message: &MessageDescriptor,
    text: &[u8],
    config: &HttpConfig,
    hidden: &HiddenTypes,
) -> Result<DynamicMessage, Status> {
    let text = trim(text);
    if text.is_empty() {
        return Ok(DynamicMessage::new(message.clone()));
    }
    if matches!(text, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err(invalid("the body is in UTF-16; save it as UTF-8".to_owned()));
    }
    survey(text, config)?;
    let json = Json::parse(text).map_err(not_json)?;
    let reader = Reader { ignore_unknown: config.ignore_unknown_fields, depth: 0, hidden };
    reader.message(message, &json).map_err(|fault| {
        fault.into_status(|fault| invalid(format!("the JSON is not a valid {}: {fault}", message.full_name())))
    })
}

/// Reads a well-known type whose JSON is a string, from that string's contents.
pub(super) fn read_string(message: &MessageDescriptor, text: &str) -> Result<DynamicMessage, String> {
    Reader::STRICT.message(message, &Json::String(text.into())).map_err(|fault| fault.to_string())
}

pub(super) fn not_json(error: serde_json::Error) -> Status {
    invalid(format!("the body is malformed JSON: {error}"))
}

pub(super) fn invalid(message: String) -> Status {
    Reason::JsonInvalid.error(message)
}

/// Reads base64 in either alphabet, padded or not.
pub(super) fn base64(text: &[u8]) -> Result<Vec<u8>, String> {
    // The spare bits of the last character belong to no byte, and protobuf's parsers ignore them.
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new()
            .with_decode_padding_mode(DecodePaddingMode::Indifferent)
            .with_decode_allow_trailing_bits(true),
    );
    let standard = text.iter().map(|byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => *other,
    });
    LENIENT.decode(standard.collect::<Vec<_>>()).map_err(|error| format!("it is not base64: {error}"))
}

pub(super) fn decode_reply(message: &MessageDescriptor, bytes: Bytes) -> Result<DynamicMessage, Status> {
    salvage::decode(message, bytes)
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
    let mut text = Vec::with_capacity(256);
    Writer::new(&mut text, config.use_proto_names, config.emit_default_values).message(message).map_err(|fault| {
        fault.into_status(|fault| {
            Reason::ReplyNotJson.error(format!("the reply cannot be written as JSON: {fault}; ask for binary messages"))
        })
    })?;
    Ok(text)
}

/// The JSON of a reply as a `Value`, if a protobuf library could decode that `Value`.
pub(super) fn reply_as_value(
    method: &Method,
    reply: Bytes,
    config: &HttpConfig,
) -> Result<Option<prost_types::Value>, Status> {
    Ok(as_value(&write_reply(types(method)?, reply, config)?, config))
}

/// The same for a request, all of which must fit the schema.
pub(super) fn request_as_value(
    method: &Method,
    request: Bytes,
    config: &HttpConfig,
) -> Result<Option<prost_types::Value>, Status> {
    let Ok(request) = DynamicMessage::decode(types(method)?.input.clone(), request) else { return Ok(None) };
    Ok(as_value(&write(&request, config)?, config))
}

fn as_value(text: &[u8], config: &HttpConfig) -> Option<prost_types::Value> {
    if survey(text, config).ok()?.depth > MAX_VALUE_DEPTH {
        return None;
    }
    let value = prost_types::Value::default().descriptor();
    read(&value, text, config, HiddenTypes::NONE).ok()?.transcode_to().ok()
}
