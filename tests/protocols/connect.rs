//! What Connect says of the wire, beyond what its clients show.

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio_stream::wrappers::ReceiverStream;

use crate::client::{ECHO, Gateway, envelope, envelopes, gunzip, gzip, next_chunk};

const STREAM: &str = "application/connect+json";

fn end_of(body: &[u8]) -> Value {
    let (flags, end) = envelopes(body).pop().unwrap();
    assert_eq!(flags, 2);
    serde_json::from_slice(&end).unwrap()
}

#[tokio::test]
async fn the_version_header_chooses_the_shape_of_an_error() {
    let gateway = Gateway::start().await;
    let failing = json!({ "script": { "code": 1, "reason": "R", "trailers": { "x-tail": "t" } } });
    let call = || gateway.json(&format!("{ECHO}/Echo"), &failing);
    assert_eq!(call().send().await.json()["code"], 1);
    let reply = call().header("connect-protocol-version", "1").send().await;
    assert_eq!((reply.status, reply.header("trailer-x-tail")), (499, "t"));
    let debug = json!({ "reason": "R", "domain": "echo.test" });
    let detail = json!({ "type": "google.rpc.ErrorInfo", "value": "CgFSEgllY2hvLnRlc3Q", "debug": debug });
    assert_eq!(reply.json(), json!({ "code": "canceled", "message": "", "details": [detail] }));
}

#[tokio::test]
async fn a_unary_call_is_refused_as_the_protocol_says() {
    let gateway = Gateway::start().await;
    let call = |method| gateway.json(&format!("{ECHO}/{method}"), "{}").header("connect-protocol-version", "1");
    assert_eq!(call("Nothing").refused(404, "Nothing").await.json()["code"], "unimplemented");
    call("Expand").refused(415, "application/connect+proto").await;
    call("Echo").header("content-encoding", "br").refused(501, "gzip").await;
    for timeout in ["-1", "1s", "12345678901"] {
        call("Echo").header("connect-timeout-ms", timeout).refused(400, "connect-timeout-ms").await;
    }
    assert_eq!(gateway.backend.calls(), []);
}

#[tokio::test]
async fn the_longest_timeout_is_rescaled() {
    let gateway = Gateway::start().await;
    gateway.json(&format!("{ECHO}/Echo"), "{}").header("connect-timeout-ms", "9999999999").ok().await;
    let timeout = gateway.backend.calls()[0].metadata["grpc-timeout"].clone();
    assert!((9_999_000..10_000_000).contains(&timeout.strip_suffix('S').unwrap().parse::<u32>().unwrap()), "{timeout}");
}

#[tokio::test]
async fn get_is_for_methods_without_side_effects() {
    let gateway = Gateway::start().await;
    let query = "message=%7B%22text%22:%22a%22%7D&other=1&encoding=json&connect=v1";
    assert_eq!(gateway.get(&format!("{ECHO}/Get?{query}")).ok().await, json!({ "text": "a" }));
    let binary = gateway.get(&format!("{ECHO}/Get?encoding=proto&base64=1&message=EgL7_w")).send().await;
    assert_eq!((binary.header("content-type"), &*binary.body), ("application/proto", &b"\x12\x02\xfb\xff"[..]));
    assert_eq!(gateway.get(&format!("{ECHO}/Put?{query}")).refused(405, "POST").await.header("allow"), "POST");
    gateway.get(&format!("{ECHO}/Get?encoding=xml")).refused(415, "xml").await;
}

#[tokio::test]
async fn both_directions_flow_at_once_and_a_bad_message_cancels_the_call() {
    let gateway = Gateway::start().await;
    for (place, http2) in [false, true].into_iter().enumerate() {
        let (sender, requests) = tokio::sync::mpsc::channel(1);
        sender.send(envelope(0, r#"{"text":"a"}"#)).await.unwrap();
        let call = gateway.post(&format!("{ECHO}/Chat"), STREAM, "").chunks(ReceiverStream::new(requests));
        let mut body = call.http2(http2).open().await.into_body();
        assert_eq!(next_chunk(&mut body).await, envelope(0, r#"{"text":"a"}"#));
        sender.send(envelope(0, r#"{"txet":"b"}"#)).await.unwrap();
        let error = end_of(&next_chunk(&mut body).await)["error"].take();
        assert!(error["code"] == "invalid_argument" && error["message"].as_str().unwrap().contains("txet"), "{error}");
        assert!(!gateway.backend.wait_for_calls(|calls| calls[place].cancelled).await[place].half_closed);
    }
}

#[tokio::test]
async fn a_broken_stream_ends_with_its_cause() {
    let gateway = Gateway::start().await;
    let call = || gateway.post(&format!("{ECHO}/Collect"), STREAM, "").http2(true);
    let endless = stream::iter([vec![0, 255, 255, 255, 255]]).chain(stream::pending());
    for (call, code, cause) in [
        (call().body(envelope(0, "{}")[..6].to_vec()), "invalid_argument", "middle of a message"),
        (call().body(envelope(2, "{}")), "invalid_argument", "flags 0x02"),
        (call().body(envelope(1, gzip("{}"))), "internal", "connect-content-encoding"),
        (call().header("connect-content-encoding", "br"), "unimplemented", "gzip"),
        (call().chunks(endless), "resource_exhausted", "16777216 bytes"),
    ] {
        let reply = call.send().await;
        let error = end_of(&reply.body)["error"].take();
        assert_eq!((reply.status, &error["code"]), (200, &json!(code)));
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_stream_compresses_its_large_messages_and_ends_with_its_trailers() {
    let gateway = Gateway::start().await;
    let large = json!({ "text": "x".repeat(2000), "script": { "trailers": { "x-tail": "t" } } });
    let body = [envelope(1, gzip(large.to_string())), envelope(0, "{}")].concat();
    let call = gateway.post(&format!("{ECHO}/Chat"), STREAM, body).header("connect-content-encoding", "gzip");
    let reply = call.header("connect-accept-encoding", "gzip").send().await;
    let replies = envelopes(&reply.body);
    assert_eq!((reply.header("connect-content-encoding"), replies[0].0, replies[1].0), ("gzip", 1, 0));
    assert_eq!(gunzip(&replies[0].1), json!({ "text": large["text"] }).to_string());
    assert_eq!(end_of(&reply.body), json!({ "metadata": { "x-tail": ["t"] } }));
}
