//! Writes replies as one body, as lines or an array of JSON, or as server-sent events.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use gateway_transport::body::Body;
use gateway_transport::metadata::{DURABLE, JOB};
use gateway_transport::replies::Next;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, LOCATION};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, MessageDescriptor, ReflectMessage, Value};
use serde_json::json;
use serde_json::value::RawValue;
use tidegate_rpc::Reason;
use tonic::{Code, Status};

use super::{Target, is_http_body};
use crate::protocols::dialect::{Content, Dialect, JSON};
use crate::protocols::exchange::Messages;
use crate::protocols::{AnsweredBy, Describer, HttpConfig, json, late_types, records, streamed};
use crate::schema::Method;
use crate::schema::compatibility::namesake;

pub(super) const EVENT_STREAM: &str = "text/event-stream";
/// The event id that a stream ends with, and that a browser sends back when it reconnects.
pub(super) const END_OF_EVENTS: &str = "end";
const OCTETS: HeaderValue = HeaderValue::from_static("application/octet-stream");

pub(super) async fn single(
    target: Target,
    dialect: Dialect,
    mut headers: HeaderMap,
    messages: Messages,
    accepts_gzip: bool,
) -> Response<Body> {
    let outcome = async {
        let (message, trailers) = messages.single().await?;
        dialect.add_trailers(&mut headers, &trailers);
        match accepted_job(&headers, &target.config) {
            Some(location) => {
                headers.insert(LOCATION, location);
                Ok((StatusCode::ACCEPTED, Content::new(JSON, "{}")))
            }
            None => Ok((StatusCode::OK, target.render(message).await?)),
        }
    };
    match outcome.await {
        Ok((status, content)) => {
            let mut response = content.into_response(headers, accepts_gzip).await;
            *response.status_mut() = status;
            response
        }
        Err(error) => dialect.failure(&error, headers, target.knowing_details(&error).await.pool()),
    }
}

/// Where the result will be, for a durable call that has been journaled but has not run.
fn accepted_job(headers: &HeaderMap, config: &HttpConfig) -> Option<HeaderValue> {
    let job = headers.get(JOB).filter(|_| headers.get(DURABLE).is_some_and(|v| v == "accepted"))?;
    HeaderValue::try_from([config.prefix().as_bytes(), b"/tidegate/v1/calls/", job.as_bytes()].concat()).ok()
}

/// Holds the headers until the first reply, so that a call that fails at once gets its HTTP status.
pub(super) async fn stream(
    target: Target,
    dialect: Dialect,
    mut headers: HeaderMap,
    messages: Messages,
    events: bool,
) -> Response<Body> {
    let raw = target.gives_raw(target.replier());
    let mut replies = Box::pin(rendered(target, messages).fuse());
    let first = match replies.next().await.transpose() {
        Ok(first) => first,
        Err((error, target)) => return dialect.failure(&error, headers, target.pool()),
    };
    let raw_type = first.as_ref().map_or(OCTETS, |first| first.content_type.clone());
    let replies = stream::iter(first.map(Ok)).chain(replies).map(|reply| reply.map(|content| content.bytes));
    let error_json = move |(error, target): (Status, Target)| dialect.error_json(&error, target.pool());
    let (content_type, body) = if raw {
        (raw_type, streamed(replies.map_err(|(error, _)| error)))
    } else if events {
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        let events = replies.map(move |reply| match reply {
            Ok(reply) => [b"data: ", &*reply, b"\n\n"].concat().into(),
            Err(error) => format!("event: error\ndata: {}\n\n", error_json(error)).into(),
        });
        let end = Bytes::from(format!("id: {END_OF_EVENTS}\n\n"));
        (HeaderValue::from_static(EVENT_STREAM), records(events.chain(stream::iter([end]))))
    } else if dialect == Dialect::Google {
        (HeaderValue::from_static(JSON), records(array(replies.map_err(error_json))))
    } else {
        let lines = replies.map(move |reply| match reply {
            Ok(reply) => [&*reply, b"\n"].concat().into(),
            Err(error) => format!("{}\n", json!({ "error": error_json(error) })).into(),
        });
        (HeaderValue::from_static("application/x-ndjson"), records(lines))
    };
    headers.insert(CONTENT_TYPE, content_type);
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    response
}

/// An error leaves the array unfinished, and its own object too, which some clients would take for one more reply.
fn array(replies: impl Stream<Item = Result<Bytes, serde_json::Value>>) -> impl Stream<Item = Bytes> {
    async_stream::stream! {
        yield Bytes::from("[");
        let mut comma = "";
        for await reply in replies {
            match reply {
                Ok(reply) => yield [comma.as_bytes(), &reply].concat().into(),
                Err(error) => {
                    yield format!("{comma}{{\"error\":{error}").into();
                    return;
                }
            }
            comma = ",\n";
        }
        yield Bytes::from("]");
    }
}

/// Ends after the first error, which comes with a target that can decode its details.
fn rendered(target: Target, mut messages: Messages) -> impl Stream<Item = Result<Content, (Status, Target)>> {
    async_stream::stream! {
        let error = loop {
            match messages.next().await {
                Next::Item(message) => match target.render(message).await {
                    Ok(content) => yield Ok(content),
                    Err(error) => break error,
                },
                Next::End(ending) if ending.code() == Code::Ok => return,
                Next::End(error) => break error,
            }
        };
        messages.give_up(&error);
        let target = target.knowing_details(&error).await;
        yield Err((error, target));
    }
}

impl Target {
    fn replier(&self) -> &Arc<Method> {
        self.answered_by.as_ref().map_or(&self.method, |it| &it.method)
    }

    fn describer(&self) -> Option<&dyn Describer> {
        AnsweredBy::describer_of(self.answered_by.as_ref(), &self.schemas)
    }

    async fn knowing_details(self, error: &Status) -> Self {
        let Some(describer) = self.describer() else { return self };
        let method = Box::pin(late_types::knowing_details(describer, self.replier(), error)).await;
        Self { answered_by: Some(AnsweredBy { method, describer: None }), ..self }
    }

    fn pool(&self) -> Option<&DescriptorPool> {
        self.replier().types.as_ref().ok().map(|types| types.output.parent_pool())
    }

    /// The field of `output` that is the response's body, unless all of it is.
    fn response_field(&self, output: &MessageDescriptor) -> Result<Option<FieldDescriptor>, Status> {
        let Some(field) = self.binding().and_then(|it| it.response_body.as_ref()) else { return Ok(None) };
        let absent = || Reason::ReplyNotJson.error(format!("the replica that answered has no {}", field.full_name()));
        namesake(field, output).map(Some).ok_or_else(absent)
    }

    fn gives_raw(&self, replier: &Method) -> bool {
        let is_raw = |output| self.response_field(output).is_ok_and(|field| is_http_body(output, field.as_ref()));
        self.binding.is_some() && replier.types.as_ref().is_ok_and(|types| is_raw(&types.output))
    }

    async fn render(&self, message: Bytes) -> Result<Content, Status> {
        let target = self.clone();
        late_types::convert_reply(self.describer(), self.replier(), message, move |replier, message| {
            let (types, is_raw) = (json::types(&replier)?, target.gives_raw(&replier));
            let field = target.response_field(&types.output)?;
            if field.is_none() && !is_raw {
                return Ok(Content::new(JSON, json::write_reply(types, message, &target.config)?));
            }
            let reply = json::decode_reply(&types.output, message)?;
            let value = field.as_ref().map(|field| reply.get_field(field));
            match (value.as_deref().map_or(Some(&reply), Value::as_message), &field) {
                (Some(part), _) if is_raw => Ok(raw_content(part)),
                (None, Some(field)) => Ok(Content::new(JSON, field_json(&reply, field, &target.config)?)),
                (part, _) => Ok(Content::new(JSON, json::write(part.unwrap_or(&reply), &target.config)?)),
            }
        })
        .await
    }
}

fn raw_content(body: &DynamicMessage) -> Content {
    let content_type = body.get_field_by_name("content_type");
    let content_type = content_type.and_then(|text| text.as_str().filter(|text| !text.is_empty())?.parse().ok());
    let bytes = body.get_field_by_name("data").and_then(|data| data.as_bytes().cloned());
    Content { content_type: content_type.unwrap_or(OCTETS), bytes: bytes.unwrap_or_default() }
}

/// The JSON of a field that is not one message. prost-reflect writes only messages, so it is cut out of one.
fn field_json(reply: &DynamicMessage, field: &FieldDescriptor, config: &HttpConfig) -> Result<String, Status> {
    let mut alone = DynamicMessage::new(reply.descriptor());
    alone.set_field(field, reply.get_field(field).into_owned());
    let emit_default_values = config.emit_default_values || !alone.has_field(field);
    let text = json::write(&alone, &HttpConfig { emit_default_values, ..config.clone() })?;
    let fields: HashMap<String, &RawValue> = serde_json::from_slice(&text).unwrap_or_default();
    let name = if config.use_proto_names { field.name() } else { field.json_name() };
    Ok(fields.get(name).map_or("null", |value| value.get()).to_owned())
}
