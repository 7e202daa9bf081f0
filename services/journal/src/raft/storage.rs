//! The store, as openraft wants to see it.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf};
use openraft::{LogState, RaftLogReader, RaftSnapshotBuilder, Snapshot};

use super::codec::{self, Types};
use crate::store::Store;
use crate::store::checkpoint::Held;

/// What is read from the log at a time, for a follower or for the state, unless one entry is larger.
const READ_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Storage(pub(super) Arc<Store>);

pub(super) struct Builder {
    store: Arc<Store>,
    frozen: Option<io::Result<Held>>,
}

impl Storage {
    async fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<EntryOf<Types>>> {
        self.0.log.read(range, max_bytes).await?.into_iter().map(codec::decode_entry).collect()
    }
}

fn half_open(range: &impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match range.end_bound() {
        Bound::Included(end) => start..end.saturating_add(1),
        Bound::Excluded(end) => start..*end,
        Bound::Unbounded => start..u64::MAX,
    }
}

pub(super) fn snapshot(checkpoint: Held) -> io::Result<SnapshotOf<Types, Held>> {
    Ok(Snapshot { meta: codec::snapshot_meta(&checkpoint)?, snapshot: checkpoint })
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.read(half_open(&range), usize::MAX).await
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(start..end, READ_BYTES).await
    }

    /// By default the whole range would be in memory at once.
    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<EntryOf<Types>>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let (storage, mut range) = (self.clone(), half_open(&range));
        async_stream::try_stream! {
            while !range.is_empty() {
                let entries = storage.read(range.clone(), READ_BYTES).await?;
                range.start = entries.last().map_or(range.end, |last| last.log_id.index + 1);
                for entry in entries {
                    yield entry;
                }
            }
        }
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.0.log.vote().map(codec::decode_vote))
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let log = &self.0.log;
        Ok(LogState {
            last_purged_log_id: log.purged().map(codec::decode_id),
            last_log_id: log.last().map(codec::decode_id),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.0.log.save_vote(codec::encode_vote(*vote)).await
    }

    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.0.log.note_committed(committed.map(codec::encode_id));
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.0.log.committed().map(codec::decode_id))
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>, IntoIter: Send> + Send,
    {
        let entries = entries.into_iter().map(codec::encode_entry).collect();
        self.0.log.append(entries, Box::new(|outcome| callback.io_completed(outcome))).await
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.0.log.truncate_from(last.map_or(0, |last| last.index + 1));
        Ok(())
    }

    async fn purge(&mut self, through: LogIdOf<Types>) -> io::Result<()> {
        self.0.log.purge(codec::encode_id(through));
        Ok(())
    }
}

impl RaftStateMachine<Types> for Storage {
    type SnapshotData = Held;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let (id, membership) = self.0.machine.membership();
        Ok((self.0.machine.applied().map(codec::decode_id), codec::decode_stored_membership(id, membership)?))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            let answer = |answers| responder.map_or((), |responder| responder.send(answers));
            self.0.machine.apply(codec::encode_entry(entry), answer).await?;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder { store: self.0.clone(), frozen: Some(self.0.freeze().await) }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, checkpoint: Held) -> io::Result<()> {
        self.0.install(checkpoint).await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Held>>> {
        self.0.checkpoint().map(snapshot).transpose()
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Held;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Held>> {
        let checkpoint = self.frozen.take().ok_or_else(|| io::Error::other("this checkpoint was already built"))??;
        self.store.save(checkpoint.clone()).await?;
        snapshot(checkpoint)
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::*;
    use crate::disk::{RealDisk, Volume};

    struct OnDisk;

    impl StoreBuilder<Types, Storage, Storage, TempDir> for OnDisk {
        async fn build(&self) -> Result<(TempDir, Storage, Storage), StorageError<Types>> {
            let directory = tempfile::tempdir().unwrap();
            let storage = Storage(Store::open(Volume::new(Arc::new(RealDisk), directory.path()), None).unwrap());
            Ok((directory, storage.clone(), storage))
        }
    }

    #[tokio::test]
    async fn the_store_passes_the_storage_suite_of_openraft() {
        Suite::test_all(OnDisk).await.unwrap();
    }
}
