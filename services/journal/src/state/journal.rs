//! One journal: its epoch, its segments and the requests that it remembers.

use std::cmp::Ordering;
use std::time::Duration;

use tidegate_proto::internal::journal::v1::{Position, StoredJournal, StoredSegment};
use tidegate_proto::journal::v1::{AppendRequest, AppendResponse, JournalInfo, NewEpochResponse, Retention};

use super::requests::{Request, Requests, Seen};
use super::segment::{self, Addition, Extent};
use super::{Effects, Refusal};
use crate::limits::{MIN_SEGMENT_BYTES, REQUESTS_PER_JOURNAL};

pub(crate) struct Journal {
    /// Its `requests` are empty: they are kept in a form that can be searched.
    stored: StoredJournal,
    pub(super) requests: Requests,
    size: u64,
}

impl Journal {
    pub(super) fn load(mut stored: StoredJournal) -> Self {
        let requests = Requests::decode(&std::mem::take(&mut stored.requests));
        let size = stored.segments.iter().map(|segment| segment::end(segment).body_offset).sum();
        Self { stored, requests, size }
    }

    pub(super) fn store(&self) -> StoredJournal {
        StoredJournal { requests: self.requests.encode(), ..self.stored.clone() }
    }

    pub(crate) fn id(&self) -> u64 {
        self.stored.id
    }

    pub(crate) fn epoch(&self) -> u64 {
        self.stored.epoch
    }

    pub(crate) fn first_sequence(&self) -> u64 {
        self.stored.segments.first().map_or(self.last_sequence() + 1, |oldest| oldest.first_sequence)
    }

    pub(crate) fn last_sequence(&self) -> u64 {
        self.stored.last_sequence
    }

    pub(super) fn segment_count(&self) -> usize {
        self.stored.segments.len()
    }

    pub(super) fn was_made_by(&self, request_id: &str) -> bool {
        !request_id.is_empty() && self.stored.create_request_id == request_id
    }

    pub(crate) fn info(&self) -> JournalInfo {
        JournalInfo {
            journal: self.stored.name.clone(),
            epoch: self.stored.epoch,
            first_sequence: self.first_sequence(),
            last_sequence: self.last_sequence(),
            size_bytes: self.size,
            segment_count: self.segment_count() as u64,
            segment_bytes: self.segment_bytes(),
            retention: self.stored.retention,
        }
    }

    /// What a caller's `from_sequence` stands for.
    pub(crate) fn resolve(&self, wanted: u64) -> Result<u64, Refusal> {
        let oldest = self.first_sequence();
        match wanted {
            0 => Ok(oldest),
            _ if wanted < oldest => Err(Refusal::Purged { journal: self.stored.name.clone(), wanted, oldest }),
            _ => Ok(wanted),
        }
    }

    /// The segments that contain or follow `sequence`.
    pub(crate) fn extents(&self, sequence: u64) -> impl Iterator<Item = Extent> {
        self.segments_from(sequence).iter().map(|segment| Extent::of(self.id(), segment))
    }

    /// The segment that holds `sequence`, and the last indexed block in it that is `not_past` what is sought.
    pub(crate) fn seek(&self, sequence: u64, not_past: impl Fn(&Position) -> bool) -> Option<(Extent, Position)> {
        let segment = self.segments_from(sequence).first().filter(|segment| segment.first_sequence <= sequence)?;
        Some((Extent::of(self.id(), segment), segment::seek(segment, not_past)))
    }

    fn segments_from(&self, sequence: u64) -> &[StoredSegment] {
        let segments = &self.stored.segments;
        &segments[segments.partition_point(|segment| segment::end(segment).sequence <= sequence)..]
    }

    pub(super) fn new_epoch(&mut self, request_id: String) -> NewEpochResponse {
        if request_id.is_empty() || request_id != self.stored.epoch_request_id {
            self.stored.epoch += 1;
            self.stored.epoch_request_id = request_id;
            self.stored.epoch_last_sequence = self.stored.last_sequence;
        }
        NewEpochResponse { epoch: self.stored.epoch, last_sequence: self.stored.epoch_last_sequence }
    }

    pub(super) fn check_epoch(&self, given: u64) -> Result<(), Refusal> {
        let current = self.stored.epoch;
        match given.cmp(&current) {
            Ordering::Equal => Ok(()),
            Ordering::Less => Err(Refusal::Fenced { journal: self.stored.name.clone(), given, current }),
            Ordering::Greater => Err(Refusal::EpochAhead { journal: self.stored.name.clone(), given, current }),
        }
    }

    pub(super) fn append(
        &mut self,
        append: AppendRequest,
        time: u64,
        may_start_segment: bool,
        effects: &mut Effects,
    ) -> Result<AppendResponse, Refusal> {
        let AppendRequest { journal, epoch, records, request_id, expected_sequence: expected } = append;
        let request = (!request_id.is_empty()).then(|| Request::new(&request_id, &records));
        // Before the epoch: a writer that was fenced after its append went in must learn that it did.
        let seen = request.map_or(Seen::Never, |request| self.requests.find(&request));
        if let Seen::At(first) = seen {
            return Ok(placed(first, &records));
        }
        self.check_epoch(epoch)?;
        if let Seen::WithOtherRecords = seen {
            return Err(Refusal::RequestReused(request_id));
        }
        let next = self.last_sequence() + 1;
        if expected != 0 && expected != next {
            return Err(Refusal::Sequence { journal, expected, next });
        }
        if self.in_progress().is_none() {
            if !may_start_segment {
                return Err(Refusal::TooManySegments);
            }
            self.stored.segments.push(segment::start(next, time));
        }
        effects.additions.extend(self.extend(&records, time));
        if let Some(request) = request {
            self.requests.remember(request, next);
            self.requests.keep_newest(REQUESTS_PER_JOURNAL);
        }
        self.trim_to_size(effects);
        Ok(placed(next, &records))
    }

    /// The answer that `append` got before, if it is a repeat.
    pub(super) fn recall(&self, append: &AppendRequest) -> Option<AppendResponse> {
        let request = (!append.request_id.is_empty()).then(|| Request::new(&append.request_id, &append.records))?;
        let Seen::At(first) = self.requests.find(&request) else { return None };
        Some(placed(first, &append.records))
    }

    fn extend(&mut self, records: &[bytes::Bytes], time: u64) -> Option<Addition> {
        let (id, limit) = (self.id(), self.segment_bytes());
        let segment = self.in_progress()?;
        let before = segment::end(segment).body_offset;
        let addition = segment::extend(id, segment, records, time);
        let end = segment::end(segment);
        segment.finalized = end.body_offset >= limit;
        self.size += end.body_offset - before;
        self.stored.last_sequence = end.sequence - 1;
        Some(addition)
    }

    pub(super) fn finalize(&mut self) -> Option<Extent> {
        let id = self.id();
        let segment = self.in_progress()?;
        segment.finalized = true;
        Some(Extent::of(id, segment))
    }

    pub(super) fn purge(&mut self, before: u64, effects: &mut Effects) {
        self.drop_oldest(effects, |segment, _| segment::end(segment).sequence <= before);
    }

    pub(super) fn set_retention(&mut self, retention: Option<Retention>, effects: &mut Effects) {
        self.stored.retention = retention;
        self.trim_to_size(effects);
    }

    /// Whether [`Self::expire`] would change anything.
    pub(super) fn is_overdue(&self, now: u64) -> bool {
        let (Some(cutoff), [oldest, ..], [.., newest]) =
            (self.cutoff(now), &self.stored.segments[..], &self.stored.segments[..])
        else {
            return false;
        };
        (oldest.finalized && oldest.last_time < cutoff) || (!newest.finalized && newest.first_time < cutoff)
    }

    pub(super) fn expire(&mut self, now: u64, effects: &mut Effects) {
        let Some(cutoff) = self.cutoff(now) else { return };
        if let Some(segment) = self.in_progress() {
            segment.finalized = segment.first_time < cutoff;
        }
        self.drop_oldest(effects, |segment, _| segment.last_time < cutoff);
    }

    fn cutoff(&self, now: u64) -> Option<u64> {
        let max_age = Duration::try_from(self.stored.retention?.max_age?).ok().filter(|age| !age.is_zero())?;
        now.checked_sub(max_age.as_millis().try_into().ok()?)
    }

    fn max_bytes(&self) -> Option<u64> {
        self.stored.retention.map(|retention| retention.max_bytes).filter(|&limit| limit > 0)
    }

    /// A size limit drops whole segments, so they must be small beside it.
    fn segment_bytes(&self) -> u64 {
        self.max_bytes().map_or(u64::MAX, |limit| limit / 4).max(MIN_SEGMENT_BYTES).min(self.stored.segment_bytes)
    }

    fn trim_to_size(&mut self, effects: &mut Effects) {
        let (Some(limit), newest) = (self.max_bytes(), self.last_sequence()) else { return };
        self.drop_oldest(effects, |segment, size| size > limit && segment::end(segment).sequence <= newest);
    }

    /// Drops finalized segments while `unwanted` holds for the oldest and the size that is left.
    fn drop_oldest(&mut self, effects: &mut Effects, unwanted: impl Fn(&StoredSegment, u64) -> bool) {
        let mut count = 0;
        while let Some(oldest) = self.stored.segments.get(count).filter(|s| s.finalized && unwanted(s, self.size)) {
            self.size -= segment::end(oldest).body_offset;
            count += 1;
        }
        self.stored.segments.drain(..count);
        effects.dropped_segments |= count > 0;
    }

    fn in_progress(&mut self) -> Option<&mut StoredSegment> {
        self.stored.segments.last_mut().filter(|segment| !segment.finalized)
    }
}

fn placed(first: u64, records: &[bytes::Bytes]) -> AppendResponse {
    AppendResponse { first_sequence: first, last_sequence: first + records.len() as u64 - 1 }
}
