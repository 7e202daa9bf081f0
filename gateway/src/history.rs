//! The last 15 minutes of traffic, so that the console's charts open with them.
//!
//! A timer reads the counts that the metrics keep anyway, as a scrape does. A call does nothing for it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use gateway_proxy::routing::Snapshot;
use gateway_proxy::upstream::Backend;
use tidegate_proto::gateway::v1::{CallFigures, GetTrafficResponse, TrafficInterval};
use tidegate_rpc::metrics::CallTotals;
use tokio::time::Instant;

use crate::observe::Observer;

/// How often [`History::record`] is to be called.
pub(crate) const STEP: Duration = Duration::from_secs(5);
const MAX_INTERVALS: usize = 180;

pub(crate) struct History {
    intervals: VecDeque<Interval>,
    last_reading: Instant,
    backends: HashMap<String, (Weak<Backend>, Traffic)>,
    unrouted: CallTotals,
}

#[derive(Default)]
struct Traffic {
    calls: CallTotals,
    deliveries: CallTotals,
}

/// Its times are not the wall clock's, which may be set back.
struct Interval {
    start: Instant,
    end: Instant,
    calls: CallFigures,
    deliveries: CallFigures,
}

impl History {
    pub(crate) fn new() -> Self {
        Self {
            intervals: VecDeque::with_capacity(MAX_INTERVALS),
            last_reading: Instant::now(),
            backends: HashMap::new(),
            unrouted: CallTotals::default(),
        }
    }

    /// Ends an interval with the calls that have ended since the one before.
    pub(crate) fn record(&mut self, snapshot: &Snapshot, observer: &Observer) {
        let (mut growth, mut earlier) = (Traffic::default(), std::mem::take(&mut self.backends));
        for (backend, _) in snapshot.backends() {
            let (identity, mut now) = (Arc::downgrade(backend), Traffic::default());
            backend.stats.calls.for_each(|_, stats| now.calls.add(stats));
            backend.stats.deliveries.for_each(|_, stats| now.deliveries.add(stats));
            // A back end that was removed and added again counts from zero.
            let same = earlier.remove(backend.name()).filter(|(known, _)| known.ptr_eq(&identity));
            let (_, before) = same.unwrap_or_default();
            growth.calls.add_growth(&before.calls, &now.calls);
            growth.deliveries.add_growth(&before.deliveries, &now.deliveries);
            self.backends.insert(backend.name().to_owned(), (identity, now));
        }
        let mut unrouted = CallTotals::default();
        observer.unrouted.iter().for_each(|stats| unrouted.add(stats));
        growth.calls.add_growth(&self.unrouted, &unrouted);
        self.unrouted = unrouted;
        self.push(&growth);
    }

    fn push(&mut self, traffic: &Traffic) {
        if self.intervals.len() == MAX_INTERVALS {
            self.intervals.pop_front();
        }
        let end = Instant::now();
        let start = std::mem::replace(&mut self.last_reading, end);
        let (calls, deliveries) = (figures(&traffic.calls), figures(&traffic.deliveries));
        self.intervals.push_back(Interval { start, end, calls, deliveries });
    }

    pub(crate) fn report(&self) -> GetTrafficResponse {
        let (now, time) = (Instant::now(), SystemTime::now());
        let intervals = self.intervals.iter().map(|interval| TrafficInterval {
            start_time: Some((time - (now - interval.start)).into()),
            end_time: Some((time - (now - interval.end)).into()),
            calls: Some(interval.calls),
            deliveries: Some(interval.deliveries),
        });
        GetTrafficResponse { intervals: intervals.collect() }
    }
}

fn figures(totals: &CallTotals) -> CallFigures {
    let [p50, p99] = [0.5, 0.99].map(|share| totals.quantile(share)?.try_into().ok());
    CallFigures { count: totals.count, errors: totals.errors, p50, p99 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_the_last_15_minutes_are_kept() {
        let (mut history, mut traffic) = (History::new(), Traffic::default());
        for count in 1..=1000 {
            tokio::time::advance(STEP).await;
            traffic.calls.count = count;
            history.push(&traffic);
        }
        let intervals = history.report().intervals;
        let (first, last) = (&intervals[0], intervals.last().unwrap());
        assert_eq!(last.end_time.unwrap().seconds - first.start_time.unwrap().seconds, 15 * 60);
        assert_eq!(last.calls.unwrap().count, 1000);
    }
}
