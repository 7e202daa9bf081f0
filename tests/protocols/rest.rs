//! Unary calls by REST and as plain JSON.

use serde_json::json;
use tidegate_test_backend::Backend;
use tidegate_test_harness::{Site, TOKEN, eventually};
use tonic::Code;

use crate::client::{Call, ECHO, Gateway, gunzip, gzip};

#[tokio::test]
async fn any_method_takes_json_as_curl_sends_it() {
    let gateway = Gateway::start().await;
    let path = format!("{ECHO}/Put");
    for http2 in [false, true] {
        for content_type in ["application/x-www-form-urlencoded", "application/json", "Application/JSON; charset=UTF-8"]
        {
            let call = gateway.post(&path, content_type, "\u{feff}{\r\n\"text\": \"é\"}\r\n").http2(http2);
            assert_eq!(call.ok().await, json!({ "text": "é" }));
        }
        assert_eq!(gateway.request("POST", &path).http2(http2).ok().await, json!({}));
    }
    assert_eq!(gateway.json("/grpc.health.v1.Health/Check", "{}").ok().await, json!({ "status": "SERVING" }));
}

#[tokio::test]
async fn own_services_take_json_with_the_token() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let up = site.up(&[]).await;
    let bare = |method, path: &str| Call::new(&up.address, method, &format!("/tidegate/v1/{path}"));
    let call = |method, path: &str| bare(method, path).header("authorization", &format!("Bearer {TOKEN}"));
    up.ready().await;
    assert_eq!(bare("GET", "journals").refused(401, "token").await.header("www-authenticate"), "Bearer");

    call("POST", "journals").body(r#"{"journal": "notes"}"#).ok().await;
    let appended = call("POST", "journals/notes/records").body(r#"{"records": ["YQ==", "Yg=="]}"#).ok().await;
    assert_eq!((&appended["firstSequence"], &appended["lastSequence"]), (&json!("1"), &json!("2")));
    let read = call("GET", "journals/notes/records?fromSequence=2").send().await.lines();
    assert_eq!(read[0]["records"][0]["data"], "Yg==");
    call("GET", "journals/missing").refused(404, "missing").await;
    let by_name = Call::new(&up.address, "POST", "/tidegate.journal.v1.JournalService/ListJournals");
    let listed = by_name.header("authorization", &format!("Bearer {TOKEN}")).ok().await;
    assert_eq!(listed["journals"].as_array().unwrap().len(), 1);

    let submitted = call("POST", "jobs").body(r#"{"tasks": [{"command": {"argv": ["true"]}}]}"#).ok().await;
    let id = submitted["jobId"].as_str().unwrap();
    assert_eq!(call("GET", &format!("jobs/{id}/wait")).ok().await["job"]["state"], "JOB_STATE_SUCCEEDED");
}

#[tokio::test]
async fn path_variables_are_decoded_once_and_by_their_width() {
    let gateway = Gateway::start().await;
    assert_eq!(gateway.get("/v1/things/a%2Fb").ok().await, json!({ "id": "a/b" }));
    assert_eq!(gateway.get("/v1/files/a%2Fb").ok().await, json!({ "name": "a%2Fb" }));
    let book = gateway.get("/v1/shelves/ada%40example.com/books/a%2Fb").ok().await;
    assert_eq!(book, json!({ "name": "shelves/ada@example.com/books/a%2Fb" }));
    assert_eq!(gateway.get("/v1/things/%2523").ok().await, json!({ "id": "%23" }));
    assert_eq!(gateway.get("/v1/files/a/b:stat").ok().await, json!({ "name": "a/b" }));
    assert_eq!(gateway.get("/v1/owners/o/things/t").ok().await, json!({ "id": "t", "child": { "name": "o" } }));
}

#[tokio::test]
async fn a_field_mask_reaches_the_back_end_in_snake_case() {
    let gateway = Gateway::start().await;
    for query in ["updateMask=displayName", "update_mask=display_name"] {
        assert_eq!(gateway.get(&format!("/v1/things?{query}")).ok().await, json!({ "updateMask": "displayName" }));
    }
    // Only `display_name` on the wire is written as `displayName`.
    assert_eq!(
        gateway.get("/v1/things?updateMask.paths=display_name").ok().await,
        json!({ "updateMask": "displayName" })
    );
    gateway.get("/v1/things?updateMask.paths=displayName").refused(500, "cannot be written as JSON").await;
}

#[tokio::test]
async fn a_query_makes_the_same_message_as_a_body() {
    let gateway = Gateway::start().await;
    let query = "numbers=1&numbers=2&int64_value=9007199254740993&tags=a,b&tags=c+d&colour=COLOUR_RED&colours=2\
        &child.child.boolValue=true&time=2020-01-01T01:00:00%2B01:00&duration=1.5s&wrappedInt=0&maybe=0&alias=x";
    let expected = json!({
        "numbers": ["1", "2"], "int64Value": "9007199254740993", "tags": ["a,b", "c d"], "colour": "COLOUR_RED",
        "colours": ["COLOUR_GREEN"], "child": { "child": { "boolValue": true } }, "time": "2020-01-01T00:00:00Z",
        "duration": "1.500s", "wrappedInt": "0", "maybe": 0, "alias": "x",
    });
    assert_eq!(gateway.get(&format!("/v1/things?{query}")).ok().await, expected);
    assert_eq!(gateway.json("/v1/things", &expected).ok().await, expected);
    let bare = r#"{"int64Value": 9007199254740993, "int32Value": "1e2", "floatValue": 3.4028235e38}"#;
    let exact = json!({ "int64Value": "9007199254740993", "int32Value": 100, "floatValue": 3.4028235e38 });
    assert_eq!(gateway.json("/v1/things", bare).ok().await, exact);
}

#[tokio::test]
async fn a_body_may_be_one_field_or_raw_bytes() {
    let gateway = Gateway::start().await;
    let update = gateway.request("PATCH", "/v1/things/n?id=i").body(r#"{"name": "loses to the path", "id": "c"}"#);
    assert_eq!(update.ok().await, json!({ "id": "i", "child": { "name": "n", "id": "c" }, "updateMask": "id,name" }));
    assert_eq!(gateway.json("/v1/things/t/tags", r#"["a"]"#).ok().await, json!(["a"]));
    let replace = |body| gateway.request("PUT", "/v1/things/i").body(body).ok();
    assert_eq!(replace(r#"{"name": "n"}"#).await, json!({ "id": "i", "name": "n" }));
    assert_eq!(replace(r#"{"id": "loses to the path"}"#).await, json!({ "id": "i" }));
    assert_eq!(gateway.json("/v1/things/t/tags", "").ok().await, json!([]));
    assert_eq!(gateway.get("/v1/things/t/child?child.id=c").ok().await, json!({ "id": "c" }));
    for path in ["/v1/raw", "/v1/raw:stream"] {
        let raw = gateway.post(path, "image/png", &b"\xef\xbb\xbf\x89PNG\n"[..]).send().await;
        assert_eq!((raw.header("content-type"), &*raw.body), ("image/png", &b"\xef\xbb\xbf\x89PNG\n"[..]));
    }
}

#[tokio::test]
async fn a_page_from_a_back_end_does_not_share_the_origin_of_the_console() {
    let gateway = Gateway::start().await;
    let page = gateway.post("/v1/raw", "text/html", "<script></script>").send().await;
    let policy = page.header("content-security-policy");
    assert!(policy.starts_with("sandbox") && !policy.contains("allow-same-origin"), "{policy}");
}

#[tokio::test]
async fn an_error_has_its_http_status_and_decoded_details() {
    let gateway = Gateway::start().await;
    let script =
        json!({ "code": 8, "message": "100% é", "reason": "FULL", "trailers": { "grpc-retry-pushback-ms": "1500" } });
    let reply = gateway.json("/v1/echo", json!({ "script": script })).send().await;
    let detail =
        json!({ "@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "FULL", "domain": "echo.test" });
    assert_eq!(reply.json(), json!({ "code": 8, "message": "100% é", "details": [detail] }));
    assert_eq!((reply.status, reply.header("retry-after"), reply.header("tidegate-error")), (429, "2", ""));
}

#[tokio::test]
async fn metadata_passes_both_ways_and_transport_headers_do_not() {
    let gateway = Gateway::start().await;
    let script = json!({ "headers": { "x-head": "h", "content-encoding": "br" }, "trailers": { "x-tail": "t" } });
    let call = gateway.json("/v1/echo", json!({ "script": script })).header("x-user", "u");
    let reply = call.header("connection", "x-hop").header("x-hop", "1").header("grpc-encoding", "gzip").send().await;
    assert_eq!(
        ["x-head", "x-tail", "content-encoding", "grpc-status"].map(|name| reply.header(name)),
        ["h", "t", "", ""]
    );
    let seen = &gateway.backend.calls()[0].metadata;
    assert_eq!((&*seen["x-user"], &*seen["content-type"]), ("u", "application/grpc"));
    assert!(["x-hop", "connection", "host", "grpc-encoding"].iter().all(|name| !seen.contains_key(*name)), "{seen:?}");
}

#[tokio::test]
async fn deadlines_and_retries_apply_as_to_grpc() {
    let gateway = Gateway::start().await;
    gateway.backend.fail_next(1, Code::Unavailable);
    assert_eq!(gateway.get("/v1/echo/again").ok().await, json!({ "text": "again" }));
    assert_eq!(gateway.backend.calls().len(), 2);
    let hanging = gateway.json("/v1/echo", json!({ "script": { "hang": true } }));
    hanging.header("grpc-timeout", "200m").refused(504, "deadline").await;
    let never_sent = gateway.json("/v1/echo", "").chunks(futures_util::stream::pending());
    never_sent.http2(true).header("grpc-timeout", "200m").refused(504, "the request's body").await;
}

#[tokio::test]
async fn gzip_is_taken_and_given() {
    let gateway = Gateway::start().await;
    let message = json!({ "text": "x".repeat(200_000) }).to_string();
    let call = || gateway.post("/v1/echo", "application/json", gzip(&message)).header("content-encoding", "gzip");
    let reply = call().header("accept-encoding", "br, gzip;q=0.5").send().await;
    assert_eq!((reply.header("content-encoding"), gunzip(&reply.body)), ("gzip", message.clone()));
    assert_eq!(call().header("accept-encoding", "gzip;q=0").send().await.text(), message);
}

#[tokio::test]
async fn json_options_change_what_is_read_and_written() {
    let config = "[http]\nignore_unknown_fields = true\nemit_default_values = true\nuse_proto_names = true";
    let gateway = Gateway::with(Backend::start().await, config).await;
    let reply = gateway.json("/v1/things?_=1", json!({ "extra_field": 1, "displayName": "d" })).ok().await;
    assert_eq!((&reply["display_name"], &reply["int32_value"]), (&json!("d"), &json!(0)));
}

#[tokio::test]
async fn an_any_of_nothing_or_of_empty_has_no_value() {
    let gateway = Gateway::start().await;
    let empty = json!({ "@type": "type.googleapis.com/google.protobuf.Empty" });
    let with_value = json!({ "@type": empty["@type"], "value": {} });
    let thing = json!({ "packed": {}, "children": [{ "packed": empty }], "extra": with_value });
    assert_eq!(gateway.json("/v1/things", &thing).ok().await, thing);
    assert_eq!(gateway.json("/v1/things", json!({ "packed": with_value })).ok().await, json!({ "packed": empty }));
    for held in [json!({}), empty] {
        for (name, field) in [("test.mirror.v1.Thing", "packed"), ("google.protobuf.Any", "value")] {
            let thing = json!({ "packed": { "@type": format!("type.googleapis.com/{name}"), field: held } });
            assert_eq!(gateway.json("/v1/things", &thing).ok().await, thing);
        }
    }
}

#[tokio::test]
async fn an_async_durable_call_is_accepted_with_the_place_of_its_reply() {
    let (site, backend) = (Site::new(env!("CARGO_BIN_EXE_tidegate")), Backend::start().await);
    let up = site.up(&["--backend", &backend.address().to_string()]).await;
    up.ready().await;
    let call = Call::new(&up.address, "POST", "/v1/echo").header("tidegate-durable", "async");
    let accepted = call.body(r#"{"text": "later"}"#).send().await.having(202).unwrap();
    assert_eq!(accepted.header("location"), format!("/tidegate/v1/calls/{}", accepted.header("tidegate-job")));
    eventually("the reply", async || {
        let result = Call::new(&up.address, "GET", accepted.header("location")).ok().await.to_string();
        if result.contains(r#"{"text":"later"}"#) { Ok(()) } else { Err(result) }
    })
    .await;
}
