//! An active manager and its standby.

use std::time::Duration;

use futures_util::StreamExt;
use tidegate_proto::tasks::v1::{GetJobRequest, SubmitJobRequest, TaskSpec};
use tidegate_test_harness::{Signal, eventually};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::support::{Cluster, ENDLESS_LEASE, client_of, job, overview, seconds, times};

#[tokio::test]
async fn running_tasks_go_on_through_a_killed_manager_and_run_once() {
    let mut cluster = Cluster::start(2, &[]).await;
    let _executor = cluster.executor("a").await;
    let id = cluster.submit([times(2, cluster.held_script())]).await;
    cluster.has_run(2).await;

    let (active, standby) = cluster.active_and_standby().await;
    cluster.managers[active].kill().await;
    cluster.release();
    cluster.succeeds(&id).await;
    assert_eq!(cluster.overview().await.active_manager, cluster.managers[standby].address);
    assert_eq!((cluster.runs(), cluster.tasks().task(&id, 1).await.unwrap().attempts.len()), (2, 1));
}

#[tokio::test]
async fn a_thawed_manager_is_refused_and_stands_by() {
    let cluster = Cluster::start(2, &[]).await;
    let _executor = cluster.executor("a").await;
    let before = cluster.submit([cluster.held_script()]).await;
    cluster.has_run(1).await;
    let (active, standby) = cluster.active_and_standby().await;
    let (frozen, successor) = (&cluster.managers[active], &cluster.managers[standby]);
    let (to_frozen, to_successor) = (client_of([&frozen.address]), client_of([&successor.address]));
    let epoch = overview(&to_frozen).await.epoch;

    frozen.signal(Signal::STOP);
    assert!(overview(&to_successor).await.epoch > epoch);
    let meanwhile = to_successor.tasks().submit(job([cluster.held_script()])).await.unwrap().job_id;
    cluster.has_run(2).await;

    // These wait on its open connection, and are the first thing that it sees.
    let (mut stale, tasks) = (to_frozen.tasks().generated(), to_frozen.tasks());
    let thaw = async {
        tokio::task::yield_now().await;
        frozen.signal(Signal::CONT);
    };
    let read = stale.get_job(GetJobRequest { job_id: meanwhile.clone() });
    let (read, written, ()) = tokio::join!(read, tasks.submit(job([cluster.held_script()])), thaw);
    assert_eq!(read.unwrap().into_inner().job.unwrap().job_id, meanwhile);
    frozen.logged("another resource manager has taken over").await;
    assert_eq!(overview(&to_frozen).await.active_manager, successor.address);

    cluster.release();
    for id in [before, meanwhile, written.unwrap().job_id] {
        cluster.succeeds(&id).await;
    }
    assert_eq!(cluster.runs(), 3);
}

#[tokio::test]
async fn a_manager_that_is_cut_off_from_the_journal_lets_its_executors_go() {
    let mut cluster = Cluster::without_managers(2).await;
    let relay = TcpListener::bind(cluster.site.address()).await.unwrap();
    let (relay_address, journal) = (relay.local_addr().unwrap().to_string(), cluster.journal.address.clone());
    let relay = tokio::spawn(async move {
        let mut connections = JoinSet::new();
        while let (Ok((mut near, _)), Ok(mut far)) = (relay.accept().await, TcpStream::connect(&journal).await) {
            connections.spawn(async move { copy_bidirectional(&mut near, &mut far).await });
        }
    });
    cluster.start_manager(&relay_address, &[]).await;
    cluster.start_managers(&[]).await;
    let _executor = cluster.executor("a").await;
    let id = cluster.submit([cluster.held_script()]).await;
    cluster.has_run(1).await;

    relay.abort();
    let successor = client_of([&cluster.managers[1].address]);
    eventually("the executor to move", async || (overview(&successor).await.executors == 1).then_some(()).ok_or(()))
        .await;
    cluster.release();
    cluster.succeeds(&id).await;
    assert_eq!((cluster.runs(), cluster.tasks().task(&id, 0).await.unwrap().attempts.len()), (1, 1));
}

#[tokio::test]
async fn a_manager_that_is_stopped_or_restarted_does_not_wait_out_the_lease() {
    let mut cluster = Cluster::start(2, &ENDLESS_LEASE).await;
    let id = cluster.submit([cluster.held_script()]).await;
    let (active, standby) = cluster.active_and_standby().await;
    assert!(cluster.managers[active].stop().await.success());
    assert_eq!(cluster.overview().await.active_manager, cluster.managers[standby].address);

    cluster.managers[standby].restart().await;
    assert_eq!(cluster.overview().await.epoch, 3);
    assert_eq!(cluster.tasks().get(&id).await.unwrap().waiting_reason, "no executor is connected");
}

#[tokio::test]
async fn a_delay_and_a_run_far_longer_than_the_lease_give_one_run() {
    let cluster = Cluster::start(2, &["--lease", "2s", "--executor-timeout", "4s"]).await;
    let _executors = [cluster.executor("a").await, cluster.executor("b").await];
    let id = cluster.submit([TaskSpec { delay: seconds(6), ..cluster.script("echo run >> runs; sleep 12") }]).await;
    let job = cluster.wait(&id).await;
    let attempts = cluster.tasks().task(&id, 0).await.unwrap().attempts;
    assert_eq!((cluster.runs(), attempts.len(), job.counts.unwrap().succeeded), (1, 1, 1));
    assert!(attempts[0].start_time.unwrap().seconds >= job.submit_time.unwrap().seconds + 6);
}

#[tokio::test]
async fn a_standby_that_misses_snapshots_still_has_every_job() {
    let mut cluster = Cluster::start(2, &["--snapshot-after", "1KB"]).await;
    let (active, standby) = cluster.active_and_standby().await;
    let tasks = client_of([&cluster.managers[active].address]).tasks();
    let kept = SubmitJobRequest { request_id: "kept".into(), ..job([times(3, cluster.held_script())]) };
    let id = tasks.submit(kept.clone()).await.unwrap().job_id;

    cluster.managers[standby].signal(Signal::STOP);
    let large = cluster.script(&"#".repeat(500_000));
    eventually("three snapshots", async || {
        let passing = SubmitJobRequest { retention: seconds(1), ..job([large.clone()]) };
        tasks.cancel(&tasks.submit(passing).await.unwrap().job_id).await.unwrap();
        let forgotten = async || (tasks.list(Default::default()).count().await == 1).then_some(()).ok_or(());
        eventually("the job to be forgotten", forgotten).await;
        (cluster.managers[active].log().matches("purged the journal").count() >= 3).then_some(()).ok_or(())
    })
    .await;
    cluster.managers[standby].signal(Signal::CONT);
    cluster.managers[active].kill().await;
    assert_eq!(cluster.tasks().submit(kept.clone()).await.unwrap().job_id, id);

    // A process that starts now has only the snapshot to go by.
    cluster.managers[standby].restart().await;
    assert_eq!(cluster.tasks().submit(kept).await.unwrap().job_id, id);
    assert_eq!(cluster.overview().await.tasks.unwrap().total, 3);
}

#[tokio::test]
async fn a_manager_outlasts_its_journal() {
    let mut cluster = Cluster::start(1, &[]).await;
    let _executor = cluster.executor("a").await;
    let id = cluster.submit([cluster.held_script()]).await;
    cluster.has_run(1).await;
    cluster.journal.kill().await;
    cluster.release();
    cluster.journal.restart().await;
    cluster.succeeds(&id).await;
    assert_eq!(cluster.runs(), 1);
}

#[tokio::test]
async fn executors_are_not_blamed_for_an_outage_of_the_journal() {
    let cluster = Cluster::start(1, &["--lease", "1s", "--executor-timeout", "6s"]).await;
    let executor = cluster.executor("a").await;
    let id = cluster.submit([TaskSpec { at_most_once: true, ..cluster.held_script() }]).await;
    cluster.has_run(1).await;
    cluster.journal.signal(Signal::STOP);
    executor.logged("not registered").await;
    // The fault is an outage that lasts longer than the executor timeout.
    tokio::time::sleep(Duration::from_secs(7)).await;
    cluster.journal.signal(Signal::CONT);
    cluster.release();
    cluster.succeeds(&id).await;
}
