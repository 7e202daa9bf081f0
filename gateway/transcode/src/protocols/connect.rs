//! The Connect protocol: unary calls by POST and GET, and streams.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use gateway_transport::body::Body;
use gateway_transport::buffers::Held;
use gateway_transport::envelope::{self, COMPRESSED, Decoder};
use gateway_transport::replies::Next;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Uri};
use prost_reflect::DescriptorPool;
use serde_json::json;
use tidegate_rpc::{Reason, catalog};
use tonic::{Code, Status};

use super::compression::{self, GZIP, WORTH_COMPRESSING};
use super::dialect::{Content, Dialect, JSON};
use super::exchange::{self, Exchange, Messages, Requests};
use super::late_types::{self, Latest};
use super::upload::RequestBody;
use super::{AnsweredBy, HttpConfig, json, media, records, refusal, response, rest};
use crate::schema::{HiddenTypes, Method, Schemas};

pub(super) const VERSION: HeaderName = HeaderName::from_static("connect-protocol-version");
pub(super) const TIMEOUT: HeaderName = HeaderName::from_static("connect-timeout-ms");
const STREAM_ENCODING: HeaderName = HeaderName::from_static("connect-content-encoding");
const STREAM_ACCEPT_ENCODING: HeaderName = HeaderName::from_static("connect-accept-encoding");
/// The flag of the envelope that ends a response.
const END_OF_STREAM: u8 = 0x02;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Codec {
    Proto,
    Json,
}

pub(super) fn parse_timeout(value: &HeaderValue) -> Result<Duration, Status> {
    let digits = value.to_str().ok().filter(|text| text.len() <= 10 && text.bytes().all(|byte| byte.is_ascii_digit()));
    (digits.and_then(|digits| digits.parse().ok()).map(Duration::from_millis))
        .ok_or_else(|| refusal::malformed(format!("{TIMEOUT} {value:?} is malformed; send up to 10 digits")))
}

/// The method that a request names, and the translation of its messages.
#[derive(Clone)]
struct Target {
    /// Binary messages need no schema, so there may be none.
    method: Option<Arc<Method>>,
    codec: Codec,
    config: Arc<HttpConfig>,
    schemas: Schemas,
    hidden: HiddenTypes,
    latest: Latest,
    answered_by: Option<AnsweredBy>,
    /// Nobody may call it, so it is taken for a method with no schema, of which no refusal can tell anything.
    is_closed: bool,
}

impl Target {
    async fn find(exchange: &mut Exchange, codec: Codec, needs_schema: bool) -> Result<Self, Status> {
        let head = &exchange.head;
        if let Some(version) = head.headers.get(VERSION).filter(|version| *version != "1") {
            return Err(refusal::malformed(format!("{VERSION} {version:?} is not supported; send 1")));
        }
        let (path, needs_schema) = (head.uri.path(), needs_schema || codec == Codec::Json);
        let snapshot = exchange.schemas.when(|snapshot| !needs_schema || snapshot.method(path).is_some()).await;
        let (hidden, is_closed) = (snapshot.hidden_types(path), snapshot.is_closed(path));
        let method = snapshot.method(path).filter(|_| !is_closed).cloned();
        match &method {
            None if needs_schema && !is_closed => {
                return Err(refusal::unknown_path(Code::Unimplemented, head, &snapshot));
            }
            Some(method) if codec == Codec::Json => drop(json::types(method)?),
            _ => {}
        }
        Ok(Self {
            latest: method.as_ref().filter(|_| codec == Codec::Json).map(|it| Latest::of(it)).unwrap_or_default(),
            answered_by: None,
            method,
            codec,
            config: exchange.config.clone(),
            schemas: exchange.schemas.clone(),
            hidden,
            is_closed,
        })
    }

    async fn call(&mut self, exchange: Exchange, path: &str, requests: Requests) -> (HeaderMap, Messages) {
        let converted = self.method.as_ref().filter(|_| self.codec == Codec::Json).map(|it| (it, &self.latest));
        let (headers, mut messages) = exchange.call(path, requests, converted).await;
        self.answered_by = messages.answered_by.take();
        (headers, messages)
    }

    /// The method as the replica that answered has it.
    fn replier(&self) -> Option<&Arc<Method>> {
        self.answered_by.as_ref().map(|it| &it.method).or(self.method.as_ref())
    }

    /// The types for the details of an error.
    fn pool(&self) -> Option<&DescriptorPool> {
        self.replier()?.input().map(|input| input.parent_pool())
    }

    /// A request as a framed gRPC message.
    async fn request(&self, payload: Bytes) -> Result<Bytes, Status> {
        if self.is_closed {
            // A reload has just opened it.
            return Err(refusal::closed("this method"));
        }
        let (Some(method), Codec::Json) = (&self.method, self.codec) else { return Ok(envelope::encode(0, &payload)) };
        let (config, hidden, size) = (self.config.clone(), self.hidden.clone(), payload.len());
        let asked = hidden.allows_questions().then_some(&self.schemas);
        let encode = move |method: Arc<Method>| {
            let types = json::types(&method)?;
            let message = match json::read_directly(types.input_layout(), &payload, std::iter::empty(), &config) {
                Some(message) => message,
                None => json::wire::encode(&json::read(&types.input, &payload, &config, &hidden)?),
            };
            Ok(envelope::encode(0, &message))
        };
        self.latest.encode(asked, method, size, encode).await
    }

    async fn reply(&self, message: Bytes) -> Result<Bytes, Status> {
        let (Some(method), Codec::Json) = (self.replier(), self.codec) else { return Ok(message) };
        let (config, describer) =
            (self.config.clone(), AnsweredBy::describer_of(self.answered_by.as_ref(), &self.schemas));
        late_types::convert_reply(describer, method, message, move |method, message| {
            Ok(json::write_reply(json::types(&method)?, message, &config)?.into())
        })
        .await
    }

    /// Whether `error` says that there is no such procedure, to which Connect gives another status than its code's.
    fn is_absent(&self, path: &str, error: &Status) -> bool {
        let is_described = || self.schemas.current().has_service(catalog::service_of(path));
        (error.code() == Code::Unimplemented && self.method.is_none())
            && match Reason::of(error) {
                Some(reason) => matches!(reason, Reason::ServiceUnknown | Reason::MethodUnknown),
                None => is_described(),
            }
    }
}

pub(super) async fn post(mut exchange: Exchange, codec: Codec) -> Result<Response<Body>, Status> {
    let target = Target::find(&mut exchange, codec, false).await?;
    let uri = exchange.head.uri.clone();
    let payload = exchange.read_body(uri.path());
    unary(exchange, target, payload).await
}

pub(super) fn is_get(uri: &Uri) -> bool {
    uri.query().is_some_and(|query| query.split('&').any(|pair| pair.starts_with("encoding=")))
}

pub(super) async fn get(mut exchange: Exchange) -> Result<Response<Body>, Status> {
    let uri = exchange.head.uri.clone();
    let mut query: HashMap<_, _> = rest::query_pairs(uri.query().unwrap_or_default()).collect();
    let message = query.remove("message").unwrap_or_default();
    let parameter = |name| String::from_utf8_lossy(query.get(name).map_or(&[][..], Vec::as_slice));
    let codec = match &*parameter("encoding") {
        "proto" => Codec::Proto,
        "json" => Codec::Json,
        other => return Err(refusal::unsupported(format!("the encoding is {other:?}; send json or proto"))),
    };
    let target = Target::find(&mut exchange, codec, true).await?;
    if !target.is_closed && !target.method.as_ref().is_some_and(|method| method.side_effect_free) {
        return Err(refusal::http_method(&exchange.head, "POST"));
    }
    let (base64, gzip) = (parameter("base64") == "1", compression::names_gzip(&parameter("compression"))?);
    let limit = exchange.size_limit(uri.path());
    let payload = async move {
        let decoded = if base64 { json::base64(&message) } else { Ok(message) };
        let payload = Bytes::from(decoded.map_err(|cause| refusal::malformed(format!("message: {cause}")))?);
        if gzip { compression::gunzip_request(payload, limit).await } else { Ok(payload) }
    };
    unary(exchange, target, payload).await
}

async fn unary(
    exchange: Exchange,
    mut target: Target,
    payload: impl Future<Output = Result<Bytes, Status>> + Send + 'static,
) -> Result<Response<Body>, Status> {
    let (uri, request) = (exchange.head.uri.clone(), &exchange.head.headers);
    if target.method.as_ref().is_some_and(|method| method.client_streaming || method.server_streaming) {
        return Err(refusal::content_type(request, "application/connect+proto or +json, since the method streams"));
    }
    let accepts_gzip = media::accepts(request, ACCEPT_ENCODING, "gzip");
    let converter = target.clone();
    let requests = Requests::whole(async move { converter.request(payload.await?).await });
    let (mut headers, messages) = target.call(exchange, uri.path(), requests).await;
    let outcome = async {
        let (message, trailers) = messages.single().await?;
        Ok((target.reply(message).await?, trailers))
    };
    Ok(match outcome.await {
        Ok((reply, trailers)) => {
            Dialect::Connect.add_trailers(&mut headers, &trailers);
            let content_type = if target.codec == Codec::Json { JSON } else { "application/proto" };
            Content::new(content_type, reply).into_response(headers, accepts_gzip).await
        }
        Err(error) => {
            let mut response = Dialect::Connect.failure(&error, headers, target.pool());
            if target.is_absent(uri.path(), &error) {
                *response.status_mut() = StatusCode::NOT_FOUND;
            }
            response
        }
    })
}

pub(super) async fn stream(exchange: Exchange, codec: Codec) -> Response<Body> {
    stream_response(codec, open_stream(exchange, codec).await)
}

pub(super) fn stream_response(codec: Codec, opened: Result<(HeaderMap, Body), Status>) -> Response<Body> {
    let content_type = if codec == Codec::Json { "application/connect+json" } else { "application/connect+proto" };
    let (headers, body) = opened.unwrap_or_else(|error| (HeaderMap::new(), Body::full(end(&error, None))));
    let mut response = response(content_type, body);
    response.headers_mut().extend(headers);
    response.headers_mut().insert(STREAM_ACCEPT_ENCODING, GZIP);
    response
}

async fn open_stream(mut exchange: Exchange, codec: Codec) -> Result<(HeaderMap, Body), Status> {
    let mut target = Target::find(&mut exchange, codec, false).await?;
    let uri = exchange.head.uri.clone();
    target.latest.hold_to(target.method.as_ref());
    let sends_gzip = compression::is_gzip(&exchange.head.headers, STREAM_ENCODING)?;
    let accepts_gzip = media::accepts(&exchange.head.headers, STREAM_ACCEPT_ENCODING, "gzip");
    let (held, limit) = (Held::new(&exchange.buffered), exchange.size_limit(uri.path()));
    let requests = Requests::streamed(requests(exchange.take_upload(), held, target.clone(), sends_gzip, limit));
    let (mut headers, messages) = target.call(exchange, uri.path(), requests).await;
    headers.extend(accepts_gzip.then_some((STREAM_ENCODING, GZIP)));
    Ok((headers, records(replies(messages, target, accepts_gzip))))
}

fn requests(
    mut upload: RequestBody,
    mut held: Held,
    target: Target,
    gzip: bool,
    limit: usize,
) -> impl Stream<Item = Result<Bytes, Status>> {
    async_stream::try_stream! {
        let mut decoder = Decoder::new(limit);
        loop {
            let chunk = if decoder.is_empty() { upload.next().await } else { upload.more().await };
            let Some(chunk) = chunk? else { break };
            decoder.push(&chunk);
            while let Some(envelope) = decoder.pop().map_err(|_| refusal::too_large(limit))? {
                let payload = match envelope.flags {
                    0 => Ok(envelope.payload),
                    COMPRESSED if gzip => compression::gunzip_request(envelope.payload, limit).await,
                    COMPRESSED => Err(unannounced_compression()),
                    flags => Err(refusal::malformed(format!("a message has the flags {flags:#04x}; send 0 or 1"))),
                };
                let payload = payload?;
                upload.message_ended();
                held.resize(payload.len() + decoder.len())?;
                yield target.request(payload).await?;
            }
            held.resize(decoder.len())?;
        }
        if !decoder.is_empty() {
            Err(refusal::truncated())?;
        }
    }
}

fn unannounced_compression() -> Status {
    Reason::RequestMalformed.error_with_code(Code::Internal, format!("a message is compressed; send {STREAM_ENCODING}"))
}

fn replies(mut messages: Messages, target: Target, gzip: bool) -> impl Stream<Item = Bytes> {
    async_stream::stream! {
        let ending = loop {
            let reply = match messages.next().await {
                Next::Item(message) => target.reply(message).await,
                Next::End(ending) => Err(ending),
            };
            match reply {
                Ok(reply) if gzip && reply.len() >= WORTH_COMPRESSING => {
                    yield envelope::encode(COMPRESSED, &compression::gzip(reply).await);
                }
                Ok(reply) => yield envelope::encode(0, &reply),
                Err(ending) => break ending,
            }
        };
        yield end(&ending, target.pool());
    }
}

fn end(ending: &Status, types: Option<&DescriptorPool>) -> Bytes {
    let mut object = json!({});
    if ending.code() != Code::Ok {
        object["error"] = Dialect::Connect.error_json(ending, types);
    }
    let (trailers, mut metadata) = (exchange::trailers(ending), BTreeMap::<_, Vec<_>>::new());
    for (name, value) in &trailers {
        metadata.entry(name.as_str()).or_default().push(String::from_utf8_lossy(value.as_bytes()));
    }
    if !metadata.is_empty() {
        object["metadata"] = json!(metadata);
    }
    envelope::encode(END_OF_STREAM, object.to_string().as_bytes())
}
