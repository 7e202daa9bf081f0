//! Requests that are refused, each with its cause, before the back end sees them.

use futures_util::{StreamExt, stream};
use serde_json::json;
use tidegate_test_backend::Backend;
use tidegate_test_harness::{Site, eventually, within_patience};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::client::{Call, ECHO, Gateway, MIRROR, envelope, gzip};

#[tokio::test]
async fn bad_json_is_refused_by_name() {
    let gateway = Gateway::start().await;
    for (body, cause) in [
        (r#"{"id": "#, "line 1 column"),
        (r#"{} {}"#, "trailing characters"),
        (r#"[]"#, "expected a map"),
        (r#"{"payment": 1}"#, "payment"),
        (r#"{"child": {"children": [{}, {"payment": 1}]}}"#, "child.children[1]"),
        (r#"{"colour": "MAUVE"}"#, "colour: unrecognized enum value 'MAUVE'"),
        (r#"{"int32Value": 2147483648}"#, "int32Value"),
        (r#"{"uint64Value": 18446744073709551616}"#, "uint64Value"),
        (r#"{"numbers": [1, -9223372036854775809]}"#, "numbers[1]"),
        (r#"{"wrappedInt": 9.3e18}"#, "wrappedInt"),
        (r#"{"counts": {"a": 1.5}}"#, "counts.a"),
        (r#"{"floatValue": "1e39"}"#, "floatValue"),
        (r#"{"doubleValue": "1e999"}"#, "doubleValue"),
        (r#"{"doubleValue": "inf"}"#, "doubleValue"),
        (r#"{"floatValue": "nan"}"#, "floatValue"),
        (r#"{"tags": [null]}"#, "tags[0]"),
        (r#"{"time": "yesterday"}"#, "time"),
        (r#"{"bytesValue": "!"}"#, "bytesValue"),
        (r#"{"left": "", "right": 1}"#, "choice"),
        (r#"{"packed": {"@type": "type.googleapis.com/no.Such"}}"#, "no.Such"),
    ] {
        gateway.json("/v1/things", body).refused(400, cause).await;
    }
    gateway.post("/v1/things", "application/json", &b"{\"id\": \"\xff\"}"[..]).refused(400, "malformed JSON").await;
    gateway.post("/v1/things", "application/json", &b"\xff\xfe{\0}\0"[..]).refused(400, "UTF-16").await;
    gateway.json("/v1/things/t/name", r#""a", "id": "b""#).refused(400, "trailing characters").await;
    gateway.json("/v1/things/t:touch", r#"{"name": "n"}"#).refused(400, "takes no body").await;
    assert_eq!(gateway.backend.calls(), []);
}

#[tokio::test]
async fn bad_parameters_are_refused_by_name() {
    let gateway = Gateway::start().await;
    let deep = format!("/v1/things?{}id=x", "child.".repeat(101));
    for (path, cause) in [
        ("/v1/things?payment=foo", "\"payment\""),
        ("/v1/things?child.payment=foo", "\"child.payment\""),
        ("/v1/things?id.more=foo", "\"id.more\""),
        ("/v1/things?colour=MAUVE", "MAUVE"),
        ("/v1/things?uint32Value=-1", "uint32Value"),
        ("/v1/things?boolValue=yes", "boolValue"),
        ("/v1/things?displayName=a&display_name=b", "one value"),
        ("/v1/things/a?id=b", "one value"),
        ("/v1/things?children.id=a", "only in a body"),
        ("/v1/things?child=a", "child.FIELD"),
        ("/v1/things?left=a&right=1", "choice"),
        ("/v1/things?name=%ff", "UTF-8"),
        ("/v1/typed/x/1/true/1/1", "int32_value"),
        (&deep, "100 deep"),
    ] {
        gateway.get(path).refused(400, cause).await;
    }
    gateway.json("/v1/things?id=a", "{}").refused(400, "belongs in the body").await;
    assert_eq!(gateway.backend.calls(), []);
}

#[tokio::test]
async fn a_wrong_path_method_or_type_has_its_own_status() {
    let gateway = Gateway::start().await;
    gateway.get("/v1/nothing").refused(404, "/v1/nothing").await;
    gateway.json(&format!("{ECHO}/Nothing"), "{}").refused(404, "Nothing").await;
    assert_eq!(gateway.request("PUT", "/v1/things").refused(405, "PUT").await.header("allow"), "GET, HEAD, POST");
    assert_eq!(gateway.get(&format!("{ECHO}/Echo")).refused(405, "GET").await.header("allow"), "POST");
    for content_type in ["text/xml", "text/plain", "application/json; charset=utf-16", "application/connect+xml"] {
        gateway.post(&format!("{ECHO}/Echo"), content_type, "{}").refused(415, content_type).await;
    }
    gateway.json("/v1/echo", "{}").header("content-encoding", "br").refused(415, "gzip").await;
    gateway.json("/v1/echo", "{}").header("content-encoding", "gzip").refused(400, "gzip").await;
    assert_eq!(gateway.backend.calls(), []);
}

#[tokio::test]
async fn bodies_stop_at_the_size_limit_however_they_come() {
    let gateway = Gateway::with(Backend::start().await, "[http]\nmax_body_size = '64 KiB'").await;
    let text = |size: usize| json!({ "text": "x".repeat(size - 11) }).to_string();
    assert_eq!(gateway.json("/v1/echo", text(65_536)).send().await.body.len(), 65_536);
    for http2 in [false, true] {
        let post = |body| gateway.post("/v1/echo", "application/json", body).http2(http2);
        post(text(65_537).into_bytes()).refused(413, "65536 bytes").await;
        post(vec![b' '; 8 << 20]).refused(413, "65536 bytes").await;
        post(vec![]).chunks(stream::repeat(vec![b' '; 4096])).refused(413, "65536 bytes").await;
        post(gzip(text(65_537))).header("content-encoding", "gzip").refused(413, "65536 bytes").await;
    }
    gateway.json("/v1/things", json!({ "numbers": vec![0; 5000] })).refused(413, "4096 JSON values").await;
    gateway.json("/v1/echo", json!({ "script": { "replyBytes": 70_000 } })).refused(429, "a reply is over").await;
}

#[tokio::test]
async fn the_default_limit_is_sixteen_mebibytes() {
    let gateway = Gateway::start().await;
    let post = |size| gateway.post(&format!("{MIRROR}/Plain"), "application/proto", vec![0; size]);
    assert_eq!(post(16 << 20).send().await.body.len(), 16 << 20);
    post((16 << 20) + 1).refused(413, "16777216 bytes").await;
}

#[tokio::test]
async fn nesting_stops_at_its_limit_both_ways() {
    let gateway = Gateway::start().await;
    let nested = |open: &str, depth: usize| format!("{}{{}}{}", open.repeat(depth - 1), "}".repeat(depth - 1));
    let deepest = nested(r#"{"child":"#, 100);
    assert_eq!(gateway.json("/v1/things", &deepest).send().await.text(), deepest);
    gateway.json("/v1/things", nested(r#"{"child":"#, 101)).refused(400, "100 deep").await;
    gateway.json("/v1/things", "[".repeat(1 << 20)).refused(400, "100 deep").await;
    let anys = nested(r#"{"@type":"type.googleapis.com/google.protobuf.Any","value":"#, 20);
    let anys = anys.replace("{}", r#"{"@type":"type.googleapis.com/test.mirror.v1.Thing"}"#);
    gateway.json("/v1/things", format!(r#"{{"packed":{anys}}}"#)).refused(500, "nested too deeply").await;
}

#[tokio::test]
async fn a_caller_that_asks_first_is_told_whether_to_send_its_body() {
    let gateway = Gateway::start().await;
    for (length, answer) in [(2, "HTTP/1.1 100"), (1 << 30, "HTTP/1.1 413")] {
        let mut stream = TcpStream::connect(&gateway.process.address).await.unwrap();
        let head =
            format!("POST /v1/echo HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: {length}\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        let mut start = [0; 12];
        within_patience("an answer", stream.read_exact(&mut start)).await.unwrap();
        assert_eq!(str::from_utf8(&start), Ok(answer));
    }
}

#[tokio::test]
async fn the_bodies_of_all_calls_share_one_limit() {
    let gateway = Gateway::with(Backend::start().await, "[limits]\nmax_buffered_size = '1 MiB'").await;
    let spaces = |size| vec![b' '; size];
    let post = |path: &str, content_type, body: Vec<u8>| gateway.post(path, content_type, body);
    let large_reply = || gateway.json("/v1/echo", json!({ "script": { "replyBytes": 600_000 } }));
    post("/v1/echo", "application/json", spaces(2 << 20)).refused(429, "max_buffered_size").await;
    let inflating = post("/v1/echo", "application/json", gzip(spaces(2 << 20)));
    inflating.header("content-encoding", "gzip").refused(429, "max_buffered_size").await;
    let streamed = post(&format!("{ECHO}/Collect"), "application/connect+json", envelope(0, spaces(2 << 20)));
    assert!(String::from_utf8_lossy(&streamed.send().await.body).contains("max_buffered_size"));

    // An upload that stops halfway keeps its part, and so a reply that needs the same room is refused.
    let stalled = || {
        post("/v1/echo", "application/json", vec![]).chunks(stream::iter([spaces(600_000)]).chain(stream::pending()))
    };
    let uploading = async {
        loop {
            stalled().refused(429, "max_buffered_size").await;
        }
    };
    tokio::select! {
        () = uploading => {}
        _ = eventually("the room to run out", async || large_reply().send().await.having(429).map_err(|_| ())) => {}
    }
    eventually("the room to come back", async || large_reply().send().await.having(200)).await;
}

#[tokio::test]
async fn a_caller_over_the_connection_limit_is_told_in_its_own_protocol() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let (address, file) = (site.address(), site.path("tidegate.toml"));
    std::fs::write(&file, format!("[[listeners]]\naddress = '{address}'\nmax_connections = 1")).unwrap();
    let _gateway = site.start(site.command(&["serve", "gateway", "--config", &file]), &address).await;
    let call =
        |content_type| Call::new(&address, "POST", "/grpc.health.v1.Health/Watch").header("content-type", content_type);
    let _only = eventually("a place", async || {
        let watch = call("application/json").open().await;
        if watch.status() == 200 { Ok(watch) } else { Err(watch.status()) }
    })
    .await;
    assert_eq!(call("application/json").refused(429, "max_connections").await.json()["code"], 8);
    assert_eq!(call("application/proto").refused(429, "max_connections").await.json()["code"], "resource_exhausted");
    assert_eq!(call("application/grpc-web").send().await.header("grpc-status"), "8");
    assert!(
        String::from_utf8_lossy(&call("application/connect+json").send().await.body).contains("resource_exhausted")
    );
}
