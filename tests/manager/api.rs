//! The services, as a generated client sees them.

use futures_util::{TryStreamExt, stream};
use tidegate_proto::internal::calls::v1::{FetchCallRequest, SubmitCallRequest};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::*;
use tidegate_rpc::status::reason;
use tidegate_test_harness::eventually;
use tonic::Code;

use crate::support::{Cluster, durable_call, job, seconds, times};

#[tokio::test]
async fn a_watch_gives_tasks_in_order_with_their_output_and_can_resume() {
    let cluster = Cluster::start(1, &[]).await;
    let _executor = cluster.executor("a").await;
    // The first task ends last.
    let script = cluster.script("[ $0 != 0 ] || until [ -e 9 ]; do sleep 0.02; done; touch $0; printf $0");
    let job_id = cluster.submit([times(10, script)]).await;
    for (from_index, expected) in [(0, "0123456789"), (7, "789"), (10, ""), (u32::MAX, "")] {
        let watch = WatchJobRequest { job_id: job_id.clone(), include_tasks: true, include_output: true, from_index };
        let news: Vec<_> = cluster.tasks().watch(watch).try_collect().await.unwrap();
        let chunks = news.iter().flat_map(|news| &news.tasks).flat_map(|task| &task.output.as_ref().unwrap().chunks);
        assert_eq!(chunks.flat_map(|chunk| chunk.data.to_vec()).collect::<Vec<_>>(), expected.as_bytes());
        assert_eq!(news.last().unwrap().job.as_ref().unwrap().state(), JobState::Succeeded);
    }
    let mut client = cluster.tasks().generated();
    let waited = client.wait_job(WaitJobRequest { job_id: job_id.clone() }).await.unwrap().into_inner();
    assert_eq!(waited.job.unwrap().counts.unwrap().succeeded, 10);
    for (index, attempt, expected) in [(10, 0, "TASK_UNKNOWN"), (0, 2, "ATTEMPT_UNKNOWN")] {
        let request = ReadOutputRequest { job_id: job_id.clone(), index, attempt, offset: 0, follow: true };
        assert_eq!(reason(&client.read_output(request).await.unwrap_err()), Some(expected));
    }
}

#[tokio::test]
async fn a_batch_has_a_result_for_each_job() {
    let cluster = Cluster::start(1, &[]).await;
    let [first, second] =
        [cluster.submit([cluster.script("true")]).await, cluster.submit([cluster.script("true")]).await];
    let mut client = cluster.tasks().generated();
    let codes = |results: Vec<JobResult>| results.iter().map(|result| Code::from(result.code)).collect::<Vec<_>>();
    let job_ids = vec!["unknown".into(), first.clone()];
    let cancelled = client.batch_cancel_jobs(BatchCancelJobsRequest { job_ids }).await.unwrap().into_inner();
    assert_eq!(codes(cancelled.results), [Code::NotFound, Code::Ok]);
    let retried = client
        .batch_retry_jobs(BatchRetryJobsRequest { job_ids: vec![second, first], no_restart: false })
        .await
        .unwrap();
    assert_eq!(codes(retried.into_inner().results), [Code::FailedPrecondition, Code::Ok]);
}

#[tokio::test]
async fn nothing_is_kept_of_an_unchecked_call_or_a_broken_upload() {
    let cluster = Cluster::start(1, &[]).await;
    let mut client = cluster.tasks().generated();
    let with_call =
        job([cluster.script("true"), TaskSpec { work: durable_call("").call.map(Work::Call), ..Default::default() }]);
    assert_eq!(reason(&client.submit_job(with_call.clone()).await.unwrap_err()), Some("CALL_UNCHECKED"));
    for (job, last, expected) in
        [(with_call, true, "CALL_UNCHECKED"), (job([cluster.script("true")]), false, "UPLOAD_INVALID")]
    {
        let parts = stream::iter([UploadJobRequest { job: Some(job), last, ..Default::default() }]);
        assert_eq!(reason(&client.upload_job(parts).await.unwrap_err()), Some(expected));
    }
    assert_eq!(cluster.overview().await.jobs, 0);
}

#[tokio::test]
async fn a_gateway_can_repeat_a_submission_and_fetch_only_calls() {
    let cluster = Cluster::start(1, &[]).await;
    let (mut intake, request) = (cluster.intake(), durable_call("1"));
    for wait in [None, seconds(1)] {
        let pending = intake.submit_call(SubmitCallRequest { wait, ..request.clone() }).await.unwrap().into_inner();
        assert_eq!(pending.call.unwrap().detail, "no executor is connected");
    }
    assert_eq!(cluster.overview().await.backlogs[0].pending, 1);

    let (fetch, tasks) = (FetchCallRequest { job_id: "1".into(), wait: seconds(3600) }, cluster.tasks());
    let fetched = tokio::join!(intake.fetch_call(fetch), tasks.cancel("1")).0.unwrap().into_inner();
    assert_eq!(fetched.call.unwrap().state(), TaskState::Cancelled);
    let job_id = cluster.submit([cluster.script("true")]).await;
    assert_eq!(intake.fetch_call(FetchCallRequest { job_id, wait: None }).await.unwrap_err().code(), Code::NotFound);
}

#[tokio::test]
async fn only_the_active_manager_reports_the_backlogs() {
    let cluster = Cluster::start(2, &[]).await;
    cluster.submit([times(3, cluster.script("true"))]).await;
    cluster.intake().submit_call(durable_call("1")).await.unwrap();
    let active = [
        "tidegate_manager_active 1",
        r#"tidegate_manager_tasks{state="waiting"} 4"#,
        r#"tidegate_manager_queue_waiting_commands{queue="default"} 3"#,
        r#"tidegate_manager_pending_calls{backend="shop"} 1"#,
    ];
    eventually("the figures", async || {
        let (first, second) = cluster.active_and_standby().await;
        let pages = [cluster.figures(first).await, cluster.figures(second).await];
        let is_right = active.iter().all(|line| pages[0].iter().any(|found| found == line));
        (is_right && pages[1] == ["tidegate_manager_active 0"]).then_some(()).ok_or(pages)
    })
    .await;
}
