//! The counts of one back end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use gateway_transport::workers::PerWorker;
use parking_lot::Mutex;
use tidegate_rpc::metrics::CallStats;
use tonic::Code;

/// The most methods that are known only because the back end has answered them. It may answer any path.
const MAX_LEARNT: usize = 256;
const MAX_LEARNT_PATH: usize = 256;
/// The most methods in all, over every schema that the back end has had.
const MAX_METHODS: usize = 16_384;
/// Stands for every path that is not known.
const UNKNOWN: &str = "";

pub struct BackendStats {
    /// Attempts after a call's first.
    pub retries: AtomicU64,
    pub ejections: AtomicU64,
    pub calls: MethodStats,
    /// The attempts of durable calls.
    pub deliveries: MethodStats,
}

pub struct MethodStats {
    /// By path. Each worker counts on its own, so that no two share a cache line.
    methods: PerWorker<Mutex<HashMap<Box<str>, Arc<CallStats>>>>,
    learnt: Mutex<HashSet<Box<str>>>,
}

impl BackendStats {
    pub fn new(workers: usize) -> Self {
        Self {
            retries: 0.into(),
            ejections: 0.into(),
            calls: MethodStats::new(workers),
            deliveries: MethodStats::new(workers),
        }
    }
}

impl MethodStats {
    fn new(workers: usize) -> Self {
        Self { methods: PerWorker::new(workers), learnt: Mutex::default() }
    }

    /// Counts a call. Its path gets labels of its own if a schema has `listed` it, or once a call to it has succeeded.
    pub fn record(&self, path: &str, listed: bool, code: Code, duration: Duration) {
        let mut methods = self.methods.here().lock();
        if let Some(stats) = methods.get(path) {
            return stats.record(code, duration);
        }
        let known = methods.len() < MAX_METHODS && (listed || self.has_learnt(path, code));
        methods.entry(if known { path } else { UNKNOWN }.into()).or_default().record(code, duration);
    }

    fn has_learnt(&self, path: &str, code: Code) -> bool {
        let mut learnt = self.learnt.lock();
        let learns = code == Code::Ok && learnt.len() < MAX_LEARNT && path.len() <= MAX_LEARNT_PATH;
        learnt.contains(path) || (learns && learnt.insert(path.into()))
    }

    /// Gives `read` each worker's counts of each path.
    pub fn for_each(&self, mut read: impl FnMut(&str, &CallStats)) {
        for methods in self.methods.iter() {
            // A copy, so that a scrape holds up no call while it makes labels.
            let copy: Vec<_> = methods.lock().iter().map(|(path, stats)| (path.clone(), stats.clone())).collect();
            copy.iter().for_each(|(path, stats)| read(path, stats));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(stats: &MethodStats) -> HashSet<String> {
        let mut paths = HashSet::new();
        stats.for_each(|path, _| _ = paths.insert(path.to_owned()));
        paths
    }

    #[test]
    fn a_back_end_that_answers_any_path_gets_a_bounded_number_of_labels() {
        let stats = MethodStats::new(1);
        stats.record(&format!("/a.B/{}", "x".repeat(MAX_LEARNT_PATH)), false, Code::Ok, Duration::ZERO);
        assert_eq!(paths(&stats), [UNKNOWN.to_owned()].into());
        for number in 0..10 * MAX_LEARNT {
            stats.record(&format!("/a.B/M{number}"), false, Code::Ok, Duration::ZERO);
        }
        assert_eq!(paths(&stats).len(), MAX_LEARNT + 1);
        stats.record("/a.B/Listed", true, Code::Internal, Duration::ZERO);
        assert!(paths(&stats).contains("/a.B/Listed"));
    }
}
