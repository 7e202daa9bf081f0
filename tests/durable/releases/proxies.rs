//! Releases behind a proxy that balances single calls, and that does not name itself.

use std::time::Duration;

use bytes::Bytes;
use serde_json::{Value, json};
use tidegate_test_backend::{Backend, Options, Reflection};
use tidegate_test_harness::{CallBalancer, eventually};
use tonic::Code;

use super::{BINARY, ONE_REPLICA, PAYEE, PAYER, mirror_of, until_status_has};
use crate::steps::{assert_has, texts};
use crate::{ASYNC, Scene, WAIT};

/// Longer than any test waits.
const SELDOM: &str = "schema.interval = '3m'";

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

async fn until_json_says(scene: &Scene, words: &str) {
    eventually(words, async || {
        let answer = scene.post(&json!({"payer": "ann"}), &[]).await.1.to_string();
        answer.contains(words).then_some(()).ok_or(answer)
    })
    .await;
}

#[tokio::test]
async fn json_stops_while_a_release_behind_a_proxy_gives_no_schema() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\nschema.interval = '1s'\nhealth.enabled = false")).await;
    let old = mirror_of(&[PAYER, PAYEE]).start().await;
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
    for (code, is_beside_the_old, words) in [
        (Code::Unimplemented, true, "has lost its reflection"),
        (Code::Unimplemented, false, "has lost its reflection"),
        (Code::PermissionDenied, false, "no reflection (PERMISSION_DENIED: not now)"),
        (Code::PermissionDenied, true, "has stopped giving its schema"),
        (Code::Internal, false, "reflection is unusable: INTERNAL: not now"),
        (Code::Internal, true, "has stopped giving its schema"),
    ] {
        until_json_says(&scene, r#"{"payer":"ann"}"#).await;
        let new = Options { reflection_error: Some(code), ..mirror_of(&[PAYEE, PAYER]) }.start().await;
        proxy.lead_to(&[new.address(), old.address()][..1 + usize::from(is_beside_the_old)]);
        until_json_says(&scene, words).await;
        scene.status_shows(words).await;
        proxy.lead_to(&[old.address()]);
    }
    until_json_says(&scene, r#"{"payer":"ann"}"#).await;
}

#[tokio::test]
async fn a_refusal_at_the_start_does_not_last_until_the_next_regular_fetch() {
    for code in [Code::Unauthenticated, Code::Unimplemented] {
        let scene = Scene::configured(&format!("{ONE_REPLICA}\n{SELDOM}\nhealth.enabled = false")).await;
        let sick = Options { reflection_error: Some(code), ..mirror_of(&[PAYER]) }.start().await;
        let well = mirror_of(&[PAYER]).start().await;
        let proxy = CallBalancer::start(&scene.addresses[0], &[sick.address()]).await;
        scene.up.logged("not now").await;
        proxy.lead_to(&[well.address()]);
        until_json_says(&scene, r#"{"payer":"ann"}"#).await;
    }
}

#[tokio::test]
async fn json_goes_on_past_a_busy_server_and_one_with_only_the_other_reflection() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\nschema.interval = '1s'")).await;
    let (old, paid) = (mirror_of(&[PAYER]).start().await, json!({"payer": "ann"}));
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
    until_json_says(&scene, r#"{"payer":"ann"}"#).await;
    let busy = |code| Options { reflection_error: Some(code), ..mirror_of(&[PAYER]) };
    let other_version = Options { reflection: Reflection::V1alpha, ..mirror_of(&[PAYER]) };
    for options in [busy(Code::ResourceExhausted), busy(Code::Unavailable), other_version] {
        let next = options.start().await;
        proxy.lead_to(&[next.address()]);
        eventually("many questions", async || {
            assert_eq!(scene.post(&paid, &[]).await.1, paid);
            (next.reflected().len() > 10).then_some(()).ok_or(())
        })
        .await;
    }
}

async fn echo(scene: &Scene) -> String {
    let (_, answer) = scene.post_to("/test.echo.v1.EchoService/Echo", r#"{"text":"hi"}"#.into(), &[]).await;
    String::from_utf8_lossy(&answer).into_owned()
}

/// Leads the proxy, which has had JSON, to a server whose reflection never answers, and whose calls take `delay`.
async fn before_hanging_reflection(delay: Duration) -> (Scene, CallBalancer, Backend) {
    let scene = Scene::configured(ONE_REPLICA).await;
    let (old, new) = (Backend::start().await, Options { reflects_on: Some(0), ..Options::default() }.start().await);
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
    eventually("an echo", async || echo(&scene).await.contains("\"hi\"").then_some(()).ok_or(())).await;
    new.set_delay(delay);
    proxy.lead_to(&[new.address()]);
    (scene, proxy, new)
}

#[tokio::test]
async fn json_stops_at_a_release_that_answers_calls_and_leaves_questions_hanging() {
    let (scene, _proxy, _new) = before_hanging_reflection(Duration::ZERO).await;
    eventually("a refusal", async || echo(&scene).await.contains("reflection timed out").then_some(()).ok_or(())).await;
}

#[tokio::test]
async fn json_goes_on_at_a_server_whose_calls_wait_too() {
    let (scene, _proxy, new) = before_hanging_reflection(Duration::from_secs(6)).await;
    eventually("three questions to time out", async || {
        let answer = echo(&scene).await;
        assert!(answer.contains("\"hi\""), "{answer}");
        (new.reflected().len() > 3).then_some(()).ok_or(())
    })
    .await;
}
