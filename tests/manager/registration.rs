//! Executors that come too early, twice, from the wrong address, or back from the dead.

use std::fs;

use tidegate_proto::internal::assignments::v1::assignment_service_client::AssignmentServiceClient;
use tidegate_proto::internal::assignments::v1::assignment_service_server::SERVICE_NAME;
use tidegate_proto::internal::assignments::v1::{AttachRequest, Hello};
use tidegate_proto::resource_manager::v1::{DrainExecutorRequest, ExecutorState};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Requirements, TaskSpec, TaskState};
use tidegate_rpc::status::reason;
use tidegate_test_harness::{Signal, eventually};

use crate::support::{Cluster, seconds, times};

const LOST: End = End::Interruption(Interruption::Lost as i32);

async fn ends_of(cluster: &Cluster, job_id: &str) -> Vec<End> {
    let attempts = cluster.tasks().task(job_id, 0).await.expect("a task").attempts;
    attempts.into_iter().filter_map(|attempt| attempt.outcome?.end).collect()
}

#[tokio::test]
async fn an_executor_that_starts_first_registers_when_a_manager_appears() {
    let mut cluster = Cluster::without_managers(1).await;
    let executor = cluster.executor_with("a", &[]).await;
    executor.logged("not registered").await;
    cluster.start_managers(&[]).await;
    cluster.succeeds(&cluster.submit([cluster.script("true")]).await).await;
}

#[tokio::test]
async fn a_hello_from_before_a_restart_does_not_displace_the_new_process() {
    let cluster = Cluster::start(1, &[]).await;
    let mut executor = cluster.executor("a").await;
    let old = cluster.executors().await.remove(0).info;
    executor.restart().await;
    executor.ready().await;

    let hello = Some(Hello { info: old.clone(), ..Default::default() });
    let mut client = AssignmentServiceClient::new(cluster.client().channel(SERVICE_NAME));
    let late = client.attach(futures_util::stream::iter([AttachRequest { hello, ..Default::default() }])).await;
    assert_eq!(reason(&late.unwrap_err()), Some("ADDRESS_TAKEN"));
    let [listed] = &cluster.executors().await[..] else { panic!("there should be one executor") };
    assert_eq!(listed.state(), ExecutorState::Active);
    assert_ne!(listed.info.as_ref().unwrap().incarnation, old.unwrap().incarnation);
}

#[tokio::test]
async fn a_shared_id_or_a_wrong_address_is_refused_by_the_setting_to_change() {
    let cluster = Cluster::start(1, &[]).await;
    let mut first = cluster.executor("a").await;
    first.stop().await;
    fs::create_dir_all(cluster.site.path("copy/executor")).unwrap();
    for file in fs::read_dir(cluster.site.path("a/executor")).unwrap().flatten().filter(|file| file.path().is_file()) {
        fs::copy(file.path(), cluster.site.directory().join("copy/executor").join(file.file_name())).unwrap();
    }
    first.restart().await;
    first.ready().await;

    let twin = cluster.executor_with("copy", &[]).await;
    let squatter = cluster.executor_with("b", &["--advertise", &first.address]).await;
    let hidden = cluster.executor_with("c", &["--advertise", &cluster.site.address()]).await;
    twin.logged("give each executor its own --data-dir").await;
    squatter.logged("give each executor its own --advertise").await;
    hidden.logged("set --advertise to an address that it can reach").await;

    let listed = cluster.executors().await;
    assert_eq!(listed.iter().map(|it| &it.info.as_ref().unwrap().address).collect::<Vec<_>>(), [&first.address]);
    assert_eq!(cluster.overview().await.slots, 2);
}

#[tokio::test]
async fn a_thawed_executor_has_its_late_results_refused_and_registers_again() {
    let cluster = Cluster::start(1, &["--executor-timeout", "4s"]).await;
    let frozen = cluster.executor("a").await;
    let id = cluster.submit([cluster.held_script(), TaskSpec { at_most_once: true, ..cluster.held_script() }]).await;
    cluster.has_run(2).await;
    frozen.signal(Signal::STOP);
    cluster.release();
    let _other = cluster.executor("b").await;
    let job = cluster.wait(&id).await;

    frozen.signal(Signal::CONT);
    eventually("both executors", async || (cluster.overview().await.executors == 2).then_some(()).ok_or(())).await;
    let wide = Requirements { slots: 2, ..Default::default() };
    let meet = cluster.script("touch met$0; until [ -e met0 -a -e met1 ]; do sleep 0.02; done");
    cluster.succeeds(&cluster.submit([times(2, TaskSpec { requirements: Some(wide), ..meet })]).await).await;
    assert_eq!(cluster.wait(&id).await, job);
    assert_eq!(ends_of(&cluster, &id).await, [LOST, End::ExitCode(0)]);
    assert_eq!((cluster.tasks().task(&id, 1).await.unwrap().state(), cluster.runs()), (TaskState::Lost, 3));
}

#[tokio::test]
async fn a_task_stopped_by_a_drain_waits_and_runs_again_whatever_it_exits_with() {
    let cluster = Cluster::start(1, &[]).await;
    let _drained = cluster.executor("a").await;
    let script = "trap 'exit 0' TERM; echo run >> runs; until [ -e go ]; do sleep 0.02; done";
    let id = cluster.submit([cluster.script(script)]).await;
    cluster.has_run(1).await;

    let executor_id = cluster.executors().await.remove(0).info.unwrap().executor_id;
    let drain = DrainExecutorRequest { executor_id, grace: seconds(0) };
    cluster.client().resource_manager().drain_executor(drain).await.unwrap();
    eventually("the task to wait", async || {
        let job = cluster.tasks().get(&id).await.unwrap();
        (job.waiting_reason == "every executor is draining or blocked").then_some(()).ok_or(job)
    })
    .await;

    cluster.release();
    let _added = cluster.executor("b").await;
    cluster.succeeds(&id).await;
    assert_eq!(ends_of(&cluster, &id).await, [LOST, End::ExitCode(0)]);
}
