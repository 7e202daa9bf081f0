//! A keeper is a small helper process that runs one command at a time for the executor.
//!
//! It adopts every orphan below it, so its descendants are exactly its command's process tree, whatever sessions and
//! groups they make. It outlives a killed executor just long enough to end that tree. And since it stays small,
//! spawning costs the same however large the executor grows.
//!
//! [`Keeper`] is the executor's handle; [`run_keeper`] is the process.

mod cgroup;
mod handle;
mod launch;
mod memory;
mod process;
mod tree;

use std::time::Duration;

use bytes::Bytes;

pub(crate) use self::cgroup::Cgroups;
pub use self::handle::KeeperCommand;
pub(crate) use self::handle::{Keeper, Stopper};
pub use self::process::run_keeper;

/// A command to run. Both ends are the same binary, so these messages need no version.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Start {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub(crate) argv: Vec<Bytes>,
    #[prost(btree_map = "string, string", tag = "2")]
    pub(crate) env: std::collections::BTreeMap<String, String>,
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) cwd: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    pub(crate) stdin: Bytes,
    #[prost(uint64, optional, tag = "5")]
    pub(crate) time_limit_ms: Option<u64>,
    /// The time between SIGTERM and SIGKILL.
    #[prost(uint64, tag = "6")]
    pub(crate) grace_ms: u64,
    /// Output beyond this is read and dropped.
    #[prost(uint64, tag = "7")]
    pub(crate) wanted_bytes: u64,
    /// The time between the command's exit and SIGTERM for its helpers, the processes that it leaves behind.
    #[prost(uint64, tag = "8")]
    pub(crate) helper_grace_ms: u64,
}

/// How a command ended.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct End {
    #[prost(int32, tag = "1")]
    pub(crate) exit_code: i32,
    /// The signal that ended it, or 0.
    #[prost(int32, tag = "2")]
    pub(crate) signal: i32,
    /// Why it could not start, if so.
    #[prost(string, tag = "3")]
    pub(crate) start_error: String,
    #[prost(bool, tag = "4")]
    pub(crate) timed_out: bool,
    /// It was still running when the executor asked for a stop.
    #[prost(bool, tag = "5")]
    pub(crate) stopped: bool,
    /// Some process outlasted SIGKILL, so this keeper is of no further use.
    #[prost(bool, tag = "6")]
    pub(crate) survivors: bool,
    /// The command had exited, and its helpers had to be stopped.
    #[prost(bool, tag = "7")]
    pub(crate) helpers_stopped: bool,
    /// Some of those still had its stdout or stderr open, and so may have had more to say.
    #[prost(bool, tag = "8")]
    pub(crate) output_cut: bool,
    /// The keeper got SIGTERM meanwhile, as every process of a service does that systemd stops.
    #[prost(bool, tag = "9")]
    pub(crate) keeper_signalled: bool,
    /// Of all of its processes.
    #[prost(uint64, tag = "10")]
    pub(crate) cpu_micros: u64,
    /// Of the largest of them.
    #[prost(uint64, tag = "11")]
    pub(crate) peak_memory_bytes: u64,
}

pub(crate) fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}
