//! A gateway's metrics, logs and request ids, through a real process.

mod logs;
mod metrics;

use tidegate_client::{Channel, Client};
use tidegate_test_backend::{Backend, ECHO_SERVICE, EchoRequest, EchoServiceClient, Script};
use tidegate_test_harness::{Process, Site};
use tonic::Code;

/// A gateway with two threads, in front of the back end `echo`.
struct Scene {
    site: Site,
    gateway: Process,
}

impl Scene {
    /// `settings` follow the back end's own table in the configuration.
    async fn new(replicas: &[&Backend], settings: &str) -> Self {
        let site = Site::new(env!("CARGO_BIN_EXE_tidegate"));
        let addresses: Vec<_> = replicas.iter().map(|replica| replica.address().to_string()).collect();
        let config = format!("[backends.echo]\naddresses = {addresses:?}\n{settings}");
        std::fs::write(site.path("gateway.toml"), config).expect("a writable directory");
        let gateway = site.serve("gateway", &site.address(), &["--config", "gateway.toml", "--threads", "2"]).await;
        let scene = Self { site, gateway };
        scene.sample("tidegate_gateway_healthy_replicas{backend=\"echo\"}", replicas.len()).await;
        scene.sample("tidegate_gateway_unresolved_names{backend=\"echo\"}", 0).await;
        scene
    }

    /// Each has a connection of its own.
    fn client(&self) -> EchoServiceClient<Channel> {
        let client = Client::new([self.gateway.address.parse().expect("an address")], None);
        EchoServiceClient::new(client.channel(ECHO_SERVICE))
    }

    async fn get(&self, path: &str) -> String {
        self.gateway.get(path).await.expect("an answer")
    }

    /// The samples whose names start with `prefix`.
    async fn samples(&self, prefix: &str) -> Vec<String> {
        let page = self.get("/_tidegate/metrics").await;
        page.lines().filter(|line| line.starts_with(prefix)).map(str::to_owned).collect()
    }

    /// Waits until a series has `value`.
    async fn sample(&self, series: &str, value: usize) {
        tidegate_test_harness::eventually(&format!("{series} to be {value}"), async || {
            let samples = self.samples("tidegate_gateway_").await;
            if samples.contains(&format!("{series} {value}")) { Ok(()) } else { Err(samples) }
        })
        .await;
    }
}

fn scripted(script: Script) -> EchoRequest {
    EchoRequest { script: Some(script), ..EchoRequest::default() }
}

fn failing(code: Code) -> EchoRequest {
    scripted(Script { code: code.into(), ..Script::default() })
}
