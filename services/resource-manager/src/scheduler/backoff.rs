//! A pause that doubles with each failure.

#[derive(Clone, Copy)]
pub(super) struct Backoff {
    pub(super) first: u64,
    pub(super) cap: u64,
}

impl Backoff {
    /// The pause after so many `failures`, from 1. It varies, so that tasks that failed together come back apart.
    pub(super) fn pause(self, failures: u32, random: &mut fastrand::Rng) -> u64 {
        let pause = self.first.saturating_mul(1 << failures.saturating_sub(1).min(32)).min(self.cap);
        pause + random.u64(..=pause / 5)
    }
}
