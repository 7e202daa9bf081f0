//! A gateway in front of the test back end, and an HTTP client that adds nothing of its own.

use std::convert::Infallible;
use std::io::{Read, Write};

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt};
use http::{HeaderMap, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use serde_json::Value;
use tidegate_test_backend::Backend;
use tidegate_test_harness::{Process, Site, eventually, raw, within_patience};
use tokio::net::TcpStream;

pub(crate) const ECHO: &str = "/test.echo.v1.EchoService";
pub(crate) const MIRROR: &str = "/test.mirror.v1.MirrorService";

pub(crate) struct Gateway {
    pub(crate) process: Process,
    pub(crate) backend: Backend,
    _site: Site,
}

impl Gateway {
    pub(crate) async fn start() -> Self {
        Self::with(Backend::start().await, "").await
    }

    /// `config` may have tables under `backends.main`.
    pub(crate) async fn with(backend: Backend, config: &str) -> Self {
        let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
        let file = site.path("tidegate.toml");
        std::fs::write(&file, format!("[backends.main]\naddresses = ['{}']\n{config}", backend.address())).unwrap();
        let process = site.serve("gateway", &site.address(), &["--threads", "1", "--config", &file]).await;
        let gateway = Self { process, backend, _site: site };
        eventually("the first discovery", async || gateway.get("/nowhere").send().await.having(404)).await;
        gateway
    }

    pub(crate) fn request(&self, method: &str, path: &str) -> Call {
        Call::new(&self.process.address, method, path)
    }

    pub(crate) fn get(&self, path: &str) -> Call {
        self.request("GET", path)
    }

    pub(crate) fn post(&self, path: &str, content_type: &str, body: impl Into<Bytes>) -> Call {
        self.request("POST", path).header("content-type", content_type).body(body)
    }

    pub(crate) fn json(&self, path: &str, body: impl ToString) -> Call {
        self.post(path, "application/json", body.to_string())
    }
}

pub(crate) struct Call {
    address: String,
    head: http::request::Builder,
    body: UnsyncBoxBody<Bytes, Infallible>,
    http2: bool,
}

impl Call {
    pub(crate) fn new(address: &str, method: &str, path: &str) -> Self {
        let head = Request::builder().method(method).uri(path);
        Self { address: address.to_owned(), head, body: UnsyncBoxBody::default(), http2: false }
    }

    pub(crate) fn header(self, name: &str, value: &str) -> Self {
        Self { head: self.head.header(name, value), ..self }
    }

    pub(crate) fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: Full::new(body.into()).boxed_unsync(), ..self }
    }

    pub(crate) fn chunks(self, chunks: impl Stream<Item = Vec<u8>> + Send + 'static) -> Self {
        Self { body: StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk.into())))).boxed_unsync(), ..self }
    }

    pub(crate) fn http2(self, http2: bool) -> Self {
        Self { http2, ..self }
    }

    /// Returns at the response's headers.
    pub(crate) async fn open(self) -> Response<Incoming> {
        let (stream, request) = (TcpStream::connect(&self.address).await.unwrap(), self.head.body(self.body).unwrap());
        within_patience("the headers", raw::send(stream, self.http2, &self.address, request)).await.unwrap()
    }

    pub(crate) async fn send(self) -> Reply {
        let (head, body) = self.open().await.into_parts();
        let body = within_patience("the body", body.collect()).await.unwrap().to_bytes();
        Reply { status: head.status.as_u16(), headers: head.headers, body }
    }

    /// The JSON of a call that must succeed.
    pub(crate) async fn ok(self) -> Value {
        let reply = self.send().await;
        assert_eq!((reply.status, reply.header("content-type")), (200, "application/json"), "{reply:?}");
        reply.json()
    }

    /// Asserts that the gateway itself refuses the call, with a message that has `cause` in it.
    pub(crate) async fn refused(self, status: u16, cause: &str) -> Reply {
        let reply = self.send().await;
        assert_eq!(reply.status, status, "{cause}: {reply:?}");
        assert!(reply.json()["message"].as_str().unwrap().contains(cause), "{cause}: {reply:?}");
        assert!(reply.headers.keys().any(|name| name.as_str().ends_with("tidegate-error")), "{reply:?}");
        reply
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Reply {
    pub(crate) fn having(self, status: u16) -> Result<Self, Self> {
        if self.status == status { Ok(self) } else { Err(self) }
    }

    /// Empty when there is none.
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub(crate) fn lines(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub(crate) async fn next_chunk(body: &mut Incoming) -> Bytes {
    within_patience("a chunk", body.frame()).await.unwrap().unwrap().into_data().unwrap()
}

pub(crate) fn envelope(flags: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let payload = payload.as_ref();
    [&[flags][..], &(payload.len() as u32).to_be_bytes(), payload].concat()
}

pub(crate) fn envelopes(mut body: &[u8]) -> Vec<(u8, Bytes)> {
    let mut envelopes = Vec::new();
    while !body.is_empty() {
        let (flags, length) = (body.get_u8(), body.get_u32());
        envelopes.push((flags, body.copy_to_bytes(length as usize)));
    }
    envelopes
}

pub(crate) fn gzip(plain: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn gunzip(compressed: &[u8]) -> String {
    let mut plain = String::new();
    flate2::read::GzDecoder::new(compressed).read_to_string(&mut plain).unwrap();
    plain
}
