//! A gateway process with a configuration file.

use std::fs;
use std::net::SocketAddr;

use tidegate_proto::gateway::v1::{GetStatusRequest, GetStatusResponse, ReplicaState, SchemaSource};
use tidegate_test_harness::{Process, Signal, Site, TOKEN, eventually};

use super::Caller;

const FILE: &str = "gateway.toml";

pub(crate) struct Gateway {
    pub(crate) process: Process,
    pub(crate) site: Site,
}

/// The start of a back end's table, to which more keys can be added.
pub(crate) fn backend_table(name: &str, replicas: &[SocketAddr]) -> String {
    format!("[backends.{name}]\naddresses = {:?}\n", replicas.iter().map(ToString::to_string).collect::<Vec<_>>())
}

impl Gateway {
    pub(crate) fn site() -> Site {
        Site::new(env!("CARGO_BIN_EXE_tidegate"))
    }

    /// One thread, so that all callers share its connections to the one back end, `echo`. `more` follows its table.
    pub(crate) async fn before(replicas: &[SocketAddr], more: &str) -> Self {
        Self::at(Self::site(), 1, &(backend_table("echo", replicas) + more)).await
    }

    /// Two threads.
    pub(crate) async fn start(config: &str) -> Self {
        Self::at(Self::site(), 2, config).await
    }

    pub(crate) async fn at(site: Site, threads: usize, config: &str) -> Self {
        fs::write(site.path(FILE), config).expect("a writable directory");
        let flags = ["--config", FILE, "--threads", &threads.to_string()];
        let gateway = Self { process: site.serve("gateway", &site.address(), &flags).await, site };
        gateway.settled().await;
        gateway
    }

    pub(crate) async fn caller(&self) -> Caller {
        Caller::connect(&self.process.address).await
    }

    pub(crate) async fn status(&self) -> GetStatusResponse {
        let (path, bearer) = ("/tidegate.gateway.v1.GatewayService/GetStatus", format!("Bearer {TOKEN}"));
        self.caller().await.call(path, &GetStatusRequest {}, &[("authorization", &bearer)]).await.messages().remove(0)
    }

    pub(crate) async fn until(&self, what: &str, holds: impl Fn(&GetStatusResponse) -> bool) -> GetStatusResponse {
        eventually(what, async || {
            let status = self.status().await;
            if holds(&status) { Ok(status) } else { Err(Box::new(status)) }
        })
        .await
    }

    /// Waits until so many calls to back ends are in flight.
    pub(crate) async fn carrying(&self, calls: u32) {
        self.until("the calls", |status| status.backends.iter().map(|backend| backend.calls).sum::<u32>() == calls)
            .await;
    }

    pub(crate) async fn sees(&self, replica: SocketAddr, state: ReplicaState) {
        self.until(&format!("{replica} to be {state:?}"), |status| {
            let mut replicas = status.backends.iter().flat_map(|backend| &backend.replicas);
            replicas.any(|found| found.address == replica.to_string() && found.state() == state)
        })
        .await;
    }

    /// Waits until every replica has been checked, and every back end that is up has said what it serves.
    pub(crate) async fn settled(&self) {
        self.until("the first checks", |status| {
            status.backends.iter().all(|backend| {
                let any = |state| backend.replicas.iter().any(|replica| replica.state() == state);
                let learnt = backend.schema_source() != SchemaSource::Pending;
                !any(ReplicaState::Unchecked) && (learnt || !any(ReplicaState::Serving))
            })
        })
        .await;
    }

    /// Replaces the file in one step.
    pub(crate) fn write(&self, config: &str) {
        fs::write(self.site.path("next.toml"), config).expect("a writable directory");
        fs::rename(self.site.path("next.toml"), self.site.path(FILE)).expect("a writable directory");
    }

    /// Replaces the file, sends SIGHUP, and waits until that has had its effect.
    pub(crate) async fn reload(&self, config: &str) {
        let before = self.status().await.config_generation;
        self.write(config);
        self.process.signal(Signal::HUP);
        self.until("the reload", |status| status.config_generation > before).await;
    }

    pub(crate) fn resident_mib(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).expect("Linux");
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).expect("a running process");
        line.trim_end_matches("kB").trim().parse::<usize>().expect("a number") >> 10
    }
}
