//! What has been settled stays settled when every process is killed.

use tidegate_proto::tasks::v1::{JobState, SubmitJobRequest, TaskSpec};
use tidegate_test_harness::eventually;
use tonic::Code;

use crate::support::{Cluster, job, seconds};

async fn restart_journal_and_manager(cluster: &mut Cluster) {
    cluster.managers[0].kill().await;
    cluster.journal.restart().await;
    cluster.managers[0].restart().await;
}

#[tokio::test]
async fn a_task_that_succeeded_never_runs_again() {
    let mut cluster = Cluster::start(1, &[]).await;
    let mut executor = cluster.executor("a").await;
    let request = SubmitJobRequest { retention: seconds(4), ..job([cluster.script("echo run >> runs")]) };
    let id = cluster.tasks().submit(request).await.unwrap().job_id;
    cluster.succeeds(&id).await;

    for _ in 0..2 {
        executor.kill().await;
        restart_journal_and_manager(&mut cluster).await;
        executor.restart().await;
        eventually("the retention to pass", async || match cluster.tasks().get(&id).await {
            Err(status) if status.code() == Code::NotFound => Ok(()),
            other => Err(other),
        })
        .await;
        cluster.succeeds(&cluster.submit([cluster.script("true")]).await).await;
        assert_eq!(cluster.runs(), 1);
    }
}

#[tokio::test]
async fn a_cancel_sticks_to_queued_and_delayed_tasks() {
    let mut cluster = Cluster::start(1, &[]).await;
    let marks = cluster.script("echo run >> runs");
    let ids = [cluster.submit([marks.clone()]).await, cluster.submit([TaskSpec { delay: seconds(1), ..marks }]).await];
    for id in &ids {
        assert_eq!(cluster.tasks().cancel(id).await.unwrap().state(), JobState::Cancelled);
    }
    restart_journal_and_manager(&mut cluster).await;
    let _executor = cluster.executor("a").await;
    cluster.succeeds(&cluster.submit([TaskSpec { delay: seconds(1), ..cluster.script("true") }]).await).await;
    for id in &ids {
        assert_eq!(cluster.wait(id).await.state(), JobState::Cancelled);
    }
    assert_eq!(cluster.runs(), 0);
}
