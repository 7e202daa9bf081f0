//! The JSON body of a call in a job, in whose strings `${task.field.path}` stands for a part of another call's reply.

use std::borrow::Cow;

use bytes::Bytes;
use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, ReflectMessage, Value};
use tidegate_proto::internal::calls::v1::ReplyValue;
use tidegate_rpc::MAX_CALL_BODY_BYTES;

use super::fault::{Fault, excerpt};
use super::read::Reader;
use super::reference::{Reference, TEXT, type_name};
use super::tree::Json;
use super::write::Writer;
use super::{HttpConfig, as_value, survey, trim, wire};
use crate::schema::field_named;
use crate::schema::layout::Form;

const MAX_REFERENCES: usize = 1000;
const MAX_REFERENCE_BYTES: usize = 512;
/// They travel in one message with the request and the reply.
const MAX_VALUE_BYTES: usize = 2 << 20;

/// What a reference stands for.
pub struct Referred {
    pub type_name: String,
    /// Empty if it is not set. `None` before there is a reply, and the request then has a default in its place.
    pub json: Option<String>,
}

#[derive(Debug, PartialEq)]
enum Piece<'a> {
    Text(&'a str),
    /// What stands between `${` and `}`.
    Reference(&'a str),
}

/// The encoded request that `body` makes. The same values always give the same bytes.
pub fn fill(
    input: &MessageDescriptor,
    body: &str,
    look_up: impl FnMut(&str) -> Result<Referred, String>,
) -> Result<Bytes, String> {
    let too_large = |what, size| format!("its {what} has {size} bytes, and the limit is {MAX_CALL_BODY_BYTES}");
    if body.len() > MAX_CALL_BODY_BYTES {
        return Err(too_large("body", body.len()));
    }
    let text = trim(body.as_bytes());
    survey(text, &HttpConfig::default()).map_err(|_| "its body is nested too deeply, or has too many values")?;
    let mut json = Json::parse(text).map_err(|error| format!("its body is malformed JSON: {error}"))?;
    let in_body = |fault: Fault| format!("its body is no {}: {fault}", input.full_name());
    Filler { look_up, references: 0, bytes: 0 }.fill(&mut json).map_err(|fault| format!("in its body, {fault}"))?;
    let reader = Reader::STRICT;
    let Some(Value::Message(request)) = reader.field(&Kind::Message(input.clone()), false, &json).map_err(in_body)?
    else {
        return Err("its body refers to a message that is not set".to_owned());
    };
    let encoded = wire::encode(&request);
    if encoded.len() > MAX_CALL_BODY_BYTES { Err(too_large("request", encoded.len())) } else { Ok(encoded.into()) }
}

/// A body as it was written, if a `Value` can hold it.
pub fn as_written(body: &str) -> Option<prost_types::Value> {
    as_value(body.as_bytes(), &HttpConfig::default())
}

/// The type of what `path` names in a reply. An empty one names all of it.
pub fn type_at(output: &MessageDescriptor, path: &str) -> Result<String, String> {
    Ok(match fields_along(output, path)?.last() {
        Some(field) => type_name(&field.kind(), field.is_list()),
        None => type_name(&Kind::Message(output.clone()), false),
    })
}

/// What each of `paths` names in `reply`.
pub fn values_in(output: &MessageDescriptor, reply: Bytes, paths: &[String]) -> Vec<ReplyValue> {
    let reply = DynamicMessage::decode(output.clone(), reply);
    let reply = reply.map_err(|error| format!("the reply is no {}: {error}", output.full_name()));
    let mut bytes = 0;
    let mut read = |path: &str| {
        if bytes <= MAX_VALUE_BYTES {
            let json = json_at(reply.as_ref()?, path)?;
            bytes += json.len();
            if bytes <= MAX_VALUE_BYTES {
                return Ok((type_at(output, path)?, json));
            }
        }
        Err(format!("other calls may read {MAX_VALUE_BYTES} bytes of one reply, as JSON"))
    };
    let value = |path: &String| match read(path) {
        Ok((r#type, json)) => ReplyValue { name: path.clone(), r#type, json, fault: String::new() },
        Err(fault) => ReplyValue { name: path.clone(), fault, ..ReplyValue::default() },
    };
    paths.iter().map(value).collect()
}

fn fields_along(output: &MessageDescriptor, path: &str) -> Result<Vec<FieldDescriptor>, String> {
    let mut fields: Vec<FieldDescriptor> = Vec::new();
    for name in path.split('.').filter(|_| !path.is_empty()) {
        let message = match fields.last().map(|parent| (parent, parent.kind())) {
            None => output.clone(),
            Some((parent, Kind::Message(inner)))
                if !parent.is_list() && !parent.is_map() && Form::of(&inner) == Form::Fields =>
            {
                inner
            }
            Some((parent, kind)) => {
                let kind = type_name(&kind, parent.is_list());
                return Err(format!("{} is of type {kind}, which a reference can only take whole", parent.name()));
            }
        };
        fields.push(field_named(&message, name).map_err(|fault| {
            let known: Vec<_> = message.fields().take(20).map(|field| field.name().to_owned()).collect();
            format!("{fault}; it has {}", if known.is_empty() { "none".to_owned() } else { known.join(", ") })
        })?);
    }
    Ok(fields)
}

/// Empty if the field, or a message on the way to it, is not set.
fn json_at(reply: &DynamicMessage, path: &str) -> Result<String, String> {
    let (mut message, mut text) = (reply, Vec::new());
    let mut writer = Writer::new(&mut text, false, false);
    let written = match fields_along(&reply.descriptor(), path)?.split_last() {
        None => writer.message(reply),
        Some((last, parents)) => {
            for parent in parents {
                let inner = message.fields().find(|(field, _)| field == parent).and_then(|(_, it)| it.as_message());
                let Some(inner) = inner else { return Ok(String::new()) };
                message = inner;
            }
            if last.supports_presence() && !message.has_field(last) {
                return Ok(String::new());
            }
            writer.value(&last.kind(), &message.get_field(last))
        }
    };
    written.map_err(|fault| fault.to_string())?;
    String::from_utf8(text).map_err(|error| error.to_string())
}

/// Puts what references stand for in their places, and counts them.
struct Filler<F> {
    look_up: F,
    references: usize,
    bytes: usize,
}

impl<F: FnMut(&str) -> Result<Referred, String>> Filler<F> {
    fn fill(&mut self, json: &mut Json<'_>) -> Result<(), Fault> {
        match json {
            Json::String(text) if text.contains("${") => *json = self.fill_text(text)?,
            Json::Array(items) => {
                for (place, item) in items.iter_mut().enumerate() {
                    self.fill(item).map_err(|fault| fault.in_item(place))?;
                }
            }
            Json::Object(members) => {
                for (name, value) in members {
                    self.fill(value).map_err(|fault| fault.in_member(name))?;
                    if name.contains("${") {
                        let key =
                            literal(&pieces(name)?).ok_or("a key cannot have a reference; write $${ for a plain ${");
                        *name = Cow::Owned(key.map_err(|fault| Fault::from(fault).in_member(name))?);
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn fill_text(&mut self, written: &str) -> Result<Json<'static>, Fault> {
        let pieces = pieces(written)?;
        if let Some(text) = literal(&pieces) {
            return Ok(Json::String(text.into()));
        }
        if let [Piece::Reference(alone)] = pieces[..] {
            return Ok(Json::Reference(Box::new(self.reference(alone)?)));
        }
        let (mut text, mut is_known) = (String::new(), true);
        for piece in pieces {
            let reference = match piece {
                Piece::Text(part) => {
                    text += part;
                    continue;
                }
                Piece::Reference(inner) => self.reference(inner)?,
            };
            if !reference.is_scalar() {
                let Reference { written, type_name, .. } = reference;
                return Err(format!("{written} is of type {type_name}, and only a scalar can stand within text").into());
            }
            match reference.json.as_deref() {
                None => is_known = false,
                Some("") => return Err(reference.unset()),
                Some(json) => text += &serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()),
            }
        }
        let json = is_known.then(|| serde_json::Value::from(text).to_string());
        Ok(Json::Reference(Box::new(Reference { written: format!("{written:?}"), type_name: TEXT.to_owned(), json })))
    }

    fn reference(&mut self, inner: &str) -> Result<Reference, Fault> {
        let written = format!("${{{inner}}}");
        self.references += 1;
        if self.references > MAX_REFERENCES {
            return Err(format!("a body may have {MAX_REFERENCES} references").into());
        }
        let Referred { type_name, json } = (self.look_up)(inner).map_err(|fault| format!("{written}: {fault}"))?;
        self.bytes += json.as_ref().map_or(0, String::len);
        if self.bytes > MAX_CALL_BODY_BYTES {
            return Err(format!("the references yield more than {MAX_CALL_BODY_BYTES} bytes").into());
        }
        Ok(Reference { written, type_name, json })
    }
}

fn pieces(mut rest: &str) -> Result<Vec<Piece<'_>>, String> {
    let mut pieces = Vec::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            pieces.extend([Piece::Text(before), Piece::Text("${")]);
            rest = after;
            continue;
        }
        let is_sound = |(inner, _): &(&str, &str)| {
            inner.len() <= MAX_REFERENCE_BYTES && inner.split('.').all(|name| !name.trim().is_empty())
        };
        let (inner, after) = after.split_once('}').filter(is_sound).ok_or_else(|| {
            format!("${{{} is no reference such as ${{task.field}}; write $${{ for a plain ${{", excerpt(after))
        })?;
        pieces.extend((!before.is_empty()).then_some(Piece::Text(before)));
        pieces.push(Piece::Reference(inner.trim()));
        rest = after;
    }
    pieces.extend((!rest.is_empty()).then_some(Piece::Text(rest)));
    Ok(pieces)
}

/// `None` if any of them is a reference.
fn literal(pieces: &[Piece<'_>]) -> Option<String> {
    pieces.iter().map(|piece| if let Piece::Text(text) = piece { Some(*text) } else { None }).collect()
}

#[cfg(test)]
mod tests;
