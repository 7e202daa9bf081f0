//! What reaches the back end, and how often.

use std::time::SystemTime;

use tidegate_proto::tasks::v1::TaskState;
use tidegate_test_backend::Script;
use tidegate_test_harness::eventually;
use tonic::Code;

use crate::{Scene, WAIT, assert_refused, job_id, scripted, text};

#[tokio::test]
async fn a_call_waits_for_a_back_end_that_is_down() {
    let scene = Scene::new("").await;
    let accepted = scene.submit(text("first"), &[]).await;
    let late_start = async {
        assert_eq!(scene.get(&accepted, 1).await.unwrap().end_time, None);
        scene.backend().await
    };
    let (reply, backend) = tokio::join!(scene.echo(text("second"), &[WAIT]), late_start);
    assert_eq!(reply.unwrap().get_ref().text, "second");
    assert_eq!(scene.ended(&accepted).await.state(), TaskState::Succeeded);
    assert_eq!(backend.calls().len(), 2);
}

#[tokio::test]
async fn a_call_outlives_its_caller_and_a_crash() {
    let mut scene = Scene::new("").await;
    scene.up.ready().await;
    let expired = scene.echo(text("kept"), &[WAIT, ("idempotency-key", "k"), ("grpc-timeout", "300m")]).await;
    assert_eq!(expired.unwrap_err().code(), Code::DeadlineExceeded);
    let job = scene.submit(text("kept"), &[("idempotency-key", "k")]).await;
    scene.up.restart().await;
    let backend = scene.backend().await;
    assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
    assert_eq!(backend.calls().len(), 1);
}

#[tokio::test]
async fn the_back_end_gets_the_metadata_and_authority_but_no_forgery() {
    let scene = Scene::new("set_metadata = { x-service-key = \"configured-secret\" }").await;
    let backend = scene.backend().await;
    let sent = [
        WAIT,
        ("x-tenant", "blue"),
        ("tidegate-job", "forged"),
        ("tidegate-attempt", "forged"),
        ("tidegate-caller", "forged"),
    ];
    let job = job_id(scene.echo_as("A.test:81", text("a-plain-body"), &sent).await.unwrap().metadata());
    assert_eq!(backend.calls()[0].authority, "A.test:81");
    let seen = &backend.calls()[0].metadata;
    assert_eq!((&seen["tidegate-job"], &seen["idempotency-key"]), (&job, &job));
    assert_eq!(
        [&seen["tidegate-attempt"], &seen["x-tenant"], &seen["x-service-key"]],
        ["1", "blue", "configured-secret"]
    );
    assert!(!seen.values().any(|value| value.contains("forged")), "{seen:?}");
    assert!(!seen.contains_key("tidegate-durable"));

    let stored = scene.on_disk();
    assert!(stored.contains("a-plain-body") && !stored.contains("-secret"));
}

#[tokio::test]
async fn unavailable_is_delivered_again_and_an_error_of_the_handler_is_final() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    backend.fail_next(2, Code::Unavailable);
    scene.echo(text("again"), &[WAIT, ("idempotency-key", "k")]).await.unwrap();
    let seen = |name: &str| backend.calls().iter().map(|call| call.metadata[name].clone()).collect::<Vec<_>>();
    assert_eq!(seen("tidegate-attempt"), ["1", "2", "3"]);
    assert_eq!(seen("idempotency-key"), ["k", "k", "k"]);

    backend.fail_next(1, Code::Internal);
    let failure = scene.echo(text("final"), &[WAIT]).await.unwrap_err();
    assert_eq!(failure.code(), Code::Internal);
    assert!(!failure.metadata().contains_key("tidegate-error"));
    assert_eq!(backend.calls().len(), 4);

    let job = job_id(failure.metadata());
    assert!(scene.site.stdout(&scene.up, &["job", "list", "--state", "failed"]).await.contains(&job));
    scene.site.stdout(&scene.up, &["job", "retry", &job]).await;
    assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
}

#[tokio::test]
async fn a_crash_of_the_back_end_repeats_a_call_unless_it_is_at_most_once() {
    let scene = Scene::new("").await;
    let first = scene.backend().await;
    first.set_delay(tidegate_test_harness::PATIENCE);
    let once = [("tidegate-attempts", "1"), ("idempotency-key", "once")];
    let (single, repeated) = (scene.submit(text("once"), &once).await, scene.submit(text("again"), &[]).await);
    first.wait_for_calls(|calls| calls.len() == 2).await;
    first.kill().await;

    let second = scene.backend().await;
    assert_eq!(scene.ended(&single).await.state(), TaskState::Lost);
    assert_eq!(scene.ended(&repeated).await.attempt_count, 2);
    assert_refused(scene.echo(text("once"), &[once[0], once[1], WAIT]).await, Code::Unknown, "may have run");
    assert_eq!(second.calls().iter().flat_map(|call| call.texts.clone()).collect::<Vec<_>>(), ["again"]);
}

#[tokio::test]
async fn an_unreachable_back_end_does_not_use_up_the_only_attempt() {
    let scene = Scene::new("").await;
    let job = scene.submit(text("once"), &[("tidegate-attempts", "1")]).await;
    eventually("a failed delivery", async || {
        let detail = scene.get(&job, 0).await.unwrap().detail;
        if detail.contains("echo") { Ok(()) } else { Err(detail) }
    })
    .await;
    let _backend = scene.backend().await;
    assert_eq!(scene.ended(&job).await.state(), TaskState::Succeeded);
}

#[tokio::test]
async fn a_time_limit_that_passes_before_a_connection_is_made_uses_up_no_attempt() {
    let scene = Scene::new("connect_timeout = '1h'\ndurable.attempt_timeout = '2s'").await;
    let mute = tokio::net::TcpListener::bind(&scene.addresses[0]).await.unwrap();
    let _connected = mute.accept().await.unwrap();
    let job = scene.submit(text("once"), &[("tidegate-attempts", "1")]).await;
    scene.waits_for(&job, "could not be sent: /test.echo.v1.EchoService/Echo passed its deadline").await;
}

#[tokio::test]
async fn a_slow_attempt_is_cut_off_and_a_call_expires() {
    let scene = Scene::new("durable = { attempt_timeout = \"500ms\", expiry = \"4s\" }").await;
    let backend = scene.backend().await;
    let outcome = scene.echo(scripted(Script { delay_ms: 600_000, ..Script::default() }), &[WAIT]).await;
    assert_refused(outcome, Code::DeadlineExceeded, "expired");
    backend.wait_for_calls(|calls| !calls.is_empty() && calls.iter().all(|call| call.cancelled)).await;
}

#[tokio::test]
async fn a_delayed_call_waits_and_can_be_cancelled() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    let far = scene.submit(text("far"), &[("tidegate-delay", "10m"), ("idempotency-key", "far")]).await;
    let near = scene.ended(&scene.submit(text("near"), &[("tidegate-delay", "1s")]).await).await;
    let [submitted, ended] = [near.submit_time, near.end_time].map(|time| SystemTime::try_from(time.unwrap()).unwrap());
    assert!(ended.duration_since(submitted).unwrap().as_millis() >= 990);

    scene.site.stdout(&scene.up, &["job", "cancel", &far]).await;
    assert_refused(scene.echo(text("far"), &[WAIT, ("idempotency-key", "far")]).await, Code::Cancelled, "cancelled");
    assert_eq!(backend.calls().len(), 1);
}

#[tokio::test]
async fn a_route_can_make_calls_durable_or_forbid_it() {
    let routes = "[[routes]]\nmethod = \"Echo\"\ndurable = \"async\"\n[[routes]]\nmethod = \"Put\"\ndurable = \"off\"";
    let scene = Scene::new(routes).await;
    let _backend = scene.backend().await;
    let accepted = scene.echo(text("routed"), &[]).await.unwrap();
    assert_eq!(accepted.get_ref().text, "");
    assert_eq!(scene.ended(&job_id(accepted.metadata())).await.state(), TaskState::Succeeded);
    assert_eq!(scene.echo(text("chosen"), &[WAIT]).await.unwrap().get_ref().text, "chosen");

    let forbidden = crate::echo_client(&scene.up).put(crate::request(text(""), &[WAIT])).await;
    assert_refused(forbidden, Code::FailedPrecondition, "durable = \"off\"");
}
