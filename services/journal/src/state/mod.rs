//! What the replicated log means: every journal, without its records. Pure, and the same on every node.

pub(crate) mod block;
mod journal;
mod refusal;
mod requests;
pub(crate) mod segment;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::BTreeMap;
use std::ops::Bound;

use tidegate_proto::internal::journal::v1::write::Change;
use tidegate_proto::internal::journal::v1::{Batch, Checkpoint, Position, StoredJournal, Write};
use tidegate_proto::journal::v1::{AppendResponse, CreateJournalRequest, JournalInfo, NewEpochResponse};

pub(crate) use self::journal::Journal;
pub(crate) use self::refusal::Refusal;
pub(crate) use self::segment::{Addition, Extent, SegmentId};
use crate::limits::{DEFAULT_SEGMENT_BYTES, MAX_JOURNALS, MAX_SEGMENTS, REQUESTS_IN_ALL};

/// Begins the names of the system journals that hold the archive's records.
pub(crate) const PARTITION_PREFIX: &str = "archive.";

/// Damage in a partition costs only the records that it hits, so it is treated apart.
pub(crate) fn is_partition(system_journal: &str) -> bool {
    system_journal.starts_with(PARTITION_PREFIX)
}

/// Whose journal a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    User,
    /// Tidegate's own roles. Users' journals cannot crowd them out of any limit.
    System,
}

/// What a write did.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Appended(AppendResponse),
    Described(Box<JournalInfo>),
    Epoch(NewEpochResponse),
    Finalized(Option<Extent>),
    /// With the oldest sequence kept.
    Purged(u64),
    Done,
}

pub(crate) type Answer = Result<Outcome, Refusal>;

/// What the files and the readers must be told after some writes.
#[derive(Default)]
pub(crate) struct Effects {
    pub(crate) additions: Vec<Addition>,
    pub(crate) deleted_journals: Vec<u64>,
    pub(crate) dropped_segments: bool,
}

#[derive(Default)]
pub(crate) struct State {
    /// By [`Owner`], then by name.
    journals: [BTreeMap<String, Journal>; 2],
    last_journal_id: u64,
    segments: usize,
    requests: usize,
}

impl Owner {
    fn of(system: bool) -> Self {
        if system { Self::System } else { Self::User }
    }
}

impl State {
    pub(crate) fn load(checkpoint: &Checkpoint) -> Self {
        let mut state = Self { last_journal_id: checkpoint.last_journal_id, ..Self::default() };
        for stored in &checkpoint.journals {
            state.journals[Owner::of(stored.system) as usize]
                .insert(stored.name.clone(), Journal::load(stored.clone()));
        }
        state.recount();
        state
    }

    /// The part of a checkpoint that is about journals.
    pub(crate) fn store(&self) -> Checkpoint {
        let journals = self.all().map(Journal::store).collect();
        Checkpoint { last_journal_id: self.last_journal_id, journals, ..Checkpoint::default() }
    }

    pub(crate) fn get(&self, owner: Owner, name: &str) -> Result<&Journal, Refusal> {
        self.journals[owner as usize].get(name).ok_or_else(|| Refusal::Unknown(name.to_owned()))
    }

    /// Users' journals whose names come after `name`.
    pub(crate) fn list_after(&self, name: &str) -> impl Iterator<Item = &Journal> {
        let names = (Bound::Excluded(name), Bound::Unbounded);
        self.journals[Owner::User as usize].range::<str, _>(names).map(|(_, journal)| journal)
    }

    pub(crate) fn system_journals(&self) -> impl Iterator<Item = (&str, &Journal)> {
        self.journals[Owner::System as usize].iter().map(|(name, journal)| (name.as_str(), journal))
    }

    /// The start of a block in a segment, at or a little before `file_offset`.
    pub(crate) fn seek(&self, id: SegmentId, file_offset: u64) -> Option<(Extent, Position)> {
        let journal = self.all().find(|journal| journal.id() == id.journal)?;
        journal.seek(id.first_sequence, |block| block.file_offset <= file_offset)
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.all().flat_map(|journal| journal.extents(0))
    }

    pub(crate) fn extent(&self, id: SegmentId) -> Option<Extent> {
        let journal = self.all().find(|journal| journal.id() == id.journal)?;
        journal.extents(id.first_sequence).next().filter(|extent| extent.id == id)
    }

    /// Those of `segments` that were purged or deleted. One that is not in the state may also be still to come, since a
    /// node finds the files of entries that it applied before a restart.
    pub(crate) fn dropped(&self, mut segments: Vec<SegmentId>) -> Vec<SegmentId> {
        let oldest: BTreeMap<u64, u64> = self.all().map(|journal| (journal.id(), journal.first_sequence())).collect();
        segments.retain(|id| {
            id.journal <= self.last_journal_id && oldest.get(&id.journal).is_none_or(|&first| id.first_sequence < first)
        });
        segments
    }

    /// Whether an age limit calls for an `Expire`.
    pub(crate) fn is_overdue(&self, now: u64) -> bool {
        self.all().any(|journal| journal.is_overdue(now))
    }

    /// The answer that `write` got before, if it repeats an append.
    pub(crate) fn recall(&self, write: &Write) -> Option<Answer> {
        let Some(Change::Append(request)) = &write.change else { return None };
        let response = self.get(Owner::of(write.system), &request.journal).ok()?.recall(request)?;
        Some(Ok(Outcome::Appended(response)))
    }

    /// One answer for each write.
    pub(crate) fn apply(&mut self, batch: Batch, effects: &mut Effects) -> Vec<Answer> {
        let mut answers: Vec<Answer> = Vec::with_capacity(batch.writes.len());
        for write in batch.writes {
            answers.push(match write.change {
                Some(change) if !write.chained || answers.last().is_none_or(Result::is_ok) => {
                    self.change(Owner::of(write.system), change, batch.time, effects)
                }
                _ => Err(Refusal::Skipped),
            });
        }
        if self.requests > REQUESTS_IN_ALL {
            self.forget_requests(REQUESTS_IN_ALL / 8 * 7);
        }
        answers
    }

    fn change(&mut self, owner: Owner, change: Change, time: u64, effects: &mut Effects) -> Answer {
        match change {
            Change::Create(request) => self.create(owner, request),
            Change::Append(request) => {
                let may_start_segment = owner == Owner::System || self.segments < MAX_SEGMENTS;
                self.update(owner, &request.journal.clone(), |journal| {
                    journal.append(request, time, may_start_segment, effects).map(Outcome::Appended)
                })
            }
            Change::NewEpoch(request) => self
                .update(owner, &request.journal, |journal| Ok(Outcome::Epoch(journal.new_epoch(request.request_id)))),
            Change::Finalize(request) => self.update(owner, &request.journal, |journal| {
                journal.check_epoch(request.epoch)?;
                Ok(Outcome::Finalized(journal.finalize()))
            }),
            Change::Purge(request) => self.update(owner, &request.journal, |journal| {
                journal.check_epoch(request.epoch)?;
                journal.purge(request.before_sequence, effects);
                Ok(Outcome::Purged(journal.first_sequence()))
            }),
            Change::SetRetention(request) => self.update(owner, &request.journal, |journal| {
                journal.set_retention(request.retention, effects);
                Ok(Outcome::Described(journal.info().into()))
            }),
            Change::Delete(request) => {
                let journal =
                    self.journals[owner as usize].remove(&request.journal).ok_or(Refusal::Unknown(request.journal))?;
                self.segments -= journal.segment_count();
                self.requests -= journal.requests.len();
                effects.deleted_journals.push(journal.id());
                effects.dropped_segments = true;
                Ok(Outcome::Done)
            }
            Change::Expire(_) => {
                self.all_mut().for_each(|journal| journal.expire(time, effects));
                self.recount();
                Ok(Outcome::Done)
            }
        }
    }

    fn create(&mut self, owner: Owner, request: CreateJournalRequest) -> Answer {
        let CreateJournalRequest { journal: name, retention, segment_bytes, request_id } = request;
        let journals = &mut self.journals[owner as usize];
        match journals.get(&name) {
            Some(journal) if journal.was_made_by(&request_id) => return Ok(Outcome::Described(journal.info().into())),
            Some(_) => return Err(Refusal::Exists(name)),
            None if journals.len() >= MAX_JOURNALS => return Err(Refusal::TooManyJournals),
            None => self.last_journal_id += 1,
        }
        let journal = Journal::load(StoredJournal {
            id: self.last_journal_id,
            system: owner == Owner::System,
            name: name.clone(),
            segment_bytes: if segment_bytes == 0 { DEFAULT_SEGMENT_BYTES } else { segment_bytes },
            retention,
            create_request_id: request_id,
            ..StoredJournal::default()
        });
        Ok(Outcome::Described(journals.entry(name).or_insert(journal).info().into()))
    }

    /// Changes one journal, and keeps the totals true.
    fn update(&mut self, owner: Owner, name: &str, change: impl FnOnce(&mut Journal) -> Answer) -> Answer {
        let journal = self.journals[owner as usize].get_mut(name).ok_or_else(|| Refusal::Unknown(name.to_owned()))?;
        let (segments, requests) = (self.segments - journal.segment_count(), self.requests - journal.requests.len());
        let answer = change(journal);
        (self.segments, self.requests) = (segments + journal.segment_count(), requests + journal.requests.len());
        answer
    }

    /// Cuts the longest memories to one length, so that a busy journal never makes a quiet one forget.
    fn forget_requests(&mut self, mut budget: usize) {
        let mut lengths: Vec<usize> = self.all().map(|journal| journal.requests.len()).collect();
        lengths.sort_unstable();
        for (shorter, &length) in lengths.iter().enumerate() {
            let share = budget / (lengths.len() - shorter);
            if length > share {
                self.all_mut().for_each(|journal| journal.requests.keep_newest(share));
                break;
            }
            budget -= length;
        }
        self.recount();
    }

    fn recount(&mut self) {
        self.segments = self.all().map(Journal::segment_count).sum();
        self.requests = self.all().map(|journal| journal.requests.len()).sum();
    }

    fn all(&self) -> impl Iterator<Item = &Journal> {
        self.journals.iter().flat_map(BTreeMap::values)
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut Journal> {
        self.journals.iter_mut().flat_map(BTreeMap::values_mut)
    }
}
