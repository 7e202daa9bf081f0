//! Shares out places or bytes among the deliveries of all back ends.
//!
//! The last quarter is only for back ends that are answering, so those that hang leave it free.

/// In that quarter a back end may have this many times what is left, so that one that then hangs leaves some too.
const GREED: u64 = 8;

pub(super) struct Budget {
    capacity: u64,
    used: u64,
}

impl Budget {
    pub(super) fn new(capacity: u64, used: u64) -> Self {
        Self { capacity, used }
    }

    /// Whether a back end that has `own` may take `more`.
    pub(super) fn admits(&self, more: u64, own: u64, is_answering: bool) -> bool {
        let Some(left) = self.capacity.checked_sub(self.used + more) else { return false };
        left >= self.capacity / 4 || (is_answering && own <= left.saturating_mul(GREED))
    }

    pub(super) fn take(&mut self, more: u64) {
        self.used += more;
    }
}
