//! Work that is deleted or expires during the faults. It must go, and never come back.

use tidegate_client::Client;
use tidegate_client::tasks::Tasks;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{BatchDeleteJobsRequest, Command, SubmitJobRequest, TaskSpec};
use tidegate_test_backend::{ECHO_SERVICE, EchoRequest, EchoServiceClient};
use tidegate_test_harness::eventually;
use tokio::time::{Duration, sleep};
use tokio_util::sync::CancellationToken;
use tonic::Code;

use super::load::{Call, durably, insist, job_id};

/// Gives the ids of the jobs that are to be gone.
pub(super) async fn run(gateways: &Client, done: &CancellationToken) -> Vec<String> {
    let (tasks, client, mut ids) =
        (gateways.tasks(), EchoServiceClient::new(gateways.channel(ECHO_SERVICE)), Vec::new());
    // One key serves every call, so each deletion must have freed it.
    let request = EchoRequest { text: "deleted".into(), ..Default::default() };
    let call = Call { id: String::new(), request, delayed: false, at_most_once: false };
    while !done.is_cancelled() {
        let id = job_id(&insist("a call to delete", async || client.clone().echo(durably(&call, "wait")).await).await);
        assert!(!ids.contains(&id), "the deleted call {id} was joined");

        let work = Some(Work::Command(Command { argv: vec!["true".into()], ..Default::default() }));
        let brief = SubmitJobRequest {
            request_id: format!("brief-{}", ids.len()),
            tasks: vec![TaskSpec { work, ..Default::default() }],
            retention: Some(prost_types::Duration { seconds: 2, nanos: 0 }),
            ..Default::default()
        };
        ids.push(insist("a job to expire", async || tasks.submit(brief.clone()).await).await.job_id);
        sleep(Duration::from_millis(ids.len() as u64 % 5 * 100)).await;

        let delete =
            async || tasks.generated().batch_delete_jobs(BatchDeleteJobsRequest { job_ids: vec![id.clone()] }).await;
        let result = insist("a deletion", delete).await.into_inner().results.remove(0);
        assert!(matches!(Code::from(result.code), Code::Ok | Code::NotFound), "{result:?}");
        ids.push(id);
    }
    ids
}

pub(super) async fn check(tasks: &Tasks, ids: &[String]) {
    assert!(!ids.is_empty());
    for id in ids {
        eventually(&format!("job {id} to be gone"), async || match tasks.get(id).await {
            Err(status) if status.code() == Code::NotFound => Ok(()),
            other => Err(other),
        })
        .await;
    }
    println!("{} jobs expired, and as many calls were deleted", ids.len() / 2);
}
