//! A running Tidegate to give commands to, and ways to look at processes.

use std::fs;
use std::process::{Output, Stdio};

use tidegate_client::Client;
use tidegate_client::tasks::Tasks;
use tidegate_proto::resource_manager::v1::{ExecutorState, ListExecutorsRequest};
use tidegate_test_harness::{Process, Signal, Site, TOKEN, eventually, within_patience};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

/// Short, so that tests of a lost executor are quick, and yet enough for a busy machine.
pub(crate) const EXECUTOR_TIMEOUT: [&str; 2] = ["--executor-timeout", "5s"];

pub(crate) struct Tidegate {
    /// `up`, or the gateway.
    pub(crate) front: Process,
    /// The journal and the resource manager, when they are processes of their own.
    inner: Vec<Process>,
    pub(crate) site: Site,
}

impl Tidegate {
    pub(crate) async fn up(flags: &[&str]) -> Self {
        let site = site();
        let slots: &[_] = if flags.contains(&"--slots") { &[] } else { &["--slots", "2"] };
        Self { front: site.up(&[slots, flags].concat()).await, inner: Vec::new(), site }
    }

    /// Every role but the executors, each as a process.
    pub(crate) async fn without_executors() -> Self {
        let site = site();
        let journal = site.serve("journal", &site.address(), &["--data-dir", "journal"]).await;
        let flags = [["--journal", &journal.address], EXECUTOR_TIMEOUT].concat();
        let manager = site.serve("resource-manager", &site.address(), &flags).await;
        let front = site.serve("gateway", &site.address(), &["--resource-manager", &manager.address]).await;
        Self { front, inner: vec![journal, manager], site }
    }

    /// Starts an executor, and waits until it has registered.
    pub(crate) async fn executor(&self, flags: &[&str]) -> Process {
        let address = self.site.address();
        let flags = [&["--data-dir", &format!("data-{address}"), "--resource-manager", &self.inner[1].address], flags];
        let executor = self.site.serve("task-executor", &address, &flags.concat()).await;
        executor.ready().await;
        executor
    }

    pub(crate) fn manager(&mut self) -> &mut Process {
        &mut self.inner[1]
    }

    pub(crate) fn client(&self) -> Client {
        client([&self.front])
    }

    pub(crate) fn tasks(&self) -> Tasks {
        self.client().tasks()
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.site.client(&self.front, arguments);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn spawn(&self, arguments: &[&str]) -> Child {
        self.command(arguments).spawn().unwrap()
    }

    pub(crate) async fn run(&self, arguments: &[&str]) -> Ended {
        ended(self.spawn(arguments)).await
    }

    pub(crate) async fn run_with(&self, input: &[u8], arguments: &[&str]) -> Ended {
        let mut child = self.command(arguments).stdin(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        // A command that refuses its input need not read all of it.
        tokio::join!(async move { _ = stdin.write_all(input).await }, ended(child)).1
    }

    pub(crate) async fn stdout(&self, arguments: &[&str]) -> String {
        self.site.stdout(&self.front, arguments).await
    }

    /// Submits a shell script, and returns the job's id.
    pub(crate) async fn detach(&self, flags: &[&str], script: &str) -> String {
        self.stdout(&[&["run", "--detach"], flags, &["--", "sh", "-c", script]].concat()).await.trim().to_owned()
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.site.path(name), contents).unwrap();
    }

    /// The lines of a file, once it has at least `count`.
    pub(crate) async fn lines(&self, name: &str, count: usize) -> Vec<String> {
        eventually(&format!("{count} lines in {name}"), async || {
            let text = fs::read_to_string(self.site.path(name)).unwrap_or_default();
            if text.matches('\n').count() >= count { Ok(text.lines().map(str::to_owned).collect()) } else { Err(text) }
        })
        .await
    }

    /// The id of the executor at an address, once it is in `state`.
    pub(crate) async fn executor_in(&self, executor: &Process, state: ExecutorState) -> String {
        eventually(&format!("an executor that is {state:?}"), async || {
            let listed = self.client().resource_manager().list_executors(ListExecutorsRequest {}).await;
            let all = listed.map(|listed| listed.into_inner().executors).unwrap_or_default();
            let mut infos =
                all.iter().filter(|listed| listed.state() == state).filter_map(|listed| listed.info.clone());
            infos.find(|info| info.address == executor.address).map(|info| info.executor_id).ok_or(all.clone())
        })
        .await
    }
}

/// A command that has ended.
#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: i32,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: Vec<u8>,
}

impl Ended {
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    pub(crate) fn errors(&self) -> String {
        String::from_utf8_lossy(&self.stderr).into_owned()
    }

    #[track_caller]
    pub(crate) fn expect(&self, code: i32, on_stderr: &str) -> &Self {
        let errors = self.errors();
        assert!(
            self.code == code && errors.contains(on_stderr),
            "wanted {code} and {on_stderr:?}: {} {errors}",
            self.code
        );
        self
    }
}

pub(crate) fn site() -> Site {
    Site::new(env!("CARGO_BIN_EXE_tidegate"))
}

pub(crate) fn client<'a>(servers: impl IntoIterator<Item = &'a Process>) -> Client {
    let addresses: Vec<_> = servers.into_iter().map(|server| server.address.parse().unwrap()).collect();
    Client::new(addresses, Some(TOKEN.parse().unwrap()))
}

pub(crate) async fn ended(child: Child) -> Ended {
    let Output { status, stdout, stderr } =
        within_patience("a command to end", child.wait_with_output()).await.unwrap();
    Ended { code: status.code().unwrap_or(-1), stdout, stderr }
}

/// Reads exactly `expected` from a running command.
pub(crate) async fn read_exactly(pipe: &mut Option<impl AsyncRead + Unpin>, expected: &str) {
    let mut bytes = vec![0; expected.len()];
    within_patience(expected, pipe.as_mut().unwrap().read_exact(&mut bytes)).await.unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), expected);
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

/// A zombie has no command line.
pub(crate) fn is_alive(pid: &str) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty())
}

/// Waits until no process has its working directory in the site. Servers, keepers and tasks all do.
pub(crate) async fn no_process_is_left(site: &Site) {
    eventually("every process to end", async || {
        let all = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let ours =
            all.filter(|path| fs::read_link(path.join("cwd")).is_ok_and(|cwd| cwd.starts_with(site.directory())));
        let left: Vec<_> = ours.map(|path| fs::read_to_string(path.join("cmdline"))).collect();
        if left.is_empty() { Ok(()) } else { Err(left) }
    })
    .await;
}

/// Shell text that waits until a file exists.
pub(crate) fn until(file: &str) -> String {
    format!("until [ -e {file} ]; do sleep 0.02; done")
}
