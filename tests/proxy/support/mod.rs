//! Both ends of a call, and the gateway between them.

mod caller;
mod gateway;
mod load;
mod puppet;

pub(crate) use std::time::Duration;

pub(crate) use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
pub(crate) use tidegate_proto::gateway::v1::ReplicaState;
pub(crate) use tidegate_test_backend::{Backend, EchoRequest, Options, Script};
pub(crate) use tidegate_test_harness::{Signal, eventually, within_patience};
pub(crate) use tonic::Code;

pub(crate) use self::caller::Caller;
pub(crate) use self::gateway::{Gateway, backend_table};
pub(crate) use self::load::Load;
pub(crate) use self::puppet::Puppet;

/// Not safe to repeat.
pub(crate) const ECHO: &str = "/test.echo.v1.EchoService/Echo";
/// Idempotent by its schema.
pub(crate) const PUT: &str = "/test.echo.v1.EchoService/Put";
/// Has no side effects by its schema.
pub(crate) const GET: &str = "/test.echo.v1.EchoService/Get";
pub(crate) const EXPAND: &str = "/test.echo.v1.EchoService/Expand";
pub(crate) const COLLECT: &str = "/test.echo.v1.EchoService/Collect";
pub(crate) const CHAT: &str = "/test.echo.v1.EchoService/Chat";
/// Sends back the bytes that it gets.
pub(crate) const MIRROR: &str = "/test.mirror.v1.MirrorService/Plain";

pub(crate) type Metadata<'a> = &'a [(&'a str, &'a str)];

pub(crate) fn text(text: &str) -> EchoRequest {
    EchoRequest { text: text.into(), ..EchoRequest::default() }
}

pub(crate) fn scripted(script: Script) -> EchoRequest {
    EchoRequest { script: Some(script), ..text("scripted") }
}

/// A request that gets no answer while a test runs.
pub(crate) fn stalling() -> EchoRequest {
    scripted(Script { delay_ms: 3_600_000, ..Script::default() })
}

pub(crate) fn framed(payload: &[u8]) -> Bytes {
    [&[0][..], &(payload.len() as u32).to_be_bytes(), payload].concat().into()
}

pub(crate) fn values<'a>(headers: &'a HeaderMap, name: &str) -> Vec<&'a str> {
    headers.get_all(name).iter().map(|value| str::from_utf8(value.as_bytes()).expect("text")).collect()
}

/// gRPC's content type unless `metadata` has another, and `metadata`.
fn grpc_headers(metadata: Metadata<'_>) -> HeaderMap {
    let mut headers = header_map(metadata);
    headers.entry("content-type").or_insert(HeaderValue::from_static("application/grpc"));
    headers
}

fn header_map(metadata: Metadata<'_>) -> HeaderMap {
    let entry = |(name, value): &(&str, &str)| {
        (HeaderName::try_from(*name).expect("a name"), HeaderValue::from_bytes(value.as_bytes()).expect("a value"))
    };
    metadata.iter().map(entry).collect()
}

/// Reads to the end of a body, and gives the window back as it goes.
async fn read_to_end(body: &mut h2::RecvStream, bytes: &mut Vec<u8>) -> Result<(), h2::Error> {
    while read_more(body, bytes).await? {}
    Ok(())
}

/// False at the end.
async fn read_more(body: &mut h2::RecvStream, bytes: &mut Vec<u8>) -> Result<bool, h2::Error> {
    let Some(data) = within_patience("data", body.data()).await.transpose()? else { return Ok(false) };
    bytes.extend_from_slice(&data);
    let _ = body.flow_control().release_capacity(data.len());
    Ok(true)
}
