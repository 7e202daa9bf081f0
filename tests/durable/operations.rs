//! `tidegate call`: finding, replaying and pausing calls, and what shows of deliveries.

use std::time::Duration;

use serde_json::{Value, json};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, SubmitJobRequest, TaskSpec, TaskState};
use tidegate_test_backend::{EchoRequest, Script};
use tidegate_test_harness::{PATIENCE, TOKEN, eventually};
use tonic::Code;

use crate::{Metadata, Scene, WAIT, job_id, text};

/// Fails once with `code`, and then succeeds.
async fn failed(scene: &Scene, customer: &str, code: Code, metadata: Metadata<'_>) -> String {
    let script =
        Some(Script { code: code as _, fail_times: 1, message: "no\u{1b}[2J\u{202e}".into(), ..Script::default() });
    let outcome = scene.echo(EchoRequest { script, ..text(customer) }, &[metadata, &[WAIT]].concat()).await;
    job_id(outcome.expect_err("its first answer").metadata())
}

async fn ids(scene: &Scene, filter: &[&str]) -> Vec<String> {
    scene.command(&[&["call", "list", "--ids"], filter].concat()).await.lines().map(str::to_owned).collect()
}

#[tokio::test]
async fn each_filter_finds_its_calls_in_memory_and_on_disk() {
    let mut scene = Scene::new("[[routes]]\nmethod = 'Echo'\ndurable.group_by = 'script.code'").await;
    let _backend = scene.backend().await;
    scene.status_shows("reflection").await;
    let declined = failed(&scene, "c-1", Code::FailedPrecondition, &[("idempotency-key", "k-1")]).await;
    let broken = failed(&scene, "c-2", Code::Internal, &[("tidegate-order-key", "o-2")]).await;
    let paid = job_id(scene.echo(text("c-3"), &[WAIT]).await.unwrap().metadata());
    let delayed = scene.submit(text("c-3"), &[("tidegate-delay", "1h")]).await;
    let call =
        Call { method: "/test.echo.v1.EchoService/Put".into(), body: "\n\x03c-2\x78\x01".into(), ..Call::default() };
    let job = SubmitJobRequest {
        tasks: vec![TaskSpec { work: Some(Work::Call(call)), ..Default::default() }],
        ..Default::default()
    };
    let tasks = tidegate_client::Client::new([scene.up.address.parse().unwrap()], TOKEN.parse().ok()).tasks();
    let job = tasks.submit(job).await.unwrap().job_id;
    tasks.wait(&job).await.unwrap();

    for _ in 0..2 {
        for (filter, expected) in [
            ("--backend echo --since 1h", vec![&job, &delayed, &paid, &broken, &declined]),
            ("--until 1h", vec![]),
            ("--limit 2", vec![&job, &delayed]),
            ("--method test.*/Put", vec![&job]),
            ("--method Echo --state succeeded,waiting", vec![&delayed, &paid]),
            ("--state failed", vec![&broken, &declined]),
            ("--code internal,NOT_FOUND", vec![&broken]),
            ("--key k-1", vec![&declined]),
            ("--order-key o-2", vec![&broken]),
            ("--group 13", vec![&broken]),
            ("--where text=c-2", vec![&job, &broken]),
            ("--where text=c-2 --where script.failTimes=+1 --limit 1", vec![&broken]),
        ] {
            let found = ids(&scene, &filter.split(' ').collect::<Vec<_>>()).await;
            assert!(found.iter().eq(expected), "{filter}: {found:?}");
        }
        scene.up.stop().await;
        scene.up.restart().await;
    }
    let table = scene.command(&["call", "list"]).await;
    assert!(
        table.contains("delayed until") && table.contains("--task 0") && !table.contains(['\u{1b}', '\u{202e}']),
        "{table}"
    );

    let shown: Value = serde_json::from_str(&scene.command(&["call", "show", &broken[..9], "--json"]).await).unwrap();
    assert_eq!([&shown["request"]["text"], &shown["request"]["script"]["code"]], [&json!("c-2"), &json!(13)]);
    assert_eq!(shown["attempts"][0]["outcome"]["reply"]["code"], 13);
    assert!(scene.command(&["call", "show", &paid]).await.contains("Reply:\n  {\n    \"backend\": \"at 0\""));
    assert!(scene.command(&["call", "show", &job]).await.contains("and fields that its schema lacks"));
    assert!(scene.command(&["job", "status", &job[..8]]).await.contains(&job));
    assert!(scene.failure(&["call", "show", &paid[..7]]).await.contains("there is no job"));
    assert_eq!(scene.get(&paid[..30], 0).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn a_mistake_is_named_and_nothing_is_done() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    failed(&scene, "c-1", Code::Internal, &[]).await;
    for (arguments, cause) in [
        ("list --backend ecko", "did you mean `echo`?"),
        ("list --method Ecko", "did you mean `Echo`?"),
        ("list --code BROKEN", "\"BROKEN\" is no gRPC code"),
        ("list --since yesterday", "how long ago"),
        ("list --since 1h --until 2h", "`since` is not before `until`"),
        ("list --where text", "no condition on a field"),
        ("list --where scirpt.code=1", "EchoRequest has no field \"scirpt\"; did you mean `script`?"),
        ("list --where script=a", "is a message"),
        ("retry --where script.code=many", "give a whole number"),
        ("retry", "give a filter"),
        ("retry --dry-run", "give a filter"),
        ("retry --order-key ", "a value is required"),
        ("retry --method *", "every call"),
        ("retry --state succeeded", "only calls that failed"),
        ("cancel --state failed", "only waiting and running"),
        ("pause", "required"),
        ("pause --backend ecko", "there is no back end"),
        ("pause --method Ecko", "fits none"),
    ] {
        let said = scene.failure(&[&["call"], &arguments.split(' ').collect::<Vec<_>>()[..]].concat()).await;
        assert!(said.contains(cause), "{arguments}: {said}");
    }
    scene.command(&["call", "pause", "--method", "/test.echo.v1.EchoService/Echo"]).await;
    scene.status_shows("until `tidegate call resume --method test.echo.v1.EchoService/Echo`").await;
    assert!(scene.failure(&["call", "resume", "--backend", "echo"]).await.contains("there is no such pause"));
    assert_eq!(backend.calls().len(), 1);
}

#[tokio::test]
async fn a_replay_takes_only_what_it_is_told_to_and_keeps_a_key_s_order() {
    let scene = Scene::new("").await;
    let backend = scene.backend().await;
    let mut broken = Vec::new();
    for place in 0..5 {
        broken.push(failed(&scene, &place.to_string(), Code::Internal, &[("tidegate-order-key", "k")]).await);
    }
    let declined = failed(&scene, "declined", Code::FailedPrecondition, &[]).await;
    let once = failed(&scene, "once", Code::Internal, &[("tidegate-attempts", "1")]).await;
    let cancelled = scene.submit(text("cancelled"), &[("tidegate-delay", "1h")]).await;
    scene.command(&["call", "cancel", "--all"]).await;

    assert_eq!(scene.command(&["call", "retry", "--all", "--dry-run"]).await, "6 calls would be retried\n");
    assert!(scene.command(&["call", "retry", &once, "--dry-run"]).await.ends_with("and would be retried\n"));
    let output = scene.site.run(&scene.up, &["call", "retry", "--code", "INTERNAL"]).await;
    assert_eq!(String::from_utf8_lossy(&output.stdout), "5 calls retried\n");
    assert!(String::from_utf8_lossy(&output.stderr).contains("1 more may have run and are for at most one delivery"));
    assert_eq!(scene.ended(&broken[4]).await.state(), TaskState::Succeeded);
    assert!(backend.calls()[7..].iter().map(|call| &call.metadata["tidegate-job"]).eq(&broken));
    assert_eq!(ids(&scene, &["--state", "failed,cancelled"]).await, [cancelled, once, declined]);
}

#[tokio::test]
async fn calls_that_are_named_by_id_are_retried_in_their_order_and_cancelled_with_none_released() {
    let mut scene = Scene::new("").await;
    let backend = scene.backend().await;
    let key = [("tidegate-order-key", "k")];
    let delivered = |from: usize| Vec::from_iter(backend.calls()[from..].iter().map(|it| it.texts[0].clone()));
    backend.set_delay(PATIENCE);
    // More than one batch holds.
    let (mut oldest_first, texts) = (Vec::new(), Vec::from_iter((0..1050).map(|place| place.to_string())));
    for place in &texts {
        oldest_first.push(scene.submit(text(place), &key).await);
    }
    backend.wait_for_calls(|calls| calls.len() == 1).await;
    let mut named: Vec<_> = oldest_first.iter().map(String::as_str).collect();
    scene.command(&[&["call", "cancel"], &named[..]].concat()).await;
    assert_eq!(scene.ended(&oldest_first[0]).await.state(), TaskState::Cancelled);
    assert_eq!(delivered(0), ["0"]);

    backend.set_delay(Duration::ZERO);
    scene.up.restart().await;
    // Ids are random, so this is a shuffle.
    named.sort_unstable();
    scene.command(&[&["call", "retry"], &named[..]].concat()).await;
    backend.wait_for_calls(|calls| calls.len() > texts.len()).await;
    assert_eq!(delivered(1), texts);
}

#[tokio::test]
async fn a_delivery_is_counted_and_logged_with_its_own_method_and_answer() {
    let scene = Scene::new("[observability]\naccess_log = 'access.log'").await;
    let _backend = scene.backend().await;
    scene.status_shows("reflection").await;
    let script = Some(Script { code: Code::Internal as _, ..Script::default() });
    let id = scene.submit(EchoRequest { script, ..text("") }, &[]).await;
    let labels = r#"backend="echo",service="test.echo.v1.EchoService",method="Echo""#;
    for sample in [
        format!("tidegate_gateway_deliveries_total{{{labels},code=\"INTERNAL\"}} 1\n"),
        format!("tidegate_gateway_delivery_duration_seconds_count{{{labels}}} 1\n"),
        "tidegate_manager_failed_calls{backend=\"echo\"} 1\n".to_owned(),
    ] {
        eventually(&sample, async || {
            let page = scene.up.get("/_tidegate/metrics").await.unwrap();
            page.contains(&sample).then_some(()).ok_or(page)
        })
        .await;
    }
    let lines = eventually("both lines", async || {
        let log = std::fs::read_to_string(scene.site.path("access.log")).unwrap();
        assert!(!log.contains("DeliveryService/Deliver"), "{log}");
        let lines: Vec<Value> = log.lines().filter(|it| it.contains(&id)).flat_map(serde_json::from_str).collect();
        if lines.len() == 2 { Ok(lines) } else { Err(log) }
    })
    .await;
    let line = lines.iter().find(|line| line["protocol"] == "delivery").unwrap();
    assert_eq!(
        json!([line["method"], line["code"], line["attempt"]]),
        json!(["/test.echo.v1.EchoService/Echo", "INTERNAL", 1])
    );
}
