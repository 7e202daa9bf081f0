//! Keeps this node's index up to date with the partitions, saves it, and builds it anew if it is missing or unsound.

use std::time::Duration;
use std::{fs, io};

use tidegate_rpc::Reason;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};

use super::index::{DIRECTORY, Index, Stretch};
use super::partition::{self, Layout, Partition};
use super::record::Unreadable;
use super::{Archive, Progress};
use crate::disk::blocking;

/// What is read from the partitions before it is indexed.
const STEP_BYTES: u64 = 4 << 20;
/// It bounds what a restart reads again.
pub(super) const MEMTABLE_BYTES: u64 = 16 << 20;
/// After this long with no write the index is saved, so that it still knows the keys of records that are then damaged.
const QUIET_TIME: Duration = Duration::from_secs(2);
const SAVE_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_UNSAVED: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const CLOSE_LIMIT: Duration = Duration::from_secs(2);
const COMPACTION_PAUSE: Duration = Duration::from_secs(1);
/// Fewer stale records than this are not worth rewriting the index for.
const FEW_RECORDS: u64 = 1000;

enum Setback {
    /// The index cannot be read or written.
    Index(io::Error),
    Partition(Status),
}

impl Archive {
    pub(super) async fn follow(self) {
        // Until then, the saved index may be ahead of this node's state and still be sound.
        while self.cluster.catch_up_with_leader().await.is_err() {
            sleep(RETRY_PAUSE / 10).await;
        }
        self.open_index().await;
        let (mut applied, mut fault) = (self.cluster.store.machine.watch_applied(), self.fault.subscribe());
        let (mut changed, mut saved, mut logged) = (Instant::now(), None::<Instant>, String::new());
        loop {
            if fault.borrow_and_update().is_some() {
                self.discard_index().await;
            }
            if !matches!(*self.progress.borrow(), Progress::At(version) if version == self.version()) {
                if let Err(setback) = self.catch_up().await {
                    let cause = match setback {
                        Setback::Index(error) => {
                            self.note_fault(&error);
                            format!("the index of stored jobs and calls cannot be written: {error}")
                        }
                        // A partition was deleted while it was being read.
                        Setback::Partition(status) if status.code() == Code::OutOfRange => continue,
                        Setback::Partition(status) => status.message().to_owned(),
                    };
                    if cause != logged {
                        tracing::error!("{cause}");
                    }
                    logged.clone_from(&cause);
                    self.progress.send_replace(Progress::Behind(cause));
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
                changed = Instant::now();
            }
            let pause = if changed.elapsed() >= QUIET_TIME { SAVE_PAUSE } else { LONGEST_UNSAVED };
            if saved.map_or(changed.elapsed() >= QUIET_TIME, |saved| saved.elapsed() >= pause) {
                match self.save_index().await {
                    Ok(true) => saved = Some(Instant::now()),
                    Ok(false) => {}
                    Err(error) => {
                        self.note_fault(&error);
                        saved = Some(Instant::now());
                    }
                }
            }
            let news = async {
                let reached = self.index.read().state.version;
                while self.version() == reached && applied.changed().await.is_ok() {}
            };
            tokio::select! {
                _ = timeout(QUIET_TIME / 2, news) => {}
                _ = fault.changed() => {}
            }
        }
    }

    /// Saves the index as the node stops, so that the next start has nothing to read again.
    pub(crate) async fn close(&self) {
        let save = async {
            if matches!(*self.progress.borrow(), Progress::At(_)) && self.catch_up().await.is_ok() {
                _ = self.save_index().await;
            }
        };
        _ = timeout(CLOSE_LIMIT, save).await;
    }

    /// Says whether there was anything to save.
    async fn save_index(&self) -> io::Result<bool> {
        if !self.index.read().has_unsaved_changes || self.fault.borrow().is_some() {
            return Ok(false);
        }
        let index = self.index.clone();
        blocking(move || {
            let sealed = index.write().seal();
            sealed.map_or(Ok(false), |tree| tree.flush().map(|()| true))
        })
        .await
    }

    /// Merges the index's tables in the background, when the disk has room for that.
    pub(super) async fn compact_index(self) {
        loop {
            sleep(COMPACTION_PAUSE).await;
            let (index, store) = (self.index.clone(), self.cluster.store.clone());
            let compact = move || {
                let (tree, stale, records) = {
                    let index = index.read();
                    let records: u64 = index.state.partitions.values().map(|partition| partition.records).sum();
                    (index.tree.clone(), index.state.stale_records, records)
                };
                let Some(tree) = tree else { return Ok(()) };
                while store.free() > tree.disk_bytes().min(store.reserve()) && tree.compact()? {}
                if stale >= (records / 2).max(FEW_RECORDS) && store.free() > tree.disk_bytes() + store.reserve() / 2 {
                    tree.compact_all()?;
                    let state = &mut index.write().state;
                    state.stale_records = state.stale_records.saturating_sub(stale);
                }
                Ok(())
            };
            if let Err(error) = blocking(compact).await {
                self.note_fault(&error);
            }
        }
    }

    async fn open_index(&self) {
        let store = self.cluster.store.clone();
        let version = self.version();
        let open = move || {
            if !store.volume.list("")?.iter().any(|name| name == DIRECTORY) {
                return Ok(None);
            }
            let index = Index::open(store.volume.root(), store.identity.cluster_id())?;
            if index.state.version > version {
                return Err(io::Error::other("it is newer than the journal"));
            }
            Ok(Some(index))
        };
        match blocking(open).await {
            Ok(Some(index)) => *self.index.write() = index,
            Ok(None) if version > 0 => tracing::info!("building the index of stored jobs and calls"),
            Ok(None) => {}
            Err(error) => _ = self.fault.send_replace(Some(error.to_string())),
        }
    }

    async fn discard_index(&self) {
        let (index, root) = (self.index.clone(), self.cluster.store.volume.root().to_owned());
        let (directory, cause) = (root.join(DIRECTORY), self.fault.borrow().clone().unwrap_or_default());
        tracing::warn!("{} cannot be used ({cause}), so it is built anew from the journal", directory.display());
        self.progress.send_replace(Progress::Behind("their index is being built anew".into()));
        let discard = move || {
            let old = std::mem::replace(&mut *index.write(), Index::new(&root));
            if let Some(tree) = old.tree {
                tree.close();
            }
            match fs::remove_dir_all(root.join(DIRECTORY)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
                _ => Ok(()),
            }
        };
        while let Err(error) = blocking(discard.clone()).await {
            self.progress.send_replace(Progress::Behind(format!("cannot remove {}: {error}", directory.display())));
            sleep(RETRY_PAUSE).await;
        }
        self.fault.send_replace(None);
    }

    /// Brings the index to the archive's present version.
    async fn catch_up(&self) -> Result<(), Setback> {
        let layout = std::sync::Arc::new(self.layout());
        loop {
            let stretches = self.next_stretches(&layout).await.map_err(Setback::Partition)?;
            let (index, target) = (self.index.clone(), layout.clone());
            let cluster_id = self.cluster.store.identity.cluster_id();
            let advance = move || {
                let mut index = index.write();
                index.advance(&target, stretches, cluster_id)?;
                let indexed: u64 = index.state.partitions.values().map(|partition| partition.end).sum();
                Ok((index.is_whole, indexed, index.tree.as_ref().map_or(0, |tree| tree.memtable_bytes())))
            };
            let (is_whole, indexed, memtable_bytes) = blocking(advance).await.map_err(Setback::Index)?;
            self.progress.send_replace(if is_whole {
                Progress::At(layout.version)
            } else {
                let all: u64 = layout.partitions.iter().map(|partition| partition.file_bytes).sum();
                Progress::Behind(format!("their index is being built, and is {}% done", 100 * indexed / all.max(1)))
            });
            if memtable_bytes >= MEMTABLE_BYTES {
                self.save_index().await.map_err(Setback::Index)?;
            }
            if is_whole {
                return Ok(());
            }
        }
    }

    async fn next_stretches(&self, layout: &Layout) -> Result<Vec<Stretch>, Status> {
        let (mut stretches, mut bytes) = (Vec::new(), 0);
        for partition in &layout.partitions {
            let mut offset = self.index.read().end_of(partition.id);
            while offset < partition.file_bytes && bytes < STEP_BYTES {
                let stretch = self.stretch(partition, offset).await?;
                bytes += stretch.end - offset;
                offset = stretch.end;
                stretches.push(stretch);
            }
        }
        Ok(stretches)
    }

    /// The records from `offset` on. Of a block that no node has a sound copy of, it is enough that the heads are.
    pub(super) async fn stretch(&self, partition: &Partition, offset: u64) -> Result<Stretch, Status> {
        let segment = partition::segment(partition.id);
        let refuse = |cause: String| Reason::IndexBehind.error(cause);
        match self.cluster.records.read(segment, offset, partition.file_bytes).await {
            Ok(blocks) => Stretch::of(partition.id, offset, &blocks).map_err(|fault| refuse(fault.to_string())),
            Err(damage) if damage.code() == Code::DataLoss => {
                let segments = self.cluster.store.segments.clone();
                let block = blocking(move || segments.read_damaged(segment, offset)).await.ok().flatten();
                let stretch =
                    block.ok_or(Unreadable::Damaged).and_then(|block| Stretch::of(partition.id, offset, &block));
                stretch
                    .map_err(|_| refuse(format!("the keys of some stored calls are not known: {}", damage.message())))
            }
            Err(status) => Err(status),
        }
    }
}
