//! Turns what the resource manager stores and removes into one atomic write to the partitions.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidegate_proto::internal::archive::v1::head::Kind;
use tidegate_proto::internal::archive::v1::*;
use tidegate_proto::internal::journal::v1::Write;
use tidegate_proto::internal::journal::v1::write::Change;
use tidegate_proto::journal::v1::{
    AppendRequest, CreateJournalRequest, DeleteJournalRequest, NewEpochRequest, PurgeRequest,
};
use tidegate_rpc::Reason;
use tonic::Status;

use super::compaction::Compaction;
use super::index::Row;
use super::partition::{self, Layout, Partition, VERSION_JOURNAL};
use super::{Archive, record};
use crate::limits::MAX_JOURNALS;

/// Deleting one call rewrites its partition, so they are small while few are enough.
const PARTITION_BYTES: u64 = 32 << 20;
const USUAL_PARTITIONS: u64 = 2000;
const SMALLEST_PARTITION: u64 = 64 << 10;

/// The manager that writes, and its time.
pub(super) struct Writer {
    journal: String,
    epoch: u64,
    pub(super) now: u64,
}

/// Changes to the archive at one version.
#[derive(Default)]
pub(super) struct Edit {
    /// By the deadline of their partition.
    records: BTreeMap<u64, Vec<Bytes>>,
    /// By partition.
    tombstones: BTreeMap<u64, Vec<Bytes>>,
    pub(super) deleted_partitions: Vec<u64>,
}

impl Edit {
    pub(super) fn add(&mut self, deadline: u64, envelope: Envelope, payload: &[u8]) {
        self.records.entry(deadline).or_default().push(record::encode(Kind::Envelope(envelope), payload));
    }

    pub(super) fn remove(&mut self, Row { number, part, posting }: &Row, erase: bool) {
        let tombstone = Tombstone { number: *number, part: *part, offset: posting.offset, erase };
        self.tombstones.entry(posting.partition).or_default().push(record::encode(Kind::Tombstone(tombstone), &[]));
    }
}

pub(super) fn expiry_of(envelope: &Envelope) -> u64 {
    envelope.summary.as_ref().map_or(0, |summary| summary.expires_at)
}

impl Archive {
    pub(super) async fn write(&self, request: StoreRequest) -> Result<StoreResponse, Status> {
        let StoreRequest { journal, epoch, version, now, records, removals } = request;
        let (mut compaction, writer) = (self.compaction.lock().await, Writer { journal, epoch, now });
        let has_changes = !records.is_empty() || !removals.is_empty();
        // A write proves that this node leads. Without one, its version could be an old one.
        if !has_changes || self.version() != version {
            self.cluster.catch_up_with_leader().await?;
        }
        let layout = self.layout();
        let mut stored = layout.version == version;
        if stored && has_changes {
            let edit = self.edit_for(version, records, removals, now).await?;
            stored = self.commit(&writer, &layout, edit, &compaction).await?;
        }
        let mut compacting = false;
        if stored {
            // What was stored stands, and the next call tries again.
            compacting = self.compact(&writer, &mut compaction).await.unwrap_or_else(|status| {
                tracing::debug!(cause = status.message(), "a step of the archive's compaction failed");
                false
            });
        }
        let (store, version) = (&self.cluster.store, self.version());
        let (totals, highest_number) =
            self.with_index(version, |it| Ok((it.totals(), it.state.highest_number))).await?;
        let usage = Usage {
            totals: Some(totals),
            highest_number,
            disk_bytes: store.volume.space().map_or(0, |space| space.total),
            free_bytes: if self.cluster.proposer.peers_are_full() { 0 } else { store.free() },
            reserve_bytes: store.reserve(),
        };
        Ok(StoreResponse { stored, version, usage: Some(usage), compacting })
    }

    async fn edit_for(
        &self,
        version: u64,
        records: Vec<Record>,
        removals: Vec<Removal>,
        now: u64,
    ) -> Result<Edit, Status> {
        let envelopes = records.iter().filter_map(|record| record.envelope.as_ref());
        let written: Vec<_> = envelopes.map(|envelope| (envelope.number, envelope.part)).collect();
        let remove_old = move |index: &super::Index| {
            let mut edit = Edit::default();
            for removal in &removals {
                index.rows(removal.number)?.iter().for_each(|row| edit.remove(row, removal.erase));
            }
            for &(number, part) in &written {
                let old = if part == 0 { index.rows(number)? } else { Vec::from_iter(index.row(number, part)?) };
                old.iter().for_each(|row| edit.remove(row, false));
            }
            Ok(edit)
        };
        let mut edit = self.with_index(version, remove_old).await?;
        for Record { envelope, payload, .. } in records {
            let envelope = envelope.unwrap_or_default();
            edit.add(partition::deadline(expiry_of(&envelope), now), envelope, &payload);
        }
        Ok(edit)
    }

    /// Says whether the archive was still as in `layout`, and so has taken `edit`.
    pub(super) async fn commit(
        &self,
        writer: &Writer,
        layout: &Layout,
        edit: Edit,
        compaction: &Compaction,
    ) -> Result<bool, Status> {
        // A purge of nothing checks an epoch. The writes are chained, so the first to be refused skips the rest.
        let check =
            |journal: &str, epoch| Change::Purge(PurgeRequest { journal: journal.into(), epoch, before_sequence: 0 });
        let mut changes = vec![check(&writer.journal, writer.epoch)];
        if layout.version == 0 {
            changes.push(create(VERSION_JOURNAL.into()));
        }
        changes.push(check(VERSION_JOURNAL, layout.version));
        changes.push(Change::NewEpoch(NewEpochRequest { journal: VERSION_JOURNAL.into(), request_id: String::new() }));

        let (size, mut count) = (self.partition_bytes(layout), layout.partitions.len());
        for (deadline, records) in edit.records {
            let is_open = |it: &&Partition| it.deadline == deadline && it.file_bytes < size && !compaction.has(it.id);
            let name = match layout.partitions.iter().filter(is_open).max_by_key(|partition| partition.id) {
                Some(partition) => partition.name.clone(),
                None => {
                    count += 1;
                    changes.push(create(partition::name(deadline, layout.version)));
                    partition::name(deadline, layout.version)
                }
            };
            changes.push(append(name, records));
        }
        if count > layout.partitions.len() && count + 2 >= MAX_JOURNALS {
            let message =
                "the archive has as many files as it can have; delete ended calls, or shorten their retention";
            return Err(Reason::ArchiveFull.error(message));
        }
        for (id, tombstones) in edit.tombstones.into_iter().filter(|(id, _)| !edit.deleted_partitions.contains(id)) {
            changes.extend(layout.get(id).map(|partition| append(partition.name.clone(), tombstones)));
        }
        for partition in edit.deleted_partitions.iter().filter_map(|id| layout.get(*id)) {
            changes.push(Change::Delete(DeleteJournalRequest { journal: partition.name.clone() }));
        }

        let write = |(position, change)| Write { system: true, chained: position > 0, change: Some(change) };
        let mut answers =
            self.cluster.proposer.submit(changes.into_iter().enumerate().map(write).collect()).await?.into_iter();
        answers.next().transpose()?;
        Ok(answers.all(|answer| answer.is_ok()))
    }

    fn partition_bytes(&self, layout: &Layout) -> u64 {
        // The rest are enough for every deadline to have one.
        if layout.partitions.len() >= MAX_JOURNALS / 10 * 9 {
            return u64::MAX;
        }
        let all: u64 = layout.partitions.iter().map(|partition| partition.file_bytes).sum();
        // The reserve must have room to rewrite one.
        (self.cluster.store.reserve() / 8).clamp(SMALLEST_PARTITION, PARTITION_BYTES).max(all / USUAL_PARTITIONS)
    }
}

fn create(journal: String) -> Change {
    Change::Create(CreateJournalRequest { journal, segment_bytes: u64::MAX, ..CreateJournalRequest::default() })
}

fn append(journal: String, records: Vec<Bytes>) -> Change {
    Change::Append(AppendRequest { journal, records, ..AppendRequest::default() })
}
