//! A node's data directory: its identity, the log, the last checkpoint and the segments. It knows nothing of consensus.

pub(crate) mod backup;
pub(crate) mod checkpoint;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
pub(crate) mod identity;
pub(crate) mod log;
mod machine;
pub(crate) mod repair;
mod segments;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod verify;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tidegate_proto::internal::journal::v1::{Checkpoint, Identity};
use tidegate_rpc::{LARGEST_DISK_RESERVE, default_disk_reserve};

use self::checkpoint::Checkpoints;
use self::identity::IdentityFile;
use self::log::Log;
use self::log::recovery::{Recovered, recover};
pub(crate) use self::machine::Backlog;
use self::machine::Machine;
pub(crate) use self::segments::Segments;
use crate::disk::{Volume, blocking};

/// The version of every file in a data directory, and of a backup.
pub(crate) const FORMAT_VERSION: u32 = 1;
/// Such as a deletion, which must get in while anything can.
pub(crate) const SMALL_WRITE: u64 = 64 << 10;

pub(crate) struct Store {
    pub(crate) volume: Volume,
    pub(crate) identity: IdentityFile,
    pub(crate) log: Log,
    pub(crate) machine: Machine,
    pub(crate) segments: Segments,
    checkpoints: Checkpoints,
    reserve: u64,
    /// The room that the last write to be refused needed, until there is as much.
    lacked: AtomicU64,
}

/// What a data directory holds, apart from its segments.
struct Contents {
    identity: Option<Identity>,
    checkpoint: Option<Checkpoint>,
    log: Recovered,
}

impl Contents {
    /// Changes nothing. A file that is missing while others show that it existed is damage.
    fn read(volume: &Volume) -> io::Result<Self> {
        let identity = identity::load(volume)?;
        let checkpoint: Option<Checkpoint> = volume.load(checkpoint::FILE)?;
        let log = recover(volume)?;
        let applied = checkpoint.as_ref().and_then(|checkpoint| checkpoint.applied);
        let has_data = checkpoint.is_some() || log.index.vote.is_some() || log.index.len() > 0;
        let (name, problem) = match &identity {
            None if has_data || !volume.list(segments::DIRECTORY)?.is_empty() => (identity::FILE, "it is missing"),
            Some(identity) if log.files.is_empty() && (has_data || !identity.rejoining) => {
                (log::DIRECTORY, "its files are missing")
            }
            _ if log.index.purged.map(|id| id.index) > applied.map(|id| id.index) => {
                (checkpoint::FILE, "it is missing, or older than the log")
            }
            _ => return Ok(Self { identity, checkpoint, log }),
        };
        Err(volume.damage(name, 0, problem).into())
    }
}

impl Store {
    /// Reads the log and the checkpoint, but no segment, so its time does not grow with the records kept.
    pub(crate) fn open(volume: Volume, reserve: Option<u64>) -> io::Result<Arc<Self>> {
        let Contents { identity, checkpoint, log } = Contents::read(&volume)?;
        // A crash may have come between installing a leader's checkpoint and dropping the log that it replaces.
        let applied = checkpoint.as_ref().and_then(|checkpoint| checkpoint.applied);
        let replaced = applied.filter(|&applied| log.index.purged != Some(applied) && !log.index.holds(applied));
        volume.create_directory(segments::DIRECTORY)?;
        let log = Log::start(&volume, log)?;
        if let Some(applied) = replaced {
            log.truncate_from(applied.index);
            log.purge(applied);
        }
        let identity = match identity {
            Some(identity) => identity,
            None => {
                let fresh = identity::fresh();
                identity::save(&volume, &fresh).map(|()| fresh)?
            }
        };
        let segments = Segments::new(volume.clone());
        Ok(Arc::new(Self {
            lacked: AtomicU64::new(0),
            reserve: reserve.unwrap_or(default_disk_reserve(volume.space()?.total)),
            identity: IdentityFile::new(volume.clone(), identity),
            machine: Machine::new(segments.clone(), checkpoint.as_ref()),
            checkpoints: Checkpoints::new(checkpoint),
            volume,
            log,
            segments,
        }))
    }

    /// Makes a damaged directory that of a new node which must join its old cluster, and returns where the old files
    /// went. It changes nothing and returns `None` if no other node is known, from the directory or from `has_peers`.
    pub(crate) fn set_aside(volume: &Volume, has_peers: bool) -> io::Result<Option<String>> {
        let old = identity::load(volume).ok().flatten().filter(|old| old.cluster_id != 0);
        if !old.as_ref().map_or(has_peers, |old| !old.peers.is_empty()) {
            return Ok(None);
        }
        let Identity { cluster_id, peers, .. } = old.unwrap_or_default();
        let new = Identity { cluster_id, peers, rejoining: true, ..identity::fresh() };
        let aside = format!("damaged-{:016x}", new.node_id);
        volume.create_directory(&aside)?;
        // The segments of the same cluster stay: what is sound in them need not be fetched again.
        let unwanted = [checkpoint::FILE, checkpoint::COPY, log::DIRECTORY]
            .into_iter()
            .chain((cluster_id == 0).then_some(segments::DIRECTORY));
        // The new id comes first, since the old one must never run without the old log.
        identity::save(volume, &new)?;
        let present = volume.list("")?;
        for name in unwanted.filter(|name| present.iter().any(|present| present == name)) {
            volume.rename(name, &format!("{aside}/{name}"))?;
        }
        volume.sync_directory(&aside)?;
        volume.sync_directory("").map(|()| Some(aside))
    }

    pub(crate) async fn update_identity(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Identity) + Send + 'static,
    ) -> io::Result<()> {
        let store = self.clone();
        blocking(move || store.identity.update(change)).await
    }

    /// Whether `room` is too little for the largest append on a disk of the usual size, or for one that was refused.
    pub(crate) fn is_nearly_full(&self, room: u64) -> bool {
        room < self.lacked.load(Ordering::Relaxed) || room <= self.last_of_reserve()
    }

    /// Forgets a refused append, once `room` would have been enough for it.
    pub(crate) fn note_room(&self, room: u64) {
        _ = self.lacked.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |lacked| (room >= lacked).then_some(0));
    }

    pub(crate) fn note_lack(&self, room: u64) {
        self.lacked.store(room, Ordering::Relaxed);
    }

    pub(crate) fn reserve(&self) -> u64 {
        self.reserve
    }

    /// The bytes that can still be written, the reserve included.
    pub(crate) fn free(&self) -> u64 {
        let free = self.volume.space().map_or(u64::MAX, |space| space.free);
        if self.volume.is_stalled() { 0 } else { free.saturating_sub(self.segments.unwritten_bytes()) }
    }

    /// The bytes that users may still fill before the reserve.
    pub(crate) fn room(&self) -> u64 {
        self.free().saturating_sub(self.reserve)
    }

    /// The part of the reserve that even the roles' own records leave alone, so that a checkpoint fits.
    pub(crate) fn last_of_reserve(&self) -> u64 {
        self.reserve.min(LARGEST_DISK_RESERVE) / 16
    }

    /// Whether a follower can write `bytes` of records to the log and to their segments, and still make a checkpoint.
    pub(crate) fn can_take(&self, bytes: u64) -> bool {
        let margin = if bytes <= SMALL_WRITE { 0 } else { 4 * self.last_of_reserve() };
        self.free() > margin + 2 * bytes
    }
}

pub(crate) fn is_data_directory(volume: &Volume) -> io::Result<bool> {
    Ok(volume
        .list("")?
        .iter()
        .any(|name| [identity::FILE, checkpoint::FILE, segments::DIRECTORY].contains(&name.as_str())))
}

fn check_version(version: u32, of: &Path) -> io::Result<()> {
    if version == FORMAT_VERSION {
        return Ok(());
    }
    let of = of.display();
    let message =
        format!("{of} has format version {version}, and this Tidegate reads {FORMAT_VERSION}; use a newer one");
    Err(io::Error::new(io::ErrorKind::Unsupported, message))
}
