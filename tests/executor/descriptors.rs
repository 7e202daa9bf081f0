//! A lack of file descriptors costs no task its output.

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use tidegate_test_harness::{TOKEN, eventually};

use crate::support::{Tidegate, ended, site, until};

#[tokio::test]
async fn more_slots_than_the_file_limit_can_serve_are_refused() {
    let site = site();
    let mut shell = tokio::process::Command::new("sh");
    let script = r#"ulimit -n 512; exec "$0" up --listen "$1" --data-dir up --slots 400"#;
    shell.args(["-c", script, env!("CARGO_BIN_EXE_tidegate"), &site.address()]).kill_on_drop(true);
    shell.current_dir(site.directory()).env("TIDEGATE_TOKEN", TOKEN).stderr(std::process::Stdio::piped());
    ended(shell.spawn().unwrap()).await.expect(1, "400 slots need 1264 open files, and the limit is 512");
}

#[tokio::test]
async fn tasks_wait_for_descriptors_to_start_and_to_print() {
    let tidegate = Tidegate::without_executors().await;
    let executor = tidegate.executor(&["--slots", "2"]).await;
    let printing = tidegate.detach(&[], &format!("echo > ready; {}; seq 5000", until("go"))).await;
    tidegate.lines("ready", 1).await;

    let pid = Pid::from_raw(executor.id().cast_signed());
    let usual = prlimit(pid, Resource::Nofile, Rlimit { current: Some(3), ..getrlimit(Resource::Nofile) }).unwrap();
    tidegate.write("go", "");
    let starting = tidegate.detach(&["--at-most-once"], "seq 5000").await;
    eventually("both tasks to wait", async || {
        let waits = executor.log().matches("waits for a file descriptor").count();
        if waits == 2 { Ok(()) } else { Err(waits) }
    })
    .await;
    prlimit(pid, Resource::Nofile, usual).unwrap();
    for job in [printing, starting] {
        tidegate.stdout(&["job", "wait", &job]).await;
        assert_eq!(tidegate.stdout(&["job", "logs", &job]).await.lines().count(), 5000);
    }
}
