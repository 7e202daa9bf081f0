//! Roles that start out of order, or are pointed at the wrong peer.

use std::time::Duration;

use tidegate_client::journal::{Journals, SERVICE};
use tonic::Code;

use crate::{client, site};

#[tokio::test]
async fn a_role_refuses_a_peer_of_the_wrong_kind_or_cluster() {
    let site = site();
    let journal = site.serve("journal", &site.address(), &["--data-dir", "journal", "--cluster", "blue"]).await;

    let flags = ["--data-dir", "executor", "--resource-manager", &journal.address, "--cluster", "blue"];
    let executor = site.serve("task-executor", &site.address(), &flags).await;
    executor.logged("expected tidegate.internal.assignments.v1.AssignmentService").await;
    executor.logged("this is a journal node").await;

    let gateway = site.serve("gateway", &site.address(), &["--journal", &journal.address, "--cluster", "green"]).await;
    let refusal = client(&gateway).journals().ensure("orders").await.unwrap_err();
    assert_eq!(refusal.code(), Code::FailedPrecondition);
    for part in ["\"green\"", "\"blue\"", &journal.address] {
        assert!(refusal.message().contains(part), "{refusal}");
    }
    assert!(client(&journal).journals().list().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_call_before_any_leader_waits_or_may_be_retried() {
    let site = site();
    let addresses = [site.address(), site.address(), site.address()];
    let peers = addresses.join(",");
    let node = async |address: &str| site.serve("journal", address, &["--data-dir", address, "--peers", &peers]).await;
    let first = node(&addresses[0]).await;

    let hasty = Journals::new(client(&first).channel(SERVICE).timeout(Duration::from_millis(300)));
    let code = hasty.ensure("orders").await.unwrap_err().code();
    assert!(matches!(code, Code::DeadlineExceeded | Code::Unavailable), "{code:?}");

    let patient = Journals::new(client(&first).channel(SERVICE).wait_for_ready());
    let (created, _second, _third) = tokio::join!(patient.ensure("orders"), node(&addresses[1]), node(&addresses[2]));
    created.unwrap();
}

#[tokio::test]
async fn roles_find_each_other_when_started_in_reverse() {
    let site = site();
    let (journal, manager) = (site.address(), site.address());
    let gateway =
        site.serve("gateway", &site.address(), &["--journal", &journal, "--resource-manager", &manager]).await;
    let _executor =
        site.serve("task-executor", &site.address(), &["--data-dir", "executor", "--resource-manager", &manager]).await;
    let manager = site.serve("resource-manager", &manager, &["--journal", &journal]).await;
    let _journal = site.serve("journal", &journal, &["--data-dir", "journal"]).await;
    manager.ready().await;
    assert_eq!(site.stdout(&gateway, &["run", "--", "echo", "found"]).await, "found\n");
}
