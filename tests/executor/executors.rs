//! Executors that come, go and are told to.

use std::fs;

use futures_util::TryStreamExt;
use tidegate_proto::resource_manager::v1::ExecutorState;
use tidegate_proto::task_executor::v1::task_executor_service_client::TaskExecutorServiceClient;
use tidegate_proto::task_executor::v1::{GetInfoRequest, GetSlotsRequest, task_executor_service_server};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, ListTasksRequest, TaskState};
use tidegate_test_harness::{Signal, eventually};

use crate::support::{Tidegate, client, ended, is_alive, site, until};

#[tokio::test]
async fn the_tasks_of_a_killed_executor_end_on_another() {
    let tidegate = Tidegate::without_executors().await;
    let mut doomed = tidegate.executor(&["--slots", "2"]).await;
    let doomed_id = tidegate.executor_in(&doomed, ExecutorState::Active).await;
    tidegate.write("list", (0..20).map(|number| format!("{number}\n")).collect::<String>());
    let job = tidegate.detach(&["--each", "list"], &format!("[ $0 -lt 10 ] || {}", until("go"))).await;
    let tasks = tidegate.tasks();
    eventually("ten to succeed and two to run", async || {
        let counts = tasks.get(&job).await.unwrap().counts.unwrap();
        if (counts.succeeded, counts.running) == (10, 2) { Ok(()) } else { Err(counts) }
    })
    .await;
    doomed.kill().await;
    let _heir = tidegate.executor(&[]).await;
    tidegate.write("go", "");
    tidegate.stdout(&["job", "wait", &job]).await;

    let all: Vec<_> =
        tasks.list_tasks(ListTasksRequest { job_id: job, ..Default::default() }).try_collect().await.unwrap();
    assert!(all.len() == 20 && all.iter().all(|task| task.state() == TaskState::Succeeded));
    assert!(all[..10].iter().all(|task| task.attempts.len() == 1));
    for task in &all[10..12] {
        let [lost, rerun] = &task.attempts[..] else { panic!("{task:?}") };
        assert_eq!(lost.outcome.as_ref().unwrap().end, Some(End::Interruption(Interruption::Lost.into())));
        assert!(lost.executor_id == doomed_id && rerun.executor_id != doomed_id);
    }
}

#[tokio::test]
async fn a_thawed_executor_stops_what_was_given_to_another() {
    let tidegate = Tidegate::without_executors().await;
    let frozen = tidegate.executor(&[]).await;
    let job = tidegate.detach(&[], "echo $$ >> pids; [ $TIDEGATE_TASK_ATTEMPT = 2 ] || exec sleep 600").await;
    let first = tidegate.lines("pids", 1).await.remove(0);
    let tasks = tidegate.tasks();
    eventually("its start to be known", async || {
        (tasks.task(&job, 0).await.unwrap().state() == TaskState::Running).then_some(()).ok_or(())
    })
    .await;
    frozen.signal(Signal::STOP);
    let _other = tidegate.executor(&[]).await;
    tidegate.stdout(&["job", "wait", &job]).await;
    let recorded = tasks.task(&job, 0).await.unwrap();

    frozen.signal(Signal::CONT);
    tidegate.executor_in(&frozen, ExecutorState::Active).await;
    eventually("the disowned run to end", async || if is_alive(&first) { Err(()) } else { Ok(()) }).await;
    assert_eq!(tasks.task(&job, 0).await.unwrap(), recorded);
}

#[tokio::test]
async fn an_executor_is_listed_drained_blocked_and_resumed() {
    let tidegate = Tidegate::without_executors().await;
    let executor =
        tidegate.executor(&["--slots", "3", "--label", "zone=a", "--resource", "gpu=2", "--cpu", "1.5"]).await;
    let id = tidegate.executor_in(&executor, ExecutorState::Active).await;
    let needs = ["--slots", "2", "--resource", "gpu=1", "--cpu", "0.5"];
    let job = tidegate.detach(&needs, &format!("echo > ready; {}", until("go"))).await;
    tidegate.lines("ready", 1).await;
    let mut service =
        TaskExecutorServiceClient::new(client([&executor]).channel(task_executor_service_server::SERVICE_NAME));
    let slots = service.get_slots(GetSlotsRequest {}).await.unwrap().into_inner();
    assert_eq!((slots.slots, slots.used_slots, &slots.running[0].job_id), (3, 2, &job));
    eventually("its use to be listed", async || {
        let list = tidegate.stdout(&["executor", "list"]).await;
        let parts = [id.as_str(), "active", "2/3", "0.5/1.5", "gpu=1/2", "zone=a"];
        if parts.iter().all(|part| list.contains(part)) { Ok(()) } else { Err(list) }
    })
    .await;

    let drain = tidegate.spawn(&["executor", "drain", &id, "--wait"]);
    tidegate.executor_in(&executor, ExecutorState::Draining).await;
    tidegate.write("go", "");
    assert!(ended(drain).await.expect(0, "").text().contains("drained"));
    tidegate.stdout(&["job", "wait", &job]).await;
    assert!(tidegate.stdout(&["executor", "block", &id]).await.contains("blocked"));
    tidegate.stdout(&["executor", "resume", &id]).await;
    tidegate.stdout(&["run", "--", "true"]).await;
    tidegate.run(&["executor", "block", "nobody"]).await.expect(1, "nobody");
}

#[tokio::test]
async fn no_commands_means_none() {
    let tidegate = Tidegate::up(&["--no-commands"]).await;
    let job = tidegate.detach(&[], "touch ran").await;
    let listed = eventually("the executor", async || {
        serde_json::from_str::<serde_json::Value>(&tidegate.stdout(&["executor", "list", "--json"]).await)
    })
    .await;
    assert!(listed["info"]["capacity"]["slots"] == 0 && listed["info"]["capacity"]["calls"] == 1024, "{listed}");
    assert_eq!(tidegate.tasks().task(&job, 0).await.unwrap().state(), TaskState::Waiting);
    assert!(!fs::exists(tidegate.site.path("ran")).unwrap());
}

#[tokio::test]
async fn an_executor_with_no_manager_says_why_and_keeps_its_id() {
    let site = site();
    let nobody = site.address();
    let flags = ["--data-dir", "data", "--resource-manager", &nobody];
    let mut executor = site.serve("task-executor", &site.address(), &flags).await;
    let service =
        TaskExecutorServiceClient::new(client([&executor]).channel(task_executor_service_server::SERVICE_NAME));
    let info = async || {
        let answer = service.clone().get_info(GetInfoRequest {}).await.ok().map(tonic::Response::into_inner);
        answer.clone().filter(|answer| !answer.registered && answer.registration_error.contains(&nobody)).ok_or(answer)
    };
    let before = eventually("the cause", info).await.info.unwrap();
    assert!(executor.stop().await.success());
    executor.restart().await;
    let after = eventually("the cause", info).await.info.unwrap();
    assert!(before.executor_id == after.executor_id && before.incarnation != after.incarnation);

    let second = async |more: &[&str]| {
        let address = site.address();
        let output = site
            .command(&[&["serve", "task-executor", "--listen", &address], &flags[..], more].concat())
            .output()
            .await
            .unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(second(&[]).await.contains("is locked by another"));
    assert!(second(&["--no-commands"]).await.contains("give it a --gateway"));
    executor.kill().await;
    fs::write(site.path("data/executor/executor-id"), "tidegate-executor 2 0123456789ab\n").unwrap();
    assert!(second(&[]).await.contains("from a newer Tidegate"));
}

#[tokio::test]
async fn the_metrics_count_slots_results_and_output() {
    let tidegate = Tidegate::without_executors().await;
    let executor = tidegate.executor(&["--slots", "3", "--max-task-output", "5"]).await;
    tidegate.run(&["run", "--", "echo", "too much"]).await.expect(125, "truncated");
    tidegate.run(&["run", "--attempts", "2", "--backoff", "1ms", "--", "false"]).await.expect(1, "");
    tidegate.run(&["run", "--timeout", "10ms", "--", "sleep", "600"]).await.expect(124, "");
    tidegate.detach(&["--slots", "2"], "echo > ready; sleep 600").await;
    tidegate.lines("ready", 1).await;
    let page = executor.get("/_tidegate/metrics").await.unwrap();
    let figures: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("tidegate_executor_")).collect();
    for expected in [
        "registered 1",
        "slots 3",
        "used_slots 2",
        "queued_commands 0",
        "delivering_calls 0",
        "output_bytes 4096",
        "truncated_outputs_total 1",
        r#"commands_total{result="succeeded"} 1"#,
        r#"commands_total{result="failed"} 2"#,
        r#"commands_total{result="timed_out"} 1"#,
    ] {
        assert!(figures.contains(&expected), "{expected} is not in {page}");
    }
}
