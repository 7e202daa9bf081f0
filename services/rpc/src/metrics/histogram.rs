//! Durations, counted without a lock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The upper bounds of the buckets, in microseconds. One more bucket holds the rest.
const BOUNDS: [u64; 18] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 10_000_000, 30_000_000, 60_000_000,
];

/// Counts durations from 100 µs to a minute.
#[derive(Debug, Default)]
pub struct Histogram {
    buckets: [AtomicU64; BOUNDS.len() + 1],
    micros: AtomicU64,
}

impl Histogram {
    /// Counts one duration.
    pub fn observe(&self, duration: Duration) {
        let micros = duration.as_secs().saturating_mul(1_000_000).saturating_add(duration.subsec_micros().into());
        let bucket = BOUNDS.iter().take_while(|bound| **bound < micros).count();
        self.buckets[bucket].fetch_add(1, Relaxed);
        self.micros.fetch_add(micros, Relaxed);
    }
}

/// The sum of some histograms at a scrape.
#[derive(Debug, Default)]
pub(super) struct Totals {
    buckets: [u64; BOUNDS.len() + 1],
    micros: u64,
}

impl Totals {
    pub(super) fn add(&mut self, histogram: &Histogram) {
        for (total, count) in self.buckets.iter_mut().zip(&histogram.buckets) {
            *total += count.load(Relaxed);
        }
        self.micros = self.micros.wrapping_add(histogram.micros.load(Relaxed));
    }

    pub(super) fn add_growth(&mut self, earlier: &Self, now: &Self) {
        for (bucket, total) in self.buckets.iter_mut().enumerate() {
            *total += now.buckets[bucket].saturating_sub(earlier.buckets[bucket]);
        }
        self.micros = self.micros.wrapping_add(now.micros.wrapping_sub(earlier.micros));
    }

    /// As Prometheus does: linear within a bucket, and no higher than the last finite bound.
    pub(super) fn quantile(&self, share: f64) -> Option<Duration> {
        let mut rank = share * self.count() as f64;
        if rank <= 0.0 {
            return None;
        }
        let mut floor = 0;
        for (bound, count) in BOUNDS.into_iter().zip(self.buckets.map(|count| count as f64)) {
            if rank <= count {
                return Some(Duration::from_micros(floor + ((bound - floor) as f64 * rank / count) as u64));
            }
            (floor, rank) = (bound, rank - count);
        }
        Some(Duration::from_micros(floor))
    }

    pub(super) fn seconds(&self) -> f64 {
        seconds(self.micros)
    }

    pub(super) fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Each finite bound in seconds, with the count of its own bucket.
    pub(super) fn buckets(&self) -> Vec<(f64, u64)> {
        BOUNDS.map(seconds).into_iter().zip(self.buckets).collect()
    }
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}
