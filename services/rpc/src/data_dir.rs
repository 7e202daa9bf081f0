//! A directory that one process owns.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::file;

const LOCK: &str = "lock";

/// The default reserve of a large disk.
pub const LARGEST_DISK_RESERVE: u64 = 256 << 20;

/// The free bytes at which a disk of `total` bytes counts as full, unless `--disk-reserve` says otherwise.
pub fn default_disk_reserve(total: u64) -> u64 {
    LARGEST_DISK_RESERVE.min(total / 8)
}

/// A locked directory. The lock ends with this value or with the process.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

/// Why a data directory cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DataDirError {
    /// Another process has it.
    #[error("the data directory {} is locked by another Tidegate process; stop it, or give another --data-dir", .0.display())]
    Locked(PathBuf),
    /// It cannot be made or written.
    #[error("cannot write to the data directory {}: {cause}; fix it, or give another --data-dir", path.display())]
    Unwritable {
        /// The directory.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

impl DataDir {
    /// Creates the directory if need be, for its owner alone, and locks it.
    pub fn lock(path: &Path) -> Result<Self, DataDirError> {
        let unwritable = |cause| DataDirError::Unwritable { path: path.to_owned(), cause };
        let absolute = std::path::absolute(path).map_err(unwritable)?;
        create_durably(&absolute).map_err(unwritable)?;
        let lock = create_private(&absolute.join(LOCK)).map_err(unwritable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: absolute, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(DataDirError::Locked(path.to_owned())),
            Err(TryLockError::Error(cause)) => Err(unwritable(cause)),
        }
    }

    /// The absolute path of the directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Replaces a small file, with mode 0600. After a crash it holds the old bytes or the new.
    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<(), DataDirError> {
        let replace = || {
            let mut draft = NamedTempFile::new_in(&self.path)?;
            draft.write_all(bytes)?;
            file::replace_with(draft, &self.path.join(name))
        };
        replace().map_err(|cause| DataDirError::Unwritable { path: self.path.clone(), cause })
    }
}

fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

/// A synced file is still lost in a power cut if the entry of a directory above it was never synced.
fn create_durably(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    // An earlier process may have ended before its syncs. Only its lock file shows that it did those above.
    let levels = if path.join(LOCK).exists() { 1 } else { usize::MAX };
    for directory in path.ancestors().take(levels) {
        // A directory that we may not read, or on a file system that cannot be synced, is not of our making.
        let foreign = [ErrorKind::PermissionDenied, ErrorKind::InvalidInput, ErrorKind::ReadOnlyFilesystem];
        if let Err(error) = File::open(directory).and_then(|directory| directory.sync_all())
            && !foreign.contains(&error.kind())
        {
            return Err(error);
        }
    }
    Ok(())
}
