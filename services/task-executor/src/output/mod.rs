//! The output of commands, on disk.
//!
//! An attempt that writes anything gets one file: [`MAGIC`], then a frame for each chunk in the order of writing, then
//! perhaps a cut that says why the rest was dropped, then an end. Files are not synced, so a power cut can leave one
//! short or with holes. A checksum follows each frame, and a file without an end is reported as incomplete.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use bytes::Bytes;
use parking_lot::Mutex;
use tidegate_proto::tasks::v1::{OutputChunk, OutputStream};
use tidegate_rpc::default_disk_reserve;
use tokio::sync::watch;

pub(crate) use self::reader::ReadError;
pub(crate) use self::writer::Writer;
use crate::frame::Kind;

/// The last byte is the format's version.
const MAGIC: &[u8; 8] = b"TGOUTPT\x02";
/// Begins a file whose frames have no checksums.
const MAGIC_V1: &[u8; 8] = b"TGOUTPT\x01";
const CHECKSUM_BYTES: usize = 4;
/// Even a tiny file takes a block, so the total counts whole blocks.
const BLOCK_BYTES: u64 = 4096;
const MAX_FILES: usize = 1_000_000;
/// Output stops at this many reserves of free space, so before the journal refuses calls, which it does at two.
const RESERVES_LEFT_FREE: u64 = 3;

/// How much output an executor keeps.
#[derive(Clone, Copy, Debug)]
pub struct OutputLimits {
    /// What an attempt writes beyond this is dropped.
    pub task_bytes: u64,
    /// The oldest finished output is deleted to stay under this. If running tasks fill it alone, theirs is cut.
    pub total_bytes: u64,
    /// Older output is deleted.
    pub retention: Duration,
    /// The journal's `--disk-reserve`, if that is given and the two share a disk.
    pub disk_reserve: Option<u64>,
}

/// Clones share the files.
#[derive(Clone)]
pub(crate) struct Store(Arc<Shared>);

struct Shared {
    directory: PathBuf,
    limits: OutputLimits,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    /// The files that may still grow.
    live: HashMap<Arc<str>, watch::Receiver<Progress>>,
    /// Oldest first.
    finished: VecDeque<Finished>,
    used_bytes: u64,
}

#[derive(Default)]
struct Progress {
    /// How much of the file holds whole frames.
    length: u64,
    /// Why output was dropped, if the file could not be made to say so.
    unmarked_cut: Option<String>,
}

struct Finished {
    name: Arc<str>,
    bytes: u64,
    at: SystemTime,
}

impl Store {
    /// Takes over what an earlier run left in `directory`. It blocks.
    pub(crate) fn open(directory: PathBuf, limits: OutputLimits) -> io::Result<Self> {
        let mut finished = Vec::new();
        for entry in fs::read_dir(&directory)? {
            let entry = entry?;
            let (metadata, name) = (entry.metadata()?, entry.file_name().to_string_lossy().into());
            finished.push(Finished {
                name,
                bytes: metadata.len().next_multiple_of(BLOCK_BYTES),
                at: metadata.modified()?,
            });
        }
        finished.sort_by_key(|file| file.at);
        let used_bytes = finished.iter().map(|file| file.bytes).sum();
        let ledger = Mutex::new(Ledger { finished: finished.into(), used_bytes, ..Ledger::default() });
        Ok(Self(Arc::new(Shared { directory, limits, ledger })))
    }

    /// Deletes what is older than the retention. It blocks.
    pub(crate) fn expire(&self, now: SystemTime) {
        let is_old = |file: &Finished| now.duration_since(file.at).is_ok_and(|age| age > self.0.limits.retention);
        while self.delete_oldest_if(|ledger| ledger.finished.front().is_some_and(is_old)) {}
    }

    /// Deletes the output of jobs that have ended. It blocks.
    pub(crate) fn delete_jobs(&self, job_ids: &[String]) {
        let jobs: HashSet<String> = job_ids.iter().map(|job_id| job_name(job_id)).collect();
        let mut ledger = self.0.ledger.lock();
        let is_deleted = |file: &Finished| file.name.split_once('.').is_some_and(|(job, _)| jobs.contains(job));
        let (deleted, kept): (VecDeque<_>, _) = std::mem::take(&mut ledger.finished).into_iter().partition(is_deleted);
        ledger.finished = kept;
        ledger.used_bytes -= deleted.iter().map(|file| file.bytes).sum::<u64>();
        drop(ledger);
        deleted.iter().for_each(|file| self.remove(&file.name));
    }

    /// Whether the disk can take `bytes` more, and still has room for calls and jobs.
    fn disk_has_room(&self, bytes: u64) -> bool {
        // A file system that keeps no count reports a size of 0.
        let Some(disk) = rustix::fs::statvfs(&self.0.directory).ok().filter(|disk| disk.f_blocks > 0) else {
            return true;
        };
        let reserve =
            self.0.limits.disk_reserve.unwrap_or(default_disk_reserve(disk.f_blocks.saturating_mul(disk.f_frsize)));
        disk.f_bavail.saturating_mul(disk.f_frsize) >= reserve.saturating_mul(RESERVES_LEFT_FREE).saturating_add(bytes)
    }

    /// What counts against the total.
    pub(crate) fn used_bytes(&self) -> u64 {
        self.0.ledger.lock().used_bytes
    }

    /// Counts `bytes` more against the total, deleting old output to make room. Returns whether there was room.
    fn reserve(&self, bytes: u64) -> bool {
        let total = self.0.limits.total_bytes;
        self.0.ledger.lock().used_bytes += bytes;
        while self.delete_oldest_if(|ledger| ledger.used_bytes > total || ledger.finished.len() >= MAX_FILES) {}
        let mut ledger = self.0.ledger.lock();
        let fits = ledger.used_bytes <= total || !ledger.finished.is_empty();
        if !fits {
            ledger.used_bytes -= bytes;
        }
        fits
    }

    fn delete_oldest_if(&self, condition: impl Fn(&Ledger) -> bool) -> bool {
        let mut ledger = self.0.ledger.lock();
        let Some(oldest) = condition(&ledger).then(|| ledger.finished.pop_front()).flatten() else { return false };
        ledger.used_bytes -= oldest.bytes;
        drop(ledger);
        self.remove(&oldest.name);
        true
    }

    fn remove(&self, name: &str) {
        if let Err(error) = fs::remove_file(self.path(name))
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(file = %self.path(name).display(), %error, "cannot delete output");
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.directory.join(name)
    }
}

/// The name of an attempt's output.
pub(crate) fn name(job_id: &str, index: u32, attempt: u32) -> String {
    format!("{}.{index}.{attempt}", job_name(job_id))
}

/// A job id is from outside, so only its letters and digits are kept as they are.
fn job_name(job_id: &str) -> String {
    job_id.chars().take(64).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect()
}

fn checksum(kind: Kind, payload: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&[kind as u8]);
    hasher.update(payload);
    hasher.finalize().to_le_bytes()
}

/// A chunk as the API has it.
pub(crate) fn chunk(stream: Kind, data: Bytes) -> OutputChunk {
    let stream = if stream == Kind::Stdout { OutputStream::Stdout } else { OutputStream::Stderr };
    OutputChunk { stream: stream.into(), data }
}
