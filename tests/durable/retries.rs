//! Which answers of a back end end a call, by its schema and by the configuration.

use std::time::{Duration, Instant};

use tidegate_proto::tasks::v1::TaskState;
use tidegate_test_backend::{EchoRequest, Script};
use tidegate_test_harness::within_patience;
use tonic::Code;

use crate::{Scene, WAIT, echo_client, request, text, with_echo};

/// A request that is answered with `code` twice, and then succeeds.
fn failing_twice(code: Code, trailers: &[(&str, &str)]) -> EchoRequest {
    let trailers = trailers.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    let script = Script { code: code.into(), fail_times: 2, trailers, ..Script::default() };
    EchoRequest { script: Some(script), ..text(&fastrand::u64(..).to_string()) }
}

async fn code_of(scene: &Scene, message: EchoRequest, more: &[(&'static str, &str)]) -> Code {
    scene.echo(message, &[&[WAIT], more].concat()).await.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test]
async fn busy_is_no_failure_and_other_errors_are_repeated_only_where_that_is_safe() {
    let scene = Scene::new("").await;
    let _backend = scene.backend().await;
    scene.status_shows("reflection").await;
    for (code, ending) in [
        (Code::ResourceExhausted, Code::Ok),
        (Code::Unimplemented, Code::Ok),
        (Code::Aborted, Code::Aborted),
        (Code::Cancelled, Code::Cancelled),
        (Code::NotFound, Code::NotFound),
    ] {
        assert_eq!(code_of(&scene, failing_twice(code, &[]), &[]).await, ending, "{code:?}");
    }
    let mut client = echo_client(&scene.up);
    let idempotent = client.put(request(failing_twice(Code::Aborted, &[]), &[WAIT]));
    within_patience("an answer", idempotent).await.unwrap();
}

#[tokio::test]
async fn a_call_that_a_stopping_server_cancels_is_delivered_again() {
    let scene = Scene::new("").await;
    let stopping = scene.backend().await;
    stopping.set_delay(Duration::from_secs(3));
    stopping.fail_next(1, Code::Cancelled);
    let job = scene.submit(text("in a deploy"), &[]).await;
    stopping.wait_for_calls(|calls| calls.iter().any(|call| !call.texts.is_empty())).await;
    stopping.drain().await;
    let _next = scene.backend().await;
    let ended = scene.ended(&job).await;
    assert_eq!((ended.state(), ended.attempt_count), (TaskState::Succeeded, 2));
}

#[tokio::test]
async fn a_method_that_no_schema_has_had_fails_at_once() {
    let scene = Scene::new("schema.reflection = false").await;
    let _backend = scene.backend().await;
    assert_eq!(code_of(&scene, failing_twice(Code::Unimplemented, &[]), &[]).await, Code::Unimplemented);
}

#[tokio::test]
async fn the_configuration_chooses_codes_and_caps_attempts() {
    let scene = Scene::new("").await;
    let _backend = scene.backend().await;
    for (settings, code, of_caller, ending) in [
        ("durable.retry_on = ['NOT_FOUND']", Code::NotFound, "100", Code::Ok),
        ("[[routes]]\nretry.codes = ['NOT_FOUND']", Code::NotFound, "100", Code::Ok),
        ("[[routes]]\nidempotent = true", Code::Internal, "100", Code::Ok),
        ("durable.attempts = 2", Code::ResourceExhausted, "100", Code::ResourceExhausted),
        ("durable.attempts = 3", Code::Unavailable, "100", Code::Ok),
        ("durable.attempts = 5", Code::Unavailable, "2", Code::Unavailable),
    ] {
        scene.reload(&with_echo(settings)).await;
        let outcome = code_of(&scene, failing_twice(code, &[]), &[("tidegate-attempts", of_caller)]).await;
        assert_eq!(outcome, ending, "{settings}");
    }
}

#[tokio::test]
async fn pushback_sets_the_wait_or_ends_the_call() {
    let scene = Scene::new("").await;
    let _backend = scene.backend().await;
    let with_pushback = |millis| failing_twice(Code::Unavailable, &[("grpc-retry-pushback-ms", millis)]);
    let started = Instant::now();
    assert_eq!(code_of(&scene, with_pushback("1500"), &[]).await, Code::Ok);
    assert!(started.elapsed() >= Duration::from_millis(2990));
    for stop in ["-1", "never"] {
        let ended = scene.ended(&scene.submit(with_pushback(stop), &[]).await).await;
        assert_eq!((ended.state(), ended.attempt_count), (TaskState::Failed, 1));
    }
}
