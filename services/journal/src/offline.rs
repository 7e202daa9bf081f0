//! Works on a data directory whose node is stopped.

use std::io::{self, Read, Write};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use tidegate_rpc::DataDir;

use crate::disk::{RealDisk, Volume};
pub use crate::store::verify::Report;
use crate::store::{backup, verify};

/// Checks every byte that the node would rely on.
pub fn verify(data_dir: &Path) -> io::Result<Report> {
    let (_lock, volume) = lock_existing(data_dir)?;
    verify::verify(&volume)
}

/// Checks every byte of a backup, and fails at the first damage. `name` stands for the backup in errors.
pub fn verify_backup(backup: impl Read, name: &Path) -> io::Result<Report> {
    backup::verify(backup, name)
}

/// Writes a backup of all that one node holds, also of writes that it never saw acknowledged.
/// This is the way back for a cluster that has lost its majority for good.
pub async fn back_up(data_dir: &Path, mut backup: impl Write) -> io::Result<()> {
    let (_lock, volume) = lock_existing(data_dir)?;
    let store = backup::open_with_whole_log(volume).await?;
    let mut parts = pin!(backup::stream(store.hold_journals(), |id, start, end| store.segments.read(id, start, end)));
    while let Some(part) = parts.try_next().await? {
        backup.write_all(&part)?;
    }
    Ok(())
}

/// Makes an empty directory that of the only node of a new cluster, and returns how many journals users have in it.
/// `name` stands for the backup in errors.
pub async fn restore(data_dir: &Path, backup: impl Read, name: &Path) -> io::Result<usize> {
    let (_lock, volume) = lock(data_dir)?;
    backup::restore(&volume, backup, name).await
}

fn lock(data_dir: &Path) -> io::Result<(DataDir, Volume)> {
    let lock = DataDir::lock(data_dir).map_err(io::Error::other)?;
    let volume = Volume::new(Arc::new(RealDisk), lock.path());
    Ok((lock, volume))
}

/// A mistyped path is left as it was.
fn lock_existing(data_dir: &Path) -> io::Result<(DataDir, Volume)> {
    if crate::store::is_data_directory(&Volume::new(Arc::new(RealDisk), data_dir))? {
        return lock(data_dir);
    }
    let message = format!("{} holds no journal; give the --data-dir of a journal node", data_dir.display());
    Err(io::Error::new(io::ErrorKind::NotFound, message))
}
