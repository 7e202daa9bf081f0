//! What the runbook says: replacing nodes, backups, and the data of earlier versions.

use std::fs;
use std::path::Path;

use tidegate_client::journal::is_fenced;
use tidegate_proto::journal::v1::*;
use tidegate_test_harness::eventually;
use tonic::Code;

use crate::support::*;

#[tokio::test]
async fn a_paused_writer_stays_fenced_after_every_node_is_wiped_in_turn() {
    let mut nodes = Nodes::start(3).await;
    let writer = nodes.journals(0);
    create(&writer, "j", 1024).await;
    let before = AppendRequest { request_id: "before".into(), ..request("j", 0, &numbered(0..50)) };
    eventually("an append", async || writer.append(before.clone()).await).await;
    let epoch = eventually("a new epoch", async || writer.new_epoch("j").await).await.epoch;
    let ids = async |nodes: &Nodes| nodes.listed_by(0).await.unwrap().nodes.into_iter().map(|node| node.node_id);
    let old_ids: Vec<_> = ids(&nodes).await.collect();

    for place in 0..3 {
        nodes.wipe(place).await;
        nodes.run(place).await;
        nodes.settled().await;
        append(&writer, "j", epoch, &numbered(50 + place..51 + place)).await;
    }
    assert!(ids(&nodes).await.all(|id| !old_ids.contains(&id)));
    assert!(is_fenced(&writer.append_one("j", "resumed").await.unwrap_err()));
    assert_eq!(writer.append(before).await.unwrap().last_sequence, 50);
    assert_eq!(texts(&writer, "j").await, numbered(0..53));
}

#[tokio::test]
async fn a_wiped_node_cannot_make_a_majority_with_one_that_missed_a_record() {
    let mut nodes = Nodes::start(3).await;
    create(&nodes.journals(0), "j", 0).await;
    nodes.kill(2).await;
    append(&nodes.journals(0), "j", 0, &["only on 0 and 1"]).await;
    nodes.kill(0).await;
    nodes.wipe(1).await;
    nodes.run(1).await;
    nodes.run(2).await;
    assert_refused(nodes.journals(2).append_one("j", "x").await, Code::Unavailable, "");
    nodes.run(0).await;
    nodes.settled().await;
    assert_eq!(texts(&nodes.journals(1), "j").await, ["only on 0 and 1"]);
}

#[tokio::test]
async fn the_leader_is_replaced_by_a_node_that_catches_up_from_a_checkpoint() {
    let mut nodes = Nodes::start(3).await;
    let journals = nodes.journals(0);
    create(&journals, "j", 1 << 20).await;
    for part in numbered(0..15_000).chunks(3000) {
        append(&journals, "j", 0, part).await;
    }
    eventually("a purge", async || journals.purge("j", 0, 6001).await).await;
    let has_first_log = |place| nodes.data_dir(place).join("journal/log/00000000000000000001.log").exists();
    eventually("the logs to be purged", async || (!(0..3).any(has_first_log)).then_some(()).ok_or(())).await;

    let order = nodes.settled().await;
    nodes.run(3).await;
    let command = format!("add-node {} --replaces {}", nodes.advertised(3), nodes.advertised(order[0]));
    let succeeds = async |nodes: &Nodes, command: &str| {
        let output = run(&nodes.site, nodes.process(order[1]), command, b"").await;
        // A try that failed may have taken effect.
        let is_done = String::from_utf8_lossy(&output.stderr).contains("is not a member");
        if output.status.success() || is_done { Ok(()) } else { Err(output) }
    };
    eventually("the replacement", async || succeeds(&nodes, &command).await).await;
    nodes.members = vec![order[1], order[2], 3];
    nodes.settled().await;
    nodes.process(order[0]).unwrap().logged("was removed from the cluster").await;
    assert!(nodes.log(3).contains("catching up from the leader's checkpoint"));

    nodes.kill(order[2]).await;
    append(&nodes.journals(3), "j", 0, &numbered(15_000..15_001)).await;
    assert!(texts(&nodes.journals(3), "j").await == numbered(6000..15_001));
    let command = format!("remove-node {}", nodes.advertised(order[2]));
    eventually("the removal", async || succeeds(&nodes, &command).await).await;
    nodes.members = vec![order[1], 3];
    nodes.settled().await;
}

#[tokio::test]
async fn a_node_that_has_only_just_died_does_not_count_towards_a_removal() {
    let mut nodes = Nodes::start(3).await;
    let [leader, dead, live] = nodes.settled().await[..] else { panic!("there are three") };
    create(&nodes.journals(leader), "j", 1024).await;
    nodes.kill(dead).await;
    let command = format!("remove-node {}", nodes.advertised(live));
    eventually("the refusal", async || {
        let output = run(&nodes.site, nodes.process(leader), &command, b"").await;
        String::from_utf8_lossy(&output.stderr).contains("which is no majority").then_some(()).ok_or(output)
    })
    .await;
    assert_eq!(append(&nodes.journals(leader), "j", 0, &["still writable"]).await, 1);
}

#[tokio::test]
async fn a_backup_of_up_restores_its_journals_and_jobs() {
    let site = site();
    let mut up = site.up(&[]).await;
    let job = site.stdout(&up, &["run", "--detach", "--", "true"]).await;
    site.stdout(&up, &["job", "wait", job.trim()]).await;
    create(&journals(&up), "j", 1024).await;
    append(&journals(&up), "j", 0, &numbered(0..20)).await;
    assert!(printed(run(&site, Some(&up), "backup copy", b"").await).starts_with("wrote "));
    append(&journals(&up), "j", 0, &["after the backup"]).await;
    assert_fails(run(&site, None, "verify --data-dir up", b"").await, "is locked");
    up.stop().await;
    let backup = fs::read(site.path("copy")).unwrap();
    assert_fails(run(&site, Some(&up), "backup copy", b"").await, "no backup was made");
    assert_eq!(fs::read(site.path("copy")).unwrap(), backup);

    assert_fails(run(&site, None, "restore copy --data-dir up", b"").await, "restore into an empty directory");
    let cut = run(&site, None, "restore - --data-dir cut", &backup[..backup.len() - 1]).await;
    assert_fails(cut.clone(), "ends too soon");
    assert_fails(cut, "delete it before you restore again");
    fs::remove_dir_all(site.path("up")).unwrap();
    assert_eq!(
        printed(run(&site, None, "restore copy --data-dir up", b"").await),
        "restored 1 journal, 0 pending calls, 0 ended calls, 0 unfinished jobs and 1 ended job into up\n"
    );
    up.restart().await;
    assert_eq!(texts(&journals(&up), "j").await, numbered(0..20));
    site.stdout(&up, &["job", "wait", job.trim()]).await;
    assert_eq!(site.stdout(&up, &["run", "--", "echo", "again"]).await, "again\n");
}

#[tokio::test]
async fn the_last_node_of_a_lost_cluster_seeds_a_new_one() {
    let mut nodes = Nodes::start(3).await;
    create(&nodes.journals(0), "j", 1024).await;
    append(&nodes.journals(0), "j", 0, &numbered(0..20)).await;
    texts(&nodes.journals(0), "j").await;
    nodes.kill(0).await;
    printed(run(&nodes.site, None, "backup copy --offline --data-dir 0", b"").await);
    for place in 0..3 {
        nodes.wipe(place).await;
    }
    printed(run(&nodes.site, None, "restore copy --data-dir 0", b"").await);
    for place in 0..3 {
        nodes.run(place).await;
    }
    for place in 1..3 {
        let request = AddNodeRequest { node: nodes.advertised(place), replaces: String::new() };
        let mut admin = client(&nodes.addresses[0]).journal_admin();
        eventually("a new voter", async || admin.add_node(request.clone()).await).await;
    }
    nodes.settled().await;
    nodes.kill(0).await;
    assert_eq!(texts(&nodes.journals(2), "j").await, numbered(0..20));
}

/// The fixture has a checkpoint, two segments, and later writes that are only in its log. It must never be made anew.
#[tokio::test]
async fn the_data_and_the_backup_of_format_1_still_open() {
    let (site, fixture) = (site(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/journal/format-1"));
    copy_directory(&fixture, &site.directory().join("old"));
    assert!(printed(run(&site, None, "verify --data-dir old", b"").await).starts_with("no damage"));
    printed(run(&site, None, "restore old/backup --data-dir restored", b"").await);
    for data in ["old", "restored"] {
        let node = single(&site, data).await;
        let journals = journals(&node);
        let listed = journals.list().await.unwrap();
        let [JournalInfo { epoch: 2, first_sequence: 3, retention: Some(retention), .. }] = listed[..] else {
            panic!("{listed:?}")
        };
        assert_eq!((retention.max_bytes, retention.max_age.unwrap().seconds), (1 << 30, 36_500 * 86_400));
        for (id, epoch, records, first) in [("saved", 1, ["three", ""], 3), ("logged", 2, ["six", "seven"], 6)] {
            let repeated = AppendRequest { request_id: id.into(), ..request("events", epoch, &records) };
            assert_eq!(journals.append(repeated).await.unwrap().first_sequence, first);
        }
        append(&journals, "events", 2, &["eight"]).await;
        assert_eq!(texts(&journals, "events").await, ["three", "", "five", "six", "seven", "eight"]);
    }
}
