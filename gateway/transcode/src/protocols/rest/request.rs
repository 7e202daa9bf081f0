//! Makes gRPC messages from the path, the query and the body.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use gateway_transport::envelope;
use http::Uri;
use http::header::{CONTENT_TYPE, ORIGIN};
use http::request::Parts;
use prost_reflect::{DynamicMessage, FieldDescriptor, Value};
use serde_json::value::RawValue;
use tonic::Status;

use super::parameters::{self, Parameter};
use super::{Target, field_mask, is_http_body};
use crate::protocols::late_types::Latest;
use crate::protocols::media::Media;
use crate::protocols::{json, refusal};
use crate::schema::BodyRule;
use crate::schema::layout::Form;

#[derive(Clone)]
pub(super) struct Builder {
    target: Target,
    uri: Uri,
    parameters: Vec<Parameter>,
    format: Format,
}

#[derive(Clone)]
enum Format {
    Json,
    /// A `google.api.HttpBody` with this content type.
    Raw(String),
    /// Only an empty body will do. Any other gets this error.
    Unsupported(Status),
}

impl Builder {
    pub(super) fn new(target: Target, request: &Parts) -> Result<Self, Status> {
        let (parameters, headers) = (parameters::read(&target, &request.uri)?, &request.headers);
        let takes_raw = target.binding.is_some() && *target.body_rule() != BodyRule::None;
        let format = match Media::of(headers) {
            _ if takes_raw && is_http_body(&target.types()?.input, target.body_rule().field()) => {
                let content_type = headers.get(CONTENT_TYPE).map(|value| String::from_utf8_lossy(value.as_bytes()));
                Format::Raw(content_type.unwrap_or_default().into_owned())
            }
            Media::Json | Media::JsonLines => Format::Json,
            Media::Unstated if !headers.contains_key(ORIGIN) => Format::Json,
            media => {
                let error = refusal::content_type(headers, "application/json in UTF-8");
                // An empty body in an unknown codec may mean anything, where a body is expected.
                if media != Media::Unstated && *target.body_rule() != BodyRule::None {
                    return Err(error);
                }
                Format::Unsupported(error)
            }
        };
        Ok(Self { target, uri: request.uri.clone(), parameters, format })
    }

    /// The framed messages of the call.
    pub(super) async fn build(mut self, body: Bytes, latest: &Latest) -> Result<Bytes, Status> {
        let (schemas, first) = (self.target.schemas.clone(), self.target.method.clone());
        let asked = self.target.hidden.allows_questions().then_some(&schemas);
        let size = body.len();
        let encode = move |method| {
            if !Arc::ptr_eq(&method, &self.target.method) {
                self.target = self.target.with(method);
                self.parameters = parameters::read(&self.target, &self.uri)?;
            }
            self.frame(body)
        };
        latest.encode(asked, &first, size, encode).await
    }

    fn frame(&self, body: Bytes) -> Result<Bytes, Status> {
        let text = json::trim(&body).trim_ascii_start();
        match &self.format {
            Format::Raw(content_type) => Ok(envelope::encode(0, &self.with_parameters(self.raw(content_type, body)?)?)),
            Format::Unsupported(error) if !text.is_empty() => Err(error.clone()),
            _ if *self.target.body_rule() == BodyRule::None => match text {
                b"" | b"{}" => self.frame_json(b""),
                _ => Err(refusal::malformed("this path takes no body; put the fields in the query")),
            },
            _ if self.target.method.client_streaming => self.frame_each(text),
            _ => self.frame_json(&body),
        }
    }

    fn with_parameters(&self, mut message: DynamicMessage) -> Result<Vec<u8>, Status> {
        self.parameters.iter().try_for_each(|parameter| parameter.apply(&mut message))?;
        Ok(json::wire::encode(&message))
    }

    /// A client stream is JSON values one after another, or one array of them.
    fn frame_each(&self, text: &[u8]) -> Result<Bytes, Status> {
        let limit = self.target.config.max_body_size;
        json::survey(text, &self.target.config)?;
        let mut framed = Vec::new();
        let mut add = |item: &RawValue| {
            framed.extend_from_slice(&self.frame_json(item.get().as_bytes())?);
            // Parameters are copied into every message, so the whole can outgrow the body.
            if framed.len() > limit { Err(refusal::too_large(limit)) } else { Ok(()) }
        };
        if text.starts_with(b"[") && !self.target.body_rule().field().is_some_and(FieldDescriptor::is_list) {
            serde_json::from_slice::<Vec<&RawValue>>(text).map_err(json::not_json)?.into_iter().try_for_each(add)?;
        } else {
            for item in serde_json::Deserializer::from_slice(text).into_iter() {
                add(item.map_err(json::not_json)?)?;
            }
        }
        Ok(framed.into())
    }

    fn frame_json(&self, text: &[u8]) -> Result<Bytes, Status> {
        let (types, config, text) = (self.target.types()?, &self.target.config, json::trim(text));
        let body = text;
        let text = match self.target.body_rule().field() {
            Some(field) if !text.is_empty() => {
                // Checked to be one value, so that it cannot reach other fields.
                let value: &RawValue = serde_json::from_slice(text).map_err(json::not_json)?;
                if value.get() == "null" && field.kind().as_message().is_some_and(|it| Form::of(it) != Form::Value) {
                    return Err(json::invalid(format!("the body is null; send the value of {}", field.name())));
                }
                Cow::Owned(format!("{{\"{}\":{value}}}", field.name()).into_bytes())
            }
            _ => Cow::Borrowed(text),
        };
        if let Some((mask, resource)) = self.target.binding().and_then(|it| it.update_mask.as_ref()) {
            let mut message = json::read(&types.input, &text, config, &self.target.hidden)?;
            self.parameters.iter().try_for_each(|parameter| parameter.apply(&mut message))?;
            field_mask::complete(&mut message, mask, resource, body);
            return Ok(envelope::encode(0, &json::wire::encode(&message)));
        }
        let taken = self.parameters.iter().map(Parameter::top_field_number);
        let message = match json::read_directly(types.input_layout(), &text, taken, config) {
            Some(body) if self.parameters.is_empty() => body,
            Some(body) => {
                // Two encoded messages with no field in common make one.
                let mut both = [self.with_parameters(DynamicMessage::new(types.input.clone()))?, body].concat();
                json::wire::sort_fields(&mut both, |_| false);
                both
            }
            None => self.with_parameters(json::read(&types.input, &text, config, &self.target.hidden)?)?,
        };
        Ok(envelope::encode(0, &message))
    }

    fn raw(&self, content_type: &str, data: Bytes) -> Result<DynamicMessage, Status> {
        let mut message = DynamicMessage::new(self.target.types()?.input.clone());
        let raw = match self.target.body_rule().field() {
            Some(field) => message.get_field_mut(field).as_message_mut().expect("it is an HttpBody"),
            None => &mut message,
        };
        (raw.try_set_field_by_name("content_type", Value::String(content_type.to_owned())))
            .and_then(|()| raw.try_set_field_by_name("data", Value::Bytes(data)))
            .map_err(|_| refusal::no_json(&self.target.method, "its google.api.HttpBody is not the usual one"))?;
        Ok(message)
    }
}
