//! The pauses that operators have put on durable calls.

use std::collections::BTreeMap;

use tidegate_proto::internal::scheduler::v1::PauseRecord;
use tidegate_rpc::call_filter::MethodGlob;

use super::lane::LaneKey;

/// By back end and glob.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Pauses(BTreeMap<(String, String), Pause>);

#[derive(Debug, PartialEq)]
pub(crate) struct Pause {
    pub(crate) record: PauseRecord,
    glob: MethodGlob,
}

impl Pause {
    pub(crate) fn holds(&self, lane: &LaneKey) -> bool {
        (self.record.backend.is_empty() || self.record.backend == lane.backend) && self.glob.matches(&lane.method)
    }
}

impl Pauses {
    pub(crate) fn get(&self, backend: &str, method: &str) -> Option<&Pause> {
        self.0.get(&(backend.to_owned(), method.to_owned()))
    }

    pub(crate) fn holding(&self, lane: &LaneKey) -> Option<&PauseRecord> {
        self.0.values().find(|pause| pause.holds(lane)).map(|pause| &pause.record)
    }

    pub(crate) fn records(&self) -> impl ExactSizeIterator<Item = &PauseRecord> {
        self.0.values().map(|pause| &pause.record)
    }

    pub(super) fn add(&mut self, record: PauseRecord) {
        let glob = MethodGlob::new(&record.method);
        self.0.insert((record.backend.clone(), record.method.clone()), Pause { record, glob });
    }

    pub(super) fn remove(&mut self, record: PauseRecord) {
        self.0.remove(&(record.backend, record.method));
    }
}
