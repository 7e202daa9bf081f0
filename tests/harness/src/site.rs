//! The addresses, files and environment of one test.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use tempfile::TempDir;
use tokio::process::Command;

use crate::{Process, within_patience};

/// The `TIDEGATE_TOKEN` of every process.
pub const TOKEN: &str = "test-token";

/// Below the range from which the system picks ports, so that no outgoing connection takes one.
const FIRST_PORT: u16 = 21_000;

/// A loopback IP address and a directory that belong to one test, so its ports stay free across restarts.
pub struct Site {
    program: PathBuf,
    directory: TempDir,
    host: Ipv4Addr,
    next_port: AtomicU16,
    _claim: TcpListener,
}

/// The four roles as separate processes.
pub struct Cluster {
    /// The journal's nodes.
    pub journals: Vec<Process>,
    /// The resource managers.
    pub managers: Vec<Process>,
    /// The task executors.
    pub executors: Vec<Process>,
    /// The gateways.
    pub gateways: Vec<Process>,
}

impl Site {
    /// `program` is `env!("CARGO_BIN_EXE_tidegate")`.
    pub fn new(program: impl Into<PathBuf>) -> Self {
        let mut hosts =
            (0..1000).map(|_| Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)));
        let (host, claim) = hosts
            .find_map(|host| Some((host, TcpListener::bind((host, FIRST_PORT - 1)).ok()?)))
            .expect("these tests need all of 127.0.0.0/8 on the loopback interface, as on Linux");
        let directory = tempfile::tempdir().expect("a temporary directory");
        Self { program: program.into(), directory, host, next_port: FIRST_PORT.into(), _claim: claim }
    }

    /// An address that nothing else will use.
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.next_port.fetch_add(1, Ordering::Relaxed))
    }

    /// The test's directory, which is also the home and working directory of its processes.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// A path in the test's directory, as text for an argument.
    pub fn path(&self, name: &str) -> String {
        self.directory().join(name).to_string_lossy().into_owned()
    }

    /// `tidegate` with these arguments, and an environment of `PATH`, `HOME` and the token.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(arguments).current_dir(self.directory()).stdin(Stdio::null()).kill_on_drop(true).env_clear();
        command.envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "TIDEGATE_LOG"));
        command.env("HOME", self.directory()).env("TIDEGATE_TOKEN", TOKEN).env("RUST_BACKTRACE", "1");
        command
    }

    /// A command that calls `server`.
    pub fn client(&self, server: &Process, arguments: &[&str]) -> Command {
        let mut command = self.command(arguments);
        command.env("TIDEGATE_ENDPOINT", &server.address);
        command
    }

    /// Runs a command that calls `server` to its end.
    pub async fn run(&self, server: &Process, arguments: &[&str]) -> Output {
        let output = within_patience(&format!("{arguments:?}"), self.client(server, arguments).output()).await;
        output.expect("the program starts")
    }

    /// The stdout of a command that must succeed.
    pub async fn stdout(&self, server: &Process, arguments: &[&str]) -> String {
        let output = self.run(server, arguments).await;
        assert!(output.status.success(), "{arguments:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).expect("text")
    }

    /// Starts any server, and waits until it listens on `address`.
    pub async fn start(&self, command: Command, address: &str) -> Process {
        let mut process = Process::spawn(command, address, self.directory().join(format!("{address}.log")));
        process.listening().await;
        process
    }

    /// Starts `tidegate serve ROLE --listen ADDRESS` with more flags.
    pub async fn serve(&self, role: &str, address: &str, flags: &[&str]) -> Process {
        self.start(self.command(&[&["serve", role, "--listen", address], flags].concat()), address).await
    }

    /// Starts `tidegate up` on a new address, with its data in `up`.
    pub async fn up(&self, flags: &[&str]) -> Process {
        let (address, data) = (self.address(), self.path("up"));
        self.start(self.command(&[&["up", "--listen", &address, "--data-dir", &data], flags].concat()), &address).await
    }

    /// Starts so many journal nodes, managers, executors of two slots, and gateways. A role's data is at `path(address)`.
    pub async fn cluster(&self, sizes: [usize; 4], gateway_flags: &[&str]) -> Cluster {
        let addresses = sizes.map(|size| (0..size).map(|_| self.address()).collect::<Vec<_>>());
        let [journals, managers, _, gateways] = addresses.each_ref().map(|addresses| addresses.join(","));
        let mut cluster = Cluster { journals: vec![], managers: vec![], executors: vec![], gateways: vec![] };
        for address in &addresses[0] {
            let flags = ["--data-dir", &self.path(address), "--peers", &journals];
            cluster.journals.push(self.serve("journal", address, &flags).await);
        }
        for address in &addresses[1] {
            cluster.managers.push(self.serve("resource-manager", address, &["--journal", &journals]).await);
        }
        for address in &addresses[2] {
            let data = self.path(address);
            let mut flags = vec!["--data-dir", &data, "--resource-manager", &managers, "--slots", "2"];
            flags.extend(optional("--gateway", &gateways));
            cluster.executors.push(self.serve("task-executor", address, &flags).await);
        }
        for address in &addresses[3] {
            let mut flags = gateway_flags.to_vec();
            flags.extend(optional("--journal", &journals).chain(optional("--resource-manager", &managers)));
            cluster.gateways.push(self.serve("gateway", address, &flags).await);
        }
        cluster
    }
}

fn optional<'a>(flag: &'a str, value: &'a str) -> impl Iterator<Item = &'a str> {
    [flag, value].into_iter().filter(|_| !value.is_empty())
}
