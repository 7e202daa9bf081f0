//! The files that hold records. They are written behind, and synced only for a checkpoint: until then the log has it all.
//!
//! What a file holds past the last checkpoint is never trusted, since its sync may have failed. It is written again,
//! from the log or by [`Segments::adopt`].

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use crate::disk::{Damage, Volume, blocking};
use crate::state::block::Blocks;
use crate::state::{Addition, Extent, SegmentId};

pub(super) const DIRECTORY: &str = "segments";
/// What one read takes, unless a single block is larger.
const READ_BYTES: u64 = 512 << 10;
/// What is gathered in memory, over all segments, before it is written.
const WRITE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Segments {
    volume: Volume,
    pending: Arc<Mutex<Pending>>,
    /// Keeps a removal from coming between a write and its entry in `unsynced`.
    removal: Arc<RwLock<()>>,
}

#[derive(Default)]
struct Pending {
    tails: HashMap<SegmentId, Tail>,
    tail_bytes: usize,
    /// The stretches of each file that were written since its last sync.
    unsynced: HashMap<SegmentId, Vec<Range<u64>>>,
}

/// The end of a segment that is not in its file yet.
#[derive(Clone)]
struct Tail {
    offset: u64,
    blocks: Arc<Vec<u8>>,
}

pub(super) fn file_name(id: SegmentId) -> String {
    format!("{DIRECTORY}/{:010}-{:020}.seg", id.journal, id.first_sequence)
}

fn parse_name(name: &str) -> Option<SegmentId> {
    let (journal, first_sequence) = name.strip_suffix(".seg")?.split_once('-')?;
    Some(SegmentId { journal: journal.parse().ok()?, first_sequence: first_sequence.parse().ok()? })
}

impl Segments {
    pub(crate) fn new(volume: Volume) -> Self {
        Self { volume, pending: Arc::default(), removal: Arc::default() }
    }

    /// The block at `start`, and sound ones after it up to `end`. It fails with the damage if the first is not sound.
    pub(crate) async fn read(&self, id: SegmentId, start: u64, end: u64) -> io::Result<Blocks> {
        let tail = self.pending.lock().tails.get(&id).map(|tail| {
            let skip = start.checked_sub(tail.offset).ok_or(tail.offset)?;
            let rest = tail.blocks.get(skip as usize..).unwrap_or_default();
            let first_block = crate::disk::frame::length(rest, start).unwrap_or_default() as u64;
            let wanted = end.saturating_sub(start).min(READ_BYTES).max(first_block);
            Ok(Bytes::copy_from_slice(&rest[..rest.len().min(wanted as usize)]))
        });
        let end = match tail {
            Some(Ok(bytes)) => return self.check(id, bytes, start),
            Some(Err(file_end)) => end.min(file_end),
            None => end,
        };
        let segments = self.clone();
        blocking(move || segments.read_file(id, start, end)).await
    }

    /// Up to `length` bytes, for a reader that has checksums of its own. A missing file has none.
    pub(crate) fn read_unchecked(&self, id: SegmentId, offset: u64, length: usize) -> io::Result<Bytes> {
        if let Some(tail) = self.pending.lock().tails.get(&id).filter(|tail| tail.offset <= offset) {
            let rest = tail.blocks.get((offset - tail.offset) as usize..).unwrap_or_default();
            return Ok(Bytes::copy_from_slice(&rest[..rest.len().min(length)]));
        }
        match self.volume.open(&file_name(id))?.map(|file| file.read_at(offset, length)) {
            Some(Err(error)) if Damage::of(&error).is_some() => Ok(Bytes::new()),
            bytes => bytes.unwrap_or(Ok(Bytes::new())),
        }
    }

    /// The damaged block at `offset`, if its records can still be told apart.
    pub(crate) fn read_damaged(&self, id: SegmentId, offset: u64) -> io::Result<Option<Blocks>> {
        let Some(file) = self.volume.open(&file_name(id))? else { return Ok(None) };
        Ok(Blocks::unchecked(file.read_frames(offset, crate::disk::frame::HEADER_BYTES)?, offset))
    }

    pub(crate) fn volume(&self) -> &Volume {
        &self.volume
    }

    pub(crate) fn read_file(&self, id: SegmentId, start: u64, end: u64) -> io::Result<Blocks> {
        let name = file_name(id);
        let file = self.volume.open(&name)?.ok_or_else(|| self.volume.damage(&name, start, "the file is missing"))?;
        self.check(id, file.read_frames(start, end.saturating_sub(start).min(READ_BYTES) as usize)?, start)
    }

    fn check(&self, id: SegmentId, bytes: Bytes, start: u64) -> io::Result<Blocks> {
        let damage = |problem: &str| self.volume.damage(&file_name(id), start, problem);
        let blocks = Blocks::check(bytes, start).map_err(|flaw| damage(&flaw.to_string()))?;
        if start == 0 && blocks.iter().next().is_some_and(|first| first.first_sequence != id.first_sequence) {
            return Err(damage("the file holds another segment").into());
        }
        Ok(blocks)
    }

    /// Whether the file is long enough, which is all that can be checked without reading it.
    pub(crate) fn is_present(&self, extent: &Extent) -> io::Result<bool> {
        let written = self.pending.lock().tails.get(&extent.id).map_or(extent.end.file_offset, |tail| tail.offset);
        Ok(self.volume.open(&file_name(extent.id))?.map_or(Ok(0), |file| file.len())? >= written)
    }

    /// Says whether it is time to [`Self::flush`].
    pub(super) fn add(&self, additions: Vec<Addition>) -> bool {
        let mut pending = self.pending.lock();
        for Addition { segment, offset, blocks } in additions {
            pending.tail_bytes += blocks.len();
            match pending.tails.get_mut(&segment) {
                Some(tail) => Arc::make_mut(&mut tail.blocks).extend_from_slice(&blocks),
                None => drop(pending.tails.insert(segment, Tail { offset, blocks: Arc::new(blocks) })),
            }
        }
        pending.tail_bytes >= WRITE_BYTES
    }

    pub(super) fn unwritten_bytes(&self) -> u64 {
        self.pending.lock().tail_bytes as u64
    }

    /// Writes the tails. Nothing may be added meanwhile.
    pub(super) async fn flush(&self) -> io::Result<()> {
        let (segments, tails) = (self.clone(), self.pending.lock().tails.clone());
        blocking(move || tails.iter().try_for_each(|(id, tail)| segments.write(*id, tail.offset, &tail.blocks)))
            .await?;
        let mut pending = self.pending.lock();
        (pending.tails, pending.tail_bytes) = Default::default();
        Ok(())
    }

    /// Since a file's bytes never differ from those of another copy, writing them twice or early does no harm.
    pub(crate) fn write(&self, id: SegmentId, offset: u64, blocks: &[u8]) -> io::Result<()> {
        let _no_removal = self.removal.read();
        self.volume.open_to_write(&file_name(id))?.write_at(blocks, offset)?;
        let (mut pending, end) = (self.pending.lock(), offset + blocks.len() as u64);
        let stretches = pending.unsynced.entry(id).or_default();
        match stretches.iter_mut().find(|stretch| (stretch.start..=stretch.end).contains(&offset)) {
            Some(stretch) => stretch.end = stretch.end.max(end),
            None => stretches.push(offset..end),
        }
        Ok(())
    }

    /// Like [`Self::read`], for blocks that no checkpoint has yet. It writes them again, so that the next sync covers them.
    pub(crate) async fn adopt(&self, id: SegmentId, start: u64, end: u64) -> io::Result<Blocks> {
        let (blocks, segments) = (self.read(id, start, end).await?, self.clone());
        blocking(move || segments.write(id, start, blocks.bytes()).map(|()| blocks)).await
    }

    /// Makes all that was written durable. Calls must not overlap.
    pub(super) fn sync(&self) -> io::Result<()> {
        let unsynced = std::mem::take(&mut self.pending.lock().unsynced);
        for (id, stretches) in unsynced {
            let Some(file) = self.volume.open(&file_name(id))? else { continue };
            file.sync()?;
            for stretch in stretches {
                self.read_back(id, stretch)?;
            }
        }
        self.volume.sync_directory(DIRECTORY)
    }

    /// A file is closed between its writes and its sync. If the kernel fails to write it and evicts it meanwhile, the
    /// error is forgotten and the sync succeeds. But the cached bytes are then gone too, so a read shows the loss.
    fn read_back(&self, id: SegmentId, mut stretch: Range<u64>) -> io::Result<()> {
        while !stretch.is_empty() {
            match self.read_file(id, stretch.start, stretch.end) {
                Ok(blocks) => stretch.start += blocks.file_bytes(),
                Err(error) if Damage::of(&error).is_some() => {
                    return Err(self.volume.fail(io::Error::other(format!("the disk lost a write: {error}"))));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub(super) fn list(&self) -> io::Result<Vec<SegmentId>> {
        Ok(self.volume.list(DIRECTORY)?.iter().filter_map(|name| parse_name(name)).collect())
    }

    pub(super) fn remove(&self, id: SegmentId) -> io::Result<()> {
        let _no_write = self.removal.write();
        // Its tail may yet make the file anew, and a sync would take the hole before that for a lost write.
        self.pending.lock().unsynced.remove(&id);
        self.volume.remove(&file_name(id))
    }
}
