//! Deliveries to replicas whose schemas differ, or are slow to come.

use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use prost_types::field_descriptor_proto::Type;
use serde_json::{Value, json};
use tidegate_test_backend::{Backend, Options, Reflection};
use tidegate_test_harness::{CallBalancer, Relay, Signal, eventually};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::{ReaderStream, StreamReader};

use super::{BINARY, ONE_REPLICA, PAYEE, PAYER, mirror_of, until_status_has};
use crate::steps::{assert_has, step, texts};
use crate::{ASYNC, Scene, WAIT};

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
async fn json_waits_while_a_proxy_balances_calls_between_releases_that_disagree() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\nschema.interval = '200ms'")).await;
    let (old, new) = (mirror_of(&[PAYER, PAYEE]).start().await, mirror_of(&[PAYEE, PAYER]).start().await);
    let (proxy, paid) =
        (CallBalancer::start(&scene.addresses[0], &[old.address()], None).await, json!({"payer": "ann"}));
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

/// Sends JSON through `proxy` while a release that disagrees begins behind it, long before the next regular fetch.
async fn assert_json_finds_the_release(scene: &Scene, proxy: &CallBalancer) {
    let (new, paid) = (mirror_of(&[PAYEE, PAYER]).start().await, json!({"payer": "ann"}));
    assert_eq!(scene.post(&paid, &[]).await.1, paid);
    proxy.lead_to(&[new.address()]);
    eventually("a refusal", async || {
        let answer = scene.post(&paid, &[]).await.1.to_string();
        answer.contains("has given schemas that disagree").then_some(()).ok_or(answer)
    })
    .await;
}

/// Longer than any test waits.
const SELDOM: &str = "schema.interval = '3m'";

#[tokio::test]
async fn a_proxy_that_names_itself_is_asked_often_while_it_gets_json() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\n{SELDOM}")).await;
    let old = mirror_of(&[PAYER, PAYEE]).start().await;
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()], Some("envoy")).await;
    scene.status_shows("test.S").await;
    assert_json_finds_the_release(&scene, &proxy).await;
}

#[tokio::test]
async fn so_is_one_that_has_changed_its_schema_on_an_open_connection() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\n{SELDOM}")).await;
    let (first, old) = (mirror_of(&[PAYER]).start().await, mirror_of(&[PAYER, PAYEE]).start().await);
    let proxy = CallBalancer::start(&scene.addresses[0], &[first.address()], None).await;
    scene.status_shows("test.S").await;
    proxy.lead_to(&[old.address()]);
    scene.up.signal(Signal::HUP);
    eventually("the new field", async || {
        scene.post(&json!({"payee": "bob"}), &[]).await.1.get("payee").cloned().ok_or(())
    })
    .await;
    assert_json_finds_the_release(&scene, &proxy).await;
}

#[tokio::test]
async fn a_field_that_is_added_behind_a_proxy_is_served_before_the_next_regular_fetch() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\n{SELDOM}")).await;
    let (old, new) = (mirror_of(&[PAYER]).start().await, mirror_of(&[PAYER, PAYEE]).start().await);
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()], Some("envoy")).await;
    scene.status_shows("test.S").await;
    proxy.lead_to(&[new.address()]);
    eventually("the new field", async || {
        assert_eq!(scene.post(&json!({"payer": "ann"}), &[]).await.1["payer"], "ann");
        scene.post(&json!({"payee": "bob"}), &[]).await.1.get("payee").cloned().ok_or(())
    })
    .await;
}
