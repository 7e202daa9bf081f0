//! Several nodes: forming, failing over, partitions and fencing.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tidegate_client::journal::{Journals, SERVICE, is_fenced};
use tidegate_proto::journal::v1::*;
use tidegate_test_harness::{eventually, within_patience};
use tonic::Code;

use crate::network::Cut;
use crate::support::*;

#[tokio::test]
async fn five_nodes_answer_anywhere_go_on_without_two_and_stop_without_three() {
    let mut nodes = Nodes::start(5).await;
    create(&nodes.journals(4), "j", 0).await;
    for (place, record) in numbered(0..5).iter().enumerate() {
        append(&nodes.journals(place), "j", 0, &[record]).await;
        assert_eq!(texts(&nodes.journals((place + 1) % 5), "j").await, numbered(0..place + 1));
    }
    let order = nodes.settled().await;
    let survivor = nodes.journals(order[4]);
    nodes.kill(order[0]).await;
    nodes.kill(order[1]).await;
    append(&survivor, "j", 0, &numbered(5..6)).await;
    assert_eq!(texts(&survivor, "j").await, numbered(0..6));
    let warned =
        async || order.iter().find(|&&place| nodes.log(place).contains("does not answer the leader")).ok_or(());
    eventually("the new leader's warning", warned).await;

    nodes.kill(order[2]).await;
    let (written, current) = tokio::join!(survivor.append_one("j", "x"), read(&survivor, whole("j")));
    assert_eq!([written.unwrap_err().code(), current.unwrap_err().code()], [Code::Unavailable; 2]);
    assert_eq!(read(&survivor, ReadRequest { allow_stale: true, ..whole("j") }).await.unwrap().len(), 6);
    let page = async || nodes.process(order[4]).unwrap().get("/_tidegate/ready").await.unwrap();
    eventually("the node to be unready", async || page().await.contains(" 503 ").then_some(()).ok_or(())).await;
}

#[tokio::test]
async fn no_cluster_forms_until_every_peer_answers() {
    let site = site();
    let addresses = [site.address(), site.address(), site.address()];
    let start =
        async |address| site.serve("journal", address, &["--data-dir", address, "--peers", &addresses.join(",")]).await;
    let early = [start(&addresses[0]).await, start(&addresses[1]).await];
    early[0].logged(&format!("every peer must answer first: {}", addresses[2])).await;
    assert!(early[0].get("/_tidegate/ready").await.unwrap().contains(" 503 "));
    let _late = start(&addresses[2]).await;
    create(&journals(&early[0]), "j", 0).await;
}

#[tokio::test]
async fn a_thousand_retried_batches_count_once_while_nodes_restart() {
    let site = site();
    let mut cluster = site.cluster([3, 0, 0, 1], &[]).await;
    let journals = journals(&cluster.gateways[0]);
    create(&journals, "j", 0).await;
    let batch = |number: usize| AppendRequest {
        request_id: number.to_string(),
        ..request("j", 0, &numbered(3 * number..3 * number + 3))
    };
    let send = async |number| eventually("a batch", async || journals.append(batch(number)).await).await.first_sequence;
    let restarts = async {
        for (node, after) in cluster.journals.iter_mut().zip([300, 900, 1500]) {
            let reached = async || journals.get("j").await.ok().filter(|info| info.last_sequence >= after).ok_or(());
            eventually("some batches", reached).await;
            node.restart().await;
        }
    };
    let all = || stream::iter(0..1000).map(send).buffered(16).collect::<Vec<_>>();
    let (firsts, ()) = tokio::join!(all(), restarts);
    assert_eq!(all().await, firsts);
    let records = texts(&journals, "j").await;
    assert_eq!(records.len(), 3000);
    for (number, first) in firsts.into_iter().enumerate() {
        assert_eq!(records[first as usize - 1..][..3], numbered(3 * number..3 * number + 3));
    }
}

#[tokio::test]
async fn a_writer_at_a_leader_that_is_cut_off_gets_nothing_in_after_the_new_epoch() {
    let nodes = Nodes::start(3).await;
    create(&nodes.journals(0), "j", 0).await;
    let order = nodes.settled().await;
    let old = Journals::new(client(&nodes.addresses[order[0]]).channel(SERVICE).timeout(Duration::from_millis(300)));
    let new = nodes.journals(order[1]);
    let old_writer = async {
        let mut acknowledged = Vec::new();
        for record in (0..).map(|number| format!("old {number}")) {
            match old.append_one("j", record.clone()).await {
                Ok(sequence) => acknowledged.push((sequence, record)),
                Err(status) if is_fenced(&status) => break,
                Err(_) => {}
            }
        }
        acknowledged
    };
    let new_writer = async {
        eventually("some records", async || new.get("j").await.ok().filter(|info| info.last_sequence > 5).ok_or(()))
            .await;
        nodes.isolate(order[0]);
        let granted = eventually("a new epoch", async || new.new_epoch("j").await).await;
        append(&new, "j", granted.epoch, &["new"]).await;
        old.get("j").await.expect_err("a node that is cut off must not answer from its own copy");
        nodes.network.heal();
        granted
    };
    let (acknowledged, granted) = within_patience("the writers", async { tokio::join!(old_writer, new_writer) }).await;
    for place in order {
        let records = texts(&nodes.journals(place), "j").await;
        assert!(acknowledged.iter().all(|(sequence, record)| records[*sequence as usize - 1] == *record));
        assert_eq!(records[granted.last_sequence as usize..], ["new"]);
    }
}

#[tokio::test]
async fn a_leader_that_can_send_but_not_hear_is_replaced() {
    let nodes = Nodes::start(3).await;
    create(&nodes.journals(0), "j", 0).await;
    let order = nodes.settled().await;
    nodes.network.cut([Cut::Silence(order[1], order[0]), Cut::Silence(order[2], order[0])]);
    assert_eq!(append(&nodes.journals(order[1]), "j", 0, &["through the others"]).await, 1);
}

#[tokio::test]
async fn a_node_that_is_cut_off_raises_no_term_and_says_so_in_its_metrics() {
    let nodes = Nodes::start(3).await;
    create(&nodes.journals(0), "j", 0).await;
    let order = nodes.settled().await;
    let metric = async |place, name: &str| {
        let page = nodes.process(place).unwrap().get("/_tidegate/metrics").await.unwrap();
        let samples = page.lines().filter(|line| line.starts_with(&format!("tidegate_journal_{name}")));
        samples.map(|sample| sample.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).max().unwrap_or(0)
    };
    let follower = nodes.journals(order[2]);
    nodes.isolate(order[2]);
    append(&nodes.journals(order[0]), "j", 0, &["unseen"]).await;
    let term = metric(order[2], "term").await;
    assert_refused(follower.get("j").await, Code::Unavailable, "");
    assert_eq!([metric(order[2], "term").await, metric(order[2], "has_leader").await], [term, 0]);
    for name in ["is_leader", "has_leader", "follower_lag_entries", "sync_duration_seconds_count", "disk_free_bytes"] {
        let shown = async || (metric(order[0], name).await + metric(order[1], name).await > 0).then_some(()).ok_or(());
        eventually(name, shown).await;
    }
}

#[tokio::test]
async fn a_leader_that_is_stopped_hands_the_lead_over() {
    let mut nodes = Nodes::start(3).await;
    create(&nodes.journals(0), "j", 0).await;
    // A busy machine may make one attempt too slow, and the others then hold an election.
    let successor = eventually("a hand-over", async || {
        let order = nodes.settled().await;
        nodes.stop(order[0]).await;
        if nodes.log(order[0]).contains("handed the lead over") {
            return Ok(order[1]);
        }
        nodes.run(order[0]).await;
        Err(())
    })
    .await;
    assert_eq!(append(&nodes.journals(successor), "j", 0, &["x"]).await, 1);
}

#[tokio::test]
async fn appends_stop_only_when_a_majority_of_the_disks_is_full() {
    let site = site();
    let addresses = [site.address(), site.address(), site.address()];
    let start = async |place: usize, reserve| {
        let (address, peers) = (&addresses[place], addresses.join(","));
        site.serve("journal", address, &["--data-dir", address, "--peers", &peers, "--disk-reserve", reserve]).await
    };
    let mut nodes = [start(0, "1PB").await, start(1, "1PB").await, start(2, "0").await];
    let journals = journals(&nodes[0]);
    create(&journals, "j", 0).await;
    let refused = async || {
        journals.append_one("j", "x").await.err().filter(|status| status.code() == Code::ResourceExhausted).ok_or(())
    };
    eventually("a refusal", refused).await;

    // Only the full node has the newest entry, so only it can be elected.
    nodes[1].kill().await;
    create(&journals, "missed", 0).await;
    nodes[2].kill().await;
    nodes[1] = start(1, "0").await;
    eventually("a leader", async || journals.get("missed").await).await;
    nodes[2].restart().await;
    append(&journals, "j", 0, &["there is room again"]).await;
    assert!(nodes[0].log().contains("so it hands the lead over"));
}
