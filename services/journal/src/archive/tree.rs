//! The embedded store under the index: an LSM tree from keys to postings.
//!
//! It has no log of its own. A flush is atomic, and after a crash the index reads the partitions on from the last one.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use bytes::Buf;
use lsm_tree::compaction::filter::Context;
use lsm_tree::compaction::{CompactionFilter, Factory, ItemAccessor, Leveled, Verdict};
use lsm_tree::config::{CompressionPolicy, PinningPolicy};
use lsm_tree::{AbstractTree, AnyTree, Cache, CompressionType, Config, Guard, SeqNo, SequenceNumberCounter, Slice};
use prost::Message;
use tidegate_proto::internal::archive::v1::{IndexState, Posting, Postings};

/// With the memtable, this is all the memory that the index takes, whatever its size. It is small, because it also keeps
/// the blocks of tables that have been merged away, and a miss costs only a read from the kernel's cache.
const CACHE_BYTES: u64 = 16 << 20;
const TABLE_BYTES: u64 = 16 << 20;
const MAX_SECTIONS: u32 = 1000;
const STATE_KEY: &[u8] = b"state";
/// Nothing reads a snapshot, so every read wants the latest value, and no older one need be kept.
const LATEST: SeqNo = SeqNo::MAX;

#[derive(Clone)]
pub(super) struct Tree {
    tree: AnyTree,
    directory: PathBuf,
    sequence: SequenceNumberCounter,
    partitions: Partitions,
    /// False once it is closed. It is held for reading while tables are written.
    is_open: Arc<parking_lot::RwLock<bool>>,
}

/// The partitions that exist. Compaction drops the postings of any other.
#[derive(Clone, Default)]
struct Partitions(Arc<RwLock<BTreeSet<u64>>>);

struct Pruner(BTreeSet<u64>);

impl Tree {
    /// Makes it if need be. Also gives the state that was saved with its last flush.
    pub(super) fn open(directory: &Path) -> io::Result<(Self, Option<IndexState>)> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        check_manifest(directory)?;
        check_tables(directory)?;
        let (sequence, partitions) = (SequenceNumberCounter::default(), Partitions::default());
        let config = Config::new(directory, sequence.clone(), SequenceNumberCounter::default())
            .use_cache(Arc::new(Cache::with_capacity_bytes(CACHE_BYTES)))
            .data_block_compression_policy(CompressionPolicy::all(CompressionType::Lz4))
            // In parts that come and go with the cache, so that memory does not grow with the tables.
            .filter_block_partitioning_policy(PinningPolicy::new([false, true]))
            .index_block_partitioning_policy(PinningPolicy::new([false, true]))
            .with_compaction_filter_factory(Some(Arc::new(partitions.clone())));
        let tree = config.open().map_err(failure)?;
        sequence.set(tree.get_highest_seqno().map_or(0, |highest| highest + 1));
        let state = tree.get(STATE_KEY, LATEST).map_err(failure)?.map(|state| IndexState::decode(&*state));
        let tree = Self { tree, directory: directory.to_owned(), sequence, partitions, is_open: Arc::new(true.into()) };
        tree.make_private();
        Ok((tree, state.transpose()?))
    }

    pub(super) fn set_partitions(&self, partitions: BTreeSet<u64>) {
        *self.partitions.0.write().unwrap_or_else(PoisonError::into_inner) = partitions;
    }

    pub(super) fn get(&self, key: &[u8]) -> io::Result<Vec<Posting>> {
        self.tree.get(key, LATEST).map_err(failure)?.map_or(Ok(Vec::new()), |value| decode(&value))
    }

    pub(super) fn set(&self, key: &[u8], postings: Vec<Posting>) {
        if postings.is_empty() {
            self.tree.remove(key, self.sequence.next());
        } else {
            self.tree.insert(key, Postings { postings }.encode_to_vec(), self.sequence.next());
        }
    }

    pub(super) fn range(
        &self,
        keys: RangeInclusive<Vec<u8>>,
    ) -> impl DoubleEndedIterator<Item = io::Result<(Slice, Vec<Posting>)>> + use<> {
        self.tree.range(keys, LATEST, None).map(|entry| {
            let (key, value) = entry.into_inner().map_err(failure)?;
            Ok((key, decode(&value)?))
        })
    }

    pub(super) fn memtable_bytes(&self) -> u64 {
        self.tree.active_memtable().size()
    }

    pub(super) fn disk_bytes(&self) -> u64 {
        self.tree.disk_space()
    }

    /// Sets all entries so far aside for [`Self::flush`], along with `state`.
    pub(super) fn seal(&self, state: &IndexState) {
        self.tree.insert(STATE_KEY, state.encode_to_vec(), self.sequence.next());
        self.tree.rotate_memtable();
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        self.write_tables(|tree| tree.flush(&tree.get_flush_lock(), LATEST).map(drop))
    }

    /// Merges some tables, and says whether any were due.
    pub(super) fn compact(&self) -> io::Result<bool> {
        let shape = || (0..).map_while(|level| self.tree.level_table_count(level)).collect::<Vec<_>>();
        let (before, strategy) = (shape(), Leveled::default().with_table_target_size(TABLE_BYTES));
        self.write_tables(|tree| tree.compact(Arc::new(strategy), LATEST))?;
        Ok(shape() != before)
    }

    /// Rewrites every table, which drops the postings of deleted partitions.
    pub(super) fn compact_all(&self) -> io::Result<()> {
        self.write_tables(|tree| tree.major_compact(TABLE_BYTES, LATEST))
    }

    /// Waits until no clone is writing tables. None does from then on, so the directory can be used for another.
    pub(super) fn close(self) {
        *self.is_open.write() = false;
    }

    fn write_tables(&self, write: impl FnOnce(&AnyTree) -> lsm_tree::Result<()>) -> io::Result<()> {
        let is_open = self.is_open.read();
        if *is_open {
            let before = self.sequence.get();
            write(&self.tree).map_err(failure)?;
            // A change of the tables takes a number too.
            if self.sequence.get() != before {
                self.make_private();
            }
        }
        Ok(())
    }

    /// The library makes its files by the umask. The directory already keeps others out, but a copy of it may not.
    fn make_private(&self) {
        for entry in walkdir::WalkDir::new(&self.directory).into_iter().flatten() {
            let mode = if entry.file_type().is_dir() { 0o700 } else { 0o600 };
            // A compaction may have removed it meanwhile.
            _ = fs::set_permissions(entry.path(), Permissions::from_mode(mode));
        }
    }
}

impl Factory for Partitions {
    fn name(&self) -> &str {
        "partitions"
    }

    fn make_filter(&self, _: &Context) -> Box<dyn CompactionFilter> {
        Box::new(Pruner(self.0.read().unwrap_or_else(PoisonError::into_inner).clone()))
    }
}

/// The part of `Postings` that names the partitions.
#[derive(Message)]
struct Outline {
    #[prost(message, repeated, tag = "1")]
    postings: Vec<PostingOutline>,
}

#[derive(Message)]
struct PostingOutline {
    #[prost(uint64, tag = "1")]
    partition: u64,
}

impl CompactionFilter for Pruner {
    fn filter_item(&mut self, item: ItemAccessor<'_>, _: &Context) -> lsm_tree::Result<Verdict> {
        let is_stale = |outline: Outline| outline.postings.iter().all(|posting| !self.0.contains(&posting.partition));
        let is_stale = &**item.key() != STATE_KEY && Outline::decode(&*item.value()?).is_ok_and(is_stale);
        Ok(if is_stale { Verdict::Remove } else { Verdict::Keep })
    }
}

fn decode(value: &[u8]) -> io::Result<Vec<Posting>> {
    Ok(Postings::decode(value)?.postings)
}

/// The library writes a checksum of its list of tables, and never reads it. Damage there could hide keys.
fn check_manifest(directory: &Path) -> io::Result<()> {
    let current = match fs::read(directory.join("current")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && fs::read_dir(directory)?.count() == 0 => return Ok(()),
        current => current?,
    };
    let mut current = &current[..];
    let (version, checksum) = (current.try_get_u64_le()?, current.try_get_u128_le()?);
    if xxhash_rust::xxh3::xxh3_128(&fs::read(directory.join(format!("v{version}")))?) == checksum {
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::InvalidData, "its list of tables fails its checksum"))
}

/// The library allocates for a table's count of sections before it checks that, so damage there would abort the process.
fn check_tables(directory: &Path) -> io::Result<()> {
    let count_sections = |path: &Path| {
        let (file, mut place, mut count) = (fs::File::open(path)?, [0; 8], [0; 4]);
        // A table ends with the place and length of its contents, which begin with four magic bytes and the count.
        file.read_exact_at(&mut place, file.metadata()?.len().saturating_sub(16))?;
        file.read_exact_at(&mut count, u64::from_le_bytes(place).saturating_add(4))?;
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, u64::from_le_bytes(place))?;
        io::Result::Ok(if &magic == b"TOC!" { u32::from_le_bytes(count) } else { 0 })
    };
    // One that cannot be read so far was cut short by a crash, or else the library refuses it.
    let mut tables = fs::read_dir(directory.join("tables")).into_iter().flatten().flatten();
    if tables.any(|table| count_sections(&table.path()).is_ok_and(|count| count > MAX_SECTIONS)) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a table's list of sections is damaged"));
    }
    Ok(())
}

fn failure(error: lsm_tree::Error) -> io::Error {
    match error {
        lsm_tree::Error::Io(error) => error,
        other => io::Error::new(io::ErrorKind::InvalidData, other),
    }
}
