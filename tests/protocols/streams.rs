//! Streams by REST.

use http_body_util::BodyExt;
use serde_json::json;
use tidegate_test_backend::Backend;

use crate::client::{ECHO, Gateway, next_chunk};

#[tokio::test]
async fn a_stream_fails_by_its_status_before_a_reply_and_by_a_record_after() {
    let gateway = Gateway::start().await;
    let expand = |script| gateway.json(&format!("{ECHO}/Expand"), json!({ "script": script })).send();
    let error = json!({ "code": 5, "message": "gone" });
    for script in [error.clone(), json!({ "code": 5, "message": "gone", "headers": { "x-sent": "first" } })] {
        let early = expand(script).await;
        assert_eq!((early.status, early.json()), (404, error.clone()));
    }
    let late = expand(json!({ "code": 5, "message": "gone", "replies": 2 })).await;
    assert_eq!((late.status, late.header("content-type")), (200, "application/x-ndjson"));
    assert_eq!(late.lines(), [json!({}), json!({ "index": 1 }), json!({ "error": error })]);
    let empty = expand(json!({})).await;
    assert_eq!((empty.status, empty.text()), (200, ""));
}

#[tokio::test]
async fn replies_arrive_as_they_are_made_and_leaving_cancels_the_call() {
    let gateway = Gateway::start().await;
    for (place, http2) in [false, true].into_iter().enumerate() {
        let mut body =
            gateway.get("/v1/echo/a:expand?script.replies=1&script.hang=true").http2(http2).open().await.into_body();
        assert_eq!(next_chunk(&mut body).await, "{\"text\":\"a\"}\n");
        drop(body);
        gateway.backend.wait_for_calls(|calls| calls[place].cancelled).await;
    }
}

#[tokio::test]
async fn a_long_stream_is_whole_and_in_order() {
    let gateway = Gateway::start().await;
    let lines = gateway.get("/v1/echo/a:expand?script.replies=5000").http2(true).send().await.lines();
    assert!(lines.iter().map(|line| line["index"].as_u64().unwrap_or(0)).eq(0..5000));
}

#[tokio::test]
async fn events_come_on_request_and_a_reconnection_after_their_end_runs_nothing() {
    let gateway = Gateway::start().await;
    let events =
        || gateway.get("/v1/echo/a%0Ab:expand?script.replies=1&script.code=10").header("accept", "text/event-stream");
    let reply = events().send().await;
    assert_eq!(reply.header("content-type"), "text/event-stream");
    assert_eq!(
        reply.text(),
        "data: {\"text\":\"a\\nb\"}\n\nevent: error\ndata: {\"code\":10,\"message\":\"\"}\n\nid: end\n\n"
    );
    assert_eq!(events().header("last-event-id", "end").send().await.status, 204);
    assert_eq!(gateway.backend.calls().len(), 1);
}

#[tokio::test]
async fn a_client_stream_is_lines_or_an_array() {
    let gateway = Gateway::start().await;
    for body in ["\u{feff}{\"text\":\"a\"}\r\n{\"text\":\"b\"}\r\n", r#" [{"text":"a"}, {"text":"b"}]"#] {
        assert_eq!(gateway.json("/v1/echo:collect", body).ok().await, json!({ "text": "ab" }));
        let chat = gateway.post(&format!("{ECHO}/Chat"), "application/x-ndjson", body).send().await;
        assert_eq!(chat.lines(), [json!({ "text": "a" }), json!({ "text": "b", "index": 1 })]);
    }
    assert_eq!(gateway.json("/v1/echo:collect", "").ok().await, json!({}));
    gateway.json("/v1/echo:collect", "{}\n{\"txet\":1}").refused(400, "txet").await;
    assert_eq!(gateway.backend.calls().len(), 5);
}

#[tokio::test]
async fn past_the_limit_on_buffers_a_slow_reader_is_failed_and_told_why() {
    let gateway = Gateway::with(Backend::start().await, "[limits]\nmax_buffered_size = '256KiB'").await;
    for (place, http2) in [false, true].into_iter().enumerate() {
        let endless = gateway.get("/v1/echo/a:expand?script.replies=100000000&script.reply_bytes=10000");
        let unread = endless.http2(http2).open().await.into_body();
        gateway.backend.wait_for_calls(|calls| calls[place].cancelled).await;
        let text = String::from_utf8(unread.collect().await.unwrap().to_bytes().into()).unwrap();
        assert!(text.lines().last().unwrap().contains("BUFFERS_FULL"));
    }
}

#[tokio::test]
async fn calls_that_outlast_the_grace_time_end_with_a_status() {
    for http2 in [false, true] {
        let mut gateway = Gateway::with(Backend::start().await, "[shutdown]\ngrace = '100ms'").await;
        let stream = gateway.get("/v1/echo/a:expand?script.replies=1&script.hang=true").http2(http2).open().await;
        let unary = gateway.json("/v1/echo", json!({ "script": { "delayMs": 600_000 } })).http2(http2);
        let stop = async {
            gateway.backend.wait_for_calls(|calls| calls.len() == 2).await;
            assert!(gateway.process.stop().await.success());
        };
        let (_, rest, ()) = tokio::join!(unary.refused(503, "stopped"), stream.into_body().collect(), stop);
        let text = String::from_utf8(rest.unwrap().to_bytes().into()).unwrap();
        assert!(text.lines().last().unwrap().contains("SHUTTING_DOWN"), "{text}");
    }
}
