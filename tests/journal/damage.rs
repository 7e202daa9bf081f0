//! Files that are not what was written.

use std::fs;
use std::path::{Path, PathBuf};

use tidegate_test_harness::{Site, eventually};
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
    assert_fails(output, "with --peers if it is one of a cluster, or else run `tidegate journal repair`");
    assert_fails(run(&site, None, "verify --data-dir typo", b"").await, "holds no journal");
    assert!(!site.directory().join("typo").exists());
}

#[tokio::test]
async fn a_repair_of_a_single_node_keeps_all_that_it_does_not_name() {
    let segment = |site: &Site| files_in(site.path("data/journal/segments")).remove(0);
    let log = |site: &Site| {
        files_in(site.path("data/journal/log")).into_iter().rfind(|file| file.extension().is_some()).unwrap()
    };
    let checkpoint = |site: &Site| site.path("data/journal/checkpoint").into();
    let identity = |site: &Site| site.path("data/journal/identity").into();
    type Pick<'a> = &'a dyn Fn(&Site) -> PathBuf;
    let cases: [(Pick, _); 4] = [
        (&checkpoint, "replaced by its copy"),
        (&identity, "written anew"),
        (&segment, "of journal \"j\" become empty"),
        (&log, "later ones (journal \"j\")"),
    ];
    for (file, remedy) in cases {
        let site = site();
        let mut node = single(&site, "data").await;
        create(&journals(&node), "j", 0).await;
        for tens in 0..20 {
            append(&journals(&node), "j", 0, &numbered(tens * 10..tens * 10 + 10)).await;
            if tens == 9 {
                node.stop().await;
                node.restart().await;
            }
        }
        node.kill().await;
        assert!(printed(run(&site, None, "repair --data-dir data", b"").await).contains("nothing to repair"));
        let (file, mut expected) = (file(&site), numbered(0..200));
        // A log ends with zeros.
        let mut bytes = fs::read(&file).unwrap();
        let middle = bytes.iter().rposition(|byte| *byte != 0).unwrap() / 2;
        bytes[middle] ^= 4;
        fs::write(&file, bytes).unwrap();

        let output = run(&site, None, "repair --data-dir data", b"").await;
        let said = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(said.contains(remedy), "{said}");
        assert_fails(output, "nothing was changed");
        printed(run(&site, None, "repair --yes --data-dir data", b"").await);
        printed(run(&site, None, "verify --data-dir data", b"").await);
        node.restart().await;
        let found = texts(&journals(&node), "j").await;
        let number_after = |words: &str| said.split_once(words)?.1.split(' ').next()?.parse::<usize>().ok();
        if let Some(first) = number_after("  records ") {
            expected[first - 1..number_after(" to ").unwrap()].fill(String::new());
        } else if let Some(later) = number_after("damaged part, and ") {
            expected.truncate(200 - 10 * (later + 1));
        }
        assert!(found == expected, "{said}");
        append(&journals(&node), "j", 0, &numbered(0..1)).await;
    }
}

#[tokio::test]
async fn a_node_of_several_is_not_repaired_and_a_majority_that_has_moved_is_told_why_it_waits() {
    let nodes = stopped_cluster().await;
    assert_fails(run(&nodes.site, None, "repair --yes --data-dir 0", b"").await, "one node of several");
    let mut moved = Vec::new();
    for data_dir in ["0", "1"] {
        moved.push(nodes.site.serve("journal", &nodes.site.address(), &["--data-dir", data_dir]).await);
    }
    moved[0].logged("give those their old --advertise back").await;
}
