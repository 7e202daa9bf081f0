//! A caller that cannot wait any longer still learns its job id.

use std::time::Duration;

use tidegate_proto::tasks::v1::TaskState;
use tidegate_test_harness::{Signal, eventually};
use tonic::Code;

use crate::{Scene, WAIT, job_id, text};

#[tokio::test]
async fn a_waiting_caller_is_answered_before_its_own_timer_fires() {
    let scene = Scene::new("").await;
    scene.submit(text("shows that the journal is up"), &[]).await;
    let call = scene.echo_as("a.test", text(""), &[WAIT, ("grpc-timeout", "3S")]);
    let expired = tokio::time::timeout(Duration::from_secs(3), call).await.expect("an answer in time").unwrap_err();
    assert_eq!(expired.code(), Code::DeadlineExceeded);
    let _backend = scene.backend().await;
    assert_eq!(scene.ended(&job_id(expired.metadata())).await.state(), TaskState::Succeeded);
}

#[tokio::test]
async fn a_stop_answers_waiting_callers_and_does_not_wait_for_them() {
    let mut scene = Scene::new("[shutdown]\ngrace = '1h'").await;
    let stop = async {
        eventually("the call", async || {
            let jobs = scene.site.stdout(&scene.up, &["job", "list"]).await;
            if jobs.contains("EchoService/Echo") { Ok(()) } else { Err(jobs) }
        })
        .await;
        scene.up.signal(Signal::TERM);
    };
    let (answer, ()) = tokio::join!(scene.echo_as("a.test", text(""), &[WAIT]), stop);
    let stopped = answer.unwrap_err();
    assert_eq!(stopped.code(), Code::Unavailable);
    // It has no key, so a client's own retry would make a second call.
    assert_eq!(stopped.metadata().get("grpc-retry-pushback-ms").unwrap(), "-1");
    assert!(scene.up.exit().await.success());

    scene.up.restart().await;
    let _backend = scene.backend().await;
    assert_eq!(scene.ended(&job_id(stopped.metadata())).await.state(), TaskState::Succeeded);
}
