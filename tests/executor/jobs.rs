//! `tidegate job`.

use std::time::{Duration, SystemTime};

use prost::Message;
use serde_json::Value;
use tidegate_test_backend::{Backend, EchoRequest, Script};

use crate::support::{Tidegate, ended, read_exactly, until};

const PIPELINE: &str = r#"
name = "pipeline"

[[tasks]]
name = "build"
command = ["sh", "-c", "echo $0 >> runs; echo built $0; [ $0 = a ] || [ -e fixed ]"]
inputs = ["a", "b"]

[[tasks]]
name = "ship"
command = ["sh", "-c", "cat; echo $WHERE"]
stdin = "shipped to "
env = { WHERE = "sea" }
depends_on = ["build"]
"#;

#[tokio::test]
async fn a_job_file_is_run_inspected_and_retried() {
    let tidegate = Tidegate::up(&[]).await;
    tidegate.write("job.toml", PIPELINE);
    let submitted = tidegate.run(&["job", "submit", "job.toml", "--request-id", "once", "--wait"]).await;
    let id = submitted.expect(1, "failed (1 succeeded, 1 failed, 1 dependency failed)").text();
    assert_eq!(tidegate.stdout(&["job", "submit", "job.toml", "--request-id", "once"]).await, id);
    let id = id.trim();

    let status = tidegate.stdout(&["job", "status", id]).await;
    assert!(
        ["pipeline", "build b", "exited with 1", "dependency failed"].iter().all(|part| status.contains(part)),
        "{status}"
    );
    let failed = tidegate.stdout(&["job", "tasks", id, "--state", "failed", "--json"]).await;
    let failed: Value = serde_json::from_str(&failed).unwrap();
    assert_eq!((&failed["index"], &failed["attempts"][0]["outcome"]["exitCode"]), (&1.into(), &1.into()));

    tidegate.write("fixed", "");
    tidegate.stdout(&["job", "retry", id]).await;
    assert_eq!(tidegate.stdout(&["job", "logs", id, "--follow"]).await, "built a\nbuilt b\nshipped to sea\n");
    tidegate.stdout(&["job", "wait", id]).await;
    assert_eq!(tidegate.lines("runs", 3).await.iter().filter(|input| *input == "a").count(), 1);
    assert_eq!(tidegate.stdout(&["job", "logs", id]).await, "built a\nbuilt b\nshipped to sea\n");
    assert_eq!(tidegate.stdout(&["job", "logs", id, "--task", "1"]).await, "built b\n");
    let job: Value = serde_json::from_str(&tidegate.stdout(&["job", "status", id, "--json"]).await).unwrap();
    assert_eq!(job["state"], "JOB_STATE_SUCCEEDED");
}

#[tokio::test]
async fn a_waiting_job_says_why_and_a_batch_answers_for_each_id() {
    let tidegate = Tidegate::up(&[]).await;
    let job = tidegate.detach(&["--label", "zone=moon", "--name", "a\nb"], "true").await;
    let status = tidegate.stdout(&["job", "status", &job]).await;
    assert!(status.contains("name       a\\nb\n") && status.contains("\nwaiting    "), "{status}");
    tidegate.run(&["job", "wait", &job, "--timeout", "50ms"]).await.expect(124, "has not ended yet");

    let unknown = "0".repeat(32);
    let cancelled = tidegate.run(&["job", "cancel", &unknown, &job]).await;
    assert_eq!(cancelled.expect(1, &unknown).text(), format!("{job}  cancelled\n"));
    tidegate.run(&["job", "wait", &job]).await.expect(1, "ended as cancelled");
    for command in ["status", "wait", "logs", "tasks", "retry"] {
        tidegate.run(&["job", command, &unknown]).await.expect(1, "NOT_FOUND");
    }
}

#[tokio::test]
async fn jobs_and_queues_are_listed() {
    let tidegate = Tidegate::up(&[]).await;
    tidegate.stdout(&["job", "set-queue", "slow", "--weight", "3", "--concurrency", "1"]).await;
    let queues = tidegate.stdout(&["job", "queues"]).await;
    assert!(queues.lines().any(|line| line.split_whitespace().take(3).eq(["slow", "3", "1"])), "{queues}");

    let older = tidegate.detach(&["--queue", "slow", "--delay", "1h"], "true").await;
    let newer = tidegate.detach(&[], "true").await;
    tidegate.stdout(&["job", "wait", &newer]).await;
    assert_eq!(tidegate.stdout(&["job", "list", "--ids"]).await, format!("{newer}\n{older}\n"));
    for filter in [["--queue", "slow"], ["--state", "waiting,failed"]] {
        assert_eq!(tidegate.stdout(&[&["job", "list", "--ids"][..], &filter].concat()).await.trim(), older);
    }
    let first = tidegate.run(&["job", "list", "--limit", "1"]).await.expect(0, "there are older jobs").text();
    assert!(first.contains(&newer) && !first.contains(&older));
    assert_eq!(tidegate.stdout(&["job", "list", "--calls", "--json"]).await, "");
}

#[tokio::test]
async fn logs_follow_a_task_from_before_its_start() {
    let tidegate = Tidegate::without_executors().await;
    let job = tidegate.detach(&[], &format!("echo one; {}; echo two", until("go"))).await;
    let mut followers =
        [&[][..], &["--task", "0"]].map(|flags| tidegate.spawn(&[&["job", "logs", "-f", &job], flags].concat()));
    let _executor = tidegate.executor(&[]).await;
    for follower in &mut followers {
        read_exactly(&mut follower.stdout, "one\n").await;
    }
    tidegate.write("go", "");
    for follower in followers {
        assert_eq!(ended(follower).await.expect(0, "").text(), "two\n");
    }
}

#[tokio::test]
async fn a_call_whose_reply_is_too_large_fails_with_the_size_and_the_limit() {
    let backend = Backend::start().await;
    let tidegate = Tidegate::up(&["--no-commands", "--backend", &backend.address().to_string()]).await;
    let mut file = String::new();
    for (name, reply_bytes) in [("small", 10), ("large", 5_000_000)] {
        let script = Some(Script { reply_bytes, ..Default::default() });
        tidegate.write(name, EchoRequest { script, ..Default::default() }.encode_to_vec());
        file += &format!("[[tasks]]\ncall = {{ method = '/test.echo.v1.EchoService/Echo', body_file = '{name}' }}\n");
    }
    let submitted = tidegate.run_with(file.as_bytes(), &["job", "submit", "-", "--wait"]).await;
    let job = submitted.expect(1, "1 succeeded, 1 failed").text();
    let status = tidegate.stdout(&["job", "status", job.trim()]).await;
    let parts = ["was answered OK", "RESOURCE_EXHAUSTED: the reply has 50000", "4194304"];
    assert!(parts.iter().all(|part| status.contains(part)), "{status}");
    assert_eq!(backend.calls().len(), 2);
    assert_eq!(tidegate.stdout(&["job", "logs", job.trim()]).await, "{\"payload\":\"AAAAAAAAAAAAAA==\"}\n");
}

#[tokio::test]
async fn an_attempt_is_never_shown_as_shorter_than_it_ran() {
    let tidegate = Tidegate::up(&[]).await;
    let job = tidegate.detach(&[], "sleep 0.2").await;
    tidegate.stdout(&["job", "wait", &job]).await;
    let attempt = tidegate.tasks().task(&job, 0).await.unwrap().attempts.remove(0);
    let [start, end] = [attempt.start_time, attempt.end_time].map(|at| SystemTime::try_from(at.unwrap()).unwrap());
    assert!(end >= start + Duration::from_millis(200), "{attempt:?}");
}
