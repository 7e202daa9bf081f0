//! Works on a data directory whose node is stopped.

use std::io::{self, Read, Write};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use tidegate_proto::internal::archive::v1::Totals;
use tidegate_rpc::DataDir;

use crate::archive;
use crate::disk::{RealDisk, Volume};
use crate::state::{Owner, State};
pub use crate::store::repair::Finding;
pub use crate::store::verify::Report;
use crate::store::{Segments, backup, repair, verify};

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

/// What a backup held.
pub struct Restored {
    /// Users' journals.
    pub journals: usize,
    /// The ended jobs in the archive.
    pub archived_jobs: u64,
    /// The ended calls in the archive.
    pub archived_calls: u64,
    index: archive::offline::BuiltIndex,
    state: State,
    segments: Segments,
}

impl Restored {
    /// Whether the job or call with this number is among the archive's ended ones.
    pub fn has_archived(&self, number: u64) -> io::Result<bool> {
        self.index.has_ended(number)
    }

    /// Gives `visit` each record of one of the roles' own journals.
    pub fn read_system_journal(&self, name: &str, mut visit: impl FnMut(Bytes) -> io::Result<()>) -> io::Result<()> {
        for extent in self.state.get(Owner::System, name).iter().flat_map(|journal| journal.extents(0)) {
            let mut offset = 0;
            while offset < extent.end.file_offset {
                let blocks = self.segments.read_file(extent.id, offset, extent.end.file_offset)?;
                offset += blocks.file_bytes();
                blocks.placed_records().try_for_each(|(_, record)| visit(record))?;
            }
        }
        Ok(())
    }
}

/// Makes an empty directory that of the only node of a new cluster. `name` stands for the backup in errors.
pub async fn restore(data_dir: &Path, backup: impl Read, name: &Path) -> io::Result<Restored> {
    let (_lock, volume) = lock(data_dir)?;
    let (state, cluster_id) = match backup::restore(&volume, backup, name).await {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists && crate::store::is_data_directory(&volume)? => {
            let advice =
                format!("{} holds a part of the backup, so delete it before you restore again", data_dir.display());
            return Err(io::Error::new(error.kind(), format!("{error}; {advice}")));
        }
        outcome => outcome?,
    };
    let segments = Segments::new(volume);
    let index = archive::offline::build_index(&segments, &state, cluster_id)?;
    let Totals { jobs, calls, .. } = index.totals();
    Ok(Restored {
        journals: state.list_after("").count(),
        archived_jobs: jobs,
        archived_calls: calls,
        index,
        state,
        segments,
    })
}

/// What it would take for the only node of a cluster to run again. Its directory is locked until this is dropped.
pub struct Repair {
    plan: repair::Plan,
    _lock: DataDir,
}

impl Repair {
    /// Reads every file, and changes none of the journal's.
    pub fn plan(data_dir: &Path) -> io::Result<Self> {
        let (_lock, volume) = lock_existing(data_dir)?;
        Ok(Self { plan: repair::Plan::of(volume, &archive::offline::Stopped)?, _lock })
    }

    /// Each piece of damage, with what the repair does about it.
    pub fn findings(&self) -> &[Finding] {
        &self.plan.findings
    }

    /// Makes the repair.
    pub async fn apply(self) -> io::Result<()> {
        self.plan.apply().await
    }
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
