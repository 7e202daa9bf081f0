//! A stranger's upload is never read, and nobody's holds the gateway's buffers for long.

use bytes::Bytes;
use http::Request;
use serde_json::json;
use tidegate_rpc::tls;
use tidegate_test_harness::{TOKEN, within_patience};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code::{self, ResourceExhausted, Unauthenticated};

use crate::caller::{Caller, Protocol};
use crate::{ALICE, ECHO, GET_CALL, LIST_JOBS, PARTNERS, SUBMIT_JOB, Scene};

const COLLECT: &str = "/test.echo.v1.EchoService/Collect";
const HEALTH: &str = "/grpc.health.v1.Health/Check";
const CONNECT: (&str, &str) = ("connect-protocol-version", "1");
/// The start of a message of 1,000 bytes, in the framing of gRPC and of streams.
const PARTIAL: &[u8] = &[0, 0, 0, 3, 0xe8, 1];

/// The HTTP status, headers and body that a request gets when its body stops after `start`.
async fn stalled(address: &str, path: &str, headers: &[(&str, &str)], start: &[u8]) -> (u16, String) {
    let stream = Caller::at(address).connect(tls::Protocol::Http2).await.expect("a connection");
    let (mut sender, connection) = h2::client::handshake(stream).await.expect("HTTP/2");
    tokio::spawn(connection);
    let head = Request::post(format!("http://localhost{path}"));
    let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
    let (response, mut upload) = sender.send_request(head.body(()).expect("a request"), false).expect("a stream");
    upload.send_data(Bytes::copy_from_slice(start), false).expect("a stream");
    within_patience("an answer to a stalled upload", async {
        let (head, mut body) = response.await.expect("an answer").into_parts();
        let mut text = format!("{:?}", head.headers);
        while let Some(Ok(chunk)) = body.data().await {
            text += &String::from_utf8_lossy(&chunk);
        }
        (head.status.as_u16(), text)
    })
    .await
}

#[tokio::test]
async fn a_stranger_is_refused_before_the_body_is_read() {
    let scene = Scene::new().await;
    let up = scene.up(&format!("{PARTNERS}[[routes]]\nauth = ['partners']")).await;
    up.logged("learnt a schema").await;
    Caller::at(&up.address).bearing(TOKEN).until(LIST_JOBS, Code::Ok).await;
    let content = |name| ("content-type", name);
    for (path, headers, http, reason) in [
        (ECHO, vec![content("application/json")], 401, "CREDENTIALS_MISSING"),
        ("/v1/echo?no_such_field=1", vec![content("application/json")], 401, "CREDENTIALS_MISSING"),
        (ECHO, vec![content("application/json"), CONNECT], 401, "CREDENTIALS_MISSING"),
        (ECHO, vec![content("application/proto"), ("content-length", "999999999")], 401, "CREDENTIALS_MISSING"),
        (COLLECT, vec![content("application/connect+json")], 200, "CREDENTIALS_MISSING"),
        (ECHO, vec![content("application/grpc-web")], 200, "CREDENTIALS_MISSING"),
        (ECHO, vec![content("application/grpc"), ("tidegate-durable", "async")], 200, "CREDENTIALS_MISSING"),
        (SUBMIT_JOB, vec![content("application/json")], 401, "TOKEN_MISSING"),
        (SUBMIT_JOB, vec![content("application/proto"), ("authorization", "Bearer guess")], 401, "TOKEN_WRONG"),
    ] {
        let (status, text) = stalled(&up.address, path, &headers, PARTIAL).await;
        assert!(status == http && text.contains(reason), "{path} {headers:?}: {status} {text}");
    }

    let mut stream = Caller::at(&up.address).connect(tls::Protocol::Http1).await.expect("a connection");
    let head = "POST /v1/echo HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 9\r\n\r\n";
    stream.write_all(head.as_bytes()).await.expect("a connection");
    let mut start = [0; 12];
    within_patience("an answer", stream.read_exact(&mut start)).await.expect("an answer");
    assert_eq!(&start, b"HTTP/1.1 401");
    assert_eq!(scene.backend.calls(), []);
}

#[tokio::test]
async fn a_service_that_needs_no_token_takes_no_large_body() {
    let scene = Scene::new().await;
    let up = scene.up("").await;
    up.logged("learnt a schema").await;
    Caller::at(&up.address).bearing(TOKEN).until(LIST_JOBS, Code::Ok).await;
    for path in [HEALTH, GET_CALL] {
        let (status, text) = stalled(&up.address, path, &[("content-type", "application/json")], &[b' '; 70_000]).await;
        assert_eq!(status, 413, "{text}");
    }
    let (watch, content) = ("/grpc.health.v1.Health/Watch", ("content-type", "application/connect+proto"));
    let (_, text) = stalled(&up.address, watch, &[content], &[0, 0, 2, 0, 0]).await;
    assert!(text.contains("BODY_TOO_LARGE"), "{text}");
}

#[tokio::test]
async fn a_call_is_counted_once_by_its_guard_in_every_protocol() {
    let scene = Scene::new().await;
    let route = "[[routes]]\nauth = ['partners']\ncaller_rate_limit = { calls = 4, per = '1d' }";
    let gateway = scene.gateway(&format!("{PARTNERS}{route}")).await;
    gateway.logged("learnt a schema").await;
    let nobody = Caller::at(&gateway.address);
    nobody.until(ECHO, Unauthenticated).await;
    let alice = nobody.with("x-api-key", ALICE);
    alice.assert_passes(ECHO).await;
    alice.call(Protocol::Rest, ECHO, &json!({})).await.assert_refused(ResourceExhausted, "RATE_LIMITED");
}

#[tokio::test]
async fn a_stalled_body_times_out() {
    let scene = Scene::new().await;
    let up = scene.up("[limits]\nbody_timeout = '200ms'").await;
    up.logged("learnt a schema").await;
    Caller::at(&up.address).bearing(TOKEN).until(LIST_JOBS, Code::Ok).await;
    let (content, bearer) = (|name| ("content-type", name), format!("Bearer {TOKEN}"));
    for (path, headers, http) in [
        (ECHO, vec![content("application/json")], 408),
        (ECHO, vec![content("application/proto"), CONNECT], 408),
        (COLLECT, vec![content("application/connect+proto")], 200),
        (HEALTH, vec![content("application/json")], 408),
        (HEALTH, vec![content("application/grpc")], 200),
        (SUBMIT_JOB, vec![content("application/grpc"), ("authorization", &bearer)], 200),
    ] {
        let (status, text) = stalled(&up.address, path, &headers, PARTIAL).await;
        assert!(status == http && text.contains("BODY_TIMEOUT"), "{path} {headers:?}: {status} {text}");
    }

    // A stream that is silent between its messages holds nothing, so only its own deadline ends it.
    let headers = [content("application/connect+proto"), ("connect-timeout-ms", "1000")];
    let (_, text) = stalled(&up.address, COLLECT, &headers, &[0; 5]).await;
    assert!(text.contains("deadline_exceeded") && !text.contains("BODY_TIMEOUT"), "{text}");
}
