//! JSON for replicas and back ends whose schemas disagree.

use prost::Message;
use prost_types::FileDescriptorSet;
use serde_json::{Value, json};
use tidegate_test_backend::{Backend, Options, Reflection};
use tidegate_test_harness::{Relay, TOKEN, eventually};

use crate::client::{ECHO, Gateway, envelope, envelopes};

/// JSON is read by the schema of the back end `main`, and every echo goes to `other`.
const ROUTES: &str = "[[routes]]\nmethod = 'ListCalls'\nbackend = 'main'\n[[routes]]\nbackend = 'other'";

/// A release that has moved the request's `text` to a number that the test back end does not read, and swapped the
/// reply's `text` and `backend`. So its replies have their server's name as their text.
fn renumbered() -> Options {
    let options = Options { name: "new".into(), ..Options::default() };
    let options = options.describing("EchoRequest", |request| request.field[0].number = Some(999));
    options.describing("EchoResponse", |it| (it.field[0].number, it.field[2].number) = (Some(3), Some(1)))
}

/// A release that has given the number of the request's `text` to another field.
async fn reused() -> Backend {
    let rename =
        |it: &mut prost_types::DescriptorProto| (it.field[0].name, it.field[0].json_name) = (Some("iban".into()), None);
    Options::default().describing("EchoRequest", rename).start().await
}

async fn routed_to(replicas: &[String], route: &str) -> Gateway {
    let backend = format!("[backends.other]\naddresses = {replicas:?}\nbalance = 'round_robin'");
    let config = format!("{backend}\n{ROUTES}\n{route}");
    Gateway::with(Backend::start().await, &config).await
}

fn addresses<const N: usize>(backends: [&Backend; N]) -> [String; N] {
    backends.map(|backend| backend.address().to_string())
}

fn texts(backend: &Backend) -> Vec<String> {
    backend.calls().into_iter().flat_map(|call| call.texts).collect()
}

async fn problems(gateway: &Gateway) -> String {
    let status = gateway.get("/tidegate/v1/gateway").header("authorization", &format!("Bearer {TOKEN}"));
    status.ok().await["problems"].to_string()
}

async fn until_problem(gateway: &Gateway, words: &str) {
    eventually(words, async || {
        let problems = problems(gateway).await;
        problems.contains(words).then_some(()).ok_or(problems)
    })
    .await;
}

/// The replies to `{"text": "hi"}` by each way of sending JSON.
async fn replies(gateway: &Gateway) -> Vec<Value> {
    let hi = json!({"text": "hi"});
    let connect = gateway.json(&format!("{ECHO}/Echo"), &hi).header("connect-protocol-version", "1");
    let stream = gateway.post(&format!("{ECHO}/Chat"), "application/connect+json", envelope(0, hi.to_string()));
    vec![
        gateway.json(&format!("{ECHO}/Echo"), &hi).ok().await,
        gateway.get("/v1/echo/hi").ok().await,
        gateway.get("/v1/echo/hi:expand?script.replies=1").send().await.lines().remove(0),
        connect.ok().await,
        serde_json::from_slice(&envelopes(&stream.send().await.body)[0].1).unwrap(),
    ]
}

async fn assert_each_gets_its_own(gateway: &Gateway, old: &Backend, new: &Backend) {
    let expected = [json!({"text": "hi", "backend": "old"}), json!({"text": "new"})];
    for _ in 0..2 {
        replies(gateway).await.iter().for_each(|reply| assert!(expected.contains(reply), "{reply}"));
    }
    assert!(texts(old).iter().all(|text| text == "hi") && texts(new).iter().all(String::is_empty));
}

#[tokio::test]
async fn each_replica_gets_json_and_answers_it_by_its_own_numbers() {
    let (old, new) = (Backend::named("old").await, renumbered().start().await);
    let gateway = routed_to(&addresses([&old, &new]), "").await;
    until_problem(&gateway, "back end other: its replicas disagree about test.echo.v1.").await;
    assert_each_gets_its_own(&gateway, &old, &new).await;
    assert_eq!((texts(&old).len(), texts(&new).len()), (5, 5));
}

#[tokio::test]
async fn so_does_each_process_behind_one_address() {
    let (old, new) = (Backend::named("old").await, renumbered().start().await);
    // The first connection is the one for health checks.
    for (first, second) in [(&old, &new), (&new, &old)] {
        let relay = Relay::balancing("127.0.0.1:0", vec![first.address(), second.address()]).await;
        let (gateway, before) = (routed_to(&[relay.address().to_string()], "").await, second.calls().len());
        // The first calls may borrow that one.
        eventually("a call over the second connection", async || {
            assert_each_gets_its_own(&gateway, &old, &new).await;
            (second.calls().len() > before).then_some(()).ok_or(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_reply_keeps_a_field_that_only_its_own_replica_has() {
    let old = Backend::named("old").await;
    let newest = Options::default().describing("EchoResponse", |reply| drop(reply.field.remove(2))).start().await;
    let config = format!("[backends.other]\naddresses = {:?}\n{ROUTES}", addresses([&old]));
    let reply = Gateway::with(newest, &config).await.json(&format!("{ECHO}/Echo"), json!({"text": "hi"})).ok().await;
    assert_eq!(reply, json!({"text": "hi", "backend": "old"}));
}

#[tokio::test]
async fn a_mirror_gets_its_copy_by_its_own_numbers() {
    let (old, new) = (Backend::start().await, renumbered().start().await);
    let mirror = format!("mirror.backend = 'copy'\n[backends.copy]\naddresses = {:?}", addresses([&new]));
    let gateway = routed_to(&addresses([&old]), &mirror).await;
    gateway.get("/v1/echo/hi").ok().await;
    let calls = new.wait_for_calls(|calls| calls.iter().any(|call| call.finished)).await;
    assert_eq!(calls[0].texts, [""]);
}

#[tokio::test]
async fn a_request_passes_over_a_replica_that_has_reused_one_of_its_numbers() {
    let (old, new) = (Backend::start().await, reused().await);
    let gateway = routed_to(&addresses([&old, &new]), "").await;
    for _ in 0..10 {
        assert_eq!(gateway.get("/v1/echo/hi").ok().await["text"], "hi");
    }
    assert!(new.calls().is_empty());
    eventually("a request without that field to reach it", async || {
        gateway.json("/v1/echo", json!({"payload": "AP8="})).ok().await;
        new.calls().pop().ok_or(())
    })
    .await;

    let (alone, before) = (routed_to(&addresses([&new]), "").await, texts(&new));
    let cause = "the number of test.echo.v1.EchoRequest.text is another field's there";
    assert_eq!(alone.get("/v1/echo/hi").refused(503, cause).await.header("tidegate-error"), "SCHEMA_DIFFERS");
    let stream = alone.post(&format!("{ECHO}/Chat"), "application/connect+json", envelope(0, r#"{"text":"hi"}"#));
    assert!(String::from_utf8_lossy(&stream.send().await.body).contains(cause));
    assert_eq!(texts(&new), before);
}

#[tokio::test]
async fn a_connection_is_asked_for_its_schema_once() {
    let replica = Options { max_streams: Some(1), ..Options::default() }.start().await;
    let backend = format!("[backends.other]\naddresses = {:?}\nschema.interval = '24h'", addresses([&replica]));
    let gateway = Gateway::with(Backend::start().await, &format!("{backend}\n{ROUTES}")).await;
    gateway.get("/v1/echo/hi").ok().await;
    let asked = (replica.reflected().len(), replica.connections());
    for _ in 0..20 {
        gateway.get("/v1/echo/hi").ok().await;
    }
    assert_eq!((replica.reflected().len(), replica.connections()), asked);
}

#[tokio::test]
async fn a_replica_gets_no_json_until_it_has_given_its_schema() {
    let (old, new) = (Backend::named("old").await, Options { reflects_on: Some(0), ..renumbered() }.start().await);
    let gateway = routed_to(&addresses([&old, &new]), "").await;
    until_problem(&gateway, "gets no JSON until it gives its schema").await;
    assert_each_gets_its_own(&gateway, &old, &new).await;
    assert!(new.calls().is_empty());

    new.resume_reflection();
    eventually("a call at the new one", async || {
        assert_each_gets_its_own(&gateway, &old, &new).await;
        new.calls().pop().ok_or(())
    })
    .await;
}

#[tokio::test]
async fn a_call_borrows_the_connection_that_has_given_its_schema() {
    let (old, new) = (Backend::named("old").await, Options { reflects_on: Some(1), ..renumbered() }.start().await);
    let gateway = routed_to(&addresses([&new]), "").await;
    assert_each_gets_its_own(&gateway, &old, &new).await;
    assert_eq!(Vec::from_iter(new.calls().iter().map(|call| call.connection)), [0; 10]);
}

#[tokio::test]
async fn json_is_refused_unsent_if_no_connection_that_has_given_its_schema_has_room() {
    let replica = Options { reflects_on: Some(1), max_streams: Some(1), ..Options::default() }.start().await;
    let gateway = routed_to(&addresses([&replica]), "").await;
    gateway.get("/v1/echo/hi").header("grpc-timeout", "8S").refused(503, "has not said which schema").await;
    assert!(replica.calls().is_empty());
}

#[tokio::test]
async fn a_replica_with_no_reflection_gets_no_json_unless_the_operator_vouches_for_it() {
    let old = Backend::named("old").await;
    let mute = Options { reflection: Reflection::None, ..Options::default() }.start().await;
    let gateway = routed_to(&addresses([&old, &mute]), "").await;
    until_problem(&gateway, "gets no JSON until it gives its schema: no reflection").await;
    assert_each_gets_its_own(&gateway, &old, &mute).await;
    old.kill().await;
    let alone = routed_to(&addresses([&mute]), "").await;
    let refusal = alone.get("/v1/echo/hi").refused(503, "give its back end a schema.descriptor_set").await;
    assert_eq!(refusal.header("tidegate-error"), "SCHEMA_DIFFERS");
    gateway.get("/v1/echo/hi").refused(503, "back end other").await;
    assert!(mute.calls().is_empty());

    let config = format!("[backends.other]\naddresses = {:?}\nschema.reflection = false\n{ROUTES}", addresses([&mute]));
    assert_eq!(Gateway::with(Backend::start().await, &config).await.get("/v1/echo/hi").ok().await["text"], "hi");
}

#[tokio::test]
async fn a_request_passes_over_a_replica_that_does_not_describe_its_method() {
    let mut set = FileDescriptorSet::decode(Options::default().descriptors).unwrap();
    set.file.iter_mut().flat_map(|file| &mut file.service).for_each(|it| it.method.retain(|it| it.name() != "Echo"));
    let lacking = Options { descriptors: set.encode_to_vec().into(), ..Options::default() }.start().await;
    let whole = Backend::start().await;
    let gateway = routed_to(&addresses([&whole, &lacking]), "").await;
    let (echo, hi) = (format!("{ECHO}/Echo"), json!({"text": "hi"}));
    for _ in 0..4 {
        gateway.json(&echo, &hi).ok().await;
    }
    let alone = routed_to(&addresses([&lacking]), "").await;
    alone.json(&echo, &hi).refused(501, "does not describe /test.echo.v1.EchoService/Echo").await;
    assert!(lacking.calls().is_empty());
}

#[tokio::test]
async fn replicas_no_longer_disagree_once_a_release_has_ended() {
    let olds = [Backend::start().await, Backend::start().await];
    let gateway = routed_to(&addresses(olds.each_ref()), "").await;
    replies(&gateway).await;
    let mut news = Vec::new();
    for old in olds {
        let address = old.address();
        old.kill().await;
        news.push(Options { listen: address, ..renumbered() }.start().await);
        if news.len() == 1 {
            until_problem(&gateway, "its replicas disagree").await;
        }
    }
    eventually("no problem", async || {
        let problems = problems(&gateway).await;
        (!problems.contains("disagree")).then_some(()).ok_or(problems)
    })
    .await;
}
