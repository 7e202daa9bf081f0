//! Keeps the disk in order: checkpoints, the log's length, dropped segments and age limits.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tidegate_proto::internal::journal::v1::write::Change;
use tidegate_proto::internal::journal::v1::{Expire, Write};
use tokio::time::{Instant, sleep, timeout};

use super::{Cluster, wall_clock};
use crate::store::Backlog;

const TICK: Duration = Duration::from_millis(100);
/// These bound what a restart replays, and the log's index in memory.
const CHECKPOINT_BYTES: u64 = 64 << 20;
const CHECKPOINT_ENTRIES: u64 = 50_000;
/// On a small disk the log must be shorter.
const FEWEST_CHECKPOINT_BYTES: u64 = 8 << 20;
/// Between checkpoints that are made to give space back.
const RECLAIM_PAUSE: Duration = Duration::from_secs(1);
const IDLE_PAUSE: Duration = Duration::from_secs(300);
/// The log outlives its checkpoint by this much, so that a follower that is a moment behind needs only entries.
const PURGE_DELAY: Duration = Duration::from_secs(1);
const EXPIRY_PAUSE: Duration = Duration::from_secs(1);
const LAST_CHECKPOINT_LIMIT: Duration = Duration::from_secs(2);

fn checkpoint_is_due(backlog: Backlog, room: u64, reserve: u64, since_last: Duration) -> bool {
    // An append is refused while there is still some room, and the log may be what takes the rest.
    let pause = match backlog.dropped_segments {
        true if room / 3 < reserve => 2 * TICK,
        true => RECLAIM_PAUSE,
        false if room <= backlog.bytes => RECLAIM_PAUSE,
        false => IDLE_PAUSE,
    };
    backlog.bytes >= (reserve / 4).clamp(FEWEST_CHECKPOINT_BYTES, CHECKPOINT_BYTES)
        || backlog.entries >= CHECKPOINT_ENTRIES
        || (backlog.entries > 0 && since_last >= pause)
}

impl Cluster {
    pub(super) async fn tend_disk(self: Arc<Self>) {
        let (mut checkpointed, mut made_at, mut was_low) = (0, Instant::now(), false);
        loop {
            sleep(TICK).await;
            let (room, backlog) = (self.store.room(), self.store.machine.backlog());
            self.store.note_room(room);
            let disk_low = self.store.is_nearly_full(room);
            match (std::mem::replace(&mut was_low, disk_low), disk_low) {
                (false, true) => {
                    tracing::warn!("the journal's disk is down to its reserve; purge, delete, or free some space")
                }
                (true, false) => tracing::info!("the journal's disk has room again"),
                _ => {}
            }
            self.consensus.note_own_disk(disk_low);
            let view = self.consensus.view();
            let full = view.voters().filter(|(id, member)| member.disk_low && *id != self.consensus.node_id()).count();
            let peers_are_full = full > 0 && 2 * full >= view.voters().count();
            self.proposer.peers_are_full.store(peers_are_full, Ordering::Relaxed);
            if disk_low && !peers_are_full && self.leads() {
                self.make_way(&view).await;
            }

            let is_unwanted = self.is_alone() || made_at.elapsed() >= PURGE_DELAY || view.checkpointed > checkpointed;
            if view.purged < checkpointed && is_unwanted {
                self.consensus.purge_log(checkpointed).await;
            }
            if view.checkpointed > checkpointed {
                (checkpointed, made_at) = (view.checkpointed, Instant::now());
            }
            if checkpoint_is_due(backlog, room, self.store.reserve(), made_at.elapsed()) {
                self.consensus.checkpoint().await;
            }
            if let Err(error) = self.store.sweep().await {
                tracing::warn!("{error}; the space of dropped segments is not given back yet");
            }
        }
    }

    pub(super) async fn expire_records(self: Arc<Self>) {
        loop {
            sleep(EXPIRY_PAUSE).await;
            if self.leads() && self.store.machine.with_state(|state| state.is_overdue(wall_clock())) {
                // If it fails, the records are still overdue a moment later.
                drop(
                    self.proposer
                        .submit(vec![Write { change: Some(Change::Expire(Expire {})), ..Write::default() }])
                        .await,
                );
            }
        }
    }

    /// Leaves every record in a synced segment, if that is quick, so that the next start has nothing to replay.
    pub(crate) async fn last_checkpoint(&self) {
        let saved = async {
            let applied = self.store.machine.applied().map(|id| id.index);
            while self.store.checkpoint().and_then(|saved| saved.applied).map(|id| id.index) < applied {
                self.consensus.checkpoint().await;
                sleep(Duration::from_millis(10)).await;
            }
            // What is no longer needed can do no harm by being damaged. Other nodes may still want the log.
            while self.is_alone() && self.store.log.purged().map(|id| id.index) < applied {
                self.consensus.purge_log(applied.map_or(0, |index| index + 1)).await;
                sleep(Duration::from_millis(2)).await;
            }
            _ = self.store.sweep().await;
        };
        if self.store.room() > 0 {
            let _ = timeout(LAST_CHECKPOINT_LIMIT, saved).await;
        }
    }
}
