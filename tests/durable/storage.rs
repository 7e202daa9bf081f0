//! History and backlogs that are larger than the resource manager's memory, and the quotas on them.

use futures_util::{StreamExt, stream};
use tidegate_proto::tasks::v1::TaskState;
use tidegate_test_backend::{EchoRequest, Script};
use tidegate_test_harness::{Site, eventually};
use tonic::Code;

use crate::{ASYNC, Scene, WAIT, assert_refused, job_id, scripted, text, with_echo};

const SMALL_MEMORY: [&str; 2] = ["--job-memory", "8MiB"];

async fn with_small_memory(settings: &str) -> Scene {
    Scene::at(Site::new(env!("CARGO_BIN_EXE_tidegate")), &with_echo(settings), &SMALL_MEMORY).await
}

/// With a payload that does not compress.
fn of_size(bytes: usize, name: &str) -> EchoRequest {
    let mut payload = vec![0; bytes];
    fastrand::Rng::with_seed(1).fill(&mut payload);
    EchoRequest { payload: payload.into(), ..text(name) }
}

#[tokio::test]
async fn nothing_is_forgotten_or_refused_when_history_outgrows_memory() {
    let mut scene = with_small_memory("").await;
    let backend = scene.backend().await;
    let unread = scene.submit(text("unread"), &[]).await;
    let failed = scene.submit(scripted(Script { code: Code::NotFound as _, ..Script::default() }), &[]).await;
    let file = "[[tasks]]\ncall = { method = '/test.echo.v1.EchoService/Echo' }";
    std::fs::write(scene.site.path("job.toml"), file).unwrap();
    let submit = ["job", "submit", "job.toml", "--wait", "--request-id", "once"];
    let job = scene.command(&submit).await;
    let keys = Vec::from_iter((0..24).map(|number| format!("key-{number}")));
    for key in &keys {
        scene.echo(of_size(1 << 20, key), &[WAIT, ("idempotency-key", key)]).await.unwrap();
    }

    scene.restart_as(&with_echo(""), &SMALL_MEMORY).await;
    for key in &keys {
        let reply = scene.echo(of_size(1 << 20, key), &[WAIT, ("idempotency-key", key)]).await.unwrap();
        assert!(reply.get_ref().text == *key && reply.get_ref().payload == of_size(1 << 20, key).payload);
    }
    assert_eq!(scene.ended(&unread).await.state(), TaskState::Succeeded);
    assert_eq!(scene.command(&submit).await, job);
    assert_eq!(scene.command(&["job", "list", "--state", "failed", "--ids"]).await.trim(), failed);
    assert_eq!(backend.calls().len(), 3 + keys.len());
    scene.status_shows("Kept: 27 jobs and calls").await;

    scene.command(&["job", "retry", &failed]).await;
    assert_eq!(scene.ended(&failed).await.attempt_count, 2);
}

#[tokio::test]
async fn a_backlog_that_outgrows_memory_is_shown_joined_and_delivered_once() {
    let mut scene = with_small_memory("").await;
    let large_reply = Some(Script { reply_bytes: 100_000, ..Script::default() });
    let message = |number: usize| EchoRequest { script: large_reply.clone(), ..of_size(40_000, &number.to_string()) };
    let submit = async |scene: &Scene, number: usize| {
        scene.submit(message(number), &[("idempotency-key", &number.to_string())]).await
    };
    let ids: Vec<_> = stream::iter(0..300).map(|number| submit(&scene, number)).buffered(8).collect().await;

    scene.restart_as(&with_echo(""), &SMALL_MEMORY).await;
    assert_eq!(submit(&scene, 299).await, ids[299]);
    assert_eq!(scene.command(&["job", "list", "--state", "waiting,running", "--ids"]).await.lines().count(), 300);
    scene.command(&["job", "cancel", &ids[298]]).await;
    let waiting = scene.echo(message(299), &[WAIT, ("idempotency-key", "299")]);
    let (reply, backend) = tokio::join!(waiting, async {
        scene.get(&ids[299], 1).await.unwrap();
        scene.backend().await
    });
    assert_eq!(job_id(reply.unwrap().metadata()), ids[299]);
    scene.status_shows("0 running, 0 waiting").await;
    let mut delivered: Vec<usize> = backend.calls().iter().map(|call| call.texts[0].parse().unwrap()).collect();
    delivered.sort_unstable();
    assert!(delivered.into_iter().eq((0..300).filter(|number| *number != 298)));
}

#[tokio::test]
async fn a_full_quota_is_shown_stops_no_other_back_end_and_its_advice_works() {
    let config = "[backends.echo]\naddresses = ['$0']\nservices = ['test.*']\ndurable.max_stored_size = '1MiB'
        [backends.other]\naddresses = ['$1']\nservices = ['other.*']
        [[routes]]\nmetadata = { x-to = 'other' }\nbackend = 'other'";
    let scene = Scene::configured(config).await;
    let _backends = (scene.backend().await, scene.backend_at(1, Default::default()).await);
    let refusal =
        eventually("a refusal", async || scene.echo(of_size(100_000, ""), &[WAIT]).await.err().ok_or(())).await;
    assert_refused(Err::<(), _>(refusal), Code::ResourceExhausted, "`tidegate call delete --backend echo`");
    scene.echo(of_size(100_000, ""), &[WAIT, ("x-to", "other")]).await.unwrap();

    scene
        .status_shows("Problem: work was refused in the last minute: back end \"echo\" is at its quota of 1.0 MiB")
        .await;
    scene.up.logged("of its quota of 1.0 MiB of stored calls").await;
    let metrics = scene.up.get("/_tidegate/metrics").await.unwrap();
    assert!(
        metrics.contains("tidegate_manager_quota_limit{quota=\"stored_size\",backend=\"echo\"} 1048576"),
        "{metrics}"
    );
    assert!(metrics.contains("tidegate_manager_refusing 1"));

    scene.command(&["call", "delete", "--backend", "echo"]).await;
    eventually("room", async || scene.echo(of_size(100_000, ""), &[WAIT]).await).await;
}

#[tokio::test]
async fn strangers_and_delayed_calls_leave_half_of_a_quota() {
    let routes = "[[routes]]\nservice = 'test.echo.*'\nmethod = 'Put'\nauth = ['token']\n[[routes]]\nopen = true";
    for (settings, metadata, cause) in
        [("", &[("tidegate-delay", "365d")][..], "delayed calls"), (routes, &[], "anonymous calls")]
    {
        let scene = Scene::new(&format!("durable.max_pending = 6\n{settings}")).await;
        for _ in 0..3 {
            scene.submit(text(""), metadata).await;
        }
        assert_refused(scene.echo(text(""), &[metadata, &[ASYNC]].concat()).await, Code::ResourceExhausted, cause);
        let file = "[[tasks]]\ncall = { method = '/test.echo.v1.EchoService/Put' }";
        std::fs::write(scene.site.path("job.toml"), file).unwrap();
        scene.command(&["job", "submit", "job.toml"]).await;
    }
}

#[tokio::test]
async fn a_call_leaves_the_disk_after_its_retention_and_a_failed_one_later() {
    let scene = Scene::new("durable = { retention = '1s', failed_retention = '1h' }").await;
    let _backend = scene.backend().await;
    let failed = scene.submit(scripted(Script { code: Code::NotFound as _, ..Script::default() }), &[]).await;
    let succeeded = job_id(scene.echo(text("Zq8#kV2$wX9!"), &[WAIT]).await.unwrap().metadata());
    assert!(scene.on_disk().contains("Zq8#kV2$wX9!"));
    eventually("its bytes to go", async || (!scene.on_disk().contains("Zq8#kV2$wX9!")).then_some(()).ok_or(())).await;
    assert_eq!(scene.get(&succeeded, 0).await.unwrap_err().code(), Code::NotFound);
    assert_eq!(scene.ended(&failed).await.state(), TaskState::Failed);
}
