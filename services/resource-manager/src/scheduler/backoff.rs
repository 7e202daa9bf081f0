//! The shared backoff, in the scheduler's terms: milliseconds, stored counts and a seeded source of randomness.

use std::time::Duration;

use tidegate_rpc::Backoff;

/// A pause that doubles from `first` to `cap`, and is up to a fifth longer at random.
pub(super) const fn doubling(first: u64, cap: u64) -> Backoff {
    Backoff::new(Duration::from_millis(first), Duration::from_millis(cap)).multiplier(2.0).jitter(1.0, 1.2)
}

/// The pause after so many `failures`, from 1.
pub(super) fn pause(backoff: Backoff, failures: u32, random: &mut fastrand::Rng) -> u64 {
    backoff.delay(failures.saturating_sub(1), random.f64()).as_millis() as u64
}
