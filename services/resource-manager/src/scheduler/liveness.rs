//! When each executor that is not lost was last heard.

use std::collections::BTreeMap;

pub(crate) struct Liveness(BTreeMap<String, u64>);

impl Liveness {
    /// The executors get a whole timeout from `at`.
    pub(super) fn new<'a>(executor_ids: impl Iterator<Item = &'a String>, at: u64) -> Self {
        Self(executor_ids.map(|id| (id.clone(), at)).collect())
    }

    pub(crate) fn last_heard(&self, executor_id: &str) -> Option<u64> {
        self.0.get(executor_id).copied()
    }

    pub(super) fn hear(&mut self, executor_id: &str, at: u64) {
        self.0.insert(executor_id.to_owned(), at);
    }

    pub(super) fn forget(&mut self, executor_id: &str) {
        self.0.remove(executor_id);
    }

    /// Does not count a `pause` of this process against anyone.
    pub(super) fn excuse(&mut self, pause: u64) {
        for heard in self.0.values_mut() {
            *heard += pause;
        }
    }

    /// Gives everyone a whole timeout from `at`.
    pub(super) fn restart(&mut self, at: u64) {
        for heard in self.0.values_mut() {
            *heard = at;
        }
    }

    pub(super) fn silent_for(&self, timeout: u64, at: u64) -> Vec<String> {
        self.0.iter().filter(|(_, heard)| **heard + timeout <= at).map(|(id, _)| id.clone()).collect()
    }
}
