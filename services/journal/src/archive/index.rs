//! Says where each job of the archive is. Every node builds its own from the partitions, and can do so again.
//!
//! | Key | Postings |
//! |---|---|
//! | `n`, a job's number and a part | The record's place and its job's summary |
//! | `u` and the same | A copy, unless the job is a call that succeeded, so that a scan for the others passes those by |
//! | `i` and the start of an id, or `k` and a key | The numbers of the jobs that have it |
//! | `o`, the hash of an order key and a job's number | That number |
//!
//! A posting counts only while its partition exists, so deleting a partition needs no write here. Each record only
//! adds or removes its own posting, so partitions can be read in any order.

use std::collections::HashMap;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tidegate_proto::internal::archive::v1::head::Kind;
use tidegate_proto::internal::archive::v1::query::By;
use tidegate_proto::internal::archive::v1::{Envelope, IndexState, Posting, Query, Summary, Tombstone, Totals};
use tidegate_proto::tasks::v1::{JobKind, JobState};

use super::partition::Layout;
use super::record::{self, Unreadable};
use super::totals;
use super::tree::Tree;
use crate::state::block::Blocks;

pub(crate) const DIRECTORY: &str = "index";
/// An index of any other format is built anew.
const FORMAT_VERSION: u32 = 2;
pub(super) const BY_NUMBER: u8 = b'n';
pub(super) const UNUSUAL: u8 = b'u';
const BY_ID: u8 = b'i';
const BY_KEY: u8 = b'k';
const BY_ORDER_KEY: u8 = b'o';
/// Enough that two ids are very seldom alike.
const ID_BYTES: usize = 8;
const MATCHES_PER_PREFIX: usize = 16;

pub(super) struct Index {
    directory: PathBuf,
    /// Made with the first record.
    pub(super) tree: Option<Tree>,
    pub(super) state: IndexState,
    /// It has all of one version of the archive and nothing later. Otherwise a job that has moved could be missed.
    pub(super) is_whole: bool,
    pub(super) has_unsaved_changes: bool,
}

/// A record that counts.
#[derive(Clone)]
pub(super) struct Row {
    pub(super) number: u64,
    pub(super) part: u32,
    pub(super) posting: Posting,
}

/// Some records of one partition, each with its offset and length.
pub(super) struct Stretch {
    pub(super) partition: u64,
    start: u64,
    pub(super) heads: Vec<(Kind, u64, u32)>,
    /// Where the next stretch begins.
    pub(super) end: u64,
}

impl Stretch {
    pub(super) fn of(partition: u64, offset: u64, blocks: &Blocks) -> Result<Self, Unreadable> {
        let mut heads = Vec::new();
        for (place, bytes) in blocks.placed_records().filter(|(_, bytes)| !record::is_filler(bytes)) {
            heads.push((record::head(&bytes)?.0, offset + place as u64, bytes.len() as u32));
        }
        Ok(Self { partition, start: offset, heads, end: offset + blocks.file_bytes() })
    }
}

impl Row {
    /// All that is known of a record without reading it.
    pub(super) fn envelope(&self) -> Envelope {
        let Posting { summary, more_parts, lost, .. } = self.posting.clone();
        Envelope { number: self.number, part: self.part, summary, more_parts, lost, ..Envelope::default() }
    }

    pub(super) fn has_expired(&self, now: u64) -> bool {
        self.posting.summary.as_ref().is_some_and(|summary| summary.expires_at != 0 && summary.expires_at <= now)
    }
}

impl Index {
    /// An empty one, for the data directory `root`. It touches no file yet.
    pub(super) fn new(root: &Path) -> Self {
        let state = IndexState { format_version: FORMAT_VERSION, ..IndexState::default() };
        Self { directory: root.join(DIRECTORY), tree: None, state, is_whole: false, has_unsaved_changes: false }
    }

    /// The one that was saved in `root`, as of its last flush.
    pub(super) fn open(root: &Path, cluster_id: u64) -> io::Result<Self> {
        let empty = Self::new(root);
        let (tree, state) = Tree::open(&empty.directory)?;
        let state = state.unwrap_or(IndexState { cluster_id, ..empty.state.clone() });
        if (state.format_version, state.cluster_id) != (FORMAT_VERSION, cluster_id) {
            return Err(io::Error::other("it is of another format or another cluster"));
        }
        tree.set_partitions(state.partitions.keys().copied().collect());
        Ok(Self { tree: Some(tree), state, ..empty })
    }

    /// Where reading is to go on in a partition.
    pub(super) fn end_of(&self, partition: u64) -> u64 {
        self.state.partitions.get(&partition).map_or(0, |state| state.end)
    }

    /// Takes in records on the way to `layout`, and is whole once it has them all.
    pub(super) fn advance(&mut self, layout: &Layout, stretches: Vec<Stretch>, cluster_id: u64) -> io::Result<()> {
        if layout.version < self.state.version {
            return Ok(());
        }
        self.is_whole = false;
        if layout.version > 0 {
            if self.tree.is_none() {
                self.tree = Some(Tree::open(&self.directory)?.0);
            }
            self.has_unsaved_changes |= self.state.version != layout.version || !stretches.is_empty();
            (self.state.version, self.state.cluster_id) = (layout.version, cluster_id);
            self.adopt(layout);
        }
        for Stretch { partition, start, heads, end } in stretches {
            if start != self.end_of(partition) {
                continue;
            }
            for (head, offset, length) in heads {
                match head {
                    Kind::Envelope(envelope) => {
                        self.add(envelope, Posting { partition, offset, length, ..Posting::default() })?
                    }
                    Kind::Tombstone(tombstone) => self.remove(partition, tombstone)?,
                }
            }
            self.state.partitions.entry(partition).or_default().end = end;
        }
        self.is_whole = layout.partitions.iter().all(|partition| self.end_of(partition.id) >= partition.file_bytes);
        Ok(())
    }

    /// Gives the tree to flush, if anything has changed since the last time.
    pub(super) fn seal(&mut self) -> Option<Tree> {
        let tree = self.tree.clone().filter(|_| std::mem::take(&mut self.has_unsaved_changes))?;
        tree.seal(&self.state);
        Some(tree)
    }

    pub(super) fn totals(&self) -> Totals {
        totals::sum(self.state.partitions.values().filter_map(|partition| partition.totals.as_ref()))
    }

    pub(super) fn row(&self, number: u64, part: u32) -> io::Result<Option<Row>> {
        let posting = self.postings(&row_key(BY_NUMBER, number, part))?.pop();
        Ok(posting.map(|posting| Row { number, part, posting }))
    }

    /// Every part of a job.
    pub(super) fn rows(&self, number: u64) -> io::Result<Vec<Row>> {
        let Some(first) = self.row(number, 0)? else { return Ok(Vec::new()) };
        let more = (1..=first.posting.more_parts).filter_map(|part| self.row(number, part).transpose());
        [Ok(first.clone())].into_iter().chain(more).collect()
    }

    pub(super) fn find(&self, query: &Query, now: u64) -> io::Result<Vec<Row>> {
        let postings = match &query.by {
            Some(By::Id(start)) if start.len() < ID_BYTES => self.first_postings(&id_key(start))?,
            Some(By::Id(id)) => self.postings(&id_key(id))?,
            Some(By::Key(key)) => self.postings(&key_key(key))?,
            Some(By::KeyPrefix(prefix)) => self.first_postings(&key_key(prefix))?,
            Some(By::Number(number)) => vec![Posting { number: *number, ..Posting::default() }],
            None => Vec::new(),
        };
        let mut numbers: Vec<u64> = postings.iter().map(|posting| posting.number).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let rows = numbers.into_iter().filter_map(|number| self.row(number, query.part).transpose());
        rows.filter(|row| !row.as_ref().is_ok_and(|row| row.has_expired(now))).collect()
    }

    fn first_postings(&self, prefix: &[u8]) -> io::Result<Vec<Posting>> {
        let mut postings = Vec::new();
        for entry in self.tree.iter().flat_map(|tree| tree.range(starting_with(prefix))) {
            postings.extend(entry?.1.into_iter().filter(|posting| self.counts(posting)));
            if postings.len() >= MATCHES_PER_PREFIX {
                break;
            }
        }
        Ok(postings)
    }

    fn adopt(&mut self, layout: &Layout) {
        let mut before = std::mem::take(&mut self.state.partitions);
        let kept =
            layout.partitions.iter().map(|partition| (partition.id, before.remove(&partition.id).unwrap_or_default()));
        self.state.partitions = kept.collect();
        self.state.stale_records += before.values().map(|deleted| deleted.records).sum::<u64>();
        if let Some(tree) = &self.tree {
            tree.set_partitions(self.state.partitions.keys().copied().collect());
        }
    }

    fn add(&mut self, envelope: Envelope, place: Posting) -> io::Result<()> {
        let Envelope { number, part, summary, id, key, more_parts, lost, .. } = envelope;
        let (partition, posting) = (place.partition, Posting { summary, more_parts, lost, ..place });
        self.state.highest_number = self.state.highest_number.max(number);
        let state = self.state.partitions.entry(partition).or_default();
        state.records += 1;
        state.live_bytes += u64::from(posting.length);
        totals::count(state.totals.get_or_insert_default(), &posting, part, u64::saturating_add);

        let names = [(!id.is_empty()).then(|| id_key(&id)), (!key.is_empty()).then(|| key_key(&key))];
        let calls = posting.summary.iter().filter(|_| part == 0).flat_map(|summary| &summary.calls);
        let order_keys = calls.filter(|call| call.order_key != 0).map(|call| order_key(call.order_key, number));
        for name in names.into_iter().flatten().chain(order_keys) {
            self.update(&name, |postings| {
                postings.retain(|other| (other.partition, other.number) != (partition, number));
                postings.push(Posting { partition, number, ..Posting::default() });
            })?;
        }
        if is_unusual(&posting, part) {
            self.update(&row_key(UNUSUAL, number, part), |postings| postings.push(posting.clone()))?;
        }
        self.update(&row_key(BY_NUMBER, number, part), |postings| postings.push(posting))
    }

    fn remove(&mut self, partition: u64, Tombstone { number, part, offset, erase }: Tombstone) -> io::Result<()> {
        let take = |postings: &mut Vec<Posting>| {
            let position =
                postings.iter().position(|posting| (posting.partition, posting.offset) == (partition, offset));
            position.map(|position| postings.remove(position))
        };
        let Some(posting) = self.update(&row_key(BY_NUMBER, number, part), take)? else { return Ok(()) };
        if is_unusual(&posting, part) {
            self.update(&row_key(UNUSUAL, number, part), take)?;
        }
        let state = self.state.partitions.entry(partition).or_default();
        state.live_bytes -= u64::from(posting.length);
        state.dead_bytes += u64::from(posting.length);
        state.has_erased |= erase;
        totals::count(state.totals.get_or_insert_default(), &posting, part, u64::saturating_sub);
        Ok(())
    }

    fn update<T>(&self, key: &[u8], change: impl FnOnce(&mut Vec<Posting>) -> T) -> io::Result<T> {
        let mut postings = self.postings(key)?;
        let outcome = change(&mut postings);
        if let Some(tree) = &self.tree {
            tree.set(key, postings);
        }
        Ok(outcome)
    }

    fn postings(&self, key: &[u8]) -> io::Result<Vec<Posting>> {
        let mut postings = self.tree.as_ref().map_or(Ok(Vec::new()), |tree| tree.get(key))?;
        postings.retain(|posting| self.counts(posting));
        Ok(postings)
    }

    pub(super) fn counts(&self, posting: &Posting) -> bool {
        self.state.partitions.contains_key(&posting.partition)
    }
}

/// The number, part, id and key of each record of a partition that cannot be read. It reads the whole index.
pub(super) fn records_in(tree: &Tree, partition: u64) -> io::Result<Vec<Envelope>> {
    let of_table = |table| tree.range(starting_with(&[table]));
    let mut names = HashMap::<(u8, u64), Bytes>::new();
    for entry in of_table(BY_ID).chain(of_table(BY_KEY)) {
        let (key, postings) = entry?;
        for posting in postings.iter().filter(|posting| posting.partition == partition) {
            names.insert((key[0], posting.number), Bytes::copy_from_slice(&key[1..]));
        }
    }
    let mut records = Vec::new();
    for entry in of_table(BY_NUMBER) {
        let (key, postings) = entry?;
        if postings.iter().any(|posting| posting.partition == partition) {
            let (number, part) = parse_row_key(&key);
            let [id, key] = [BY_ID, BY_KEY].map(|table| names.remove(&(table, number)).unwrap_or_default());
            records.push(Envelope { number, part, id, key, ..Envelope::default() });
        }
    }
    Ok(records)
}

fn is_unusual(posting: &Posting, part: u32) -> bool {
    let is_usual = |summary: &Summary| (summary.kind(), summary.state()) == (JobKind::DurableCall, JobState::Succeeded);
    part == 0 && !posting.summary.as_ref().is_some_and(is_usual)
}

pub(super) fn row_key(table: u8, number: u64, part: u32) -> Vec<u8> {
    let mut key = [&[table][..], &number.to_be_bytes()].concat();
    if part > 0 {
        key.extend(part.to_be_bytes());
    }
    key
}

pub(super) fn parse_row_key(key: &[u8]) -> (u64, u32) {
    let number = key.get(1..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_be_bytes(*bytes));
    (number, key.get(9..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u32::from_be_bytes(*bytes)))
}

fn id_key(id: &[u8]) -> Vec<u8> {
    [&[BY_ID], &id[..id.len().min(ID_BYTES)]].concat()
}

pub(super) fn key_key(key: &[u8]) -> Vec<u8> {
    [&[BY_KEY], key].concat()
}

pub(super) fn order_key(hash: u64, number: u64) -> Vec<u8> {
    [&[BY_ORDER_KEY][..], &hash.to_be_bytes(), &number.to_be_bytes()].concat()
}

/// No key is as long as the end of this range.
pub(super) fn starting_with(prefix: &[u8]) -> RangeInclusive<Vec<u8>> {
    prefix.to_vec()..=[prefix, &[u8::MAX; 64]].concat()
}
