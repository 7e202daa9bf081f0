//! The calls that look at journals. Any node answers them from its own copy, once that has caught up with the leader.

use futures_util::stream::BoxStream;
use tidegate_proto::journal::v1::*;
use tokio::sync::watch;
use tonic::Result;

use super::{Journals, check, segment_page};
use crate::state::block::Block;
use crate::state::{Extent, Journal, Refusal, SegmentId};

const MAX_PAGE_JOURNALS: usize = 1000;
const MAX_PAGE_SEGMENTS: usize = 2000;
const RESPONSE_BYTES: usize = 1 << 20;
/// A read starts this small and doubles, so that one for a few records does not check half a megabyte.
const FIRST_READ_BYTES: u64 = 4 << 10;
/// The most that protobuf adds to a record.
const RECORD_OVERHEAD: usize = 24;

/// Where a read has got to.
struct Cursor {
    journal: String,
    /// A journal that is deleted and made again is another.
    journal_id: u64,
    next: u64,
    /// The block that starts with `next`, when it is known.
    block: Option<(SegmentId, u64)>,
}

enum Step {
    Read(Extent, u64),
    Wait(watch::Receiver<()>),
}

impl Journals {
    pub(super) async fn get(&self, request: GetJournalRequest) -> Result<GetJournalResponse> {
        let info = self.look_at(&request.journal, false, |journal| Ok(journal.info())).await?;
        Ok(GetJournalResponse { info: Some(info) })
    }

    pub(super) async fn list(&self, request: ListJournalsRequest) -> Result<ListJournalsResponse> {
        self.cluster.catch_up_with_leader().await?;
        let size =
            if request.page_size == 0 { MAX_PAGE_JOURNALS } else { MAX_PAGE_JOURNALS.min(request.page_size as usize) };
        Ok(self.cluster.store.machine.with_state(|state| {
            let mut rest = state.list_after(&request.page_token);
            let journals: Vec<_> = rest.by_ref().take(size).map(Journal::info).collect();
            let next_page_token = rest.next().and(journals.last()).map(|last| last.journal.clone()).unwrap_or_default();
            ListJournalsResponse { journals, next_page_token }
        }))
    }

    pub(super) async fn manifest(&self, request: GetManifestRequest) -> Result<GetManifestResponse> {
        self.look_at(&request.journal, false, |journal| {
            let extents = journal.extents(journal.resolve(request.from_sequence)?);
            let mut rest = extents.filter(|extent| extent.finalized || request.in_progress_ok);
            let segments = rest.by_ref().take(MAX_PAGE_SEGMENTS).map(segment_page::describe).collect();
            Ok(GetManifestResponse { segments, next_sequence: rest.next().map_or(0, |next| next.id.first_sequence) })
        })
        .await
    }

    pub(super) async fn records(self, request: ReadRequest) -> Result<BoxStream<'static, Result<ReadResponse>>> {
        let ReadRequest { journal, from_sequence, follow, limit, allow_stale } = request;
        let start = |journal: &Journal| Ok((journal.id(), journal.resolve(from_sequence)?, journal.last_sequence()));
        let (journal_id, next, newest) = self.look_at(&journal, allow_stale, start).await?;
        let last = limit.checked_sub(1).map_or(u64::MAX, |more| next.saturating_add(more));
        let last = if follow { last } else { last.min(newest) };
        let mut cursor = Cursor { journal, journal_id, next, block: None };
        let mut read_bytes = FIRST_READ_BYTES;

        Ok(Box::pin(async_stream::try_stream! {
            while cursor.next <= last {
                match self.step(&cursor)? {
                    Step::Read(extent, offset) => {
                        let end = extent.end.file_offset.min(offset.saturating_add(read_bytes));
                        read_bytes = read_bytes.saturating_mul(2);
                        let blocks = match self.cluster.records.read(extent.id, offset, end).await {
                            Ok(blocks) => blocks,
                            // If a purge or a deletion is the cause, its own error says more.
                            Err(status) => Err(self.step(&cursor).err().map_or(status, Into::into))?,
                        };
                        let wanted = cursor.next..=last;
                        let records = blocks.iter().flat_map(Block::records).filter(|record| wanted.contains(&record.sequence));
                        let responses = into_responses(records);
                        cursor.block = Some((extent.id, offset + blocks.file_bytes()));
                        for response in responses {
                            cursor.next += response.records.len() as u64;
                            yield response;
                        }
                    }
                    Step::Wait(mut appended) => {
                        let cut_off = tokio::select! {
                            biased;
                            _ = appended.changed() => Ok(()),
                            status = self.cluster.cut_off(), if !allow_stale => Err(status),
                        };
                        cut_off?;
                    }
                }
            }
        }))
    }

    fn step(&self, cursor: &Cursor) -> Result<Step, Refusal> {
        let machine = &self.cluster.store.machine;
        machine.with_state(|state| {
            let journal = state.get(self.owner, &cursor.journal)?;
            if journal.id() != cursor.journal_id {
                return Err(Refusal::Unknown(cursor.journal.clone()));
            }
            let next = journal.resolve(cursor.next)?;
            Ok(match (journal.seek(next, |block| block.sequence <= next), cursor.block) {
                (Some((extent, _)), Some((segment, offset))) if segment == extent.id => Step::Read(extent, offset),
                (Some((extent, block)), _) => Step::Read(extent, block.file_offset),
                (None, _) => Step::Wait(machine.watch(journal.id())),
            })
        })
    }

    async fn look_at<T>(
        &self,
        name: &str,
        allow_stale: bool,
        look: impl FnOnce(&Journal) -> Result<T, Refusal>,
    ) -> Result<T> {
        check::name(name)?;
        if !allow_stale {
            self.cluster.catch_up_with_leader().await?;
        }
        Ok(self.cluster.store.machine.with_state(|state| look(state.get(self.owner, name)?))?)
    }
}

fn into_responses(records: impl Iterator<Item = Record>) -> Vec<ReadResponse> {
    let (mut responses, mut bytes) = (Vec::<ReadResponse>::new(), 0);
    for record in records {
        let size = record.data.len() + RECORD_OVERHEAD;
        bytes += size;
        match responses.last_mut() {
            Some(response) if bytes <= RESPONSE_BYTES => response.records.push(record),
            _ => {
                responses.push(ReadResponse { records: vec![record] });
                bytes = size;
            }
        }
    }
    responses
}
