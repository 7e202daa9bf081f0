//! Steps, stored calls and stored replies while a back end's schema changes.

use std::time::Duration;

use base64::Engine;
use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body_util::{BodyExt, Full};
use prost::Message;
use prost_types::field_descriptor_proto::Type;
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet, MethodDescriptorProto,
    ServiceDescriptorProto,
};
use serde_json::{Value, json};
use tidegate_rpc::status;
use tidegate_test_backend::{Backend, Options, Reflection};
use tidegate_test_harness::{CallBalancer, Relay, eventually, raw, within_patience};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::steps::{assert_has, step, texts};
use crate::{ASYNC, Metadata, Scene, WAIT};

/// A back end whose methods `First`, `Second` and `Undo` say back a message with these fields, numbered from 1.
fn mirror_of(fields: &[(&str, Type)]) -> Options {
    let field = |((name, kind), number): (&(&str, Type), i32)| FieldDescriptorProto {
        name: Some((*name).to_owned()),
        number: Some(number),
        r#type: Some((*kind).into()),
        label: Some(1),
        ..Default::default()
    };
    let method = |name: &str| MethodDescriptorProto {
        name: Some(name.to_owned()),
        input_type: Some(".test.M".into()),
        output_type: Some(".test.M".into()),
        ..Default::default()
    };
    let (field, method) = (fields.iter().zip(1..).map(field).collect(), ["First", "Second", "Undo"].map(method).into());
    let file = FileDescriptorProto {
        name: Some("test.proto".into()),
        package: Some("test".into()),
        syntax: Some("proto3".into()),
        message_type: vec![DescriptorProto { name: Some("M".into()), field, ..Default::default() }],
        service: vec![ServiceDescriptorProto { name: Some("S".into()), method, options: None }],
        ..Default::default()
    };
    Options { descriptors: FileDescriptorSet { file: vec![file] }.encode_to_vec().into(), ..Options::default() }
}

#[tokio::test]
async fn each_replica_gets_steps_by_its_own_schema_and_none_that_it_would_misread() {
    // The second release has moved `text` to a number that the test back end does not record, and dropped `payload`.
    let next = Options::default().describing("EchoRequest", |request| {
        request.field.retain(|field| field.name() != "payload");
        request.field[0].number = Some(999);
    });

    let scene = Scene::configured("[backends.echo]\naddresses = ['$0', '$1']\nbalance = 'round_robin'").await;
    let first = scene.backend_at(0, Options { max_streams: Some(1), ..Options::default() }).await;
    scene.status_shows("reflection").await;
    scene.command(&["call", "pause", "--method", "Echo"]).await;
    let steps = |body| Vec::from_iter((0..20).map(|number| step(&format!("s{number}"), body, "")));
    let jobs = [
        scene.submit_job(&steps("text = 'any'")).await,
        scene.submit_job(&steps("text = 'old', payload = 'AP8='")).await,
    ];
    let second = scene.backend_at(1, next).await;
    eventually("the second schema", async || {
        (scene.up.log().matches("learnt a schema").count() > 1).then_some(()).ok_or(())
    })
    .await;

    scene.command(&["call", "resume", "--method", "Echo"]).await;
    for job in jobs {
        assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
    }
    let (old, new) = (texts(&first), texts(&second));
    assert!(old.iter().all(|text| !text.is_empty()) && new.iter().all(String::is_empty), "{old:?} {new:?}");
    assert_eq!((old.iter().filter(|text| *text == "old").count(), old.len() + new.len()), (20, 40));
    assert!(!new.is_empty());
}

/// A paused job whose one step needs `cents`, which the back end has by now.
async fn job_of_cents(scene: &Scene) -> String {
    scene.status_shows("reflection").await;
    scene.command(&["call", "pause", "--method", "First"]).await;
    scene.submit_job(&["[[tasks]]\ncall = { method = '/test.S/First', body = { cents = 5 } }".to_owned()]).await
}

async fn until_status_has(scene: &Scene, job: &str, words: &str) {
    eventually(words, async || {
        let status = scene.command(&["job", "status", job]).await;
        if status.contains(words) { Ok(()) } else { Err(status) }
    })
    .await;
}

#[tokio::test]
async fn a_step_waits_for_the_only_replica_that_it_may_fit() {
    let (id, cents) = (("id", Type::String), ("cents", Type::Int64));
    let scene = Scene::configured("[backends.s]\naddresses = ['$0', '$1']").await;
    let fitting = scene.backend_at(0, mirror_of(&[id, cents])).await;
    let job = job_of_cents(&scene).await;
    fitting.kill().await;
    let other = scene.backend_at(1, mirror_of(&[id])).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    until_status_has(&scene, &job, "fits no replica").await;
    let _fitting = scene.backend_at(0, mirror_of(&[id, cents])).await;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
    assert!(other.calls().is_empty());
}

#[tokio::test]
async fn a_step_finds_the_process_that_it_fits_behind_a_balancer() {
    let (id, cents) = (("id", Type::String), ("cents", Type::Int64));
    let scene = Scene::configured(ONE_REPLICA).await;
    let (fitting, other) = (mirror_of(&[id, cents]).start().await, mirror_of(&[id]).start().await);
    // The first connection is the one for health checks.
    let _relay = Relay::balancing(&scene.addresses[0], [&fitting, &other, &other].map(Backend::address).into()).await;
    let job = job_of_cents(&scene).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
    assert_eq!((fitting.calls().len(), other.calls().len()), (1, 0));
}

#[tokio::test]
async fn a_schema_that_takes_longer_than_a_delivery_may_is_learnt_all_the_same() {
    let scene = Scene::configured(ONE_REPLICA).await;
    let backend = mirror_of(&[("cents", Type::Int64)]).start().await;
    let (listener, target) = (TcpListener::bind(&scene.addresses[0]).await.unwrap(), backend.address().to_string());
    tokio::spawn(async move {
        loop {
            let (near, far) = (listener.accept().await.unwrap().0, TcpStream::connect(&target).await.unwrap());
            let ((mut from_near, mut to_near), (from_far, mut to_far)) = (near.into_split(), far.into_split());
            // Every answer that holds the descriptors comes late.
            let late = ReaderStream::new(from_far).and_then(async |chunk| {
                if chunk.windows(10).any(|bytes| bytes == b"test.proto") {
                    tokio::time::sleep(Duration::from_millis(1500)).await;
                }
                Ok(chunk)
            });
            tokio::spawn(async move { tokio::io::copy(&mut from_near, &mut to_far).await });
            tokio::spawn(async move { tokio::io::copy(&mut StreamReader::new(Box::pin(late)), &mut to_near).await });
        }
    });
    scene.status_shows("reflection").await;
    let step = "[[tasks]]\ntimeout = '2s'\ncall = { method = '/test.S/First', body = { cents = 5 } }";
    let job = scene.submit_job(&[step.to_owned()]).await;
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
}

#[tokio::test]
async fn replicas_without_reflection_hide_no_schema() {
    let mut scene = Scene::configured("").await;
    let mut replicas = vec![Backend::start().await];
    for _ in 0..11 {
        replicas.push(Options { reflection: Reflection::None, ..Options::default() }.start().await);
    }
    let addresses = Vec::from_iter(replicas.iter().map(|replica| replica.address().to_string()));
    // Which one is asked first is chance. Each back end has its own draw.
    let config = String::from_iter((0..8).map(|number| format!("[backends.b{number}]\naddresses = {addresses:?}\n")));
    scene.restart_as(&config, &[]).await;
    eventually("every schema", async || {
        (scene.up.log().matches("learnt a schema").count() == 8).then_some(()).ok_or(())
    })
    .await;
}

#[tokio::test]
async fn a_schema_that_changes_between_steps_is_followed_by_name_or_fails_the_step_unsent() {
    let (id, cents, fee) = (("id", Type::String), ("cents", Type::Int64), ("fee", Type::Int64));
    let job = "[[tasks]]\nname = 'a'\ncall = { method = '/test.S/First', body = { id = 'p-1', cents = 5 } }
        undo = { method = '/test.S/Undo', body = { id = '${a.id}' } }
        [[tasks]]\nname = 'b'\ncall = { method = '/test.S/Second', body = { cents = '${a.cents}' } }";
    let scene = Scene::new("").await;
    for (changed, shown, sent) in [
        (&[id, fee, cents][..], &["state succeeded", r#"reply {"cents":"5"}"#][..], "/test.S/Second"),
        (&[id, fee], &["undone", "was not sent", "cents"], "/test.S/Undo"),
        (&[id, ("cents", Type::String)], &["undone", "of type int64, and the field is of type string"], "/test.S/Undo"),
    ] {
        let backend = scene.backend_at(0, mirror_of(&[id, cents])).await;
        scene.write_job(&[job.to_owned()]);
        eventually("the first schema", async || {
            let checked = scene.site.run(&scene.up, &["job", "submit", "job.toml", "--dry-run"]).await;
            if checked.status.success() { Ok(()) } else { Err(checked) }
        })
        .await;
        scene.command(&["call", "pause", "--method", "Second"]).await;
        let job = scene.submit_job(&[job.to_owned()]).await;
        scene.command(&["job", "logs", &job, "--task", "0", "--follow"]).await;
        backend.kill().await;
        let backend = scene.backend_at(0, mirror_of(changed)).await;
        scene.command(&["call", "resume", "--method", "Second"]).await;
        assert_has(&scene.status_at_end(&job).await, shown);
        assert_eq!(Vec::from_iter(backend.calls().into_iter().map(|call| call.path)), [sent]);
        backend.kill().await;
    }
}

const ONE_REPLICA: &str = "[backends.s]\naddresses = ['$0']";
const PAYER: (&str, Type) = ("payer", Type::String);
const PAYEE: (&str, Type) = ("payee", Type::String);
const BINARY: (&str, &str) = ("content-type", "application/proto");
/// An `Any` of the type `held.M`, with "ann" in its second field.
const HELD: Bytes = Bytes::from_static(b"\n\x11\n\x08t/held.M\x12\x05\x12\x03ann");

impl Scene {
    /// Replaces the back end `old` by one with these fields, and waits until the gateway knows.
    async fn release(&self, old: Option<Backend>, fields: &[(&str, Type)]) -> Backend {
        let learnt = || self.up.log().matches("learnt a schema").count();
        let before = learnt();
        if let Some(old) = old {
            old.kill().await;
        }
        let new = self.backend_at(0, mirror_of(fields)).await;
        eventually("the schema", async || (learnt() > before).then_some(()).ok_or(())).await;
        self.status_shows("test.S").await;
        new
    }

    async fn shown(&self, id: &str) -> Value {
        serde_json::from_str(&self.command(&["call", "show", id, "--json"]).await).expect("JSON")
    }

    /// The job id and the body of the answer to JSON for `First`.
    async fn post(&self, body: &Value, metadata: Metadata<'_>) -> (String, Value) {
        let (id, answer) = self.post_bytes(body.to_string().into(), metadata).await;
        (id, serde_json::from_slice(&answer).expect("JSON"))
    }

    async fn post_bytes(&self, body: Bytes, metadata: Metadata<'_>) -> (String, Bytes) {
        self.post_to("/test.S/First", body, metadata).await
    }

    async fn post_to(&self, path: &str, body: Bytes, metadata: Metadata<'_>) -> (String, Bytes) {
        let request = metadata.iter().fold(http::Request::post(path), |it, (name, value)| it.header(*name, *value));
        let request = request.body(Full::new(body)).expect("a request");
        let stream = TcpStream::connect(&self.up.address).await.expect("a connection");
        let answer = within_patience("an answer", raw::send(stream, false, &self.up.address, request)).await;
        let (head, body) = answer.expect("an answer").into_parts();
        let id = head.headers.get("tidegate-job").and_then(|id| id.to_str().ok()).unwrap_or_default().to_owned();
        (id, body.collect().await.expect("a body").to_bytes())
    }
}

#[tokio::test]
async fn a_job_is_shown_under_the_names_that_its_messages_had() {
    let mut scene = Scene::configured(ONE_REPLICA).await;
    let backend = scene.release(None, &[PAYER, PAYEE]).await;
    let job = "[[tasks]]\nname = 'a'\ncall = { method = '/test.S/First', body = { payer = 'ann' } }
        [[tasks]]\nname = 'b'\ncall = { method = '/test.S/Second', body = { payee = '${a.payer}' } }";
    let job = scene.submit_job(&[job.to_owned()]).await;
    let shown =
        [r#"request {"payer":"ann"} │ reply {"payer":"ann"}"#, r#"request {"payee":"ann"} reply {"payee":"ann"}"#];
    assert_has(&scene.status_at_end(&job).await, &shown);

    let _backend = scene.release(Some(backend), &[PAYEE, ("iban", Type::String)]).await;
    scene.up.restart().await;
    assert_has(&scene.command(&["job", "status", &job]).await, &shown);
    assert_has(&scene.command(&["job", "logs", &job, "--task", "0"]).await, &[r#"{"payer":"ann"}"#]);
}

#[tokio::test]
async fn a_stored_call_is_delivered_found_shown_and_repeated_by_its_names() {
    let (mut scene, paid) = (Scene::configured(ONE_REPLICA).await, json!({"payer": "ann", "payee": "bob"}));
    let backend = scene.release(None, &[PAYER, PAYEE]).await;
    let keyed = [WAIT, ("idempotency-key", "k")];
    let first = scene.post(&paid, &keyed).await;
    assert_eq!(first.1, paid);
    scene.command(&["call", "pause", "--method", "First"]).await;
    let (waiting, _) = scene.post(&paid, &[ASYNC]).await;

    let _backend = scene.release(Some(backend), &[PAYEE, PAYER]).await;
    scene.up.restart().await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    // The back end says back what it got.
    assert_eq!(scene.ended(&waiting).await.reply.unwrap().body, b"\n\x03bob\x12\x03ann"[..]);
    for id in [&first.0, &waiting] {
        let shown = scene.shown(id).await;
        assert_eq!((&shown["request"], &shown["response"]), (&paid, &paid));
        assert!(
            format!("{:?}", scene.ended(id).await.response)
                .contains(r#""payer": Value { kind: Some(StringValue("ann"))"#)
        );
    }
    let found = async |condition| scene.command(&["call", "list", "--where", condition, "--ids"]).await.lines().count();
    assert_eq!((found("payer=ann").await, found("payer=bob").await), (2, 0));
    assert_eq!(scene.post(&paid, &keyed).await, first);
    // These are the very bytes of the first, and another payment.
    let (_, refusal) = scene.post(&json!({"payer": "bob", "payee": "ann"}), &keyed).await;
    assert!(refusal.to_string().contains("was used with another request"), "{refusal}");
}

#[tokio::test]
async fn a_stored_call_waits_while_one_of_its_numbers_is_reused_and_holds_up_no_other() {
    let scene = Scene::configured(ONE_REPLICA).await;
    let backend = scene.release(None, &[PAYER, PAYEE]).await;
    scene.command(&["call", "pause", "--method", "First"]).await;
    let (stuck, _) = scene.post(&json!({"payee": "bob"}), &[ASYNC]).await;
    let (other, _) = scene.post(&json!({"payer": "ann"}), &[ASYNC]).await;

    let backend = scene.release(Some(backend), &[PAYER, ("iban", Type::String)]).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    scene.waits_for(&stuck, "the number of test.M.payee is another field's").await;
    scene.status_shows("durable calls wait").await;
    scene.ended(&other).await;
    assert_eq!(backend.calls().len(), 1);

    let _backend = scene.release(Some(backend), &[PAYER, ("iban", Type::String), PAYEE]).await;
    assert_eq!(scene.ended(&stuck).await.reply.unwrap().body, b"\x1a\x03bob"[..]);
}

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
async fn a_repeat_joins_its_first_call_after_a_field_has_gone_or_become_text() {
    let (scene, keyed) = (Scene::configured(ONE_REPLICA).await, [WAIT, ("idempotency-key", "k")]);
    let backend = scene.release(None, &[("cents", Type::Int64), PAYER]).await;
    let first = scene.post(&json!({"cents": "5", "payer": "ann"}), &keyed).await;
    let _backend = scene.release(Some(backend), &[("cents", Type::String)]).await;
    assert_eq!(scene.post(&json!({"cents": "5"}), &keyed).await, first);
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
async fn a_message_whose_types_are_not_stored_is_neither_sent_nor_read_by_others() {
    let (scene, paid) = (Scene::configured(ONE_REPLICA).await, json!({"payer": "ann"}));
    // Types that are too large to store are like those that have been forgotten.
    let mut random = fastrand::Rng::with_seed(1);
    let noise = String::from_iter((0..12 << 20).map(|_| random.alphanumeric()));
    let vast = [PAYER, PAYEE, (&noise, Type::Bool)];
    let backend = scene.release(None, &[PAYEE, PAYER]).await;
    scene.command(&["call", "pause", "--method", "First"]).await;
    let keyed = [WAIT, ("idempotency-key", "k")];
    let (first, _) = scene.post(&json!({}), &[ASYNC, keyed[1]]).await;
    let backend = scene.release(Some(backend), &vast).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    scene.ended(&first).await;
    let of_json = [WAIT, ("idempotency-key", "j")];
    assert_eq!(scene.post(&paid, &of_json).await.1, paid);
    scene.command(&["call", "pause", "--method", "First"]).await;
    let (waiting, _) = scene.post(&paid, &[ASYNC]).await;

    let backend = scene.release(Some(backend), &[PAYEE, PAYER]).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    scene.waits_for(&waiting, "by types that are no longer known").await;
    let (id, refusal) = scene.post(&json!({}), &keyed).await;
    assert!(id == first && refusal.to_string().contains("the types of its reply are not known"), "{refusal}");
    // These are the very bytes of that call, and another payment.
    let (_, refusal) = scene.post(&json!({"payee": "ann"}), &of_json).await;
    assert!(refusal.to_string().contains("cannot be compared"), "{refusal}");
    assert!(backend.calls().is_empty());

    let _backend = scene.release(Some(backend), &vast).await;
    assert_eq!(scene.ended(&waiting).await.reply.unwrap().body, b"\n\x03ann"[..]);
}

#[tokio::test]
async fn the_details_of_a_stored_error_keep_their_names() {
    let mut scene = Scene::new("").await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    // A `google.rpc.Status` whose one detail has "ann" in its first field.
    let details = status::BASE64.encode("\x1a\x24\n\x1bt/test.echo.v1.EchoResponse\x12\x05\n\x03ann");
    let failing = json!({"script": {"code": 9, "trailers": {"grpc-status-details-bin": details}}}).to_string();
    let details_of = async |scene: &Scene| {
        let keyed = [WAIT, ("idempotency-key", "k")];
        let (_, error) = scene.post_to("/test.echo.v1.EchoService/Echo", failing.clone().into(), &keyed).await;
        serde_json::from_slice::<Value>(&error).unwrap()["details"].take()
    };
    let expected = json!([{"@type": "t/test.echo.v1.EchoResponse", "text": "ann"}]);
    assert_eq!(details_of(&scene).await, expected);

    backend.kill().await;
    let swap = |it: &mut DescriptorProto| (it.field[0].number, it.field[2].number) = (Some(3), Some(1));
    let _backend = scene.backend_at(0, Options::default().describing("EchoResponse", swap)).await;
    scene.up.restart().await;
    scene.echo(crate::text("to have the new schema"), &[WAIT]).await.unwrap();
    assert_eq!(details_of(&scene).await, expected);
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

#[tokio::test]
async fn a_repeat_in_the_other_encoding_is_compared_by_names() {
    let (scene, bytes) = (Scene::configured(ONE_REPLICA).await, Bytes::from_static(b"\n\x03ann"));
    let backend = scene.release(None, &[PAYER, PAYEE]).await;
    let [of_binary, of_json] = ["b", "j"].map(|key| [WAIT, ("idempotency-key", key), BINARY]);
    let (binary, _) = scene.post_bytes(bytes.clone(), &of_binary).await;
    let (json, _) = scene.post(&json!({"payer": "ann"}), &of_json[..2]).await;

    let _backend = scene.release(Some(backend), &[PAYEE, PAYER]).await;
    // These are the very bytes of the first, and another payment.
    let (_, refusal) = scene.post(&json!({"payee": "ann"}), &of_binary[..2]).await;
    assert!(refusal.to_string().contains("was used with another request"), "{refusal}");
    let (_, refusal) = scene.post_bytes(bytes.clone(), &of_json).await;
    assert!(String::from_utf8_lossy(&refusal).contains("was used with another request"), "{refusal:?}");

    assert_eq!(scene.post(&json!({"payer": "ann"}), &of_binary[..2]).await.0, binary);
    assert_eq!(scene.post_bytes(Bytes::from_static(b"\x12\x03ann"), &of_json).await.0, json);
    // A caller that has not changed sends the same bytes.
    assert_eq!(scene.post_bytes(bytes, &of_binary).await.0, binary);
}

#[tokio::test]
async fn json_waits_while_a_proxy_balances_calls_between_releases_that_disagree() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\nschema.interval = '200ms'")).await;
    let (old, new) = (mirror_of(&[PAYER, PAYEE]).start().await, mirror_of(&[PAYEE, PAYER]).start().await);
    let (proxy, paid) = (CallBalancer::start(&scene.addresses[0], &[old.address()]).await, json!({"payer": "ann"}));
    scene.status_shows("test.S").await;
    assert_eq!(scene.post(&paid, &[]).await.1, paid);

    proxy.lead_to(&[&old, &new, &new].map(Backend::address));
    scene.status_shows("has given schemas that disagree about test.M.pay").await;
    let (_, refusal) = scene.post(&paid, &[]).await;
    assert!(refusal.to_string().contains("has given schemas that disagree"), "{refusal}");
    let (call, _) = scene.post(&paid, &[ASYNC]).await;
    let step = "[[tasks]]\ncall = { method = '/test.S/Second', body = { payer = 'ann' } }";
    let job = scene.submit_job(&[step.to_owned()]).await;
    scene.waits_for(&call, "has given schemas that disagree").await;
    until_status_has(&scene, &job, "has given schemas that disagree").await;
    let (binary, reply) = scene.post_bytes(Bytes::from_static(b"\n\x03bob"), &[WAIT, BINARY]).await;
    assert_eq!((&reply[..], &scene.shown(&binary).await["response"]), (&b"\n\x03bob"[..], &Value::Null));
    assert_eq!(old.calls().len() + new.calls().len(), 2);

    proxy.lead_to(&[new.address()]);
    assert_eq!(scene.ended(&call).await.reply.unwrap().body, b"\x12\x03ann"[..]);
    assert_has(&scene.status_at_end(&job).await, &["state succeeded"]);
    assert_eq!(scene.post(&paid, &[]).await.1, paid);
    assert_eq!(texts(&new).iter().filter(|sent| sent.ends_with("\x12\x03ann")).count(), 3);
}
