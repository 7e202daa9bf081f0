//! `tidegate run --each`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use tokio::process::Command;

use crate::support::{Tidegate, ended, read_exactly, until};

async fn checksums_match_a_direct_run(tidegate: &Tidegate) {
    let files = tidegate.site.directory().join("files");
    fs::create_dir(&files).unwrap();
    let odd: [&[u8]; 7] = [b"a b", b"it's \"so\"", b"$(touch x);*", b"{}", b"caf\xe9", b"back\\slash", b" padded "];
    let names = (0..300).map(|number: u32| number.to_string().into_bytes()).chain(odd.map(<[u8]>::to_vec));
    names.for_each(|name| fs::write(files.join(OsStr::from_bytes(&name)), &name).unwrap());
    for root in [files.to_str().unwrap(), "files"] {
        let find = async |action: &[&str]| {
            let mut find = Command::new("find");
            find.args([root, "-type", "f"]).args(action).current_dir(tidegate.site.directory());
            find.output().await.unwrap().stdout
        };
        let direct = find(&["-exec", "sha256sum", "{}", "+"]).await;
        let ours = tidegate.run_with(&find(&[]).await, &["run", "--each", "-", "--", "sha256sum", "{}"]).await;
        assert_eq!(direct.split_inclusive(|byte| *byte == b'\n').count(), 307);
        assert!(ours.expect(0, "").stdout == direct && ours.stderr.is_empty(), "{}", ours.text());
    }
}

#[tokio::test]
async fn checksums_match_a_direct_run_under_up() {
    checksums_match_a_direct_run(&Tidegate::up(&[]).await).await;
}

#[tokio::test]
async fn checksums_match_a_direct_run_with_separate_roles() {
    let tidegate = Tidegate::without_executors().await;
    let _executors = tokio::join!(tidegate.executor(&[]), tidegate.executor(&[]));
    checksums_match_a_direct_run(&tidegate).await;
}

#[tokio::test]
async fn a_list_is_taken_as_people_make_it() {
    let tidegate = Tidegate::up(&[]).await;
    tidegate.write("list", "\u{feff}a b\r\n\r\n-n\n{}");
    assert_eq!(tidegate.stdout(&["run", "--each", "list", "--", "printf", "[%s]"]).await, "[a b][-n][{}]");
    assert_eq!(
        tidegate.stdout(&["run", "--each", "list", "--", "printf", "%s", "<{}.{}>"]).await,
        "<a b.a b><-n.-n><{}.{}>"
    );
    let null = tidegate.run_with(b"a\nb\0c\r\0", &["run", "--each", "-", "--null", "--", "printf", "[%s]"]).await;
    assert_eq!(null.text(), "[a\nb][c\r]");
    tidegate.run_with(b"a\0b\0", &["run", "--each", "-", "--", "true"]).await.expect(1, "add --null");
    tidegate.run_with(b"\n", &["run", "--each", "-", "--", "false"]).await.expect(0, "the list is empty");
    tidegate.run(&["run", "--each", "missing", "--", "true"]).await.expect(1, "\"missing\": No such file");
}

#[tokio::test]
async fn every_line_runs_and_a_failure_names_its_task_by_the_number_that_other_commands_take() {
    let tidegate = Tidegate::up(&[]).await;
    let script = r#"echo "out $0"; case $0 in bad*) printf why >&2; exit 3; esac"#;
    let run = tidegate.run_with(b"a\n\nbad\x1b[2J\nc\n", &["run", "--each", "-", "--", "sh", "-c", script]).await;
    run.expect(1, "why\ntidegate: task 1 (bad\\u{1b}[2J) exited with 3\ntidegate: 1 of 3 tasks failed");
    assert_eq!(run.text(), "out a\nout bad\x1b[2J\nout c\n");
    let job = run.errors().split_whitespace().last().unwrap().to_owned();
    assert_eq!(tidegate.stdout(&["job", "logs", &job, "--task", "1"]).await, "out bad\x1b[2J\n");
}

#[tokio::test]
async fn outputs_of_any_size_come_in_input_order() {
    let tidegate = Tidegate::up(&["--slots", "5"]).await;
    // The first waits for the last.
    let script = format!("[ $0 = 3 ] && {}; seq $0; [ $0 != 2 ] || touch last", until("last"));
    let counts = [3, 0, 2000, 200_000, 2];
    tidegate.write("list", counts.map(|count| count.to_string()).join("\n"));
    let expected: String = counts.into_iter().flat_map(|count| 1..=count).map(|number| format!("{number}\n")).collect();
    assert!(tidegate.stdout(&["run", "--each", "list", "--", "sh", "-c", &script]).await == expected);
}

#[tokio::test]
async fn a_list_too_long_for_one_message_is_one_job() {
    let tidegate = Tidegate::without_executors().await;
    let list: String = (0..2000).map(|number| format!("{number:>10000}\n")).collect();
    let job = tidegate.run_with(list.as_bytes(), &["run", "--detach", "--each", "-", "--", "true"]).await;
    let last = tidegate.tasks().task(job.expect(0, "").text().trim(), 1999).await.unwrap();
    assert_eq!(last.input, list.lines().last().unwrap());
}

#[tokio::test]
async fn a_run_outlasts_a_kill_of_up_and_prints_each_line_once() {
    let mut tidegate = Tidegate::up(&[]).await;
    let numbers = |range: std::ops::Range<u32>| range.map(|number| format!("{number}\n")).collect::<String>();
    tidegate.write("list", numbers(0..40));
    let script = format!("echo $0; [ $0 -lt 10 ] || {}", until("go"));
    let mut run = tidegate.spawn(&["run", "--each", "list", "--", "sh", "-c", &script]);
    read_exactly(&mut run.stdout, &numbers(0..10)).await;
    tidegate.front.restart().await;
    tidegate.write("go", "");
    assert_eq!(ended(run).await.expect(0, "").text(), numbers(10..40));
}
