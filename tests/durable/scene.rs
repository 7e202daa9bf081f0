//! `tidegate up`, its configuration and its back ends.

use tidegate_proto::calls::v1::call_service_client::CallServiceClient;
use tidegate_proto::calls::v1::{DurableCall, GetCallRequest, call_service_server};
use tidegate_test_backend::{Backend, EchoRequest, EchoResponse, EchoServiceClient, Options};
use tidegate_test_harness::{Process, Signal, Site, eventually, raw, within_patience};
use tokio::net::TcpStream;
use tonic::{Response, Status};

use crate::{ASYNC, Metadata, anonymous, echo_client, job_id, request};

const CONFIG: &str = "gateway.toml";

/// `tidegate up` in front of back ends that start only when asked.
pub(crate) struct Scene {
    pub(crate) site: Site,
    pub(crate) up: Process,
    /// They stand for `$0`, `$1` and `$2` in configurations and flags.
    pub(crate) addresses: [String; 3],
}

/// A configuration with the back end `echo` at the first address. `settings` follow its own table.
pub(crate) fn with_echo(settings: &str) -> String {
    format!("[backends.echo]\naddresses = ['$0']\nservices = ['test.*']\n{settings}")
}

impl Scene {
    pub(crate) async fn new(settings: &str) -> Self {
        Self::configured(&with_echo(settings)).await
    }

    pub(crate) async fn configured(config: &str) -> Self {
        Self::at(Site::new(env!("CARGO_BIN_EXE_tidegate")), config, &[]).await
    }

    pub(crate) async fn at(site: Site, config: &str, flags: &[&str]) -> Self {
        let addresses = [(); 3].map(|()| site.address());
        Self { up: start(&site, &addresses, config, flags).await, site, addresses }
    }

    /// Kills it, and starts it on the same data with another configuration and other flags.
    pub(crate) async fn restart_as(&mut self, config: &str, flags: &[&str]) {
        self.up.kill().await;
        self.up = start(&self.site, &self.addresses, config, flags).await;
    }

    pub(crate) async fn reload(&self, config: &str) {
        let reloads = || self.up.log().matches("reloaded the configuration").count();
        let before = reloads();
        write_config(&self.site, &self.addresses, config);
        self.up.signal(Signal::HUP);
        eventually("the reload", async || (reloads() > before).then_some(()).ok_or(())).await;
    }

    pub(crate) async fn backend(&self) -> Backend {
        self.backend_at(0, Options::default()).await
    }

    pub(crate) async fn backend_at(&self, place: usize, options: Options) -> Backend {
        let listen = self.addresses[place].parse().expect("an address");
        Options { listen, name: format!("at {place}"), ..options }.start().await
    }

    pub(crate) async fn echo(
        &self,
        message: EchoRequest,
        metadata: Metadata<'_>,
    ) -> Result<Response<EchoResponse>, Status> {
        within_patience("an answer", echo_client(&self.up).echo(request(message, metadata))).await
    }

    /// The same call, with this `:authority`.
    pub(crate) async fn echo_as(
        &self,
        authority: &str,
        message: EchoRequest,
        metadata: Metadata<'_>,
    ) -> Result<Response<EchoResponse>, Status> {
        let transport = tower::service_fn(async |request: tidegate_rpc::Request| {
            raw::send(TcpStream::connect(&self.up.address).await?, true, authority, request).await
        });
        let mut client = EchoServiceClient::new(transport);
        within_patience("an answer", client.echo(request(message, metadata))).await
    }

    /// Makes an `async` call, and returns its job id.
    pub(crate) async fn submit(&self, message: EchoRequest, metadata: Metadata<'_>) -> String {
        job_id(self.echo(message, &[metadata, &[ASYNC]].concat()).await.expect("the call is accepted").metadata())
    }

    pub(crate) async fn get(&self, job_id: &str, wait_seconds: i64) -> Result<DurableCall, Status> {
        let wait = Some(prost_types::Duration { seconds: wait_seconds, nanos: 0 });
        let mut client = CallServiceClient::new(anonymous(&self.up, call_service_server::SERVICE_NAME));
        Ok(client.get_call(GetCallRequest { job_id: job_id.into(), wait }).await?.into_inner().call.expect("a call"))
    }

    pub(crate) async fn ended(&self, job_id: &str) -> DurableCall {
        let call = self.get(job_id, 60).await.expect("the call is known");
        assert!(call.end_time.is_some(), "{call:?}");
        call
    }

    /// Waits until a call says that it waits for this `reason`.
    pub(crate) async fn waits_for(&self, job_id: &str, reason: &str) {
        eventually(reason, async || {
            let call = self.get(job_id, 0).await.expect("the call is known");
            assert_eq!(call.end_time, None, "{call:?}");
            if call.detail.contains(reason) { Ok(()) } else { Err(call.detail) }
        })
        .await;
    }

    pub(crate) async fn status_shows(&self, text: &str) {
        eventually(text, async || {
            let status = String::from_utf8_lossy(&self.site.run(&self.up, &["status"]).await.stdout).into_owned();
            if status.contains(text) { Ok(()) } else { Err(status) }
        })
        .await;
    }

    /// What a command prints, which must succeed.
    pub(crate) async fn command(&self, arguments: &[&str]) -> String {
        self.site.stdout(&self.up, arguments).await
    }

    /// What a command that must fail says about that.
    pub(crate) async fn failure(&self, arguments: &[&str]) -> String {
        let output = self.site.run(&self.up, arguments).await;
        assert!(!output.status.success(), "{arguments:?} succeeded");
        String::from_utf8_lossy(&output.stderr).into_owned()
    }

    /// Every file of the data directory, as text.
    pub(crate) fn on_disk(&self) -> String {
        let files = walkdir::WalkDir::new(self.site.path("up")).into_iter().flatten();
        files.filter_map(|file| Some(String::from_utf8_lossy(&std::fs::read(file.path()).ok()?).into_owned())).collect()
    }
}

async fn start(site: &Site, addresses: &[String; 3], config: &str, flags: &[&str]) -> Process {
    write_config(site, addresses, config);
    let flags: Vec<_> = flags.iter().map(|flag| with_addresses(flag, addresses)).collect();
    let flags: Vec<_> =
        ["--config", CONFIG, "--no-commands"].into_iter().chain(flags.iter().map(String::as_str)).collect();
    site.up(&flags).await
}

fn write_config(site: &Site, addresses: &[String; 3], config: &str) {
    std::fs::write(site.path("new.toml"), with_addresses(config, addresses)).expect("a writable directory");
    std::fs::rename(site.path("new.toml"), site.path(CONFIG)).expect("a writable directory");
}

fn with_addresses(text: &str, addresses: &[String; 3]) -> String {
    (0..).zip(addresses).fold(text.to_owned(), |text, (place, address)| text.replace(&format!("${place}"), address))
}
