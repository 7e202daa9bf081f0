//! Where each entry of the log is, and a copy of the newest.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use prost::Message;
use tidegate_proto::internal::journal::v1::{Entry, LogId, Vote};

use super::id_of;
use crate::disk::File;

/// Enough that applying, and replicating to a follower that keeps up, never read the disk.
const CACHE_BYTES: usize = 16 << 20;
const CACHE_ENTRIES: usize = 1024;

/// The frame that holds an entry.
#[derive(Clone)]
pub(super) struct Place {
    pub(super) file: Arc<File>,
    pub(super) offset: u64,
}

pub(super) enum Found {
    Cached(Entry),
    Stored(LogId, Place),
}

#[derive(Debug, thiserror::Error)]
#[error("entry {found} follows entry {last}")]
pub(super) struct Hole {
    last: u64,
    found: u64,
}

#[derive(Default)]
pub(in crate::store) struct Index {
    pub(in crate::store) vote: Option<Vote>,
    pub(in crate::store) purged: Option<LogId>,
    pub(super) committed: Option<LogId>,
    /// With no place until it is written.
    slots: VecDeque<(LogId, Option<Place>)>,
    /// The entries of the last slots, which include all that have no place, and their sizes.
    cache: VecDeque<(Entry, usize)>,
    cache_bytes: usize,
}

impl Index {
    pub(in crate::store) fn first(&self) -> Option<LogId> {
        self.slots.front().map(|(id, _)| *id)
    }

    pub(in crate::store) fn last(&self) -> Option<LogId> {
        self.slots.back().map(|(id, _)| *id).or(self.purged)
    }

    pub(in crate::store) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(in crate::store) fn holds(&self, id: LogId) -> bool {
        self.position(id.index).is_some_and(|position| self.slots[position].0 == id)
    }

    pub(super) fn first_in(&self, range: &Range<u64>) -> Option<Found> {
        let index = range.start.max(self.first()?.index);
        let position = self.position(index).filter(|_| index < range.end)?;
        match (position.checked_sub(self.first_cached()), &self.slots[position]) {
            (Some(cached), _) => Some(Found::Cached(self.cache[cached].0.clone())),
            (None, (id, place)) => Some(Found::Stored(*id, place.clone()?)),
        }
    }

    /// At most the bytes that wait to be written, when there are many.
    pub(super) fn unwritten_bytes(&self) -> usize {
        self.cache_bytes.saturating_sub(CACHE_BYTES)
    }

    pub(super) fn push_unwritten(&mut self, entry: Entry) -> Result<(), Hole> {
        self.push(id_of(&entry), None)?;
        let size = entry.encoded_len();
        self.cache_bytes += size;
        self.cache.push_back((entry, size));
        Ok(())
    }

    /// Only for recovery, while nothing is cached.
    pub(super) fn push_written(&mut self, id: LogId, place: Place) -> Result<(), Hole> {
        self.push(id, Some(place))
    }

    pub(super) fn note_written(&mut self, entries: &[Entry], place: &Place) {
        for id in entries.iter().map(id_of) {
            if let Some(position) = self.position(id.index).filter(|&position| self.slots[position].0 == id) {
                self.slots[position].1 = Some(place.clone());
            }
        }
        while (self.cache_bytes > CACHE_BYTES || self.cache.len() > CACHE_ENTRIES)
            && self.slots[self.first_cached()].1.is_some()
        {
            self.cache_bytes -= self.cache.pop_front().map_or(0, |(_, size)| size);
        }
    }

    pub(super) fn truncate_from(&mut self, index: u64) {
        while self.slots.pop_back_if(|(id, _)| id.index >= index).is_some() {
            self.cache_bytes -= self.cache.pop_back().map_or(0, |(_, size)| size);
        }
    }

    pub(super) fn purge(&mut self, through: LogId) {
        self.purged = Some(through);
        while self.slots.pop_front_if(|(id, _)| id.index <= through.index).is_some() {
            if self.cache.len() > self.slots.len() {
                self.cache_bytes -= self.cache.pop_front().map_or(0, |(_, size)| size);
            }
        }
    }

    fn push(&mut self, id: LogId, place: Option<Place>) -> Result<(), Hole> {
        if let Some((last, _)) = self.slots.back().filter(|(last, _)| last.index.checked_add(1) != Some(id.index)) {
            return Err(Hole { last: last.index, found: id.index });
        }
        self.slots.push_back((id, place));
        Ok(())
    }

    fn first_cached(&self) -> usize {
        self.slots.len() - self.cache.len()
    }

    fn position(&self, index: u64) -> Option<usize> {
        let position = usize::try_from(index.checked_sub(self.first()?.index)?).ok()?;
        (position < self.slots.len()).then_some(position)
    }
}
