//! What a tap shows, hides and drops.

use std::collections::VecDeque;
use std::time::Instant;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hyper::body::Incoming;
use prost::Message;
use serde_json::{Value, json};
use tidegate_test_backend::{Backend, EchoRequest, Options, Reflection};
use tidegate_test_harness::{CallBalancer, TOKEN, eventually};

use crate::client::{Call, ECHO, Gateway, MIRROR, envelope, gzip, next_chunk};

struct Tap {
    body: Incoming,
    text: Vec<u8>,
    responses: VecDeque<Value>,
}

fn request(gateway: &Gateway, query: &str) -> Call {
    gateway.get(&format!("/tidegate/v1/gateway/tap?{query}")).header("authorization", &format!("Bearer {TOKEN}"))
}

impl Tap {
    async fn open(gateway: &Gateway, query: &str) -> Self {
        let mut tap = Self {
            body: request(gateway, query).open().await.into_body(),
            text: Vec::new(),
            responses: VecDeque::new(),
        };
        assert_eq!(tap.next().await["gateway"]["addresses"], json!([gateway.process.address]));
        tap
    }

    async fn next(&mut self) -> Value {
        while self.responses.is_empty() {
            self.text.extend(next_chunk(&mut self.body).await);
            let whole = self.text.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            let lines = String::from_utf8(self.text.drain(..whole).collect()).unwrap();
            self.responses.extend(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        }
        self.responses.pop_front().unwrap()
    }

    /// The next call to end, with the metadata and messages of all its parts.
    async fn call(&mut self) -> Value {
        let (mut call, mut messages) = (json!({}), Vec::new());
        while call["code"].is_null() {
            let Value::Object(part) = self.next().await["call"].take() else { panic!("no call came") };
            messages.extend(part.get("messages").and_then(Value::as_array).cloned().unwrap_or_default());
            call.as_object_mut().unwrap().extend(part);
        }
        call["messages"] = messages.into();
        call
    }
}

fn contents(call: &Value) -> Vec<&Value> {
    call["messages"].as_array().unwrap().iter().map(|it| it.get("content").unwrap_or(&it["notShown"])).collect()
}

fn echo(text: &str) -> Vec<u8> {
    EchoRequest { text: text.to_owned(), ..EchoRequest::default() }.encode_to_vec()
}

#[tokio::test]
async fn a_call_looks_the_same_in_every_protocol() {
    let (gateway, path) = (Gateway::start().await, format!("{ECHO}/Echo"));
    let mut tap = Tap::open(&gateway, "").await;
    for (protocol, call) in [
        ("grpc", gateway.post(&path, "application/grpc", envelope(0, echo("a"))).http2(true)),
        ("grpc-web", gateway.post(&path, "application/grpc-web", envelope(0, echo("a")))),
        ("connect", gateway.post(&path, "application/proto", echo("a"))),
        ("rest", gateway.json("/v1/echo", r#"{"text":"a"}"#)),
    ] {
        assert_eq!(call.send().await.status, 200);
        let call = tap.call().await;
        let seen = ["protocol", "method", "backend", "replica", "code"].map(|name| call[name].as_str().unwrap());
        assert_eq!(seen, [protocol, &path, "main", &gateway.backend.address().to_string(), "OK"]);
        assert_eq!(contents(&call), [&json!({ "text": "a" }); 2]);
        assert_eq!(call["messages"][1]["isReply"], true);
    }
    // `Echo` would refuse a compressed request, perhaps before any of it has come.
    let mut seen = Vec::new();
    for (encoding, body) in [("identity", envelope(0, echo("b"))), ("gzip", envelope(1, gzip(echo("b"))))] {
        let call = gateway.post(&format!("{MIRROR}/Plain"), "application/grpc", body);
        call.header("grpc-encoding", encoding).http2(true).send().await;
        seen.push(contents(&tap.call().await)[0].clone());
    }
    assert!(seen[0] == seen[1] && seen[0].as_object().is_some_and(|fields| !fields.is_empty()), "{seen:?}");
}

#[tokio::test]
async fn a_stream_is_shown_while_it_lasts() {
    let gateway = Gateway::start().await;
    let mut tap = Tap::open(&gateway, "").await;
    let (go_on, over) = tokio::sync::oneshot::channel::<()>();
    let requests = stream::iter([envelope(0, echo("a"))])
        .chain(stream::once(async { over.await.map(|()| envelope(0, echo("b"))).unwrap() }));
    let _chat = gateway.post(&format!("{ECHO}/Chat"), "application/grpc", "").chunks(requests).http2(true).open().await;
    let part = tap.next().await["call"].take();
    assert_eq!((&part["code"], contents(&part)[0]), (&Value::Null, &json!({ "text": "a" })));
    go_on.send(()).unwrap();
    let end = tap.call().await;
    assert_eq!((&end["number"], &end["code"]), (&part["number"], &json!("OK")));
    assert_eq!(contents(&end).last(), Some(&&json!({ "text": "b", "index": 1 })));
}

#[tokio::test]
async fn each_filter_lets_only_its_own_calls_through() {
    let other = Options { reflection: Reflection::None, ..Options::default() }.start().await;
    let config = format!(
        "[backends.other]\naddresses = ['{}']\nservices = ['test.mirror.*']\n[[routes]]\nservice = 'test.mirror.*'\nbackend = 'other'",
        other.address()
    );
    let gateway = Gateway::with(Backend::start().await, &config).await;
    let mut by_method = Tap::open(&gateway, "method=Pu?").await;
    let mut by_code = Tap::open(&gateway, "codes=not_found&codes=13").await;
    let mut by_backend = Tap::open(&gateway, "backend=other").await;
    gateway.get("/v1/echo/a").ok().await;
    gateway.get("/v1/echo/a?script.code=5&script.message=gone").send().await;
    gateway.json(&format!("{ECHO}/Put"), "{}").ok().await;
    gateway.post("/test.mirror.v1.MirrorService/Plain", "application/proto", echo("a")).send().await;

    assert_eq!(by_method.call().await["method"], format!("{ECHO}/Put"));
    assert_eq!(by_code.call().await["error"], "gone");
    assert_eq!(contents(&by_backend.call().await), ["its method has no schema"; 2]);
    request(&gateway, "backend=othr").refused(400, "did you mean `other`?").await;
    request(&gateway, "codes=BROKEN").refused(400, "BROKEN is no code").await;
}

#[tokio::test]
async fn no_credential_is_shown_and_no_stranger_taps() {
    let gateway = Gateway::with(Backend::start().await, "durable.drop_credentials = ['x-ours']").await;
    gateway.get("/tidegate/v1/gateway/tap").refused(401, "authorization").await;
    let mut tap = Tap::open(&gateway, "").await;
    let names = ["authorization", "cookie", "x-ours", "x-tenant-secret"];
    let call = names.iter().fold(gateway.get("/v1/echo/a"), |call, name| call.header(name, "s3cret"));
    call.header("x-tenant", "acme").ok().await;
    gateway.json("/v1/things", r#"{"int32Value":"s3cret"}"#).refused(400, "s3cret").await;

    let (passed, refused) = (tap.call().await, tap.call().await);
    assert_eq!((&passed["metadata"]["x-tenant"], &passed["metadata"]["x-ours"]), (&json!("acme"), &json!("[hidden]")));
    assert_eq!(refused["error"], "JSON_INVALID");
    assert!(!format!("{passed}{refused}").contains("s3cret"));
}

#[tokio::test]
async fn a_call_is_read_by_the_schema_of_its_own_replica() {
    let renamed = Options::default().describing("EchoRequest", |request| {
        (request.field[0].name, request.field[0].json_name) = (Some("note".into()), Some("note".into()));
    });
    let (old, new) = (Backend::start().await, renamed.start().await);
    let (old, new) = (old.address().to_string(), new.address().to_string());
    let config = format!(
        "[backends.mixed]\naddresses = ['{old}', '{new}']\nbalance = 'round_robin'\n[[routes]]\nbackend = 'mixed'"
    );
    let gateway = Gateway::with(Backend::start().await, &config).await;
    let (mut tap, mut seen) = (Tap::open(&gateway, "").await, std::collections::HashSet::new());
    eventually("a call at each replica", async || {
        gateway.post(&format!("{ECHO}/Echo"), "application/proto", echo("a")).send().await;
        let call = tap.call().await;
        let field = if call["replica"] == new { "note" } else { "text" };
        assert_eq!(contents(&call)[0], &json!({ field: "a" }), "{call}");
        seen.insert(field);
        (seen.len() == 2).then_some(()).ok_or(())
    })
    .await;
}

#[tokio::test]
async fn what_is_over_a_limit_is_counted_and_every_call_goes_on() {
    let gateway = Gateway::start().await;
    let mut tap = Tap::open(&gateway, "").await;
    gateway.json("/v1/echo", json!({ "text": "x".repeat(70_000) })).ok().await;
    assert_eq!(contents(&tap.call().await), ["it is over 64 KiB"; 2]);
    let packed = envelope(1, gzip(echo(&"x".repeat(70_000))));
    let packed = gateway.post(&format!("{MIRROR}/Plain"), "application/grpc", packed);
    packed.header("grpc-encoding", "gzip").http2(true).send().await;
    assert_eq!(contents(&tap.call().await)[0], "it is over 64 KiB once uncompressed");

    // Nobody reads meanwhile, and this is more than the tap and the sockets hold.
    const CALLS: u64 = 600;
    let large = echo(&"x".repeat(60_000));
    for _ in 0..CALLS {
        assert_eq!(gateway.post(&format!("{ECHO}/Echo"), "application/proto", large.clone()).send().await.status, 200);
    }
    let (mut calls, mut losses) = (0, 0);
    while calls < CALLS {
        let response = tap.next().await;
        let count = |value: &Value| value.as_str().map_or(0, |digits| digits.parse().unwrap());
        calls += count(&response["droppedCalls"]) + u64::from(response["call"]["code"].is_string());
        losses += count(&response["droppedCalls"]) + count(&response["call"]["droppedMessages"]);
    }
    assert!(calls == CALLS && losses > 0, "{calls} calls, {losses} losses");

    let _others = join_all((1..8).map(|_| Tap::open(&gateway, ""))).await;
    request(&gateway, "").refused(429, "limit of 8 taps").await;
    drop(tap);
    eventually("its place", async || {
        Some(request(&gateway, "").open().await).filter(|it| it.status() == 200).ok_or("full")
    })
    .await;
}

/// A release whose request has its `text` under `number`, marked as secret.
fn with_secret_text(number: i32) -> Options {
    // prost-types cannot write the mark, so it is patched in.
    let marked = Options::default().describing("EchoRequest", |request| {
        request.field[0].number = Some(number);
        let stand_in = prost_types::UninterpretedOption::default();
        request.field[0].options.get_or_insert_default().uninterpreted_option.push(stand_in);
    });
    let mut descriptors = marked.descriptors.to_vec();
    let at = descriptors.windows(5).position(|bytes| bytes == [0x42, 3, 0xba, 0x3e, 0]).unwrap();
    // `debug_redact = true` has the same length.
    descriptors[at + 2..at + 5].copy_from_slice(&[0x80, 1, 1]);
    Options { descriptors: descriptors.into(), ..marked }
}

#[tokio::test]
async fn a_field_is_hidden_if_any_replica_has_marked_it_even_one_that_gets_no_call() {
    let (plain, marking) = (Backend::start().await, with_secret_text(1).start().await);
    marking.set_serving(false).await;
    let addresses = [&plain, &marking].map(|it| it.address().to_string());
    let config = format!("[backends.mixed]\naddresses = {addresses:?}\n[[routes]]\nbackend = 'mixed'");
    let gateway = Gateway::with(Backend::start().await, &config).await;
    gateway.process.logged("replica is not serving").await;
    let mut tap = Tap::open(&gateway, "").await;
    for next_to_go in [Some(marking), None] {
        gateway.post(&format!("{ECHO}/Echo"), "application/proto", echo("a")).send().await;
        let call = tap.call().await;
        assert_eq!((&call["replica"], contents(&call)[0]), (&json!(addresses[0]), &json!({"text": "[hidden]"})));
        if let Some(marking) = next_to_go {
            marking.kill().await;
        }
    }
}

#[tokio::test]
async fn no_message_is_shown_of_a_connection_that_has_not_given_its_schema() {
    let gateway = Gateway::with(Options { reflects_on: Some(1), ..Options::default() }.start().await, "").await;
    let mut tap = Tap::open(&gateway, "").await;
    gateway.post(&format!("{ECHO}/Echo"), "application/proto", echo("a")).send().await;
    assert_eq!(contents(&tap.call().await), ["its replica has not said which fields are secret"; 2]);
}

#[tokio::test]
async fn no_message_is_shown_behind_a_proxy_that_has_changed_to_a_release_that_disagrees() {
    let (old, new) = (with_secret_text(999).start().await, with_secret_text(1).start().await);
    let proxy = CallBalancer::start("127.0.0.1:0", &[old.address()]).await;
    let config = format!("[backends.mixed]\naddresses = ['{}']\n[[routes]]\nbackend = 'mixed'", proxy.address());
    let gateway = Gateway::with(Backend::start().await, &config).await;
    gateway.json(&format!("{ECHO}/Echo"), "{}").ok().await;
    let mut tap = Tap::open(&gateway, "").await;
    // Only the tap has a reason to ask for the schema again so soon.
    proxy.lead_to(&[new.address()]);
    gateway.post(&format!("{ECHO}/Echo"), "application/proto", echo("a")).send().await;
    assert_eq!(contents(&tap.call().await), ["its replica's schema is in doubt"; 2]);
}

#[tokio::test]
async fn taps_share_a_few_questions_however_many_calls_they_show() {
    let gateway = Gateway::with(with_secret_text(1).start().await, "schema.interval = '1h'").await;
    let call = || gateway.post(&format!("{ECHO}/Echo"), "application/proto", echo("a")).send();
    let mut taps = join_all((0..4).map(|_| Tap::open(&gateway, ""))).await;
    call().await;
    join_all(taps.iter_mut().map(Tap::call)).await;
    let questions = || gateway.backend.reflected().len();
    let (before, began) = (questions(), Instant::now());
    for _ in 0..2 {
        call().await;
        for shown in join_all(taps.iter_mut().map(Tap::call)).await {
            assert_eq!(contents(&shown)[0], &json!({ "text": "[hidden]" }));
        }
    }
    let allowed = 8 + (began.elapsed().as_secs_f64() * 5.0) as usize;
    assert!((2..=allowed).contains(&(questions() - before)), "{} in {:?}", questions() - before, began.elapsed());
}
