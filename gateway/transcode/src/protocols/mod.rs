//! Adapts gRPC-Web, Connect and REST to the one proxy path.
//!
//! Each request becomes at most one gRPC call, so routes, deadlines, retries and auth treat every protocol alike. Plain
//! gRPC never comes here: see [`tidegate_rpc::is_grpc`].

mod abandonment;
mod compression;
mod connect;
mod converted;
mod cors;
mod counted;
mod dialect;
mod exchange;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod headers;
mod json;
mod late_types;
mod media;
mod mount;
mod openapi;
mod refusal;
mod rest;
mod upload;
mod web;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt};
use gateway_spec::{HttpConfig, LimitsConfig};
use gateway_transport::body::Body;
use gateway_transport::quota::Quota;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response, Uri};
use http_body::Frame;
use http_body_util::StreamBody;
use tonic::Status;
use tower::{Service, ServiceExt};

pub use self::abandonment::Abandonment;
use self::connect::Codec;
pub use self::converted::{AnsweredBy, Converted};
use self::dialect::Dialect;
use self::exchange::Exchange;
pub use self::json::{recode, redacted, template};
use self::late_types::Direction;
pub use self::late_types::{Describer, knowing_details, own_details};
use self::media::Media;
pub use self::openapi::{Audience, PATH as OPENAPI_PATH, Scheme, Terms};
use crate::convert::convert;
use crate::schema::{Method, Schemas};

#[derive(Clone)]
pub struct Transcoder {
    config: Arc<HttpConfig>,
    schemas: Schemas,
    buffered: Arc<Quota>,
    body_timeout: Duration,
    openapi: Arc<openapi::Cache>,
}

impl Transcoder {
    pub fn new(config: &HttpConfig, schemas: Schemas, buffered: Arc<Quota>) -> Self {
        let body_timeout = LimitsConfig::default().body_timeout.get();
        Self { config: Arc::new(config.clone()), schemas, buffered, body_timeout, openapi: Arc::default() }
    }

    pub fn with_body_timeout(self, body_timeout: Duration) -> Self {
        Self { body_timeout, ..self }
    }

    /// Answers a request that is not plain gRPC, by a gRPC call to `proxy`.
    pub async fn serve<S>(&self, mut request: Request<Body>, proxy: S) -> Response<Body>
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send> + Send + 'static,
    {
        if let Err(outside) = self.remove_prefix(&mut request) {
            return self.refuse(&request, outside);
        }
        let allowed_origin = cors::allowed_origin(&self.config, request.headers());
        let mut response = if cors::is_preflight(&request) {
            cors::preflight(request.headers(), allowed_origin.is_some())
        } else {
            let proxy = |call| proxy.oneshot(call).map(|Ok(response)| response).boxed();
            let response = self.adapt(Exchange::new(request, self, Box::new(proxy))).boxed().await;
            response.map(|body| counted::body(body, &self.buffered))
        };
        cors::finish(&self.config, allowed_origin, response.headers_mut());
        response
    }

    /// Fails a request in the terms of its own protocol, whatever it asks for.
    pub fn refuse(&self, request: &Request<Body>, error: Status) -> Response<Body> {
        let headers = request.headers();
        let mut response = match Media::of(headers) {
            Media::GrpcWeb { .. } => web::refuse(headers, &error),
            Media::ConnectStream(codec) => connect::stream_response(codec, Err(error)),
            media if media == Media::Proto || headers.contains_key(connect::VERSION) => {
                Dialect::Connect.settle(Err(error))
            }
            _ => Dialect::of_rest(request.uri()).settle(Err(error)),
        };
        cors::finish(&self.config, cors::allowed_origin(&self.config, headers), response.headers_mut());
        response
    }

    /// Answers a request for [`OPENAPI_PATH`].
    pub async fn openapi(&self, request: Request<Body>, audience: impl Audience) -> Response<Body> {
        let allowed_origin = cors::allowed_origin(&self.config, request.headers());
        let mut response = if cors::is_preflight(&request) {
            cors::preflight(request.headers(), allowed_origin.is_some())
        } else {
            Dialect::Rest.settle(self.openapi.serve(&request.into_parts().0, self, audience).await)
        };
        cors::finish(&self.config, allowed_origin, response.headers_mut());
        response
    }

    /// A stored `reply` as JSON, if it fits in a `Value`.
    pub async fn reply_as_value(&self, replier: &AnsweredBy, reply: Bytes) -> Option<prost_types::Value> {
        let (config, size) = (self.config.clone(), reply.len());
        let write = move |method: Arc<Method>| json::reply_as_value(&method, reply, &config);
        late_types::convert(Direction::ToJson, replier.describer.as_deref(), &replier.method, size, write).await.ok()?
    }

    /// The same for a `request`. A type that `method` lacks is taken as its back end would read it now.
    pub async fn request_as_value(&self, method: &Arc<Method>, request: Bytes) -> Option<prost_types::Value> {
        let (config, size) = (self.config.clone(), request.len());
        let write = move |method: Arc<Method>| json::request_as_value(&method, request, &config);
        late_types::convert(Direction::ToJson, Some(&self.schemas), method, size, write).await.ok()?
    }

    /// The replier's method in a schema that has the type of each `Any` in `reply`, as far as it knows them. `None` if
    /// it has not said whether it knows one.
    pub async fn knowing_types_in_reply(&self, replier: &AnsweredBy, reply: Bytes) -> Option<Arc<Method>> {
        let (config, size) = (self.config.clone(), reply.len());
        let read = move |method: &Method| json::write_reply(json::types(method)?, reply, &config).map(drop);
        late_types::knowing_types(replier.describer.as_deref()?, &replier.method, size, read).await
    }

    /// The same for a `request`, whose back ends are asked unless they hide types from callers.
    pub async fn knowing_types_in_request(&self, method: &Arc<Method>, request: Bytes) -> Option<Arc<Method>> {
        let (config, size) = (self.config.clone(), request.len());
        let read = move |method: &Method| json::request_as_value(method, request, &config).map(drop);
        let may_ask = self.schemas.current().hidden_types(&method.path).allows_questions();
        late_types::knowing_types(may_ask.then_some(&self.schemas)?, method, size, read).await
    }

    async fn adapt(&self, exchange: Exchange) -> Response<Body> {
        match Protocol::of(&exchange.head.method, &exchange.head.uri, &exchange.head.headers) {
            Protocol::Web { text } => web::serve(exchange, text).await,
            Protocol::ConnectStream(codec) => connect::stream(exchange, codec).await,
            Protocol::ConnectPost(codec) => Dialect::Connect.settle(connect::post(exchange, codec).await),
            Protocol::ConnectGet => Dialect::Connect.settle(connect::get(exchange).await),
            Protocol::Rest(dialect) => dialect.settle(rest::serve(exchange, dialect).await),
        }
    }
}

enum Protocol {
    Web { text: bool },
    ConnectStream(Codec),
    ConnectPost(Codec),
    ConnectGet,
    Rest(Dialect),
}

impl Protocol {
    fn of(method: &http::Method, uri: &Uri, headers: &HeaderMap) -> Self {
        let (post, get) = (method == http::Method::POST, method == http::Method::GET);
        let (says_connect, rpc_path) = (headers.contains_key(connect::VERSION), is_rpc_path(uri.path()));
        match Media::of(headers) {
            Media::GrpcWeb { text } if post => Self::Web { text },
            Media::ConnectStream(codec) if post => Self::ConnectStream(codec),
            Media::Proto if post && rpc_path => Self::ConnectPost(Codec::Proto),
            Media::Json if post && rpc_path && says_connect => Self::ConnectPost(Codec::Json),
            _ if get && rpc_path && connect::is_get(uri) => Self::ConnectGet,
            _ => Self::Rest(if says_connect { Dialect::Connect } else { Dialect::of_rest(uri) }),
        }
    }
}

/// The name of the protocol of a request that is not plain gRPC.
pub fn protocol_name<B>(request: &Request<B>) -> &'static str {
    match Protocol::of(request.method(), request.uri(), request.headers()) {
        Protocol::Web { .. } => "grpc-web",
        Protocol::ConnectStream(_) | Protocol::ConnectPost(_) | Protocol::ConnectGet => "connect",
        Protocol::Rest(_) => "rest",
    }
}

/// Whether a path has the form `/package.Service/Method`. Versions such as `/v1/books` are left to REST.
fn is_rpc_path(path: &str) -> bool {
    let Some((service, method)) = path.strip_prefix('/').and_then(|path| path.split_once('/')) else { return false };
    let is_name = |name: &str| {
        name.starts_with(|first: char| !first.is_ascii_digit())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let qualified = service.contains('.') || service.starts_with(char::is_uppercase);
    qualified && service.split('.').all(is_name) && is_name(method)
}

fn response(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// A body that ends abruptly if `chunks` fail.
fn streamed(chunks: impl Stream<Item = Result<Bytes, Status>> + Send + 'static) -> Body {
    Body::new(StreamBody::new(chunks.map(|chunk| chunk.map(Frame::data))))
}

/// A body of records. Those that are ready together are sent together.
fn records(records: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    streamed(records.ready_chunks(32).map(|mut ready| match ready.len() {
        1 => Ok(ready.remove(0)),
        _ => Ok(ready.concat().into()),
    }))
}
