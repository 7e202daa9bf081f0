//! Gives the archive's space back, a step at a time.
//!
//! A partition whose records have all expired or been removed is deleted. One that holds deleted jobs, mostly dead
//! records or damage has its live records copied to another first.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use tidegate_proto::internal::archive::v1::head::Kind;
use tidegate_proto::internal::archive::v1::{Envelope, PartitionState, Record};
use tidegate_proto::tasks::v1::JobState;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::index::{self, Row};
use super::partition::{self, Layout, NEVER, Partition};
use super::reads::Extent;
use super::writes::{Edit, Writer, expiry_of};
use super::{Archive, Index};
use crate::disk::blocking;
use crate::records::unreadable;

const STEP_BYTES: u64 = 2 << 20;
const STEP_RECORDS: usize = 4096;
const PLAN_WAIT: Duration = Duration::from_millis(20);
const SWEEP_PAUSE: Duration = Duration::from_secs(2);
/// The pause after a sweep is this many times as long as the sweep, so that constant deleting leaves time for calls.
const REST: u32 = 3;
/// No dead record stays on disk for longer.
const FULL_SWEEP_PAUSE: Duration = Duration::from_secs(3600);
/// How long the id and the key of a call stay taken if it was lost before it had ended.
const LOST_RETENTION: u64 = 7 * 24 * 3600 * 1000;

/// The work in hand. A new leader finds it again from the index.
#[derive(Default)]
pub(super) struct Compaction {
    /// The partitions that this sweep has yet to rewrite.
    queue: VecDeque<u64>,
    /// The records of the first that have yet to be copied, once it has been read.
    plan: Option<VecDeque<Envelope>>,
    /// Makes the plan, which takes too long to do within a call.
    reading: Option<AbortOnDropHandle<Result<Vec<Envelope>, Status>>>,
    /// Those that were mostly dead at the last sweep. A backlog that drains empties its partitions by itself.
    sparse: BTreeSet<u64>,
    sweep_began: Option<Instant>,
    next_sweep: Option<Instant>,
    full_sweep_began: Option<Instant>,
}

impl Compaction {
    /// Whether a partition is to be rewritten, and so must get no more records.
    pub(super) fn has(&self, partition: u64) -> bool {
        self.queue.contains(&partition)
    }

    fn sweep(&mut self, partitions: &BTreeMap<u64, PartitionState>, disk_is_low: bool) {
        let now = Instant::now();
        if let Some(began) = self.sweep_began.take() {
            self.next_sweep = Some(now + SWEEP_PAUSE.max((now - began) * REST));
        }
        if self.next_sweep.is_some_and(|next| now < next) {
            return;
        }
        // A deleted job may have left earlier records of itself in any partition that has dead ones.
        let is_full = partitions.values().any(|partition| partition.has_erased)
            || now - *self.full_sweep_began.get_or_insert(now) >= FULL_SWEEP_PAUSE;
        if is_full {
            self.full_sweep_began = Some(now);
        }
        let is_sparse =
            |it: &PartitionState| it.dead_bytes > if disk_is_low { it.live_bytes / 3 } else { it.live_bytes * 3 };
        let sparse = partitions.iter().filter(|(_, partition)| is_sparse(partition)).map(|(id, _)| *id).collect();
        let was_sparse = std::mem::replace(&mut self.sparse, sparse);
        let is_due = |id: &u64| is_full || (was_sparse.contains(id) && self.sparse.contains(id));
        let mut due: Vec<_> = partitions.iter().filter(|(id, it)| it.dead_bytes > 0 && is_due(id)).collect();
        // Last, so that a sweep that is cut short begins again.
        due.sort_by_key(|(_, partition)| partition.has_erased);
        self.queue = due.into_iter().map(|(id, _)| *id).collect();
        self.sweep_began = Some(now);
    }

    fn next_partition(&mut self) {
        self.queue.pop_front();
        (self.plan, self.reading) = (None, None);
    }
}

impl Archive {
    /// Does one step, and says whether there is another.
    pub(super) async fn compact(&self, writer: &Writer, compaction: &mut Compaction) -> Result<bool, Status> {
        let (layout, store) = (self.layout(), &self.cluster.store);
        let states = self.with_index(layout.version, |index| Ok(without_totals(index))).await?;
        let live_bytes = |partition: &Partition| states.get(&partition.id).map(|state| state.live_bytes);
        let is_spent =
            |it: &&Partition| (it.deadline != NEVER && it.deadline <= writer.now) || live_bytes(it) == Some(0);
        let spent: Vec<_> = layout.partitions.iter().filter(is_spent).map(|partition| partition.id).collect();
        if !spent.is_empty() {
            let mut edit = Edit::default();
            edit.deleted_partitions = spent;
            return self.commit(writer, &layout, edit, compaction).await;
        }

        if compaction.queue.is_empty() {
            compaction.sweep(&states, store.room() < 2 * store.reserve());
        }
        for damaged in self.beyond_repair(&layout) {
            if !compaction.has(damaged) {
                compaction.queue.push_back(damaged);
            }
        }
        let Some(&first) = compaction.queue.front() else { return Ok(false) };
        // Until the partition is deleted, its records are in it, in their new place and in the log.
        let fits = |it: &&Partition| 2 * live_bytes(it).unwrap_or(0) + store.reserve() / 8 < store.free();
        let outcome = match layout.get(first).filter(fits) {
            Some(partition) => self.rewrite(writer, &layout, partition, compaction).await,
            None => Ok(false),
        };
        if !matches!(outcome, Ok(true)) {
            compaction.next_partition();
        }
        outcome.map(|_| !compaction.queue.is_empty())
    }

    /// The damaged partitions, if this is the only node. Otherwise a node that is away may have a sound copy.
    fn beyond_repair(&self, layout: &Layout) -> Vec<u64> {
        let damaged = self.cluster.records.damaged().into_iter().map(|segment| segment.journal);
        damaged.filter(|id| layout.get(*id).is_some() && self.cluster.is_alone()).collect()
    }

    /// Copies some of a partition's live records, and says whether it has more.
    async fn rewrite(
        &self,
        writer: &Writer,
        layout: &Layout,
        partition: &Partition,
        compaction: &mut Compaction,
    ) -> Result<bool, Status> {
        let is_beyond_repair = self.beyond_repair(layout).contains(&partition.id);
        if compaction.plan.is_none() {
            let (archive, partition) = (self.clone(), partition.clone());
            let reading = compaction.reading.get_or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(async move { archive.plan(&partition, is_beyond_repair).await }))
            });
            let Ok(plan) = timeout(PLAN_WAIT, reading).await else { return Ok(true) };
            compaction.reading = None;
            compaction.plan = Some(plan.map_err(|panic| unreadable(&panic.into()))??.into());
        }
        let plan = compaction.plan.get_or_insert_default();
        let (candidates, id, now) = (Vec::from_iter(plan.iter().take(STEP_RECORDS).cloned()), partition.id, writer.now);
        let choose = move |index: &Index| {
            let (mut rows, mut bytes) = (Vec::new(), 0);
            for candidate in &candidates {
                let row = index.row(candidate.number, candidate.part)?.filter(|row| row.posting.partition == id);
                bytes += row.as_ref().map_or(0, |row| u64::from(row.posting.length));
                rows.push(row);
                if bytes >= STEP_BYTES {
                    break;
                }
            }
            Ok(rows)
        };
        let rows = self.with_index(layout.version, choose).await?;
        let step = plan.drain(..rows.len()).zip(rows).filter_map(|(planned, row)| Some((planned, row?)));
        let (planned, rows): (Vec<_>, Vec<_>) = step.unzip();
        let Some(records) = self.read(rows.clone(), Extent::Whole).await? else { return Ok(false) };

        let (mut edit, mut losses) = (Edit::default(), Vec::new());
        for ((planned, row), record) in planned.into_iter().zip(rows).zip(records) {
            edit.remove(&row, false);
            match record {
                _ if row.has_expired(now) => {}
                Record { envelope: Some(envelope), payload, damage } if damage.is_empty() => {
                    edit.add(partition.deadline, envelope, &payload);
                }
                Record { damage, .. } if is_beyond_repair => {
                    losses.push(damage);
                    let lost = placeholder(planned, &row, now);
                    edit.add(partition::deadline(expiry_of(&lost), now), lost, &[]);
                }
                _ => return Ok(false),
            }
        }
        if let Some(damage) = losses.first() {
            let count = losses.len();
            tracing::error!(
                count,
                "stored jobs or calls are lost, and answer DATA_LOSS; `tidegate job list` marks them: {damage}"
            );
        }
        // With no live record left, the next step deletes the partition.
        let has_more = !plan.is_empty();
        Ok(self.commit(writer, layout, edit, compaction).await? && has_more)
    }

    /// The number, part, id and key of each record that a partition has had.
    async fn plan(&self, partition: &Partition, is_damaged: bool) -> Result<Vec<Envelope>, Status> {
        let (mut records, mut offset, id) = (BTreeMap::new(), 0, partition.id);
        if is_damaged {
            let Some(tree) = self.index.read().tree.clone() else { return Ok(Vec::new()) };
            return blocking(move || index::records_in(&tree, id)).await.map_err(|error| unreadable(&error));
        }
        while offset < partition.file_bytes {
            let stretch = self.stretch(partition, offset).await?;
            offset = stretch.end;
            for (head, ..) in stretch.heads {
                if let Kind::Envelope(Envelope { number, part, id, key, .. }) = head {
                    records.insert((number, part), Envelope { number, part, id, key, ..Envelope::default() });
                }
            }
        }
        Ok(records.into_values().collect())
    }
}

fn without_totals(index: &Index) -> BTreeMap<u64, PartitionState> {
    index.state.partitions.iter().map(|(id, state)| (*id, PartitionState { totals: None, ..*state })).collect()
}

fn placeholder(Envelope { id, key, .. }: Envelope, row: &Row, now: u64) -> Envelope {
    let mut lost = Envelope { id, key, lost: true, ..row.envelope() };
    let summary = lost.summary.get_or_insert_default();
    if summary.expires_at == NEVER {
        summary.expires_at = now + LOST_RETENTION;
        summary.set_state(JobState::Failed);
    }
    lost
}
