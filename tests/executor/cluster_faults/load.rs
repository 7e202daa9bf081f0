//! The work that goes on during the faults. Each item is repeated, under its id or key, until it is acknowledged.

use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use tidegate_client::Client;
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Command, SubmitJobRequest, TaskArray, TaskCounts, TaskSpec};
use tidegate_test_backend::{ECHO_SERVICE, EchoRequest, EchoServiceClient, Script};
use tidegate_test_harness::eventually;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Request, Response, Status};

/// A frozen gateway never answers.
const TRY_LIMIT: Duration = Duration::from_secs(3);

/// Notes its run, and takes one of two locks that belong to its executor's process, which is its keeper's parent.
const TASK: &str = r#"
    read -r _ _ _ executor _ < /proc/$PPID/stat
    exec 9> slot.$executor.0
    flock -n 9 || { exec 9> slot.$executor.1; flock -n 9 || echo $executor >> overfull; }
    echo $TIDEGATE_JOB_ID $TIDEGATE_TASK_INDEX $TIDEGATE_TASK_ATTEMPT >> runs
    sleep 600 9>&- > /dev/null 2>&1 &
    sleep $0
    exit $1
"#;

pub(super) struct Job {
    pub(super) id: String,
    /// As they were reported when it ended.
    pub(super) counts: TaskCounts,
    pub(super) at_most_once: bool,
    pub(super) exit_code: i32,
    pub(super) cancelled: bool,
}

pub(super) struct Call {
    pub(super) id: String,
    pub(super) request: EchoRequest,
    pub(super) delayed: bool,
    pub(super) at_most_once: bool,
}

/// An answer that is not an outage is a fault of its own.
pub(super) async fn insist<T>(what: &str, call: impl AsyncFn() -> Result<T, Status>) -> T {
    eventually(what, async || match timeout(TRY_LIMIT, call()).await {
        Ok(Err(status)) if status.code() != Code::Unavailable => panic!("{what} failed: {status}"),
        answer => answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer"))),
    })
    .await
}

/// Waits for each job before the next, so that a few of these keep every slot busy and yet build no backlog.
pub(super) async fn submit_jobs(
    gateways: &Client,
    user: usize,
    directory: &Path,
    mut random: Rng,
    done: &CancellationToken,
) -> Vec<Job> {
    let (tasks, mut jobs) = (gateways.tasks(), Vec::new());
    while !done.is_cancelled() {
        let (count, at_most_once) = (random.u32(1..5), random.u8(..3) == 0);
        let (seconds, exit_code) = (["0", "0", "0.1", "0.5", "2"][random.usize(..5)], i32::from(random.u8(..5) == 0));
        let argv = ["sh", "-c", TASK, seconds, &exit_code.to_string()].map(str::to_owned).to_vec();
        let task = TaskSpec {
            work: Some(Work::Command(Command {
                argv,
                cwd: directory.to_str().unwrap().to_owned(),
                ..Default::default()
            })),
            array: Some(TaskArray { count, ..Default::default() }),
            at_most_once,
            ..Default::default()
        };
        let job = SubmitJobRequest {
            request_id: format!("job-{user}-{}", jobs.len()),
            tasks: vec![task],
            ..Default::default()
        };
        let id = insist("a submission", async || tasks.submit(job.clone()).await).await.job_id;
        sleep(Duration::from_millis(random.u64(..300))).await;
        let cancelled = random.u8(..10) == 0;
        if cancelled {
            insist("a cancel", async || tasks.cancel(&id).await).await;
        }
        let counts = insist("a job's end", async || tasks.wait(&id).await).await.counts.unwrap();
        assert_eq!(counts.total, count);
        jobs.push(Job { id, counts, at_most_once, exit_code, cancelled });
    }
    jobs
}

pub(super) async fn make_calls(gateways: &Client, user: usize, mut random: Rng, done: &CancellationToken) -> Vec<Call> {
    let mut calls = Vec::new();
    while !done.is_cancelled() {
        let code = if random.u8(..5) == 0 { Code::NotFound } else { Code::Ok };
        let script = Script { delay_ms: [0, 0, 200, 1000][random.usize(..4)], code: code as _, ..Default::default() };
        let request =
            EchoRequest { text: format!("call-{user}-{}", calls.len()), script: Some(script), ..Default::default() };
        let mut call =
            Call { id: String::new(), request, delayed: random.u8(..3) == 0, at_most_once: random.u8(..3) == 0 };
        let client = EchoServiceClient::new(gateways.channel(ECHO_SERVICE));
        let accepted = insist("a durable call", async || client.clone().echo(durably(&call, "async")).await).await;
        call.id = job_id(&accepted);
        calls.push(call);
        // By now an earlier call may be anywhere: waiting, parked, on its way to the archive, or in it.
        let earlier = &calls[calls.len() - 1 - random.usize(..calls.len().min(20))];
        let repeat = insist("a repeat", async || client.clone().echo(durably(earlier, "async")).await).await;
        assert_eq!(job_id(&repeat), earlier.id, "{} was accepted twice", earlier.request.text);
        sleep(Duration::from_millis(random.u64(..300))).await;
    }
    calls
}

pub(super) fn durably(call: &Call, mode: &str) -> Request<EchoRequest> {
    let mut request = Request::new(call.request.clone());
    request.metadata_mut().insert("tidegate-durable", mode.parse().unwrap());
    request.metadata_mut().insert("idempotency-key", call.request.text.parse().unwrap());
    if call.delayed {
        request.metadata_mut().insert("tidegate-delay", "3s".parse().unwrap());
    }
    if call.at_most_once {
        request.metadata_mut().insert("tidegate-attempts", "1".parse().unwrap());
    }
    request
}

pub(super) fn job_id<T>(response: &Response<T>) -> String {
    response.metadata().get("tidegate-job").unwrap().to_str().unwrap().to_owned()
}
