//! Watches the roles of this process, and stops them in order.

use std::process::ExitCode;
use std::sync::LazyLock;
use std::task::Poll;

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tidegate_rpc::{Node, Running};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::signals::StopSignals;

/// The limit on open files before the supervisor raised it.
pub(crate) static INHERITED_FILE_LIMIT: LazyLock<Rlimit> = LazyLock::new(|| getrlimit(Resource::Nofile));

struct Role {
    name: &'static str,
    shutdown: CancellationToken,
    running: Running,
}

pub(crate) struct Supervisor {
    roles: Vec<Role>,
    reload: Box<dyn Fn()>,
    hangup: Signal,
    stop: StopSignals,
}

impl Supervisor {
    /// Takes over the signals, so that one that arrives during the start is kept.
    pub(crate) fn new() -> anyhow::Result<Self> {
        // The usual soft limit of 1,024 descriptors is far below the stated limits on connections.
        let files = *INHERITED_FILE_LIMIT;
        match setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }) {
            Ok(()) => tracing::debug!(limit = files.maximum, "raised the limit on open files"),
            Err(error) => tracing::warn!(%error, "cannot raise the limit on open files"),
        }
        let stop = StopSignals::new()?;
        Ok(Self { roles: Vec::new(), reload: Box::new(|| ()), hangup: signal(SignalKind::hangup())?, stop })
    }

    /// Roles stop in the reverse of the order in which they were added.
    pub(crate) fn add(&mut self, name: &'static str, node: &Node, running: Running) {
        self.roles.push(Role { name, shutdown: node.shutdown.clone(), running });
    }

    /// Adds a role that stops only after the one that was added last.
    pub(crate) fn add_before_last(&mut self, name: &'static str, node: &Node, running: Running) {
        let last = self.roles.pop();
        self.add(name, node, running);
        self.roles.extend(last);
    }

    pub(crate) fn on_hangup(&mut self, reload: impl Fn() + 'static) {
        self.reload = Box::new(reload);
    }

    /// Runs until a signal or a role's failure, or not at all if the start failed, and then stops every role.
    pub(crate) async fn run(mut self, started: anyhow::Result<()>) -> anyhow::Result<ExitCode> {
        let mut outcome = if started.is_ok() { self.watch().await } else { started };
        while let Some(Role { name, shutdown, running }) = self.roles.pop() {
            shutdown.cancel();
            tokio::select! {
                stopped = running => outcome = outcome.and(stopped.map_err(|error| anyhow!("the {name} failed: {error}"))),
                _ = self.stop.next() => return Err(anyhow!("stopped by a second signal before the {name} had finished")),
            }
        }
        outcome.map(|()| ExitCode::SUCCESS)
    }

    async fn watch(&mut self) -> anyhow::Result<()> {
        loop {
            let ended = std::future::poll_fn(|cx| {
                let mut polls = self.roles.iter_mut().map(|role| role.running.poll_unpin(cx)).enumerate();
                polls
                    .find(|(_, poll)| poll.is_ready())
                    .map_or(Poll::Pending, |(index, poll)| poll.map(|end| (index, end)))
            });
            tokio::select! {
                _ = self.hangup.recv() => (self.reload)(),
                _ = self.stop.next() => {
                    tracing::info!("stopping");
                    return Ok(());
                }
                (index, end) = ended => {
                    let name = self.roles.remove(index).name;
                    return end.map_err(anyhow::Error::from_boxed).with_context(|| format!("the {name} stopped"));
                }
            }
        }
    }
}
