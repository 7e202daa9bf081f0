//! One server process.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::{eventually, within_patience};

/// A process that is killed when this is dropped. A failing test prints the end of its log.
pub struct Process {
    /// The address that it listens on.
    pub address: String,
    command: Command,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub(crate) fn spawn(mut command: Command, address: &str, log: PathBuf) -> Self {
        let file = File::options().create(true).append(true).open(&log).expect("a log file");
        command.stdin(Stdio::null()).stdout(file.try_clone().expect("a log file")).stderr(file).kill_on_drop(true);
        Self { address: address.to_owned(), child: command.spawn().expect("the program starts"), command, log }
    }

    /// Its process id, while it runs.
    pub fn id(&self) -> u32 {
        self.child.id().expect("the process has not been waited for")
    }

    /// Everything that it has written to stdout and stderr, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Waits until its log contains `text`.
    pub async fn logged(&self, text: &str) {
        eventually(&format!("{text:?} in the log"), async || self.log().contains(text).then_some(()).ok_or(())).await;
    }

    /// Waits until its port accepts connections.
    pub async fn listening(&mut self) {
        eventually("the port to open", async || {
            let exit = self.child.try_wait().expect("a child to ask");
            assert!(exit.is_none(), "the process for {} ended with {exit:?}", self.address);
            TcpStream::connect(&self.address).await
        })
        .await;
    }

    /// Waits until `/_tidegate/ready` answers 200.
    pub async fn ready(&self) {
        eventually(&format!("{} to be ready", self.address), async || match self.get("/_tidegate/ready").await {
            Ok(answer) if answer.split(' ').nth(1) == Some("200") => Ok(()),
            other => Err(other),
        })
        .await;
    }

    /// The whole HTTP/1 answer to a GET with no token.
    pub async fn get(&self, path: &str) -> std::io::Result<String> {
        let mut stream = TcpStream::connect(&self.address).await?;
        stream.write_all(format!("GET {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").as_bytes()).await?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await?;
        Ok(answer)
    }

    /// Sends it a signal. After SIGSTOP, it has stopped when this returns.
    pub fn signal(&self, signal: Signal) {
        let pid = self.id().try_into().ok().and_then(Pid::from_raw).expect("a process id");
        kill_process(pid, signal).expect("the process is ours");
        if signal == Signal::STOP {
            let halted = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(pid), halted).expect("a child to wait for");
        }
    }

    /// Waits for it to end.
    pub async fn exit(&mut self) -> ExitStatus {
        within_patience("the process to end", self.child.wait()).await.expect("a child to wait for")
    }

    /// Sends SIGTERM, and waits for the end.
    pub async fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exit().await
    }

    /// Sends SIGKILL if it still runs, and waits for the end.
    pub async fn kill(&mut self) {
        if self.child.id().is_some() {
            self.child.kill().await.expect("the process is ours");
        }
    }

    /// Kills it if it still runs, starts it with the same command, and waits for its port.
    pub async fn restart(&mut self) {
        self.kill().await;
        self.child = self.command.spawn().expect("the program starts");
        self.listening().await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let arguments: Vec<_> = self.command.as_std().get_args().take(2).collect();
            eprintln!("--- {arguments:?} at {}\n{}", self.address, lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}
