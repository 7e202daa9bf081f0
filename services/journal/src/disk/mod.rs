//! Files: the system calls behind a trait, what to do when they fail, and the checksummed frame that every file is
//! made of.

mod damage;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
#[allow(clippy::unwrap_used, reason = "only tests and fuzzing use it")]
pub(crate) mod forgetful;
pub(crate) mod frame;
mod real;
mod volume;

use std::io;
use std::path::Path;

pub use self::damage::Damage;
pub(crate) use self::real::RealDisk;
pub(crate) use self::volume::{File, Volume, is_shortage};

/// A file system. Nothing is durable until it is synced: a file's bytes by the file, its name by its directory.
pub(crate) trait Disk: Send + Sync + 'static {
    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn DiskFile>>;
    fn list(&self, directory: &Path) -> io::Result<Vec<String>>;
    /// Succeeds if it exists.
    fn create_directory(&self, directory: &Path) -> io::Result<()>;
    fn sync_directory(&self, directory: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn space(&self, directory: &Path) -> io::Result<Space>;
}

pub(crate) trait DiskFile: Send + Sync {
    fn len(&self) -> io::Result<u64>;
    /// Reads some bytes, and none only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn truncate(&self, len: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Read,
    /// Creates the file if need be, and keeps what it holds.
    Write,
}

#[derive(Clone, Copy)]
pub(crate) struct Space {
    pub(crate) free: u64,
    pub(crate) total: u64,
}

/// Runs file operations where they hold up no other task.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
