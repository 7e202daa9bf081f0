//! Paces the cancellations sent to a back end.
//!
//! Servers close a connection on which many streams are reset before they have been picked up (hyper allows 20). When
//! a back end pauses and one caller leaves, that would fail everybody's calls. Streams are picked up in order, so an
//! answer on one proves that every earlier one is safe to reset. Beyond a few, cancellations wait for such proof.

use std::collections::BTreeMap;

const MAX_UNPROVEN: usize = 10;

/// A stream `T` is reset by dropping it.
pub(super) struct Cancels<T> {
    highest_answered: u32,
    /// The ids that were reset without proof.
    unproven: Vec<u32>,
    parked: BTreeMap<u32, T>,
}

impl<T> Cancels<T> {
    pub(super) fn new() -> Self {
        Self { highest_answered: 0, unproven: Vec::new(), parked: BTreeMap::new() }
    }

    pub(super) fn cancel(&mut self, id: u32, stream: T) {
        self.parked.insert(id, stream);
        self.release();
    }

    pub(super) fn answered(&mut self, id: u32) {
        self.highest_answered = self.highest_answered.max(id);
        if !self.unproven.is_empty() {
            self.unproven.retain(|unproven| *unproven > id);
            self.release();
        }
    }

    /// Whether the next cancellation may have to wait.
    pub(super) fn needs_proof(&self) -> bool {
        self.unproven.len() >= MAX_UNPROVEN
    }

    pub(super) fn parked(&self) -> usize {
        self.parked.len()
    }

    fn release(&mut self) {
        while let Some(oldest) = self.parked.first_entry() {
            if *oldest.key() > self.highest_answered {
                if self.unproven.len() >= MAX_UNPROVEN {
                    return;
                }
                self.unproven.push(*oldest.key());
            }
            oldest.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_waits_for_an_answer_on_a_later_stream() {
        let mut cancels = Cancels::new();
        (1..=100).for_each(|id| cancels.cancel(id, ()));
        assert_eq!((cancels.parked(), cancels.needs_proof()), (90, true));
        cancels.answered(50);
        assert_eq!((cancels.parked(), cancels.needs_proof()), (40, true));
        cancels.answered(101);
        assert_eq!((cancels.parked(), cancels.needs_proof()), (0, false));
    }

    #[test]
    fn streams_that_were_picked_up_are_reset_at_once() {
        let mut cancels = Cancels::new();
        cancels.answered(100);
        (101..=120).chain(1..100).for_each(|id| cancels.cancel(id, ()));
        assert_eq!(cancels.parked(), 10);
    }
}
