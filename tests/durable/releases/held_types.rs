//! Types that only an `Any` names, which each release may define otherwise.

use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use prost::Message;
use prost_types::field_descriptor_proto::Type;
use prost_types::{FileDescriptorProto, FileDescriptorSet};
use serde_json::{Value, json};
use tidegate_rpc::status;
use tidegate_test_backend::{Backend, Options};
use tidegate_test_harness::{Relay, eventually};

use super::{BINARY, ONE_REPLICA, PAYEE, PAYER, mirror_of};
use crate::steps::texts;
use crate::{ASYNC, Scene, WAIT};

/// An `Any` of the type `held.M`, with "ann" in its second field.
const HELD: Bytes = Bytes::from_static(b"\n\x11\n\x08t/held.M\x12\x05\x12\x03ann");

/// A mirror whose message holds an `Any`. The type `held.M` has these fields, and no service imports it.
fn holding(fields: &[(&str, Type)]) -> Options {
    let file_of = |options: Options| FileDescriptorSet::decode(options.descriptors).expect("a set").file.remove(0);
    let holder = mirror_of(&[("any", Type::Message)]);
    let holder = file_of(holder.describing("M", |it| it.field[0].type_name = Some(".google.protobuf.Any".into())));
    let (name, package) = (Some("held.proto".into()), Some("held".into()));
    let held = FileDescriptorProto { name, package, service: Vec::new(), ..file_of(mirror_of(fields)) };
    Options { descriptors: FileDescriptorSet { file: vec![holder, held] }.encode_to_vec().into(), ..Options::default() }
}

#[tokio::test]
async fn a_type_that_only_an_any_names_is_stored_and_followed_too() {
    let (mut scene, paid) =
        (Scene::configured(ONE_REPLICA).await, json!({"any": {"@type": "t/held.M", "payer": "ann"}}));
    let backend = scene.backend_at(0, holding(&[PAYER, PAYEE])).await;
    scene.status_shows("test.S").await;
    scene.command(&["call", "pause", "--method", "First"]).await;
    let (waiting, _) = scene.post(&paid, &[ASYNC]).await;

    backend.kill().await;
    let _backend = scene.backend_at(0, holding(&[PAYEE, PAYER])).await;
    scene.up.restart().await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    assert!(scene.ended(&waiting).await.reply.unwrap().body.ends_with(b"\x12\x03ann"));
    let shown = scene.shown(&waiting).await;
    assert_eq!((&shown["request"], &shown["response"]), (&paid, &paid));
}

#[tokio::test]
async fn steps_pass_on_a_type_that_only_an_any_names() {
    let mut scene = Scene::configured(ONE_REPLICA).await;
    let _backend = scene.backend_at(0, holding(&[PAYER])).await;
    scene.status_shows("test.S").await;
    scene.command(&["call", "pause", "--method", "Second"]).await;
    let job = "[[tasks]]\nname = 'a'
        call = { method = '/test.S/First', body = { any = { '@type' = 't/held.M', payer = 'ann' } } }
        [[tasks]]\ncall = { method = '/test.S/Second', body = { any = '${a.any}' } }";
    let job = scene.submit_job(&[job.to_owned()]).await;
    scene.command(&["job", "logs", &job, "--task", "0", "--follow"]).await;
    // The gateway forgets what it has asked for.
    scene.up.restart().await;
    scene.command(&["call", "resume", "--method", "Second"]).await;
    let status = scene.status_at_end(&job).await;
    assert_eq!(status.matches(r#"{"any":{"@type":"t/held.M","payer":"ann"}}"#).count(), 4, "{status}");
}

#[tokio::test]
async fn each_back_end_of_a_split_is_asked_for_such_a_type() {
    let backends = "[backends.a]\naddresses = ['$0']\n[backends.b]\naddresses = ['$1']";
    let scene = Scene::configured(&format!("{backends}\n[[routes]]\nsplit = {{ a = 1, b = 1 }}")).await;
    let (_a, b) = (scene.backend_at(0, holding(&[PAYER])).await, scene.backend_at(1, holding(&[PAYEE, PAYER])).await);
    eventually("both schemas", async || {
        (scene.up.log().matches("learnt a schema").count() > 1).then_some(()).ok_or(())
    })
    .await;
    scene.status_shows("test.S").await;
    let paid = json!({"any": {"@type": "t/held.M", "payer": "ann"}});
    eventually("a call at the second", async || {
        assert_eq!(scene.post(&paid, &[]).await.1, paid);
        b.calls().pop().ok_or(())
    })
    .await;
}

/// `First` goes to a back end whose `held.M` has its payer second, and JSON is read by one that has it first.
async fn with_two_meanings() -> (Scene, [Backend; 2]) {
    let backends = "[backends.a]\naddresses = ['$0']\n[backends.b]\naddresses = ['$1']";
    let routes = "[[routes]]\nmethod = 'Undo'\nbackend = 'a'\n[[routes]]\nbackend = 'b'";
    let scene = Scene::configured(&format!("{backends}\n{routes}")).await;
    let both =
        [scene.backend_at(0, holding(&[PAYER, PAYEE])).await, scene.backend_at(1, holding(&[PAYEE, PAYER])).await];
    eventually("both schemas", async || {
        (scene.up.log().matches("learnt a schema").count() > 1).then_some(()).ok_or(())
    })
    .await;
    scene.status_shows("test.S").await;
    (scene, both)
}

#[tokio::test]
async fn a_stream_that_is_the_first_to_bring_such_a_type_is_encoded_for_its_own_replica() {
    let (scene, _backends) = with_two_meanings().await;
    let paid = json!({"any": {"@type": "t/held.M", "payer": "ann"}}).to_string();
    let framed = [&[0, 0, 0, 0, paid.len() as u8], paid.as_bytes()].concat();
    let (_, answer) = scene.post_bytes(framed.clone().into(), &[("content-type", "application/connect+json")]).await;
    assert!(answer.starts_with(&framed), "{answer:?}");
}

#[tokio::test]
async fn a_reply_that_is_the_first_to_bring_such_a_type_is_read_as_its_own_replica_means_it() {
    let (scene, _backends) = with_two_meanings().await;
    let shown = scene.shown(&scene.post_bytes(HELD, &[WAIT, BINARY]).await.0).await;
    assert_eq!(shown["response"], json!({"any": {"@type": "t/held.M", "payer": "ann"}}));
}

#[tokio::test]
async fn a_process_that_cannot_be_asked_for_a_type_is_not_taken_for_another_behind_its_address() {
    let scene = Scene::configured(ONE_REPLICA).await;
    let one_stream = async |fields| Options { max_streams: Some(1), ..holding(fields) }.start().await;
    let (checked, called) = (one_stream(&[PAYER, PAYEE]).await, one_stream(&[PAYEE, PAYER]).await);
    // The first connection is the one for health checks.
    let turns = [vec![checked.address()], vec![called.address(); 100]].concat();
    let _relay = Relay::balancing(&scene.addresses[0], turns).await;
    scene.status_shows("test.S").await;
    let paid = json!({"any": {"@type": "t/held.M", "payer": "ann"}}).to_string();
    let framed = Bytes::from([&[0, 0, 0, 0, paid.len() as u8], paid.as_bytes()].concat());
    eventually("an answer", async || {
        let (_, answer) = scene.post_bytes(framed.clone(), &[("content-type", "application/connect+json")]).await;
        if answer.starts_with(&framed) { Ok(()) } else { Err(answer) }
    })
    .await;
    let sent = texts(&called);
    assert!(sent.len() == 1 && sent[0].as_bytes().ends_with(&HELD), "{sent:?}");
}

#[tokio::test]
async fn a_stored_reply_is_not_read_by_a_type_that_its_replica_did_not_have() {
    let (scene, other) = (Scene::configured(ONE_REPLICA).await, json!({"any": {"@type": "t/held.M", "payer": "bob"}}));
    let mut set = FileDescriptorSet::decode(holding(&[]).descriptors).unwrap();
    set.file.pop();
    let backend = scene.backend_at(0, Options { descriptors: set.encode_to_vec().into(), ..Options::default() }).await;
    scene.status_shows("test.S").await;
    let (id, _) = scene.post_bytes(HELD, &[WAIT, BINARY]).await;

    backend.kill().await;
    let _backend = scene.backend_at(0, holding(&[PAYER, PAYEE])).await;
    eventually("the type", async || (scene.post(&other, &[]).await.1 == other).then_some(()).ok_or(())).await;
    assert_eq!(scene.shown(&id).await["response"], Value::Null);
    assert_eq!(scene.ended(&id).await.reply.unwrap().body, HELD);
}

#[tokio::test]
async fn a_binary_request_is_stored_with_the_type_that_only_its_any_names() {
    let mut scene = Scene::configured(ONE_REPLICA).await;
    let backend = scene.backend_at(0, holding(&[PAYEE, PAYER])).await;
    scene.status_shows("test.S").await;
    let (id, _) = scene.post_bytes(HELD, &[WAIT, BINARY]).await;

    backend.kill().await;
    let _backend = scene.backend_at(0, holding(&[PAYER, PAYEE])).await;
    scene.up.restart().await;
    scene.post(&json!({}), &[WAIT]).await;
    assert_eq!(scene.shown(&id).await["request"], json!({"any": {"@type": "t/held.M", "payer": "ann"}}));
}

/// The test back end with `held.M`, whose connections close long before [`late_details`] come.
fn ageing(fields: &[(&str, Type)]) -> Options {
    let mut set = FileDescriptorSet::decode(Options::default().descriptors).expect("a set");
    set.file.extend(FileDescriptorSet::decode(holding(fields).descriptors).expect("a set").file.pop());
    Options { descriptors: set.encode_to_vec().into(), max_age: Some(Duration::from_secs(2)), ..Options::default() }
}

/// The details of a slow call's error, which has a `held.M` with "ann" in its first field.
async fn late_details(scene: &Scene) -> Value {
    scene.status_shows("reflection").await;
    let details = status::BASE64.encode("\x1a\x11\n\x08t/held.M\x12\x05\n\x03ann");
    let failing = json!({"script": {"delayMs": 5000, "code": 9, "trailers": {"grpc-status-details-bin": details}}});
    let (_, error) = scene.post_to("/test.echo.v1.EchoService/Echo", failing.to_string().into(), &[WAIT]).await;
    serde_json::from_slice::<Value>(&error).expect("JSON")["details"].take()
}

#[tokio::test]
async fn an_answer_that_outlasts_its_connection_is_not_read_by_the_next_release_at_its_address() {
    let scene = Scene::configured(ONE_REPLICA).await;
    let (old, next) = (ageing(&[PAYER, PAYEE]).start().await, ageing(&[PAYEE, PAYER]).start().await);
    let relay = Relay::start(&scene.addresses[0], old.address()).await;
    let release = async {
        old.wait_for_calls(|calls| !calls.is_empty()).await;
        relay.lead_to(next.address());
    };
    let (details, ()) = tokio::join!(late_details(&scene), release);
    assert_eq!(details, json!([{"@type": "t/held.M", "value": "CgNhbm4="}]));
    // Later connections are asked for the type before they carry a call.
    assert_eq!(late_details(&scene).await, json!([{"@type": "t/held.M", "payee": "ann"}]));
}
