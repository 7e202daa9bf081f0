//! Output: its caps, and its loss.

use std::fs;

use futures_util::TryStreamExt;
use tidegate_proto::resource_manager::v1::ExecutorState;
use tidegate_proto::tasks::v1::{JobState, ReadOutputRequest};
use tidegate_test_harness::{Site, eventually};

use crate::support::{Tidegate, ended, read_exactly, until};

fn peak_mebibytes(pid: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[tokio::test]
async fn five_gigabytes_and_a_follower_that_never_reads_take_no_memory() {
    let tidegate = Tidegate::up(&["--max-task-output", "200MiB"]).await;
    let print = "dd if=/dev/zero bs=1000000 count=5000 2> /dev/null";
    let script = format!("echo $TIDEGATE_JOB_ID $PPID > ids; printf x; {}; {print}", until("go"));
    let mut follower = tidegate.spawn(&["run", "--", "sh", "-c", &script]);
    read_exactly(&mut follower.stdout, "x").await;
    let ids = tidegate.lines("ids", 1).await.remove(0);
    let (job, keeper) = ids.split_once(' ').unwrap();
    let pids = [tidegate.front.id().to_string(), follower.id().unwrap().to_string(), keeper.to_owned()];
    let before = pids.each_ref().map(|pid| peak_mebibytes(pid));
    tidegate.write("go", "");

    let tasks = tidegate.tasks();
    assert_eq!(tasks.wait(job).await.unwrap().state(), JobState::Succeeded);
    let after = pids.each_ref().map(|pid| peak_mebibytes(pid));
    assert!(before.iter().zip(after).all(|(before, after)| after < before + 64), "{before:?} grew to {after:?}");
    let outcome = tasks.task(job, 0).await.unwrap().attempts.remove(0).outcome.unwrap();
    assert_eq!((outcome.stdout_bytes, outcome.output_truncated), (200 << 20, true));
    let tail = ReadOutputRequest { job_id: job.to_owned(), offset: (200 << 20) - 1, ..Default::default() };
    let pieces: Vec<_> = tasks.read_output(tail).try_collect().await.unwrap();
    assert!(pieces.last().unwrap().truncated);
}

#[tokio::test]
async fn a_cut_is_marked_and_is_a_failure_wherever_output_is_shown() {
    let tidegate = Tidegate::up(&["--max-task-output", "5", "--max-total-output", "8KiB"]).await;
    let mark = "truncated after 5 bytes; its output was cut: it reached the executor's --max-task-output of 5 B";
    assert_eq!(tidegate.run(&["run", "--", "echo", "0123456789"]).await.expect(125, mark).text(), "01234");
    let job = tidegate.stdout(&["job", "list", "--ids"]).await;
    assert_eq!(tidegate.run(&["job", "logs", job.trim()]).await.expect(1, mark).text(), "01234");
    tidegate
        .run_with(b"abcd\nabcde\n", &["run", "--each", "-", "--", "echo"])
        .await
        .expect(1, "task 1 (abcde): truncated");

    // Two newer outputs have taken the total.
    let gone = tidegate.run(&["job", "logs", job.trim()]).await;
    gone.expect(1, "5 of 5 bytes of its output are lost").expect(1, "--max-total-output");
}

#[tokio::test]
async fn output_lost_with_its_executor_is_an_error_until_that_returns() {
    let tidegate = Tidegate::without_executors().await;
    let mut executor = tidegate.executor(&[]).await;
    let job = tidegate.detach(&[], "seq 5000").await;
    tidegate.stdout(&["job", "wait", &job]).await;
    let whole = tidegate.stdout(&["job", "logs", &job]).await;
    assert_eq!(whole.lines().count(), 5000);

    executor.stop().await;
    let id = tidegate.executor_in(&executor, ExecutorState::Lost).await;
    assert_eq!(
        tidegate.run(&["job", "logs", &job]).await.expect(1, "of its output are lost").expect(1, &id).text(),
        ""
    );
    executor.restart().await;
    executor.ready().await;
    assert_eq!(tidegate.stdout(&["job", "logs", &job]).await, whole);
}

#[tokio::test]
async fn an_executor_that_was_away_deletes_the_output_of_a_deleted_job_and_no_other() {
    let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
    let mut cluster = site.cluster([1, 1, 1, 1], &[]).await;
    let gateway = &cluster.gateways[0];
    gateway.ready().await;
    for word in ["to-be-kept", "to-be-deleted"] {
        site.stdout(gateway, &["run", "--", "echo", word]).await;
    }
    let executor = &mut cluster.executors[0];
    executor.stop().await;
    let directory = site.path(&executor.address);
    let has = |word: &str| {
        let mut files = walkdir::WalkDir::new(&directory).into_iter().flatten();
        files.any(|file| String::from_utf8_lossy(&fs::read(file.path()).unwrap_or_default()).contains(word))
    };
    let ids = site.stdout(gateway, &["job", "list", "--ids"]).await;
    site.stdout(gateway, &["job", "delete", ids.lines().next().unwrap()]).await;
    assert!(has("to-be-deleted"));

    // The next manager must learn of it from a snapshot.
    cluster.managers[0].logged("wrote a snapshot").await;
    cluster.managers[0].restart().await;
    executor.restart().await;
    eventually("its output to go", async || (!has("to-be-deleted")).then_some(()).ok_or(())).await;
    assert!(has("to-be-kept"));
}

#[tokio::test]
async fn each_attempt_keeps_its_output_and_a_lost_one_is_never_joined_silently() {
    let tidegate = Tidegate::without_executors().await;
    let mut executor = tidegate.executor(&[]).await;
    let script =
        "echo $TIDEGATE_JOB_ID > job; echo try $TIDEGATE_TASK_ATTEMPT; [ $TIDEGATE_TASK_ATTEMPT = 2 ] || sleep 600";
    let mut run = tidegate.spawn(&["run", "--", "sh", "-c", script]);
    read_exactly(&mut run.stdout, "try 1\n").await;
    let job = tidegate.lines("job", 1).await.remove(0);
    assert_eq!(tidegate.stdout(&["job", "logs", &job]).await, "try 1\n");
    executor.restart().await;
    let rest = ended(run).await;
    assert_eq!(rest.expect(125, "attempt 1 was lost").expect(125, "more than one attempt").text(), "try 2\n");

    assert_eq!(tidegate.stdout(&["job", "logs", &job]).await, "try 2\n");
    let first = eventually("the first attempt's output", async || {
        Some(tidegate.run(&["job", "logs", &job, "--attempt", "1"]).await)
            .filter(|logs| !logs.stdout.is_empty())
            .ok_or(())
    });
    assert_eq!(first.await.expect(1, "it ends early, after 6 bytes").text(), "try 1\n");
    tidegate.run(&["job", "logs", &job, "--attempt", "3"]).await.expect(1, "has no attempt 3");
}

#[tokio::test]
async fn the_output_of_a_lost_task_is_missed_by_every_reader() {
    let tidegate = Tidegate::without_executors().await;
    let mut executor = tidegate.executor(&[]).await;
    tidegate.write("list", "a\nb\n");
    let job = tidegate.detach(&["--at-most-once", "--each", "list"], "echo $0; echo >> ready; sleep 600").await;
    tidegate.lines("ready", 2).await;
    executor.kill().await;
    tidegate.run(&["job", "wait", &job]).await.expect(1, "2 lost");
    let readers = [&[][..], &["--follow"], &["--task", "1"]].map(async |flags| {
        let logs = tidegate.run(&[&["job", "logs", &job], flags].concat()).await;
        logs.expect(1, "task 1 (b): the output of attempt 1 was lost with executor");
    });
    futures_util::future::join_all(readers).await;
}

#[tokio::test]
async fn output_that_cannot_be_stored_or_printed_is_a_failure() {
    let tidegate = Tidegate::up(&[]).await;
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    ended(tidegate.command(&["run", "--", "echo"]).stdout(full).spawn().unwrap()).await.expect(1, "No space left");
    fs::remove_dir_all(tidegate.site.path("up/executor/output")).unwrap();
    tidegate.run(&["run", "--", "echo"]).await.expect(125, "cannot write to its disk");
}
