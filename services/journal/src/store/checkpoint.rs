//! Saves the state, so that the log before it can go, and deletes the files that nothing needs any more.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use prost::Message;
use tidegate_proto::internal::journal::v1::Checkpoint;

use super::{FORMAT_VERSION, Store};
use crate::disk::{Volume, blocking};
use crate::state::{Extent, SegmentId, State};

pub(super) const FILE: &str = "checkpoint";
/// For `journal repair`, since no segment can be used without the checkpoint.
pub(super) const COPY: &str = "checkpoint.copy";

/// A checkpoint whose segments are not deleted while it is held.
pub(crate) type Held = Arc<Checkpoint>;

#[derive(Default)]
pub(super) struct Checkpoints {
    saved: Mutex<Option<Held>>,
    held: Mutex<Vec<Weak<Checkpoint>>>,
    /// Orders saves, sweeps and holds on files that are not in the state.
    files: Mutex<()>,
    sweep_due: AtomicBool,
}

pub(crate) fn extents(checkpoint: &Checkpoint) -> impl Iterator<Item = Extent> {
    checkpoint
        .journals
        .iter()
        .flat_map(|journal| journal.segments.iter().map(|segment| Extent::of(journal.id, segment)))
}

pub(super) fn write(volume: &Volume, checkpoint: &Checkpoint) -> io::Result<()> {
    let encoded = checkpoint.encode_to_vec();
    volume.save(FILE, &encoded)?;
    volume.save(COPY, &encoded)
}

impl Checkpoints {
    pub(super) fn new(saved: Option<Checkpoint>) -> Self {
        // A crash may have come between a save and its sweep.
        let checkpoints = Self { sweep_due: true.into(), ..Self::default() };
        *checkpoints.saved.lock() = saved.map(|saved| checkpoints.hold(saved));
        checkpoints
    }

    fn all_held(&self) -> Vec<Held> {
        self.held.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn hold(&self, checkpoint: Checkpoint) -> Held {
        let (checkpoint, mut held) = (Arc::new(checkpoint), self.held.lock());
        held.retain(|other| other.strong_count() > 0);
        held.push(Arc::downgrade(&checkpoint));
        checkpoint
    }
}

impl Store {
    pub(crate) fn checkpoint(&self) -> Option<Held> {
        self.checkpoints.saved.lock().clone()
    }

    /// The state as it is now, to be saved. Nothing may be applied meanwhile.
    pub(crate) async fn freeze(&self) -> io::Result<Held> {
        Ok(self.checkpoints.hold(self.machine.freeze().await?))
    }

    /// The journals as they are now, without their place in the log. Entries may be applied meanwhile.
    pub(crate) fn hold_journals(&self) -> Held {
        self.machine
            .with_state(|state| self.checkpoints.hold(Checkpoint { format_version: FORMAT_VERSION, ..state.store() }))
    }

    /// Holds another node's checkpoint, before its segments are fetched.
    pub(crate) async fn hold_incoming(self: &Arc<Self>, checkpoint: Checkpoint) -> io::Result<Held> {
        super::check_version(checkpoint.format_version, std::path::Path::new("the leader's checkpoint"))?;
        let store = self.clone();
        blocking(move || {
            let _files = store.checkpoints.files.lock();
            Ok(store.checkpoints.hold(checkpoint))
        })
        .await
    }

    pub(crate) async fn save(self: &Arc<Self>, checkpoint: Held) -> io::Result<()> {
        // A crash must not leave a log that is older than the checkpoint and disagrees with it.
        self.log.roll();
        self.log.synced().await?;
        let store = self.clone();
        blocking(move || {
            let _files = store.checkpoints.files.lock();
            let index = |checkpoint: &Checkpoint| checkpoint.applied.map(|id| id.index);
            if store.checkpoint().is_none_or(|saved| index(&saved) <= index(&checkpoint)) {
                store.segments.sync()?;
                write(&store.volume, &checkpoint)?;
                *store.checkpoints.saved.lock() = Some(checkpoint);
                store.checkpoints.sweep_due.store(true, Ordering::Relaxed);
            }
            Ok(())
        })
        .await
    }

    /// Replaces the state with a checkpoint whose segments are all here. Nothing may be applied meanwhile.
    pub(crate) async fn install(self: &Arc<Self>, checkpoint: Held) -> io::Result<()> {
        self.segments.flush().await?;
        self.save(checkpoint.clone()).await?;
        self.machine.replace(&checkpoint);
        Ok(())
    }

    /// Whether the state or a checkpoint has the segment, so that its file should exist.
    pub(crate) fn is_needed(&self, id: SegmentId) -> bool {
        self.machine.with_state(|state| state.extent(id).is_some())
            || self.checkpoints.all_held().iter().any(|held| extents(held).any(|extent| extent.id == id))
    }

    /// Makes what a repair wrote durable.
    pub(crate) async fn sync_segments(self: &Arc<Self>) -> io::Result<()> {
        let store = self.clone();
        blocking(move || {
            let _files = store.checkpoints.files.lock();
            store.segments.sync()
        })
        .await
    }

    /// Deletes the segments that a later checkpoint of the leader's has dropped, though this node's state has them.
    pub(crate) async fn remove_dropped_by(self: &Arc<Self>, later: Held) -> io::Result<()> {
        let store = self.clone();
        blocking(move || {
            let _files = store.checkpoints.files.lock();
            let dropped = State::load(&later).dropped(store.segments.list()?);
            dropped.into_iter().try_for_each(|id| store.segments.remove(id))
        })
        .await
    }

    /// Deletes the segments that neither the state nor any checkpoint has, if there may be some.
    pub(crate) async fn sweep(self: &Arc<Self>) -> io::Result<()> {
        if !self.checkpoints.sweep_due.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        let store = self.clone();
        blocking(move || {
            let _files = store.checkpoints.files.lock();
            let files = store.segments.list()?;
            let (dropped, held) =
                store.machine.with_state(|state| (state.dropped(files), store.checkpoints.all_held()));
            let needed: HashSet<SegmentId> =
                held.iter().flat_map(|held| extents(held)).map(|extent| extent.id).collect();
            store.checkpoints.sweep_due.fetch_or(held.len() > 1, Ordering::Relaxed);
            dropped.into_iter().filter(|id| !needed.contains(id)).try_for_each(|id| store.segments.remove(id))
        })
        .await
    }
}
