//! Bounds the retries to one back end, so that they never multiply an outage.
//!
//! Each call earns a fraction of a retry. What is saved up is capped at a floor plus the earnings of the calls in
//! flight: enough for the calls that one replica's crash takes with it, and no more after a long good time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gateway_spec::BudgetConfig;
use parking_lot::Mutex;
use tokio::time::Instant;

/// One retry. Without calls, the floor refills at one a second, which is one unit a millisecond.
const RETRY: u64 = 1000;

pub(super) struct Budget {
    saved: AtomicU64,
    refilled: Mutex<Instant>,
}

impl Budget {
    pub(super) fn new(config: BudgetConfig, now: Instant) -> Self {
        Self { saved: AtomicU64::new(floor(config)), refilled: Mutex::new(now) }
    }

    /// For a new call, which `in_flight` includes.
    pub(super) fn earn(&self, config: BudgetConfig, in_flight: usize) {
        let earned = (config.ratio * RETRY as f64) as u64;
        self.add(earned, floor(config) + earned * in_flight as u64);
    }

    pub(super) fn spend(&self, config: BudgetConfig, in_flight: usize, now: Instant) -> bool {
        let mut refilled = self.refilled.lock();
        let quiet = now.saturating_duration_since(*refilled).as_millis() as u64;
        if quiet > 0 {
            *refilled = now;
            self.add(quiet, floor(config));
        }
        // The cap may have fallen since this was saved.
        let cap = floor(config) + (config.ratio * RETRY as f64) as u64 * in_flight as u64;
        let cap = cap.max(RETRY * u64::from(config.ratio > 0.0));
        self.saved.fetch_update(Relaxed, Relaxed, |saved| saved.min(cap).checked_sub(RETRY)).is_ok()
    }

    fn add(&self, amount: u64, cap: u64) {
        // A floor of 0 must still let calls made one at a time save up for a retry.
        let cap = if cap == 0 { 0 } else { cap.max(RETRY) };
        let _ = self.saved.fetch_update(Relaxed, Relaxed, |saved| (saved < cap).then(|| cap.min(saved + amount)));
    }
}

fn floor(config: BudgetConfig) -> u64 {
    u64::from(config.floor) * RETRY
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_outage_costs_a_fifth_more_and_the_floor_however_long_things_went_well() {
        for in_flight in [1, 1000] {
            let (config, now) = (BudgetConfig::default(), Instant::now());
            let budget = Budget::new(config, now);
            (0..1_000_000).for_each(|_| budget.earn(config, 10));
            let mut retries = 0;
            for _ in 0..1000 / in_flight {
                (1..=in_flight).for_each(|flying| budget.earn(config, flying));
                retries += (0..2 * in_flight).filter(|_| budget.spend(config, in_flight, now)).count();
            }
            assert!((300..=352).contains(&retries), "{retries} with {in_flight} in flight");
        }
    }

    #[test]
    fn the_floor_returns_with_time_alone() {
        let (config, start) = (BudgetConfig::default(), Instant::now());
        let budget = Budget::new(config, start);
        let drain =
            |seconds| (0..).take_while(|_| budget.spend(config, 0, start + Duration::from_secs(seconds))).count();
        assert_eq!([drain(0), drain(10), drain(10_000)], [150, 10, 150]);
    }

    #[test]
    fn with_no_floor_only_earnings_count() {
        for (ratio, expected) in [(0.2, 20), (0.0, 0)] {
            let (config, now) = (BudgetConfig { ratio, floor: 0 }, Instant::now());
            let budget = Budget::new(config, now);
            let retries = (0..100).inspect(|_| budget.earn(config, 1)).filter(|_| budget.spend(config, 1, now));
            assert_eq!(retries.count(), expected);
        }
    }
}
