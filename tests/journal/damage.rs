//! Files that are not what was written.

use std::fs;
use std::path::Path;

use tidegate_test_harness::eventually;
use tonic::Code;

use crate::support::*;

/// Returns the bytes as they were.
fn flip_a_bit_in_the_middle(file: &Path) -> Vec<u8> {
    let sound = fs::read(file).unwrap();
    let mut bytes = sound.clone();
    bytes[sound.len() / 2] ^= 4;
    fs::write(file, bytes).unwrap();
    sound
}

/// Three stopped nodes, each with 2,000 records in one segment.
async fn stopped_cluster() -> Nodes {
    let mut nodes = Nodes::start(3).await;
    create(&nodes.journals(0), "j", 0).await;
    append(&nodes.journals(0), "j", 0, &numbered(0..2000)).await;
    let journals = nodes.journals(0);
    eventually("a checkpoint, which follows a deletion", async || {
        drop(journals.ensure("brief").await.and(journals.delete("brief").await));
        (0..3).all(|place| nodes.data_dir(place).join("journal/checkpoint").exists()).then_some(()).ok_or(())
    })
    .await;
    for place in 0..3 {
        nodes.stop(place).await;
    }
    nodes
}

#[tokio::test]
async fn a_flipped_bit_is_never_served_and_is_repaired_once_a_sound_copy_is_up() {
    let mut nodes = stopped_cluster().await;
    let files = [0, 1].map(|place| files_in(nodes.data_dir(place).join("journal/segments")).remove(0));
    let sound = files.each_ref().map(|file| flip_a_bit_in_the_middle(file));
    let named = format!("{} is damaged at offset 197124", files[0].display());
    assert_fails(run(&nodes.site, None, "verify --data-dir 0", b"").await, &named);

    nodes.run(0).await;
    nodes.run(1).await;
    append(&nodes.journals(0), "j", 0, &numbered(2000..2001)).await;
    let own_copy = tidegate_proto::journal::v1::ReadRequest { allow_stale: true, ..whole("j") };
    assert_refused(read(&nodes.journals(0), own_copy).await, Code::DataLoss, &named);

    nodes.run(2).await;
    for place in [0, 1] {
        assert!(texts(&nodes.journals(place), "j").await == numbered(0..2001));
        assert!(fs::read(&files[place]).unwrap().starts_with(&sound[place]));
        assert!(nodes.log(place).contains("it was repaired from"));
    }
}

#[tokio::test]
async fn a_lost_segment_is_fetched_with_no_reader_and_a_damaged_log_makes_a_new_node() {
    let mut nodes = stopped_cluster().await;
    let segment = files_in(nodes.data_dir(1).join("journal/segments")).remove(0);
    let sound = fs::read(&segment).unwrap();
    fs::remove_file(&segment).unwrap();
    let log = files_in(nodes.data_dir(0).join("journal/log")).remove(0);
    flip_a_bit_in_the_middle(&log);

    for place in 0..3 {
        nodes.run(place).await;
    }
    nodes.settled().await;
    let said = nodes.log(0);
    assert!(said.contains(&format!("{} is damaged at offset", log.display())) && said.contains("under a new id"));
    eventually("the scrub", async || fs::read(&segment).ok().filter(|bytes| *bytes == sound).map(drop).ok_or(())).await;
    nodes.kill(2).await;
    assert!(texts(&nodes.journals(0), "j").await == numbered(0..2000));
}

#[tokio::test]
async fn a_single_node_drops_a_torn_tail_but_does_not_start_past_damage() {
    let site = site();
    let mut node = single(&site, "data").await;
    create(&journals(&node), "j", 0).await;
    append(&journals(&node), "j", 0, &numbered(0..100)).await;
    node.kill().await;
    let log = files_in(site.path("data/journal/log")).remove(0);
    fs::write(&log, [fs::read(&log).unwrap(), b"half of a frame".into()].concat()).unwrap();
    assert!(printed(run(&site, None, "verify --data-dir data", b"").await).contains("an unacknowledged write"));
    node.restart().await;
    assert_eq!(texts(&journals(&node), "j").await, numbered(0..100));
    assert!(node.log().contains("dropped the torn tail of the log"));

    node.kill().await;
    flip_a_bit_in_the_middle(&log);
    let output = site.run(&node, &["serve", "journal", "--listen", &node.address, "--data-dir", "data"]).await;
    assert_fails(output.clone(), &format!("{} is damaged at offset", log.display()));
    assert_fails(output, "with --peers if it is one of a cluster, or else restore a backup");
    assert_fails(run(&site, None, "verify --data-dir typo", b"").await, "holds no journal");
    assert!(!site.directory().join("typo").exists());
}
