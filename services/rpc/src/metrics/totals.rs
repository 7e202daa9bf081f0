//! Sums of calls, for figures that are made without Prometheus.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tonic::Code;

use super::CallStats;
use super::histogram::Totals;

/// The sum of some [`CallStats`] at one moment.
#[derive(Debug, Default)]
pub struct CallTotals {
    /// Calls that have ended.
    pub count: u64,
    /// Those that ended with any code but OK.
    pub errors: u64,
    durations: Totals,
}

impl CallTotals {
    /// Adds the counts as they stand.
    pub fn add(&mut self, stats: &CallStats) {
        let counts = stats.by_code.each_ref().map(|count| count.load(Relaxed));
        let all: u64 = counts.iter().sum();
        self.count += all;
        self.errors += all - counts[Code::Ok as usize];
        self.durations.add(&stats.duration);
    }

    /// Adds the calls that are in `now`, and were not yet in an `earlier` sum of the same stats.
    pub fn add_growth(&mut self, earlier: &Self, now: &Self) {
        self.count += now.count.saturating_sub(earlier.count);
        self.errors += now.errors.saturating_sub(earlier.errors);
        self.durations.add_growth(&earlier.durations, &now.durations);
    }

    /// The time within which this `share` of the calls ended. `None` with no calls.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        self.durations.quantile(share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn totals(stats: &CallStats) -> CallTotals {
        let mut totals = CallTotals::default();
        totals.add(stats);
        totals
    }

    #[test]
    fn growth_has_only_the_calls_between_two_sums() {
        let (stats, mut growth) = (CallStats::default(), CallTotals::default());
        stats.record(Code::Internal, Duration::from_secs(1));
        let earlier = totals(&stats);
        assert_eq!(growth.quantile(0.5), None);

        stats.record(Code::Ok, Duration::from_millis(6));
        stats.record(Code::Ok, Duration::from_millis(9));
        stats.record(Code::Ok, Duration::from_secs(600));
        stats.record(Code::NotFound, Duration::from_secs(600));
        growth.add_growth(&earlier, &totals(&stats));
        assert_eq!((growth.count, growth.errors), (4, 1));
        assert_eq!(growth.quantile(0.25), Some(Duration::from_micros(7500)));
        assert_eq!(growth.quantile(0.99), Some(Duration::from_secs(60)));
    }
}
