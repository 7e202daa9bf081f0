//! Applies committed entries to the journals, and wakes their readers.

use std::collections::HashMap;
use std::io;

use parking_lot::{Mutex, RwLock};
use prost::Message;
use tidegate_proto::internal::journal::v1::entry::Payload;
use tidegate_proto::internal::journal::v1::{Batch, Checkpoint, Entry, LogId, Membership};
use tokio::sync::watch;

use super::FORMAT_VERSION;
use super::segments::Segments;
use crate::state::{Answer, Effects, State};

/// `apply`, `freeze` and `replace` must not overlap.
pub(crate) struct Machine {
    state: RwLock<State>,
    membership: Mutex<(Option<LogId>, Option<Membership>)>,
    applied: watch::Sender<Option<LogId>>,
    /// By journal id.
    readers: Mutex<HashMap<u64, watch::Sender<()>>>,
    backlog: Mutex<Backlog>,
    segments: Segments,
}

/// What was applied since the last checkpoint was begun.
#[derive(Clone, Copy, Default)]
pub(crate) struct Backlog {
    pub(crate) entries: u64,
    pub(crate) bytes: u64,
    /// Their files can go only after the next checkpoint.
    pub(crate) dropped_segments: bool,
}

impl Machine {
    pub(super) fn new(segments: Segments, checkpoint: Option<&Checkpoint>) -> Self {
        let (state, membership, applied, readers, backlog) = Default::default();
        let machine = Self { state, membership, applied, readers, backlog, segments };
        if let Some(checkpoint) = checkpoint {
            machine.replace(checkpoint);
        }
        machine
    }

    pub(crate) fn with_state<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.read())
    }

    pub(crate) fn applied(&self) -> Option<LogId> {
        *self.applied.borrow()
    }

    pub(crate) fn membership(&self) -> (Option<LogId>, Option<Membership>) {
        self.membership.lock().clone()
    }

    pub(crate) fn backlog(&self) -> Backlog {
        *self.backlog.lock()
    }

    pub(crate) fn watch_applied(&self) -> watch::Receiver<Option<LogId>> {
        self.applied.subscribe()
    }

    pub(crate) async fn wait_for_index(&self, index: u64) {
        let _ = self.applied.subscribe().wait_for(|applied| applied.is_some_and(|id| id.index >= index)).await;
    }

    /// Changes when the journal has new records, and closes when it may have been deleted.
    /// Call it within [`Self::with_state`], so that nothing is missed.
    pub(crate) fn watch(&self, journal: u64) -> watch::Receiver<()> {
        self.readers.lock().entry(journal).or_default().subscribe()
    }

    /// Gives `answer` the answers to the entry's writes, as soon as readers can see them.
    pub(crate) async fn apply(&self, entry: Entry, answer: impl FnOnce(Vec<Answer>)) -> io::Result<()> {
        if self.apply_in_memory(entry, answer)? { self.segments.flush().await } else { Ok(()) }
    }

    /// Writes to no file, and says whether it is time to.
    pub(super) fn apply_in_memory(&self, entry: Entry, answer: impl FnOnce(Vec<Answer>)) -> io::Result<bool> {
        let (mut answers, mut is_full) = (Vec::new(), false);
        match entry.payload {
            Some(Payload::Batch(batch)) => (answers, is_full) = self.apply_batch(batch)?,
            Some(Payload::Membership(membership)) => *self.membership.lock() = (entry.id, Some(membership)),
            None => {}
        }
        self.backlog.lock().entries += 1;
        self.applied.send_replace(entry.id);
        answer(answers);
        Ok(is_full)
    }

    fn apply_batch(&self, encoded: bytes::Bytes) -> io::Result<(Vec<Answer>, bool)> {
        let bytes = encoded.len() as u64;
        let batch = Batch::decode(encoded)?;
        // To skip it would make this node differ from the others.
        if batch.writes.iter().any(|write| write.change.is_none()) {
            return Err(io::Error::other("the log holds a kind of write that only a newer Tidegate knows; upgrade"));
        }
        let (mut state, mut effects) = (self.state.write(), Effects::default());
        let answers = state.apply(batch, &mut effects);

        let mut backlog = self.backlog.lock();
        backlog.bytes += bytes;
        backlog.dropped_segments |= effects.dropped_segments;
        let mut readers = self.readers.lock();
        for run in effects.additions.chunk_by(|one, next| one.segment.journal == next.segment.journal) {
            let journal = run[0].segment.journal;
            if readers.get(&journal).is_some_and(|readers| readers.send(()).is_err()) {
                readers.remove(&journal);
            }
        }
        effects.deleted_journals.iter().for_each(|journal| drop(readers.remove(journal)));
        Ok((answers, self.segments.add(effects.additions)))
    }

    /// The state as it is now, with its records in their files.
    pub(super) async fn freeze(&self) -> io::Result<Checkpoint> {
        self.segments.flush().await?;
        *self.backlog.lock() = Backlog::default();
        let (membership_id, membership) = self.membership();
        let journals = self.state.read().store();
        Ok(Checkpoint {
            format_version: FORMAT_VERSION,
            applied: self.applied(),
            membership_id,
            membership,
            ..journals
        })
    }

    pub(super) fn replace(&self, checkpoint: &Checkpoint) {
        let loaded = State::load(checkpoint);
        let mut state = self.state.write();
        *state = loaded;
        *self.membership.lock() = (checkpoint.membership_id, checkpoint.membership.clone());
        *self.backlog.lock() = Backlog::default();
        self.applied.send_replace(checkpoint.applied);
        self.readers.lock().clear();
    }
}
