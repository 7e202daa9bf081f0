//! What is refused, and how a backlog is held back.

use std::time::{Duration, Instant};

use tidegate_test_backend::{EchoRequest, Script};
use tidegate_test_harness::PATIENCE;
use tonic::Code;

use crate::{ASYNC, Scene, WAIT, assert_refused, echo_client, request, scripted, text, with_echo};

#[tokio::test]
async fn malformed_metadata_is_named() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    let long_key = "k".repeat(256);
    for (metadata, cause) in [
        (&[("tidegate-durable", "yes")][..], "wait or async"),
        (&[WAIT, ASYNC], "more than once"),
        (&[WAIT, ("tidegate-delay", "soon")], "tidegate-delay"),
        (&[WAIT, ("tidegate-delay", "1000years")], "delay"),
        (&[WAIT, ("tidegate-attempts", "0")], "tidegate-attempts"),
        (&[WAIT, ("tidegate-attempts", "101")], "tidegate-attempts"),
        (&[WAIT, ("idempotency-key", &long_key)], "idempotency-key"),
        (&[WAIT, ("tidegate-order-key", &long_key)], "1 to 255"),
        (&[WAIT, ("tidegate-delay", "2031-05-04T09:00:00")], "RFC 3339"),
        (&[("tidegate-order-key", "k")], "tidegate-durable"),
        (&[("tidegate-delay", "10m")], "tidegate-durable"),
        (&[WAIT, ("tidegate-dealy", "1h")], "did you mean tidegate-delay?"),
        (&[("tidegate-durabel", "async")], "did you mean tidegate-durable?"),
        (&[("tidegate_durable", "async")], "did you mean tidegate-durable?"),
    ] {
        assert_refused(scene.echo(text(""), metadata).await, Code::InvalidArgument, cause);
    }
    assert!(backend.calls().is_empty());
}

#[tokio::test]
async fn a_streaming_method_is_refused_with_or_without_a_schema() {
    for settings in ["", "schema = { reflection = false }"] {
        let scene = Scene::new(settings).await;
        let _backend = scene.backend().await;
        let mut client = echo_client(&scene.up);
        let two_requests = futures_util::stream::iter([text("a"), text("b")]);
        assert_refused(client.collect(request(two_requests, &[WAIT])).await, Code::InvalidArgument, "stream");
        let two_replies = scripted(Script { replies: 2, ..Script::default() });
        let outcome = async { client.expand(request(two_replies, &[WAIT])).await?.into_inner().message().await }.await;
        assert_refused(outcome, Code::InvalidArgument, "stream");
    }
}

#[tokio::test]
async fn oversized_messages_are_refused_with_the_limit() {
    let scene = Scene::new("").await;
    let _backend = scene.backend().await;
    let large = EchoRequest { payload: vec![0; 5 << 20].into(), ..EchoRequest::default() };
    assert_refused(scene.echo(large, &[WAIT]).await, Code::ResourceExhausted, "4194304");
    let large_reply = scripted(Script { reply_bytes: 5_000_000, ..Script::default() });
    assert_refused(scene.echo(large_reply, &[WAIT]).await, Code::ResourceExhausted, "4194304");
}

#[tokio::test]
async fn a_gateway_with_no_resource_manager_refuses_the_header() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    let alone = scene.site.serve("gateway", &scene.site.address(), &["--config", "gateway.toml"]).await;
    let outcome = echo_client(&alone).echo(request(text(""), &[WAIT])).await;
    assert_refused(outcome, Code::FailedPrecondition, "--resource-manager");
    assert!(backend.calls().is_empty());
}

#[tokio::test]
async fn a_backlog_has_a_quota_and_arrives_a_few_at_a_time() {
    let scene = Scene::new("durable = { concurrency = 3, max_pending = 10 }").await;
    let backend = scene.backend().await;
    backend.set_delay(PATIENCE);
    let mut jobs = Vec::new();
    for number in 0..10 {
        jobs.push(scene.submit(text(&number.to_string()), &[]).await);
    }
    assert_refused(scene.echo(text("too many"), &[ASYNC]).await, Code::ResourceExhausted, "10");
    backend.wait_for_calls(|calls| calls.len() >= 3).await;
    assert_eq!(scene.get(&jobs[9], 1).await.unwrap().attempt_count, 0);
    assert_eq!(backend.calls().len(), 3);
}

#[tokio::test]
async fn deliveries_keep_to_their_rate() {
    let scene = Scene::new("durable = { rate = 5 }").await;
    let backend = scene.backend().await;
    let started = Instant::now();
    for number in 0..16 {
        scene.submit(text(&number.to_string()), &[]).await;
    }
    backend.wait_for_calls(|calls| calls.len() == 16).await;
    assert!(started.elapsed() >= Duration::from_secs(2), "even with a burst of a second's worth");
}

#[tokio::test]
async fn a_reload_changes_the_limits_of_a_backlog() {
    // The first call must not meet the short time limit, since it could never be tried again.
    let unhurried = "[[routes]]\nmetadata.x-first = '*'\ndurable.attempt_timeout = '1m'";
    let scene = Scene::new(&format!("durable = {{ rate = 0.001, attempt_timeout = '300ms' }}\n{unhurried}")).await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    scene.echo(text("takes the one turn"), &[WAIT, ("x-first", "yes")]).await.unwrap();
    let slow = scene.submit(scripted(Script { delay_ms: 4000, ..Script::default() }), &[]).await;
    scene.waits_for(&slow, "0.001 calls a second").await;
    scene.reload(&with_echo("durable = { attempt_timeout = '1m' }")).await;
    let ended = scene.ended(&slow).await;
    assert_eq!((ended.reply.unwrap().code, ended.attempt_count, backend.calls().len()), (0, 1, 2));
}
