//! How much each busy queue has been served, for its weight. It breaks ties between queues that hold the same.

use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct FairShare(BTreeMap<String, u64>);

impl FairShare {
    pub(super) fn served(&self, queue: &str) -> u64 {
        self.0.get(queue).copied().unwrap_or(0)
    }

    pub(super) fn charge(&mut self, queue: &str, cost: u64) {
        if let Some(served) = self.0.get_mut(queue) {
            *served += cost;
        }
    }

    /// Keeps only the `busy` queues, and lets none be more than `max_credit` behind another. So a queue saves up little
    /// while it is idle, or while none of its commands can run.
    pub(super) fn begin_round<T>(&mut self, busy: &BTreeMap<String, T>, max_credit: u64) {
        self.0.retain(|queue, _| busy.contains_key(queue));
        let (least, most) = (self.0.values().min().copied(), self.0.values().max().copied());
        let floor = least.max(most.map(|most| most.saturating_sub(max_credit))).unwrap_or(0);
        for queue in busy.keys() {
            let served = self.0.entry(queue.clone()).or_default();
            *served = floor.max(*served);
        }
    }
}
