//! Keeps events a gap apart, on average. Times are milliseconds with their fractions.

/// How much of a rate can be saved up. It spans the time between two rounds, or the rate could not be reached.
const BURST_MILLIS: f64 = 100.0;

#[derive(Default)]
pub(super) struct Spacing {
    next_at: f64,
    last_at: f64,
}

impl Spacing {
    pub(super) fn is_due(&self, gap: f64, at: u64) -> bool {
        self.due_at(gap) <= at as f64
    }

    pub(super) fn take(&mut self, gap: f64, at: u64) {
        self.next_at = self.due_at(gap).max(at as f64 - BURST_MILLIS) + gap;
        self.last_at = at as f64;
    }

    pub(super) fn give_back(&mut self, gap: f64) {
        self.next_at -= gap;
    }

    /// Whether it would act as a new one does.
    pub(super) fn is_spent(&self, at: u64) -> bool {
        self.next_at <= at as f64 - BURST_MILLIS
    }

    /// The gap may have narrowed since the last event.
    fn due_at(&self, gap: f64) -> f64 {
        self.next_at.min(self.last_at + gap)
    }
}

/// The gap for so many events a second, of which 0 means no limit.
pub(super) fn gap_of(rate: f64) -> f64 {
    if rate > 0.0 { 1000.0 / rate } else { 0.0 }
}
