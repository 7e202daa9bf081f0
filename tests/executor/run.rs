//! `tidegate run` with one command.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use tidegate_test_harness::{Signal, TOKEN};

use crate::support::{Tidegate, ended, is_alive, read_exactly, signal, site, until};

async fn passes_on_exact_bytes_and_the_exit_code(tidegate: &Tidegate) {
    let short = tidegate.run(&["run", "--", "sh", "-c", r"printf 'a\377\0'; printf '\376b' >&2; exit 7"]).await;
    assert_eq!((short.code, &short.stdout[..], &short.stderr[..]), (7, &b"a\xff\0"[..], &b"\xfeb"[..]));

    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<u8> = (0..3_000_000).map(|_| random.u8(..)).collect();
    let long = tidegate.run_with(&noise, &["run", "--stdin", "--", "tee", "/dev/stderr"]).await;
    assert!(long.code == 0 && long.stdout == noise && long.stderr == noise, "{}", long.code);

    let mut odd = tidegate.command(&["run", "--", "printf", "%s|", "{}", "", "$HOME 'x'"]);
    assert_eq!(ended(odd.arg(OsStr::from_bytes(b"\xff")).spawn().unwrap()).await.stdout, b"{}||$HOME 'x'|\xff|");
}

#[tokio::test]
async fn output_and_exit_code_become_ours_under_up() {
    passes_on_exact_bytes_and_the_exit_code(&Tidegate::up(&[]).await).await;
}

#[tokio::test]
async fn output_and_exit_code_become_ours_with_separate_roles() {
    let tidegate = Tidegate::without_executors().await;
    let _executor = tidegate.executor(&[]).await;
    passes_on_exact_bytes_and_the_exit_code(&tidegate).await;
}

#[tokio::test]
async fn a_command_that_gives_no_exit_code_gets_the_one_a_shell_would() {
    let tidegate = Tidegate::up(&[]).await;
    for (name, text, mode) in [("plain", "x", 0o644), ("bare", "echo", 0o755), ("orphan", "#!/no/such\n", 0o755)] {
        tidegate.write(name, text);
        fs::set_permissions(tidegate.site.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    for (arguments, code, message) in [
        (&["--", "no-such-program"][..], 127, "\"no-such-program\": it is not in PATH"),
        (&["--", "./orphan"], 127, "its interpreter is missing"),
        (&["--", "./plain"], 126, "Permission denied"),
        (&["--", "./bare"], 126, "needs a #! line"),
        (&["--cwd", "nowhere", "--", "true"], 126, "nowhere\" cannot be entered"),
        (&["--", "sh", "-c", "kill -USR1 $$"], 138, "signal 10"),
        (&["--timeout", "50ms", "--", "sleep", "600"], 124, "timed out"),
        (&["--env", "UNSET", "--", "true"], 1, "no such variable"),
        (&["--stdin", "--each", "-", "--", "true"], 1, "cannot both read stdin"),
    ] {
        tidegate.run(&[&["run"], arguments].concat()).await.expect(code, message);
    }
    tidegate.run_with(&vec![0; 5 << 20], &["run", "--stdin", "--", "cat"]).await.expect(1, "limit of 4.0 MiB");
}

#[tokio::test]
async fn a_task_starts_clean_in_our_directory() {
    let tidegate = Tidegate::up(&["--resource", "gpu=2"]).await;
    let flags = ["run", "--env", "A=b=c", "--env", "HOME", "--resource", "gpu=2", "--", "env"];
    let environment = tidegate.stdout(&flags).await;
    let names: Vec<_> = environment.lines().map(|line| line.split_once('=').unwrap().0).collect();
    let own = ["TIDEGATE_JOB_ID", "TIDEGATE_TASK_ATTEMPT", "TIDEGATE_TASK_INDEX", "TIDEGATE_TASK_RESOURCE_GPU"];
    assert_eq!(names, [&["A", "HOME", "LANG", "LOGNAME", "PATH"][..], &own, &["USER"]].concat());
    assert!(environment.starts_with("A=b=c\n") && environment.contains("GPU=0,1\n"), "{environment}");
    let script = r#"[ "$USER" = "$(id -un)" ] && [ -d "$HOME" ] && printf é | wc -m"#;
    assert_eq!(tidegate.stdout(&["run", "--", "sh", "-c", script]).await.trim(), "1");

    // It has no stdin, and its parent holds no token.
    let script = "cat; cat /proc/$PPID/environ";
    assert_eq!(tidegate.run_with(b"unread", &["run", "--", "sh", "-c", script]).await.expect(0, "").text(), "");

    fs::create_dir(tidegate.site.path("sub")).unwrap();
    let mut from_sub = tidegate.command(&["run", "--", "pwd"]);
    let expected = format!("{}\n", tidegate.site.path("sub"));
    assert_eq!(ended(from_sub.current_dir(tidegate.site.path("sub")).spawn().unwrap()).await.text(), expected);
    assert_eq!(tidegate.stdout(&["run", "--cwd", "sub", "--", "pwd"]).await, expected);
    tidegate.run_with(&vec![0; 1 << 20], &["run", "--stdin", "--", "true"]).await.expect(0, "");
}

#[tokio::test]
async fn a_task_gets_the_file_limit_of_its_executors_parent_but_no_file_or_ignored_signal() {
    let (site, program) = (site(), env!("CARGO_BIN_EXE_tidegate"));
    let address = site.address();
    let mut parent = tokio::process::Command::new("sh");
    let script = r#"ulimit -Sn 777; trap '' QUIT; exec "$0" up --listen "$1" --data-dir up 7< /dev/null"#;
    parent.args(["-c", script, program, &address]).current_dir(site.directory()).env("TIDEGATE_TOKEN", TOKEN);
    let up = site.start(parent, &address).await;
    let seen = site.stdout(&up, &["run", "--", "sh", "-c", "ulimit -Sn; ls /proc/$$/fd; true"]).await;
    assert_eq!(seen, "777\n0\n1\n2\n");
    let quit = site.run(&up, &["run", "--", "sh", "-c", "ulimit -c 0; kill -QUIT $$"]).await;
    assert_eq!(quit.status.code(), Some(128 + 3));
}

#[tokio::test]
async fn a_signal_or_a_closed_pipe_cancels_the_job() {
    let tidegate = Tidegate::up(&[]).await;
    for (number, (stop, code)) in [(Signal::INT, 130), (Signal::TERM, 143)].into_iter().enumerate() {
        // Nobody reads, so the signal comes while `run` cannot write.
        let mut run = tidegate.spawn(&["run", "--", "sh", "-c", "seq 300000; echo $$ >> pids; exec sleep 600"]);
        let pids = tidegate.lines("pids", number + 1).await;
        read_exactly(&mut run.stdout, "1\n").await;
        signal(run.id().unwrap(), stop);
        let _full_pipe = run.stdout.take();
        ended(run).await.expect(code, "");
        assert!(!is_alive(&pids[number]));
    }
    let mut run = tidegate.spawn(&["run", "--", "sh", "-c", "while sleep 0.02; do echo y; done"]);
    read_exactly(&mut run.stdout, "y\n").await;
    drop(run.stdout.take());
    ended(run).await.expect(141, "");
    assert_eq!(tidegate.stdout(&["job", "list", "--state", "cancelled", "--ids"]).await.lines().count(), 3);
}

#[tokio::test]
async fn a_lost_connection_resumes_with_no_byte_missed_or_repeated() {
    let mut tidegate = Tidegate::without_executors().await;
    let _executor = tidegate.executor(&[]).await;
    let script = format!("echo run >> runs; echo one; {}; echo two; {}; echo three; exit 3", until("a"), until("b"));
    let mut run = tidegate.spawn(&["run", "--", "sh", "-c", &script]);
    read_exactly(&mut run.stdout, "one\n").await;
    tidegate.front.kill().await;
    tidegate.write("a", "");
    tidegate.front.restart().await;
    read_exactly(&mut run.stdout, "two\n").await;

    // The task ends while there is no manager, so the executor has to keep its result.
    tidegate.manager().kill().await;
    tidegate.write("b", "");
    tidegate.manager().restart().await;
    assert_eq!(ended(run).await.expect(3, "trying again").text(), "three\n");
    assert_eq!(tidegate.lines("runs", 1).await, ["run"]);
}

#[tokio::test]
async fn a_wrong_endpoint_fails_at_once_and_is_named() {
    let site = site();
    let address = site.address();
    let output = site.command(&["run", "--endpoint", &address, "--", "true"]).output().await.unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && errors.contains(&address) && !errors.contains("trying again"),
        "{errors}"
    );
}

#[tokio::test]
async fn a_redirected_file_reaches_the_command_and_a_loops_input_does_not() {
    let tidegate = Tidegate::up(&[]).await;
    tidegate.write("data", "b\na\n");
    let run = format!("{} --endpoint {} run", env!("CARGO_BIN_EXE_tidegate"), tidegate.front.address);
    let script = format!(
        "{run} -- sort <data; while read line; do {run} -- sh -c \"echo $line; cat\"; done <data
        cat data | {{ read first; {run} -- cat 2>&1; }}"
    );
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", &script]).current_dir(tidegate.site.directory()).env("TIDEGATE_TOKEN", TOKEN);
    let printed = String::from_utf8(shell.output().await.unwrap().stdout).unwrap();
    assert!(printed.starts_with("a\nb\nb\na\ntidegate: the command gets none of the input"), "{printed}");
}
