//! The back ends whose calls wait for room on the disk, and from when that has yet to be journaled.

use std::collections::BTreeMap;

use tidegate_proto::internal::scheduler::v1::Hold;

use crate::time::SECOND;

/// How often a hold that goes on is journaled. A failover forgets the rest.
const HOLD_STEP: u64 = 5 * SECOND;

#[derive(Default)]
pub(super) struct OpenHolds(BTreeMap<String, u64>);

impl OpenHolds {
    pub(super) fn has(&self, backend: &str) -> bool {
        self.0.contains_key(backend)
    }

    /// Takes each back end that has calls, with whether they are held now. Gives what follows, and the spans to journal.
    pub(super) fn advance<'a>(&self, backends: impl Iterator<Item = (&'a String, bool)>, at: u64) -> (Self, Vec<Hold>) {
        let (mut open, mut spans) = (BTreeMap::new(), Vec::new());
        for (backend, is_held) in backends {
            let since = self.0.get(backend).copied();
            let from_at = since.unwrap_or(at);
            let is_due = since.is_some() && (!is_held || at >= from_at + HOLD_STEP);
            // Each takeover has a moment before the archive first answers.
            if is_due && at >= from_at + SECOND {
                spans.push(Hold { backend: backend.clone(), from_at, to_at: at, ..Hold::default() });
            }
            if is_held {
                open.insert(backend.clone(), if is_due { at } else { from_at });
            }
        }
        (Self(open), spans)
    }
}
