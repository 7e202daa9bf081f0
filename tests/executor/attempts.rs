//! Exit code 0 means that stdout holds one attempt's output, once.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use tokio::process::Child;

use crate::support::{Tidegate, ended, read_exactly, until};

/// Prints `try 1` and fails once `seen` exists, and then prints `try 2` and succeeds.
fn flaky() -> String {
    format!("echo try $TIDEGATE_TASK_ATTEMPT; {}; [ $TIDEGATE_TASK_ATTEMPT = 2 ]", until("seen"))
}

const RETRIED: [&str; 4] = ["--attempts", "2", "--backoff", "10ms"];

fn run_flaky(tidegate: &Tidegate, flags: &[&str], stdout: impl Into<Stdio>, stderr: impl Into<Stdio>) -> Child {
    let script = flaky();
    let arguments = [&["run"], &RETRIED[..], flags, &["--", "sh", "-c", &script]].concat();
    tidegate.command(&arguments).stdout(stdout).stderr(stderr).spawn().unwrap()
}

#[tokio::test]
async fn output_stands_once_in_a_file_and_in_a_pipe_across_a_restart() {
    let mut tidegate = Tidegate::up(&[]).await;
    let script = format!("echo a; {}; echo b", until("go"));
    let run = ["run", "--", "sh", "-c", &script];
    let to_file = tidegate.command(&run).stdout(File::create(tidegate.site.path("file")).unwrap()).spawn().unwrap();
    let mut to_pipe = tidegate.spawn(&run);
    tidegate.lines("file", 1).await;
    read_exactly(&mut to_pipe.stdout, "a\n").await;
    assert!(tidegate.front.stop().await.success());
    tidegate.write("go", "");
    tidegate.front.restart().await;

    ended(to_file).await.expect(0, "attempt 1 was lost");
    assert_eq!(tidegate.lines("file", 2).await, ["a", "b"]);
    assert_eq!(ended(to_pipe).await.expect(0, "attempt 1 was lost").text(), "b\n");
}

#[tokio::test]
async fn a_file_loses_the_earlier_attempt_and_nothing_else() {
    let tidegate = Tidegate::up(&["--slots", "4"]).await;
    let [mut plain, both, mut shared] =
        ["plain", "both", "shared"].map(|name| File::create(tidegate.site.path(name)).unwrap());
    writeln!(plain, "before").unwrap();
    let appended = File::options().create(true).append(true).open(tidegate.site.path("appended")).unwrap();
    let runs = [
        (run_flaky(&tidegate, &[], plain, Stdio::piped()), 0),
        (run_flaky(&tidegate, &[], both.try_clone().unwrap(), both), 0),
        (run_flaky(&tidegate, &[], shared.try_clone().unwrap(), Stdio::piped()), 125),
        (run_flaky(&tidegate, &[], appended, Stdio::piped()), 125),
    ];
    for (name, count) in [("plain", 2), ("both", 1), ("shared", 1), ("appended", 1)] {
        tidegate.lines(name, count).await;
    }
    writeln!(shared, "another writer").unwrap();
    tidegate.write("seen", "");
    for (run, code) in runs {
        ended(run).await.expect(code, "");
    }

    let text = |name| fs::read_to_string(tidegate.site.path(name)).unwrap();
    assert_eq!(text("plain"), "before\ntry 2\n");
    assert_eq!(text("both").lines().filter(|line| !line.starts_with("tidegate:")).collect::<Vec<_>>(), ["try 2"]);
    assert_eq!(text("shared"), "try 1\nanother writer\ntry 2\n");
    assert_eq!(text("appended"), "try 1\ntry 2\n");
}

#[tokio::test]
async fn attempts_that_differ_in_a_pipe_are_a_failure_unless_they_are_buffered() {
    let tidegate = Tidegate::up(&["--slots", "4"]).await;
    let mut live = run_flaky(&tidegate, &[], Stdio::piped(), Stdio::piped());
    let buffered = run_flaky(&tidegate, &["--buffer"], Stdio::piped(), Stdio::piped());
    let discarded = run_flaky(&tidegate, &[], Stdio::null(), Stdio::piped());
    read_exactly(&mut live.stdout, "try 1\n").await;
    tidegate.write("seen", "");

    let live = ended(live).await;
    live.expect(125, "attempt 1 exited with 1")
        .expect(125, "more than one attempt; for the last alone: tidegate job logs");
    assert_eq!(live.text(), "try 2\n");
    assert_eq!(ended(buffered).await.expect(0, "").text(), "try 2\n");
    ended(discarded).await.expect(0, "");
}

#[tokio::test]
async fn following_one_task_of_many_goes_on_to_its_last_attempt() {
    let tidegate = Tidegate::up(&[]).await;
    tidegate.write("list", "a\nb\n");
    let script = format!("echo $0; {}; [ $TIDEGATE_TASK_ATTEMPT = 2 ] && echo done", until("seen"));
    let job = tidegate.detach(&[&RETRIED[..], &["--each", "list"]].concat(), &script).await;
    let mut logs = tidegate.spawn(&["job", "logs", &job, "--task", "1", "--follow"]);
    read_exactly(&mut logs.stdout, "b\n").await;
    tidegate.write("seen", "");
    assert_eq!(ended(logs).await.expect(0, "attempt 1 exited with 1").text(), "done\n");
}
