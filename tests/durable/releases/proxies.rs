//! Releases behind a proxy that balances single calls, and that does not name itself.

use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use tidegate_test_backend::Backend;
use tidegate_test_harness::{CallBalancer, eventually};

use super::{BINARY, ONE_REPLICA, PAYEE, PAYER, SELDOM, mirror_of, until_json_says, until_status_has};
use crate::steps::{assert_has, texts};
use crate::{ASYNC, Scene, WAIT};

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

async fn is_refused(scene: &Scene) -> bool {
    scene.post(&json!({"payer": "ann"}), &[]).await.1.to_string().contains("has given schemas that disagree")
}

#[tokio::test]
async fn json_finds_a_release_behind_each_proxy_long_before_the_next_regular_fetch() {
    let scene = Scene::configured(&format!("[backends.s]\naddresses = ['$0', '$1']\n{SELDOM}")).await;
    let (old, new) = (mirror_of(&[PAYER, PAYEE]).start().await, mirror_of(&[PAYEE, PAYER]).start().await);
    let first = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
    let second = CallBalancer::start(&scene.addresses[1], &[old.address()]).await;
    scene.status_shows("test.S").await;
    assert!(!is_refused(&scene).await);
    first.lead_to(&[new.address()]);
    second.lead_to(&[new.address()]);
    until_json_says(&scene, "has given schemas that disagree").await;
}

#[tokio::test]
async fn questions_do_not_keep_step_with_the_calls_of_a_proxy_that_takes_two_servers_in_turns() {
    // Health checks would put the turns out of step.
    let scene = Scene::configured(&format!("{ONE_REPLICA}\nhealth.enabled = false")).await;
    let (old, new) = (mirror_of(&[PAYER, PAYEE]).start().await, mirror_of(&[PAYEE, PAYER]).start().await);
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
    scene.status_shows("test.S").await;
    assert!(!is_refused(&scene).await);
    // Each call comes after a lull, and so after a question. All come before the next regular fetch.
    for call in 0..35 {
        tokio::time::sleep(Duration::from_millis(700)).await;
        if call == 0 {
            proxy.lead_to(&[old.address(), new.address()]);
        }
        if is_refused(&scene).await {
            return;
        }
    }
    panic!("{} calls were misread", new.calls().len());
}

#[tokio::test]
async fn a_field_that_is_added_behind_a_proxy_is_served_before_the_next_regular_fetch() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\n{SELDOM}")).await;
    let (old, new) = (mirror_of(&[PAYER]).start().await, mirror_of(&[PAYER, PAYEE]).start().await);
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
    scene.status_shows("test.S").await;
    proxy.lead_to(&[new.address()]);
    eventually("the new field", async || {
        assert_eq!(scene.post(&json!({"payer": "ann"}), &[]).await.1["payer"], "ann");
        scene.post(&json!({"payee": "bob"}), &[]).await.1.get("payee").cloned().ok_or(())
    })
    .await;
}
