//! A journal with managers and executors around it, and no gateway.

use std::fs;
use std::time::Duration;

use tidegate_client::Client;
use tidegate_client::tasks::Tasks;
use tidegate_proto::internal::calls::v1::intake_service_client::IntakeServiceClient;
use tidegate_proto::internal::calls::v1::{Destination, SubmitCallRequest, intake_service_server};
use tidegate_proto::resource_manager::v1::{Executor, GetClusterRequest, GetClusterResponse, ListExecutorsRequest};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, Command, Job, JobState, SubmitJobRequest, TaskArray, TaskSpec};
use tidegate_rpc::Channel;
use tidegate_test_harness::{Process, Site, TOKEN, eventually, within_patience};

/// Longer than any test waits, so it never runs out.
pub(crate) const ENDLESS_LEASE: [&str; 2] = ["--lease", "1h"];

pub(crate) struct Cluster {
    pub(crate) journal: Process,
    pub(crate) managers: Vec<Process>,
    addresses: Vec<String>,
    pub(crate) site: Site,
}

impl Cluster {
    pub(crate) async fn start(managers: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::without_managers(managers).await;
        cluster.start_managers(flags).await;
        cluster
    }

    /// Sets addresses aside for so many.
    pub(crate) async fn without_managers(managers: usize) -> Self {
        let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
        let journal = site.serve("journal", &site.address(), &["--data-dir", "journal"]).await;
        Self { journal, managers: Vec::new(), addresses: (0..managers).map(|_| site.address()).collect(), site }
    }

    pub(crate) async fn start_managers(&mut self, flags: &[&str]) {
        while self.managers.len() < self.addresses.len() {
            self.start_manager(&self.journal.address.clone(), flags).await;
        }
    }

    pub(crate) async fn start_manager(&mut self, journal: &str, flags: &[&str]) {
        let (address, flags) = (&self.addresses[self.managers.len()], [&["--journal", journal], flags].concat());
        let manager = self.site.serve("resource-manager", address, &flags).await;
        manager.ready().await;
        self.managers.push(manager);
    }

    /// An executor of two slots, which need not have registered yet.
    pub(crate) async fn executor_with(&self, data_dir: &str, flags: &[&str]) -> Process {
        let own = ["--data-dir", data_dir, "--slots", "2", "--resource-manager", &self.addresses.join(",")];
        self.site.serve("task-executor", &self.site.address(), &[&own, flags].concat()).await
    }

    pub(crate) async fn executor(&self, data_dir: &str) -> Process {
        let executor = self.executor_with(data_dir, &[]).await;
        executor.ready().await;
        executor
    }

    pub(crate) fn client(&self) -> Client {
        client_of(&self.addresses)
    }

    pub(crate) fn tasks(&self) -> Tasks {
        self.client().tasks()
    }

    pub(crate) fn intake(&self) -> IntakeServiceClient<Channel> {
        IntakeServiceClient::new(self.client().channel(intake_service_server::SERVICE_NAME))
    }

    pub(crate) async fn overview(&self) -> GetClusterResponse {
        overview(&self.client()).await
    }

    /// The position of the active manager, and of the other one.
    pub(crate) async fn active_and_standby(&self) -> (usize, usize) {
        let address = self.overview().await.active_manager;
        let active = self.addresses.iter().position(|known| *known == address).expect("one of ours");
        (active, 1 - active)
    }

    /// One manager's own lines of its metrics page.
    pub(crate) async fn figures(&self, manager: usize) -> Vec<String> {
        let page = self.managers[manager].get("/_tidegate/metrics").await.expect("a page");
        page.lines().filter(|line| line.starts_with("tidegate_manager_")).map(str::to_owned).collect()
    }

    pub(crate) async fn executors(&self) -> Vec<Executor> {
        let mut manager = self.client().resource_manager();
        let listed = eventually("the executors", async || manager.list_executors(ListExecutorsRequest {}).await).await;
        listed.into_inner().executors
    }

    /// A shell script that runs in the test's directory.
    pub(crate) fn script(&self, text: &str) -> TaskSpec {
        let argv = ["sh", "-c", text].map(String::from).into();
        let command = Command { argv, cwd: self.site.path(""), ..Default::default() };
        TaskSpec { work: Some(Work::Command(command)), ..Default::default() }
    }

    /// Adds a line to the file `runs`, then waits for the file `go`.
    pub(crate) fn held_script(&self) -> TaskSpec {
        self.script("echo run >> runs; until [ -e go ]; do sleep 0.02; done; echo done")
    }

    pub(crate) fn release(&self) {
        fs::write(self.site.path("go"), "").expect("a file");
    }

    pub(crate) fn runs(&self) -> usize {
        fs::read_to_string(self.site.path("runs")).unwrap_or_default().lines().count()
    }

    pub(crate) async fn has_run(&self, times: usize) {
        eventually("tasks to start", async || (self.runs() >= times).then_some(()).ok_or(self.runs())).await;
    }

    pub(crate) async fn submit(&self, tasks: impl Into<Vec<TaskSpec>>) -> String {
        self.tasks().submit(job(tasks)).await.expect("the job is accepted").job_id
    }

    pub(crate) async fn wait(&self, job_id: &str) -> Job {
        within_patience("a job to end", self.tasks().wait(job_id)).await.expect("the job is known")
    }

    pub(crate) async fn succeeds(&self, job_id: &str) {
        let job = self.wait(job_id).await;
        assert_eq!(job.state(), JobState::Succeeded, "{job:?}");
    }
}

pub(crate) fn client_of<'a>(addresses: impl IntoIterator<Item = &'a String>) -> Client {
    let addresses: Vec<_> = addresses.into_iter().map(|address| address.parse().expect("an address")).collect();
    Client::new(addresses, TOKEN.parse().ok())
}

/// Each try has a deadline, since a call that was passed on to a frozen manager would wait for it.
pub(crate) async fn overview(client: &Client) -> GetClusterResponse {
    let ask = async || {
        let mut request = tonic::Request::new(GetClusterRequest {});
        request.set_timeout(Duration::from_secs(2));
        client.resource_manager().get_cluster(request).await
    };
    eventually("an active manager", ask).await.into_inner()
}

pub(crate) fn job(tasks: impl Into<Vec<TaskSpec>>) -> SubmitJobRequest {
    SubmitJobRequest { tasks: tasks.into(), ..Default::default() }
}

/// A call to the back end "shop", as a gateway would hand it over.
pub(crate) fn durable_call(job_id: &str) -> SubmitCallRequest {
    SubmitCallRequest {
        job_id: job_id.into(),
        call: Some(Call { method: "/shop.Orders/Create".into(), ..Default::default() }),
        destination: Some(Destination { backend: "shop".into(), ..Default::default() }),
        ..Default::default()
    }
}

pub(crate) fn times(count: u32, spec: TaskSpec) -> TaskSpec {
    TaskSpec { array: Some(TaskArray { count, ..Default::default() }), ..spec }
}

pub(crate) fn seconds(seconds: i64) -> Option<prost_types::Duration> {
    Some(prost_types::Duration { seconds, nanos: 0 })
}
