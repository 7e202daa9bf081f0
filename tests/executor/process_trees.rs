//! No process of a task outlives it.

use std::fs;

use tidegate_proto::task_executor::v1::task_executor_service_client::TaskExecutorServiceClient;
use tidegate_proto::task_executor::v1::{GetInfoRequest, task_executor_service_server};
use tidegate_proto::tasks::v1::{JobState, TaskState};
use tidegate_test_harness::{Signal, eventually};

use crate::support::{Tidegate, client, is_alive, no_process_is_left, signal};

/// Writes five lines to `pids`: a child, an orphan in a session of its own, one that ignores SIGTERM, one that is
/// stopped, and the shell. Each is written once that process is as described.
const TREE: &str = r#"
    sleep 600 & echo $! >> pids
    (setsid sh -c 'echo $$ >> pids; exec sleep 600' &)
    sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 600' &
    sleep 600 & kill -STOP $!; echo $! >> pids
    until [ $(wc -l < pids) -ge 4 ]; do sleep 0.02; done; echo $$ >> pids
"#;
const WITH_AND_WITHOUT_CGROUPS: [&[&str]; 2] = [&[], &["--no-cgroups"]];

/// Gives the only slot to a task that counts the survivors of the one before it.
async fn count_survivors_in_the_next_task(tidegate: &Tidegate) -> String {
    tidegate.detach(&[], "for pid in $(cat pids); do [ -e /proc/$pid ] && exit 1; done; rm pids").await
}

#[tokio::test]
async fn the_slot_is_free_only_when_the_tree_is_gone() {
    for mode in WITH_AND_WITHOUT_CGROUPS {
        let tidegate =
            Tidegate::up(&[&["--slots", "1", "--stop-grace", "300ms", "--helper-grace", "300ms"], mode].concat()).await;
        let tasks = tidegate.tasks();
        for (flags, last_line, state) in [
            (&[][..], "wait", TaskState::Cancelled),
            (&["--timeout", "3s"], "wait", TaskState::TimedOut),
            (&[], "exit 0", TaskState::Failed),
        ] {
            let job = tidegate.detach(flags, &format!("{TREE}{last_line}")).await;
            tidegate.lines("pids", 5).await;
            let next = count_survivors_in_the_next_task(&tidegate).await;
            if state == TaskState::Cancelled {
                tidegate.stdout(&["job", "cancel", &job]).await;
            }
            assert_eq!(tasks.wait(&next).await.unwrap().state(), JobState::Succeeded, "{mode:?} {state:?}");
            tasks.wait(&job).await.unwrap();
            assert_eq!(tasks.task(&job, 0).await.unwrap().state(), state);
        }
    }
}

#[tokio::test]
async fn helpers_get_time_to_finish_after_the_command_exits() {
    let tidegate = Tidegate::up(&[]).await;
    let script = "(sleep 1; seq 100000 > copy; echo late) & echo early";
    let run = tidegate.run(&["run", "--", "sh", "-c", script]).await;
    assert_eq!((run.code, run.text(), run.errors()), (0, "early\nlate\n".into(), String::new()));
    assert_eq!(tidegate.lines("copy", 0).await.len(), 100_000);
}

#[tokio::test]
async fn a_stopped_helper_is_reported_and_is_a_failure_if_it_could_still_print() {
    let tidegate = Tidegate::up(&["--helper-grace", "200ms"]).await;
    let report = "processes that it left running were stopped";
    let daemon = "exec > /dev/null 2>&1; sleep 600 &";
    for (script, code, code_of_each) in [("sleep 600 > file &", 125, 1), (daemon, 0, 0)] {
        tidegate.run(&["run", "--", "sh", "-c", script]).await.expect(code, report);
        tidegate.run_with(b"a\n", &["run", "--each", "-", "--", "sh", "-c", script]).await.expect(code_of_each, report);
    }
}

#[tokio::test]
async fn no_task_builds_on_the_work_of_a_helper_that_was_stopped() {
    let tidegate = Tidegate::up(&["--helper-grace", "200ms"]).await;
    for (script, states) in [
        ("sleep 600 > archive &", [TaskState::Failed, TaskState::DependencyFailed]),
        ("exec > /dev/null 2>&1; sleep 600 &", [TaskState::Succeeded; 2]),
    ] {
        let file = format!(
            "[[tasks]]\nname = 'pack'\ncommand = ['sh', '-c', '{script}']
            [[tasks]]\nname = 'ship'\ncommand = ['true']\ndepends_on = ['pack']"
        );
        let job = tidegate.run_with(file.as_bytes(), &["job", "submit", "-"]).await.text().trim().to_owned();
        let tasks = tidegate.tasks();
        tasks.wait(&job).await.unwrap();
        for (index, state) in (0..).zip(states) {
            assert_eq!(tasks.task(&job, index).await.unwrap().state(), state, "{script}");
        }
    }
}

#[tokio::test]
async fn a_task_that_is_stopped_while_its_helper_works_is_cancelled_and_not_failed() {
    let tidegate = Tidegate::up(&["--helper-grace", "10m"]).await;
    let job = tidegate.detach(&[], "(while kill -0 $$; do sleep 0.05; done; echo > ready; sleep 600) &").await;
    tidegate.lines("ready", 1).await;
    tidegate.stdout(&["job", "cancel", &job]).await;
    tidegate.tasks().wait(&job).await.unwrap();
    assert_eq!(tidegate.tasks().task(&job, 0).await.unwrap().state(), TaskState::Cancelled);
}

#[tokio::test]
async fn a_task_that_dies_of_a_sigterm_for_the_whole_service_runs_again() {
    let tidegate = Tidegate::up(&[]).await;
    let script = "[ $TIDEGATE_TASK_ATTEMPT = 2 ] || kill -TERM $PPID $$; echo done";
    assert_eq!(tidegate.run(&["run", "--", "sh", "-c", script]).await.expect(0, "attempt 1 was lost").text(), "done\n");
}

#[tokio::test]
async fn a_stopped_task_gets_one_sigterm_and_its_grace() {
    let tidegate = Tidegate::up(&["--stop-grace", "10m"]).await;
    let job = tidegate.detach(&[], "trap 'sleep 0.2; echo tidied; exit 0' TERM; sleep 600 & echo > ready; wait").await;
    tidegate.lines("ready", 1).await;
    tidegate.stdout(&["job", "cancel", &job]).await;
    tidegate.run(&["job", "wait", &job]).await.expect(1, "ended as cancelled");
    assert_eq!(tidegate.stdout(&["job", "logs", &job]).await, "tidied\n");
}

#[tokio::test]
async fn the_tree_ends_with_a_killed_executor() {
    let runs = WITH_AND_WITHOUT_CGROUPS.map(async |mode| {
        let tidegate = Tidegate::without_executors().await;
        // The grace is for a task that is told to stop, and must not apply here.
        let mut executor = tidegate.executor(&[&["--stop-grace", "1h"], mode].concat()).await;
        let job = tidegate.detach(&["--at-most-once"], &format!("{TREE}echo $PPID >> pids; wait")).await;
        let pids = tidegate.lines("pids", 6).await;
        executor.kill().await;
        eventually("the tree and its keeper to end", async || {
            pids.iter().find(|pid| is_alive(pid)).map_or(Ok(()), Err)
        })
        .await;
        tidegate.run(&["job", "wait", &job]).await.expect(1, "1 lost");
    });
    futures_util::future::join_all(runs).await;
}

#[tokio::test]
async fn a_killed_keeper_loses_only_its_attempt() {
    let tidegate = Tidegate::without_executors().await;
    let executor = tidegate.executor(&["--slots", "1"]).await;
    let mut service =
        TaskExecutorServiceClient::new(client([&executor]).channel(task_executor_service_server::SERVICE_NAME));
    let has_cgroups = service.get_info(GetInfoRequest {}).await.unwrap().into_inner().cgroups;
    let script =
        "echo $PPID $$ $(grep ^0:: /proc/self/cgroup) >> runs; [ $TIDEGATE_TASK_ATTEMPT = 2 ] || exec sleep 600";
    let job = tidegate.detach(&[], script).await;
    let first = tidegate.lines("runs", 1).await.remove(0);
    let [keeper, task, ..] = first.split(' ').collect::<Vec<_>>()[..] else { panic!("{first}") };
    signal(keeper.parse().unwrap(), Signal::KILL);
    tidegate.stdout(&["job", "wait", &job]).await;
    assert!(
        tidegate.stdout(&["job", "status", &job]).await.contains("was lost: the helper process that ran it was killed")
    );

    // This is what is weaker without cgroups.
    assert_eq!((first.contains("/tidegate-"), is_alive(task)), (has_cgroups, !has_cgroups), "{first}");
    if !has_cgroups {
        signal(task.parse().unwrap(), Signal::KILL);
    }

    let idle_keeper = tidegate.lines("runs", 2).await[1].split(' ').next().unwrap().to_owned();
    signal(idle_keeper.parse().unwrap(), Signal::KILL);
    eventually("the keeper to end", async || if is_alive(&idle_keeper) { Err(()) } else { Ok(()) }).await;
    tidegate.run(&["run", "--at-most-once", "--", "true"]).await.expect(0, "");
}

#[tokio::test]
async fn a_keeper_leaves_stops_and_reloads_to_its_executor() {
    let tidegate = Tidegate::up(&[]).await;
    let script = "for signal in HUP INT QUIT TERM; do kill -$signal $PPID; done; echo on";
    assert_eq!(tidegate.stdout(&["run", "--at-most-once", "--", "sh", "-c", script]).await, "on\n");
}

#[tokio::test]
async fn a_stopped_up_leaves_nothing_and_its_tasks_run_again() {
    let mut tidegate = Tidegate::up(&["--stop-grace", "100ms"]).await;
    let job = tidegate.detach(&[], &format!("[ -e pids ] && exit; {TREE}wait")).await;
    let pids = tidegate.lines("pids", 5).await;
    assert!(tidegate.front.stop().await.success());
    assert!(!pids.iter().any(|pid| fs::exists(format!("/proc/{pid}")).unwrap()));
    no_process_is_left(&tidegate.site).await;

    tidegate.front.restart().await;
    tidegate.stdout(&["job", "wait", &job]).await;
    assert!(tidegate.stdout(&["job", "status", &job]).await.contains("was lost: its executor was stopped"));
}
