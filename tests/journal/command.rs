//! `tidegate journal`, through the gateway of `tidegate up`.

use std::process::Stdio;

use tidegate_client::journal::MAX_APPEND_BYTES;
use tidegate_test_harness::within_patience;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::support::*;

fn words(text: &str) -> Vec<&str> {
    text.lines().skip(1).flat_map(str::split_whitespace).collect()
}

#[tokio::test]
async fn what_is_appended_is_printed_again() {
    let site = site();
    let up = site.up(&[]).await;
    let run = async |words: &str, stdin: &[u8]| run(&site, Some(&up), words, stdin).await;
    assert_fails(run("append j", b"a\n").await, "there is no journal \"j\"");
    assert_eq!(printed(run("append j --create", b"\xef\xbb\xbfa\r\n\r\nb").await), "appended 3 records at 1-3\n");
    assert_eq!(printed(run("append j", b"").await), "appended 0 records\n");
    assert_eq!(printed(run("append j c d --json", b"").await), "{\"firstSequence\":\"4\",\"lastSequence\":\"5\"}\n");
    assert_eq!(printed(run("read j", b"").await), "a\n\nb\nc\nd\n");
    assert_eq!(printed(run("read j --from 3 --limit 1 --json", b"").await), "{\"sequence\":\"3\",\"data\":\"Yg==\"}\n");
    for (count, expected) in [(0, ""), (2, "c\nd\n"), (99, "a\n\nb\nc\nd\n")] {
        assert_eq!(printed(run(&format!("tail j -n {count}"), b"").await), expected);
    }

    let bytes = b"\xff\r\n\0\0\xef\xbb\xbf\0";
    assert_eq!(printed(run("append j --null", bytes).await), "appended 3 records at 6-8\n");
    assert_eq!(run("read j --from 6 --null", b"").await.stdout, bytes);
    assert_eq!(printed(run("append j --whole", bytes).await), "appended 1 record at 9-9\n");
    assert_eq!(run("tail j -n 1 --raw", b"").await.stdout, bytes);

    let many: String = (0..100_000).map(|number| format!("{number}\n")).collect();
    printed(run("append j --expected-sequence 10", many.as_bytes()).await);
    assert!(printed(run("read j --from 10", b"").await) == many);
    assert_fails(run("append j --request-id all", many.as_bytes()).await, "the input is one append");
    let too_long = [&b"fine\n"[..], &vec![b'x'; MAX_APPEND_BYTES + 1]].concat();
    assert_fails(run("append j", &too_long).await, "appended 1 record at 100010-100010, and then failed: record 2");
}

#[tokio::test]
async fn every_other_call_has_a_command() {
    let site = site();
    let up = site.up(&[]).await;
    let run = async |words: &str| run(&site, Some(&up), words, b"").await;
    let created = printed(run("create j --segment-size 1MiB --max-age 2h").await);
    assert_eq!(words(&created), ["j", "0", "none", "0", "B", "0", "-", "2h"]);
    assert_fails(run("create j").await, "exists already");
    assert_eq!(printed(run("new-epoch j").await), "1\n");
    assert_fails(run("append j late").await, "epoch 0 of \"j\" is fenced");
    for _ in 0..2 {
        assert_eq!(printed(run("append j --epoch 1 --request-id once a b").await), "appended 2 records at 1-2\n");
    }
    assert_fails(run("append j --epoch 1 --expected-sequence 2 c").await, "the next sequence of \"j\" is 3");
    assert_eq!(words(&printed(run("manifest j").await)), [""; 0]);
    assert_eq!(words(&printed(run("manifest j --in-progress").await))[..5], ["1-2", "10", "B", "in", "progress"]);
    assert_eq!(words(&printed(run("finalize j --epoch 1").await))[..4], ["1-2", "10", "B", "finalized"]);
    assert_eq!(printed(run("purge j --epoch 1 --before 3").await), "kept the records from 3\n");
    printed(run("set-retention j --max-size 1GiB").await);
    let listed = printed(run("list --json").await);
    assert!(listed.lines().count() == 1 && listed.contains(r#""retention":{"maxBytes":"1073741824"}"#), "{listed}");
    assert_eq!(printed(run("get j --json").await), listed);
    assert_eq!(words(&printed(run("nodes").await))[1..], ["in-process:journal", "leader", "yes", "0"]);
    assert_fails(run("remove-node in-process:journal").await, "no majority");
    assert_fails(run("add-node in-process:journal --replaces typo:1").await, "\"typo:1\" is not a member");
    printed(run("delete j").await);
    assert_fails(run("get j").await, "there is no journal");
}

#[tokio::test]
async fn a_line_of_an_open_pipe_reaches_a_tail_that_follows_across_a_restart() {
    let site = site();
    let mut up = site.up(&[]).await;
    printed(run(&site, Some(&up), "append j --create old last", b"").await);
    let mut tail = site.client(&up, &["journal", "tail", "j", "-fn1"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    let mut next = async || within_patience("a line", lines.next_line()).await.unwrap().unwrap();
    assert_eq!(next().await, "last");
    up.kill().await;
    assert_fails(
        run(&site, Some(&up), "append j a b", b"").await,
        "an append of 2 may have gone in; repeat those with",
    );
    up.restart().await;
    let mut append = site.client(&up, &["journal", "append", "j"]).stdin(Stdio::piped()).spawn().unwrap();
    append.stdin.as_mut().unwrap().write_all(b"new\n").await.unwrap();
    assert_eq!(next().await, "new");
}
