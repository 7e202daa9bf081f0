//! Reflection that fails behind a proxy, which may be chance, overload, a limit or a new release.

use std::time::Duration;

use serde_json::json;
use tidegate_test_backend::{Backend, Options, Reflection};
use tidegate_test_harness::{CallBalancer, eventually};
use tokio::net::TcpListener;
use tonic::Code;

use super::{ONE_REPLICA, PAYEE, PAYER, SELDOM, mirror_of, until_json_says};
use crate::Scene;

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
        (Code::Unavailable, true, "has stopped giving its schema"),
        (Code::ResourceExhausted, false, "RESOURCE_EXHAUSTED: not now"),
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
async fn json_stops_at_a_release_with_a_small_share_of_the_calls() {
    let scene = Scene::configured(&format!("{ONE_REPLICA}\nschema.interval = '1s'")).await;
    let old = mirror_of(&[PAYER, PAYEE]).start().await;
    let new = Options { reflection_error: Some(Code::PermissionDenied), ..mirror_of(&[PAYEE, PAYER]) }.start().await;
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
    until_json_says(&scene, r#"{"payer":"ann"}"#).await;
    proxy.lead_to(&[&[old.address(); 22][..], &[new.address()]].concat());
    while !scene.post(&json!({"payer": "ann"}), &[]).await.1.to_string().contains("has stopped giving its schema") {
        assert!(new.calls().len() < 500, "JSON goes on");
    }
}

#[tokio::test]
async fn json_goes_on_past_a_limit_on_questions_and_a_server_with_only_the_other_reflection() {
    let scene = Scene::configured(ONE_REPLICA).await;
    let (old, paid) = (mirror_of(&[PAYER]).start().await, json!({"payer": "ann"}));
    let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
    until_json_says(&scene, r#"{"payer":"ann"}"#).await;
    let limited = Options { reflection_rest: Duration::from_secs(1), ..mirror_of(&[PAYER]) };
    let other_version = Options { reflection: Reflection::V1alpha, ..mirror_of(&[PAYER]) };
    for (options, questions) in [(other_version, 10), (limited, 50)] {
        let next = options.start().await;
        proxy.lead_to(&[next.address()]);
        eventually("many questions", async || {
            assert_eq!(scene.post(&paid, &[]).await.1, paid);
            (next.reflected().len() > questions).then_some(()).ok_or(())
        })
        .await;
    }
}

#[tokio::test]
async fn a_server_that_refuses_calls_and_questions_alike_stops_no_json() {
    for is_beside_the_old in [false, true] {
        let scene = Scene::configured(&format!("{ONE_REPLICA}\nschema.interval = '5s'")).await;
        let old = Backend::start().await;
        let sick = Options { reflection_error: Some(Code::ResourceExhausted), ..Options::default() }.start().await;
        sick.fail_next(usize::MAX, Code::ResourceExhausted);
        let proxy = CallBalancer::start(&scene.addresses[0], &[old.address()]).await;
        eventually("an echo", async || echo(&scene).await.contains("\"hi\"").then_some(()).ok_or(())).await;
        proxy.lead_to(&[sick.address(), old.address(), old.address()][..if is_beside_the_old { 3 } else { 1 }]);
        while sick.reflected().len() < if is_beside_the_old { 40 } else { 150 } {
            let answer = echo(&scene).await;
            assert!(answer.contains("\"hi\"") || answer.contains("told to fail"), "{answer}");
        }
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
async fn json_stops_at_a_release_that_answers_calls_and_leaves_questions_hanging_and_comes_back_with_an_answer() {
    let (scene, _proxy, new) = before_hanging_reflection(Duration::ZERO).await;
    eventually("a refusal", async || echo(&scene).await.contains("reflection timed out").then_some(()).ok_or(())).await;
    new.resume_reflection();
    eventually("an echo", async || echo(&scene).await.contains("\"hi\"").then_some(()).ok_or(())).await;
}

#[tokio::test]
async fn json_comes_back_while_a_frozen_server_leaves_questions_hanging() {
    let (scene, proxy, _new) = before_hanging_reflection(Duration::ZERO).await;
    eventually("a refusal", async || echo(&scene).await.contains("reflection timed out").then_some(()).ok_or(())).await;
    let (well, frozen) = (Backend::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    proxy.lead_to(&[well.address(), frozen.local_addr().unwrap()]);
    let hasty = [("grpc-timeout", "500m")];
    eventually("an echo", async || {
        let (_, answer) = scene.post_to("/test.echo.v1.EchoService/Echo", r#"{"text":"hi"}"#.into(), &hasty).await;
        String::from_utf8_lossy(&answer).contains("\"hi\"").then_some(()).ok_or(answer)
    })
    .await;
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
