//! A whole node on a disk that forgets, fills up and fails.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tidegate_proto::journal::v1::journal_service_client::JournalServiceClient;
use tidegate_proto::journal::v1::*;
use tidegate_rpc::auth::Tokens;
use tidegate_rpc::{Channel, status};
use tidegate_test_harness::{PATIENCE, eventually, within_patience};
use tonic::Status;

use super::*;
use crate::disk::forgetful::{Crash, Forgetful, Image};
use crate::store::tests::{Picture, stored};

const RESERVE: u64 = 64 << 10;

struct TestNode {
    node: Node,
    running: Running,
    client: JournalServiceClient<Channel>,
}

impl TestNode {
    async fn start(disk: &Forgetful) -> Self {
        let address = Address::InProcess("journal".into());
        let node = Node::new("test", address.clone(), Some(Tokens::new("token".parse().unwrap(), None)));
        let config =
            Config { disk_reserve: Some(RESERVE), heartbeat_interval: *HEARTBEATS.start(), ..Config::new("/") };
        let running = start_on(Arc::new(disk.clone()), config, node.clone(), node.peers.listen("journal")).await;
        let channel = node.peers.channel(journal_service_server::SERVICE_NAME, [address]);
        let client = JournalServiceClient::new(channel.wait_for_ready().timeout(PATIENCE));
        Self { node, running: running.unwrap(), client }
    }

    async fn stop(self) {
        self.node.shutdown.cancel();
        within_patience("the node to stop", self.running).await.unwrap();
    }

    async fn create(&self, journal: &str) {
        let request = CreateJournalRequest { journal: journal.into(), segment_bytes: 1024, ..Default::default() };
        self.client.clone().create_journal(request).await.unwrap();
    }

    async fn append(&self, journal: &str, epoch: u64, number: u8, bytes: usize) -> Result<u64, Status> {
        let (journal, records, request_id) = (journal.into(), vec![vec![number; bytes].into()], number.to_string());
        let request = AppendRequest { journal, epoch, records, request_id, expected_sequence: 0 };
        Ok(self.client.clone().append(request).await?.get_ref().first_sequence)
    }

    async fn picture(&self) -> Picture {
        let (mut client, mut picture) = (self.client.clone(), Vec::new());
        for info in client.list_journals(ListJournalsRequest::default()).await.unwrap().into_inner().journals {
            let responses = client.read(ReadRequest { journal: info.journal.clone(), ..Default::default() }).await;
            let records = responses.unwrap().into_inner().map_ok(|response| response.records).try_concat().await;
            picture.push((info, records.unwrap()));
        }
        picture
    }

    async fn records(&self) -> Vec<Bytes> {
        self.picture().await.remove(0).1.into_iter().map(|record| record.data).collect()
    }
}

/// Takes a node from its first start through every kind of write, a checkpoint, a purge of the log and a restart.
/// Returns what had been acknowledged by each step of the disk.
async fn live_a_life(disk: &Forgetful) -> Vec<(usize, Picture)> {
    let mut acknowledged = vec![(0, Picture::new())];
    let mut note = async |node: &TestNode| acknowledged.push((disk.steps(), node.picture().await));
    let mut node = TestNode::start(disk).await;
    for journal in ["kept", "gone"] {
        node.create(journal).await;
        note(&node).await;
        for number in 0..5 {
            node.append(journal, 0, number, 400).await.unwrap();
            note(&node).await;
        }
    }
    node.stop().await;
    node = TestNode::start(disk).await;
    node.client.new_epoch(NewEpochRequest { journal: "kept".into(), ..Default::default() }).await.unwrap();
    note(&node).await;
    node.client.purge(PurgeRequest { journal: "kept".into(), epoch: 1, before_sequence: 5 }).await.unwrap();
    note(&node).await;
    node.client.delete_journal(DeleteJournalRequest { journal: "gone".into() }).await.unwrap();
    note(&node).await;
    node.append("kept", 1, 5, 10).await.unwrap();
    note(&node).await;
    eventually("the space to be given back", async || {
        let files = ["segments", "log"].map(|directory| disk.volume().list(directory).unwrap());
        if files[0].len() == 1 && !files[1][0].ends_with("01.log") { Ok(()) } else { Err(files) }
    })
    .await;
    node.client.finalize_segment(FinalizeSegmentRequest { journal: "kept".into(), epoch: 1 }).await.unwrap();
    note(&node).await;
    node.append("kept", 1, 6, 0).await.unwrap();
    note(&node).await;
    assert_eq!(node.records().await, [vec![3; 400], vec![4; 400], vec![5; 10], vec![]]);
    node.stop().await;
    acknowledged
}

/// What a node shows that starts after a crash.
async fn recover(image: &Image, crash: Crash) -> Picture {
    let node = TestNode::start(&image.after(crash)).await;
    let picture = node.picture().await;
    node.stop().await;
    picture
}

#[tokio::test]
async fn a_crash_at_any_step_loses_nothing_that_was_acknowledged() {
    let disk = Forgetful::new();
    let acknowledged = &live_a_life(&disk).await;
    let check = async |(step, image): (usize, Image)| {
        // The write that was under way may have taken effect.
        let allowed = &acknowledged[acknowledged.partition_point(|(by, _)| *by <= step) - 1..];
        let check = |found: &Picture, crash: &str| {
            assert!(allowed.iter().take(2).any(|(_, picture)| picture == found), "{crash} at step {step}");
        };
        let torn = Crash::TornPowerCut(step as u64);
        check(&recover(&image, torn).await, "a node after a torn power cut");
        let opened = async |disk: Forgetful| stored(&disk).await.unwrap().1;
        check(&opened(image.after(Crash::PowerCut)).await, "a power cut");

        let killed = image.after(Crash::Kill);
        let shown = opened(killed.clone()).await;
        check(&shown, "a kill");
        for during in killed.history() {
            check(&opened(during.after(torn)).await, "a power cut in the recovery from a kill");
        }
        assert!(opened(killed.image().after(Crash::PowerCut)).await == shown, "step {step} was read, and then lost");

        // The node goes on from what it reads back, and its stop makes a checkpoint of the segments.
        let failed = image.after(Crash::FailedSync);
        let node = TestNode::start(&failed).await;
        check(&node.picture().await, "a failed sync");
        node.create("later").await;
        let (shown, running) = (node.picture().await, failed.image());
        node.stop().await;
        for image in [running, failed.image()] {
            assert!(opened(image.after(Crash::PowerCut)).await == shown, "a loss after a failed sync at step {step}");
        }
    };
    assert!(disk.steps() > 100);
    stream::iter(disk.history().into_iter().enumerate()).for_each_concurrent(8, check).await;
}

#[tokio::test]
async fn a_failed_sync_is_never_acknowledged_and_stops_the_node() {
    let disk = Forgetful::new();
    let mut node = TestNode::start(&disk).await;
    node.create("j").await;
    node.append("j", 0, 1, 10).await.unwrap();
    disk.set_syncs_fail(true);
    let request = AppendRequest { journal: "j".into(), records: vec![Bytes::new()], ..Default::default() };
    let mut request = tonic::Request::new(request);
    request.set_timeout(Duration::from_secs(2));
    node.client.append(request).await.unwrap_err();
    let failure = within_patience("the node to stop", node.running).await.unwrap_err().to_string();
    assert!(failure.contains("cannot sync /log/00000000000000000001.log"), "{failure}");
    assert_eq!(recover(&disk.image(), Crash::PowerCut).await[0].1.len(), 1);

    disk.set_syncs_fail(false);
    let node = TestNode::start(&disk).await;
    node.append("j", 0, 2, 10).await.unwrap();
    assert_eq!(recover(&disk.image(), Crash::PowerCut).await, node.picture().await);
    node.stop().await;
}

#[tokio::test]
async fn appends_stop_at_the_reserve_and_a_purge_makes_room() {
    let disk = Forgetful::new();
    disk.set_free(3 * RESERVE);
    let mut node = TestNode::start(&disk).await;
    node.create("j").await;
    let mut count = 0;
    let refusal = loop {
        match node.append("j", 0, count, 8000).await {
            Ok(_) => count += 1,
            Err(refusal) => break refusal,
        }
    };
    assert_eq!((refusal.code(), status::reason(&refusal)), (tonic::Code::ResourceExhausted, Some("DISK_FULL")));
    let acknowledged: Vec<_> = (0..count).map(|number| vec![number; 8000]).collect();
    assert!(count > 4 && node.records().await == acknowledged);

    node.client.purge(PurgeRequest { journal: "j".into(), epoch: 0, before_sequence: count.into() }).await.unwrap();
    eventually("room for more", async || node.append("j", 0, count, 40_000).await).await;
    node.stop().await;
    let node = TestNode::start(&disk).await;
    assert_eq!(node.records().await, [vec![count - 1; 8000], vec![count; 40_000]]);
    node.stop().await;
}

#[tokio::test]
async fn a_disk_that_others_fill_to_the_last_byte_refuses_writes_until_there_is_room() {
    let disk = Forgetful::new();
    let node = TestNode::start(&disk).await;
    node.create("j").await;
    node.append("j", 0, 0, 10).await.unwrap();
    disk.set_free(0);
    // The reserve does not stop this kind, so the log itself runs out of space.
    let create = |number: u32| CreateJournalRequest { journal: format!("x{number:0>250}"), ..Default::default() };
    let mut number = 0;
    let refusal = loop {
        match node.client.clone().create_journal(create(number)).await {
            Ok(_) => number += 1,
            Err(refusal) => break refusal,
        }
    };
    assert!(refusal.message().contains("disk is full"), "{refusal}");
    assert_eq!(status::reason(&node.append("j", 0, 1, 10).await.unwrap_err()), Some("DISK_FULL"));
    assert_eq!(node.append("j", 0, 0, 10).await.unwrap(), 1, "a repeat needs no room");
    assert_eq!(node.records().await, [vec![0; 10]]);

    disk.set_free(1 << 20);
    assert_eq!(eventually("an append", async || node.append("j", 0, 2, 10).await).await, 2);
    let picture = recover(&disk.image(), Crash::PowerCut).await;
    assert!(picture[0].1.len() == 2 && picture.len() > number as usize);
    node.stop().await;
}
