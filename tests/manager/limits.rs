//! Very large jobs and floods of calls are accepted whole, or refused with the limit named.

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use tidegate_proto::internal::calls::v1::{FetchCallRequest, SubmitCallRequest};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Command, JobState, ListTasksRequest, TaskSpec};
use tidegate_rpc::status::reason;
use tidegate_test_harness::within_patience;
use tonic::Code;

use crate::support::{Cluster, ENDLESS_LEASE, durable_call, job, seconds, times};

const MILLION: u32 = 1_000_000;
const ORDINARY_PLACES: usize = 4096;

#[tokio::test]
async fn a_million_queued_tasks_are_listed_restarted_and_cancelled() {
    let mut cluster = Cluster::start(1, &["--job-memory", "150MB"]).await;
    let million = times(MILLION, cluster.script("true"));
    let id = cluster.submit([million.clone()]).await;
    let refusal = cluster.tasks().submit(job([million])).await.unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(refusal.message().contains("limit of 150000000"), "{refusal}");

    cluster.managers[0].restart().await;
    assert_eq!(cluster.overview().await.tasks.unwrap().waiting, MILLION);
    let everything = ListTasksRequest { job_id: id.clone(), page_size: u32::MAX, ..Default::default() };
    let first = cluster.tasks().generated().list_tasks(everything.clone()).await.unwrap().into_inner();
    assert_eq!((first.tasks.len(), first.next_page_token.is_empty()), (10_000, false));
    let rest = ListTasksRequest { page_token: (MILLION - 25_000).to_string(), ..everything };
    let rest: Vec<_> = cluster.tasks().list_tasks(rest).try_collect().await.unwrap();
    assert!(rest.iter().map(|task| task.index).eq(MILLION - 25_000..MILLION));

    let job = cluster.tasks().cancel(&id).await.unwrap();
    assert_eq!((job.state(), job.counts.unwrap().cancelled), (JobState::Cancelled, MILLION));
    let status = std::fs::read_to_string(format!("/proc/{}/status", cluster.managers[0].id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    assert!(peak.trim().parse::<u32>().unwrap() < 300 << 10, "the manager took {peak} KiB");
}

#[tokio::test]
async fn many_large_tasks_are_accepted_up_to_a_limit_that_is_named() {
    let mut cluster = Cluster::start(1, &[]).await;
    let command = Command { argv: vec!["cat".into()], stdin: vec![b'x'; 50_000].into(), ..Default::default() };
    let large = |count| job(vec![TaskSpec { work: Some(Work::Command(command.clone())), ..Default::default() }; count]);

    let refusal = cluster.tasks().submit(large(10_000)).await.unwrap_err();
    assert!(refusal.message().contains("134217728 bytes"), "{refusal}");
    let refusal = cluster.tasks().generated().submit_job(large(400)).await.unwrap_err();
    assert!(refusal.message().contains("16777216"), "{refusal}");
    assert_eq!(cluster.overview().await.jobs, 0);

    cluster.tasks().submit(large(400)).await.unwrap();
    cluster.managers[0].restart().await;
    assert_eq!(cluster.overview().await.tasks.unwrap().waiting, 400);
}

#[tokio::test]
async fn a_flood_of_ordinary_calls_is_refused_while_executors_and_waiters_are_served() {
    let cluster = Cluster::start(1, &ENDLESS_LEASE).await;
    let id = cluster.submit([cluster.script("true")]).await;
    let intake = cluster.intake();
    // Each holds its place, since no executor will deliver the call.
    let held = SubmitCallRequest { wait: seconds(3600), ..durable_call("held") };
    intake.clone().submit_call(durable_call("held")).await.unwrap();
    let submit = |_| async { intake.clone().submit_call(held.clone()).await };
    let mut flood: FuturesUnordered<_> = (0..ORDINARY_PLACES + 10).map(submit).collect();
    for _ in 0..10 {
        let refusal = within_patience("a refusal", flood.next()).await.unwrap().unwrap_err();
        assert_eq!((refusal.code(), reason(&refusal)), (Code::ResourceExhausted, Some("OVERLOADED")));
    }

    let _executor = cluster.executor("a").await;
    cluster.succeeds(&id).await;
    cluster.intake().fetch_call(FetchCallRequest { job_id: "held".into(), wait: None }).await.unwrap();
    assert_eq!(reason(&cluster.intake().submit_call(durable_call("more")).await.unwrap_err()), Some("OVERLOADED"));
}
