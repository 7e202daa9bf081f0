//! The executor's end of a keeper. Its calls block.

use std::ffi::OsString;
use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use prost::Message;

use super::cgroup::Cgroup;
use super::memory::Limited;
use super::{Cgroups, End, Start};
use crate::frame::{self, Kind};

/// About what a keeper itself is charged, which is not its command's to pay.
const OWN_MEMORY: u64 = 2 << 20;

/// A command line that calls [`run_keeper`](super::run_keeper), once `--run-as=USER` and a cgroup are added as needed.
#[derive(Clone, Debug)]
pub struct KeeperCommand {
    /// The program.
    pub program: PathBuf,
    /// Its arguments.
    pub args: Vec<OsString>,
}

/// Dropping it ends the process and its command's tree, and waits for that.
pub(crate) struct Keeper {
    process: Child,
    cgroup: Option<Cgroup>,
    limited: Option<Limited>,
    replies: BufReader<UnixStream>,
    orders: Arc<UnixStream>,
    payload: Vec<u8>,
}

/// Stops a running command from another thread.
pub(crate) struct Stopper(Arc<UnixStream>);

impl Keeper {
    pub(crate) fn spawn(command: &KeeperCommand, cgroups: Option<&Cgroups>) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let replies = BufReader::new(ours.try_clone()?);
        let cgroup = cgroups.map(Cgroups::next);
        let process = Command::new(&command.program)
            .arg0("tidegate")
            .args(&command.args)
            .args(cgroup.as_ref().map(|Cgroup(path)| path))
            // Ours holds the token.
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { process, cgroup, limited: None, replies, orders: Arc::new(ours), payload: Vec::new() })
    }

    /// Holds its next command to `bytes`, if `cgroups` can. It is then of no use for another.
    pub(crate) fn limit_memory(&mut self, cgroups: &Cgroups, bytes: u64) -> io::Result<()> {
        if let Some((controller, cgroup)) = cgroups.memory.as_ref().zip(self.cgroup.as_ref()) {
            self.limited = Some(controller.limit(cgroup, self.process.id(), bytes.saturating_add(OWN_MEMORY))?);
        }
        Ok(())
    }

    pub(crate) fn has_run_out_of_memory(&self) -> bool {
        self.limited.as_ref().is_some_and(Limited::was_passed)
    }

    /// Sends a command. An error means that it did not start.
    pub(crate) fn start(&mut self, start: &Start) -> io::Result<Stopper> {
        (&*self.orders).write_all(&frame::encode(Kind::Start, &start.encode_to_vec()))?;
        Ok(Stopper(self.orders.clone()))
    }

    /// Hands the command's output to `output` until it ends. An error means that the keeper died.
    pub(crate) fn wait(&mut self, mut output: impl FnMut(Kind, &[u8])) -> io::Result<End> {
        loop {
            match frame::read(&mut self.replies, &mut self.payload)? {
                Kind::End => return Ok(End::decode(&self.payload[..])?),
                kind => output(kind, &self.payload),
            }
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.orders.shutdown(Shutdown::Both);
        let _ = self.process.wait();
        self.cgroup.as_ref().inspect(|cgroup| cgroup.destroy());
    }
}

impl Stopper {
    /// Sends SIGTERM to the tree, and SIGKILL after the grace period. A keeper that has died is noticed by its reader.
    pub(crate) fn stop(self) {
        let _ = (&*self.0).write_all(&frame::encode(Kind::Stop, &[]));
    }
}
