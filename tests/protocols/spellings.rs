//! Requests as real clients spell them.

use serde_json::json;

use crate::client::{ECHO, Gateway, MIRROR, envelope, envelopes};

#[tokio::test]
async fn head_gives_the_headers_of_get_and_no_body() {
    let gateway = Gateway::start().await;
    for path in ["/v1/things/a", "/_tidegate/ready", "/_tidegate/", "/_tidegate/openapi.json", "/nowhere"] {
        for http2 in [false, true] {
            let get = gateway.get(path).http2(http2).send().await;
            let head = gateway.request("HEAD", path).http2(http2).send().await;
            assert_eq!((head.status, head.header("content-type")), (get.status, get.header("content-type")), "{path}");
            assert!(head.body.is_empty() && !get.body.is_empty(), "{path}");
        }
    }
}

#[tokio::test]
async fn a_patch_with_no_mask_gets_that_of_the_fields_that_it_sends() {
    let gateway = Gateway::start().await;
    let body = json!({
        "display_name": "", "maybe": null, "child": { "id": "a", "child": {} }, "counts": { "a": 1 }, "tags": ["a"],
        "extra": { "a": { "b": 1 } }, "time": "2030-01-01T00:00:00Z",
    });
    let patch = |path| gateway.request("PATCH", path).body(body.to_string()).ok();
    let all = "child.child,child.id,counts,displayName,extra.a.b,maybe,tags,time";
    assert_eq!(patch("/v1/things/n").await["updateMask"], all);
    assert_eq!(patch("/v1/things/n?updateMask=tags").await["updateMask"], "tags");
    // The mirror's reply has the key in its mask, where JSON has no spelling for it.
    let of_a_key = gateway.request("PATCH", "/v1/things/n?updateMask=counts.myKey").body(r#"{"counts":{"myKey":1}}"#);
    of_a_key.refused(500, "counts.myKey").await;
}

#[tokio::test]
async fn googles_clients_get_errors_and_streams_as_they_read_them() {
    let gateway = Gateway::start().await;
    let get = |path: &str| gateway.get(&format!("/v1/echo/{path}&%24alt=json%3Benum-encoding%3Dint"));
    assert_eq!(get("a?").ok().await, json!({ "text": "a" }));
    let error = json!({ "error": { "code": 404, "message": "gone", "status": "NOT_FOUND" } });
    for path in ["a", "a:expand"] {
        let reply = get(&format!("{path}?script.replies=0&script.code=5&script.message=gone")).send().await;
        assert_eq!((reply.status, &reply.json()), (404, &error));
    }
    let replies = json!([{ "text": "a" }, { "text": "a", "index": 1 }]);
    assert_eq!(get("a:expand?script.replies=2").ok().await, replies);
    assert_eq!(get("a:expand?script.replies=0").ok().await, json!([]));
    let failing = get("a:expand?script.replies=1&script.code=5&script.message=gone").send().await;
    assert_eq!(format!("{}}}", failing.text()), format!("[{},\n{error}", replies[0]));
    gateway.get("/v1/echo/a?$alt=proto").refused(400, "only json is served").await;
}

#[tokio::test]
async fn a_parameter_with_only_one_meaning_is_taken() {
    let gateway = Gateway::start().await;
    for (query, expected) in [
        ("counts[a]=1&counts%5Bb.c%5D=2", json!({ "counts": { "a": 1, "b.c": 2 } })),
        ("tags[]=a&tags[]=b", json!({ "tags": ["a", "b"] })),
        ("time=2030-01-01T02:00:00+02:00", json!({ "time": "2030-01-01T00:00:00Z" })),
        ("time=2030-01-01+02:00:00+02:00", json!({ "time": "2030-01-01T00:00:00Z" })),
        ("int32Value=1e+2", json!({ "int32Value": 100 })),
        ("int32Value=+5&doubleValue=+1.5", json!({ "int32Value": 5, "doubleValue": 1.5 })),
    ] {
        assert_eq!(gateway.get(&format!("/v1/things?{query}")).ok().await, expected);
    }
    for (query, cause) in
        [("counts[a]=1&counts[a]=2", "already"), ("counts=1", "counts[KEY]"), ("id[a]=1", "not a map")]
    {
        gateway.get(&format!("/v1/things?{query}")).refused(400, cause).await;
    }
    let numbers = gateway.json("/v1/things", r#"{"colour":1.0,"extra":{"n":3}}"#).send().await;
    assert_eq!(numbers.text(), r#"{"colour":"COLOUR_RED","extra":{"n":3}}"#);
}

#[tokio::test]
async fn connect_clients_read_the_codes_that_their_protocol_gives_to_mistakes() {
    let (gateway, path) = (Gateway::start().await, format!("{ECHO}/Echo"));
    for absent in ["/no.Such/Method", &format!("{ECHO}/Gone"), "/tidegate.handshake.v1.HandshakeService/Gone"] {
        let reply = gateway.post(absent, "application/proto", "").send().await;
        assert_eq!((reply.status, &reply.json()["code"]), (404, &json!("unimplemented")), "{absent}");
    }
    let unimplemented = gateway.json(&path, r#"{"script":{"code":12}}"#).header("connect-protocol-version", "1");
    assert_eq!(unimplemented.send().await.status, 501);
    for (call, status) in [(gateway.request("DELETE", &path), 405), (gateway.post(&path, "image/jpeg", "x"), 415)] {
        let reply = call.header("connect-protocol-version", "1").send().await;
        assert_eq!((reply.status, &reply.json()["code"]), (status, &json!("unknown")));
    }
    let flagged = gateway.post(&format!("{ECHO}/Chat"), "application/connect+proto", envelope(1, "x")).send().await;
    assert!(String::from_utf8_lossy(&envelopes(&flagged.body)[0].1).contains(r#""code":"internal""#));
}

#[tokio::test]
async fn a_malformed_http2_request_reaches_no_back_end() {
    let gateway = Gateway::start().await;
    let stream = tokio::net::TcpStream::connect(&gateway.process.address).await.unwrap();
    let (mut sender, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    for (name, value, is_malformed) in
        [("x-a", " b", true), ("x-a", "b\t", true), ("host", "other", true), ("host", "LOCALHOST:80", false)]
    {
        let request = http::Request::post(format!("http://localhost{MIRROR}/Plain"));
        let request = request.header("content-type", "application/grpc").header(name, value).body(()).unwrap();
        let reset = sender.send_request(request, true).unwrap().0.await.err().and_then(|error| error.reason());
        assert_eq!(reset, is_malformed.then_some(h2::Reason::PROTOCOL_ERROR), "{name}: {value:?}");
    }
    assert_eq!(gateway.backend.calls().len(), 1);
}
