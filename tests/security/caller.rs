//! Makes one unary call in any protocol, over a connection of its own.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use serde_json::{Value, json};
use tidegate_rpc::tls::{self, ClientFiles, Connector};
use tidegate_rpc::{BoxError, Stream, status};
use tidegate_test_harness::{eventually, raw, within_patience};
use tokio::net::TcpStream;
use tonic::Code;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Grpc,
    GrpcWeb,
    Connect,
    Rest,
}

pub(crate) const PROTOCOLS: [Protocol; 4] = [Protocol::Grpc, Protocol::GrpcWeb, Protocol::Connect, Protocol::Rest];

/// The preface, and empty settings.
pub(crate) const HTTP2_GREETING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

pub(crate) static API: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(tidegate_proto::FILE_DESCRIPTOR_SET).expect("descriptors"));
static ECHO_API: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(tidegate_test_backend::FILE_DESCRIPTOR_SET).expect("descriptors"));

#[derive(Clone)]
pub(crate) struct Caller {
    address: String,
    authority: String,
    connector: Option<Connector>,
    headers: HeaderMap,
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) http: StatusCode,
    pub(crate) code: Code,
    pub(crate) message: String,
    /// Headers and trailers together.
    pub(crate) metadata: HeaderMap,
    pub(crate) reply: Value,
}

impl Answer {
    pub(crate) fn header(&self, name: &str) -> &str {
        let value = self.metadata.get(name).or_else(|| self.metadata.get(format!("trailer-{name}")));
        value.map_or("", |value| value.to_str().expect("text"))
    }

    #[track_caller]
    pub(crate) fn assert_refused(&self, code: Code, reason: &str) {
        assert_eq!((self.code, self.header("tidegate-error")), (code, reason), "{self:?}");
    }

    #[track_caller]
    pub(crate) fn ok(self) -> Self {
        assert_eq!(self.code, Code::Ok, "{self:?}");
        self
    }
}

impl Caller {
    pub(crate) fn at(address: &str) -> Self {
        Self {
            address: address.to_owned(),
            authority: "localhost".to_owned(),
            connector: None,
            headers: HeaderMap::new(),
        }
    }

    pub(crate) fn with(&self, name: &'static str, value: &str) -> Self {
        let mut caller = self.clone();
        caller.headers.append(name, http::HeaderValue::from_bytes(value.as_bytes()).expect("a header value"));
        caller
    }

    /// Sends this as `:authority` or `host`.
    pub(crate) fn naming(&self, authority: &str) -> Self {
        Self { authority: authority.to_owned(), ..self.clone() }
    }

    pub(crate) fn bearing(&self, secret: &str) -> Self {
        self.with("authorization", &format!("Bearer {secret}"))
    }

    pub(crate) fn by_tls(&self, files: &ClientFiles) -> Self {
        Self { connector: Some(Connector::new(files).expect("certificates")), ..self.clone() }
    }

    pub(crate) async fn assert_passes(&self, path: &str) {
        for protocol in PROTOCOLS {
            self.call(protocol, path, &json!({})).await.ok();
        }
    }

    pub(crate) async fn assert_refused(&self, path: &str, code: Code, reason: &str) {
        self.assert_request_refused(path, &json!({}), code, reason).await;
    }

    pub(crate) async fn assert_request_refused(&self, path: &str, request: &Value, code: Code, reason: &str) {
        for protocol in PROTOCOLS {
            let answer = self.call(protocol, path, request).await;
            answer.assert_refused(code, reason);
            let has_status = matches!(protocol, Protocol::Connect | Protocol::Rest);
            assert_eq!(answer.http, if has_status { status::to_http(code) } else { StatusCode::OK }, "{protocol:?}");
        }
    }

    /// Waits until a call to `path` ends with `code`.
    pub(crate) async fn until(&self, path: &str, code: Code) -> Answer {
        eventually(&format!("{code:?} from {path}"), async || {
            let answer = self.try_call(Protocol::Grpc, path, &json!({})).await.map_err(|error| error.to_string())?;
            if answer.code == code { Ok(answer) } else { Err(format!("{answer:?}")) }
        })
        .await
    }

    pub(crate) async fn call(&self, protocol: Protocol, path: &str, request: &Value) -> Answer {
        self.try_call(protocol, path, request).await.expect("an answer")
    }

    /// The request of a method that has no schema here is sent empty.
    pub(crate) async fn try_call(&self, protocol: Protocol, path: &str, request: &Value) -> Result<Answer, BoxError> {
        let method = method(path);
        let typed = method.as_ref().map(|method| DynamicMessage::deserialize(method.input(), request)).transpose()?;
        let encoded = typed.map(|message| message.encode_to_vec()).unwrap_or_default();
        let framed = [&[0], &u32::try_from(encoded.len())?.to_be_bytes()[..], &encoded].concat();
        let head = Request::post(path);
        let (head, body) = match protocol {
            Protocol::Grpc => (head.header("content-type", "application/grpc").header("te", "trailers"), framed),
            Protocol::GrpcWeb => (head.header("content-type", "application/grpc-web"), framed),
            Protocol::Connect => (head.header("content-type", "application/proto"), encoded),
            Protocol::Rest => (head.header("content-type", "application/json"), request.to_string().into()),
        };
        let head = if protocol == Protocol::Connect { head.header("connect-protocol-version", "1") } else { head };
        let (head, mut body) = self.send(protocol == Protocol::Grpc, head.body(body.into())?).await?.into_parts();
        let (http, mut metadata) = (head.status, head.headers);

        let mut encoded = (protocol == Protocol::Connect && http.is_success()).then(|| body.clone());
        while matches!(protocol, Protocol::Grpc | Protocol::GrpcWeb) && http.is_success() && !body.is_empty() {
            let prefix = body.split_to(5);
            let payload = body.split_to(u32::from_be_bytes(prefix[1..].try_into()?) as usize);
            if prefix[0] == 0 {
                encoded = Some(payload);
                continue;
            }
            for (name, value) in str::from_utf8(&payload)?.lines().filter_map(|line| line.split_once(':')) {
                metadata.append(HeaderName::try_from(name)?, value.trim().parse()?);
            }
        }
        let reply = match encoded.zip(method) {
            Some((encoded, method)) => serde_json::to_value(DynamicMessage::decode(method.output(), encoded)?)?,
            None => serde_json::from_slice(&body).unwrap_or_default(),
        };
        let (code, message) = match status::read(&metadata) {
            Some(ending) => (ending.code(), ending.message().to_owned()),
            None if http.is_success() => (Code::Ok, String::new()),
            None => (code_in(&reply).unwrap_or(status::from_http(http)), reply["message"].to_string()),
        };
        Ok(Answer { http, code, message, metadata, reply })
    }

    pub(crate) async fn get(&self, path: &str) -> Response<Bytes> {
        self.send(false, Request::get(path).body(Bytes::new()).expect("a request")).await.expect("an answer")
    }

    pub(crate) async fn connect(&self, protocol: tls::Protocol) -> Result<Stream, BoxError> {
        let stream = Box::pin(TcpStream::connect(&self.address).await?);
        let Some(connector) = &self.connector else { return Ok(stream) };
        Ok(connector.connect("localhost", stream, protocol).await?.0)
    }

    /// The response has its trailers among its headers.
    pub(crate) async fn send(&self, by_http2: bool, request: Request<Bytes>) -> Result<Response<Bytes>, BoxError> {
        let mut request = request.map(Full::new);
        request.headers_mut().extend(self.headers.clone());
        let exchange = async {
            let stream = self.connect(if by_http2 { tls::Protocol::Http2 } else { tls::Protocol::Http1 }).await?;
            let response = raw::send(stream, by_http2, &self.authority, request).await?;
            let (mut head, body) = response.into_parts();
            let body = body.collect().await?;
            head.headers.extend(body.trailers().cloned().unwrap_or_default());
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        within_patience("an answer", exchange).await
    }
}

fn method(path: &str) -> Option<MethodDescriptor> {
    let (service, name) = path.strip_prefix('/')?.split_once('/')?;
    let service = API.get_service_by_name(service).or_else(|| ECHO_API.get_service_by_name(service))?;
    service.methods().find(|method| method.name() == name)
}

/// REST gives a number, and Connect a name.
fn code_in(error: &Value) -> Option<Code> {
    let is_meant =
        |code: &Code| error["code"] == *code as i32 || error["code"] == status::code_name(*code).to_lowercase();
    (1..=16).map(Code::from_i32).find(is_meant)
}
