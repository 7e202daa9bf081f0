//! An archive in memory, which keeps real records and answers as the journal's does.

use std::collections::BTreeMap;

use prost::Message;
use tidegate_proto::internal::archive::v1::query::By;
use tidegate_proto::internal::archive::v1::*;
use tidegate_proto::internal::scheduler::v1::JobImage;
use tidegate_proto::tasks::v1::JobKind;
use tidegate_rpc::call_filter::Matcher;

use crate::archive::codec::Departure;
use crate::archive::stored::Stored;

pub(super) const RESERVE: u64 = 32 << 20;

pub(super) struct Archive {
    pub(super) jobs: BTreeMap<u64, Vec<Record>>,
    pub(super) disk_bytes: u64,
    /// What other files take of that.
    pub(super) other_bytes: u64,
    /// How many jobs it has been given.
    pub(super) writes: usize,
}

impl Archive {
    pub(super) fn new() -> Self {
        Self { jobs: BTreeMap::new(), disk_bytes: 1 << 40, other_bytes: 0, writes: 0 }
    }

    pub(super) fn store(&mut self, jobs: Vec<Departure>, removals: &[Removal]) {
        removals.iter().for_each(|removal| _ = self.jobs.remove(&removal.number));
        self.writes += jobs.len();
        self.jobs
            .extend(jobs.into_iter().map(Departure::into_records).map(|records| (first(&records).number, records)));
    }

    pub(super) fn usage(&self) -> Usage {
        let (mut totals, mut used) = (Totals::default(), self.other_bytes);
        for records in self.jobs.values() {
            let (summary, bytes) = (summary(records), records.iter().map(|it| it.encoded_len() as u64).sum::<u64>());
            used += bytes;
            if summary.kind() == JobKind::DurableCall {
                let stored = totals.call_bytes.entry(summary.calls[0].backend.clone()).or_default();
                *(if summary.caller.is_empty() { &mut stored.anonymous } else { &mut stored.verified }) += bytes;
            } else {
                totals.job_bytes += bytes;
            }
        }
        let (disk_bytes, free_bytes) = (self.disk_bytes, self.disk_bytes.saturating_sub(used));
        Usage { totals: Some(totals), disk_bytes, free_bytes, reserve_bytes: RESERVE, highest_number: 0 }
    }

    pub(super) fn find(&self, queries: &[Query], now: u64) -> Vec<Stored> {
        let is_asked = |envelope: &Envelope, query: &Query| match query.by.as_ref().unwrap() {
            By::Id(id) => envelope.id == id,
            By::Key(key) => envelope.key == key,
            By::KeyPrefix(prefix) => envelope.key.starts_with(prefix),
            By::Number(number) => envelope.number == *number,
        };
        let found = self.kept(now).filter(|records| queries.iter().any(|query| is_asked(first(records), query)));
        found.map(|records| image(records).into_job()).collect()
    }

    pub(super) fn load(&self, numbers: impl Iterator<Item = u64>) -> Vec<Stored<JobImage>> {
        numbers.filter_map(|number| self.jobs.get(&number)).map(|records| image(records)).collect()
    }

    pub(super) fn scan(&self, request: &ScanRequest, now: u64) -> ScanResponse {
        let filter = request.filter.clone().unwrap();
        let calls = filter.calls.map(Matcher::new);
        let admits = |job: &Summary| {
            (filter.states.is_empty() || filter.states.contains(&job.state))
                && calls.as_ref().is_none_or(|calls| calls.may_admit(job))
        };
        let mut wanted: Vec<_> = self.kept(now).filter(|it| admits(summary(it))).map(|it| first(it).clone()).collect();
        wanted.retain(|it| if request.ascending { it.number >= request.from } else { it.number <= request.from });
        if !request.ascending {
            wanted.reverse();
        }
        let mut envelopes = wanted.into_iter();
        let page = envelopes.by_ref().take(request.limit as usize).collect();
        ScanResponse { envelopes: page, next: envelopes.next().map_or(0, |next| next.number) }
    }

    fn kept(&self, now: u64) -> impl DoubleEndedIterator<Item = &Vec<Record>> {
        self.jobs.values().filter(move |records| summary(records).expires_at == 0 || summary(records).expires_at > now)
    }
}

fn first(records: &[Record]) -> &Envelope {
    records[0].envelope.as_ref().unwrap()
}

fn summary(records: &[Record]) -> &Summary {
    first(records).summary.as_ref().unwrap()
}

fn image(records: &[Record]) -> Stored<JobImage> {
    Stored::decode(first(records), Ok(records.iter().map(|record| &record.payload[..]).collect::<Vec<_>>().concat()))
}
