//! Time as the state machine sees it.
//!
//! Every decision uses the cluster's own clock, in milliseconds, which runs at the pace of the active manager's
//! monotonic clock and is handed on through the journal. The wall clock only labels things for people.

use std::time::{SystemTime, UNIX_EPOCH};

use prost_types::{Duration, Timestamp};
use tidegate_proto::internal::scheduler::v1::Moment;
use tokio::time::Instant;

pub(crate) const SECOND: u64 = 1000;
pub(crate) const MINUTE: u64 = 60 * SECOND;
pub(crate) const DAY: u64 = 24 * 60 * MINUTE;
/// The longest duration that a job may name, so that no sum of them overflows.
pub(crate) const LONGEST: u64 = 3650 * DAY;

/// One instant on both clocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Now {
    pub(crate) at: u64,
    /// Milliseconds since 1970.
    pub(crate) wall: i64,
}

impl Now {
    pub(crate) fn timestamp(self) -> Timestamp {
        self.before(0)
    }

    pub(crate) fn before(self, millis: u64) -> Timestamp {
        timestamp(self.wall.saturating_sub_unsigned(millis))
    }

    pub(crate) fn after(self, millis: u64) -> Timestamp {
        timestamp(self.wall.saturating_add_unsigned(millis))
    }

    pub(crate) fn moment(self) -> Moment {
        Moment { at: self.at, time: Some(self.timestamp()) }
    }

    /// How far the wall clock has been moved since `earlier`.
    pub(crate) fn wall_step(self, earlier: Self) -> u64 {
        self.wall.saturating_sub_unsigned(self.at - earlier.at).abs_diff(earlier.wall)
    }
}

/// Runs the cluster's clock on from a known reading.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    at: u64,
    read: Instant,
}

impl Clock {
    pub(crate) fn starting_at(at: u64) -> Self {
        Self { at, read: Instant::now() }
    }

    /// Goes on from the journal's `last` entry. With no `running` clock, only the wall clock can tell how old that is.
    pub(crate) fn taking_over(running: Option<Self>, last: Option<Now>) -> Self {
        Self::starting_at(match (running, last) {
            (_, None) => 1,
            (Some(running), Some(last)) => running.now().at.max(last.at),
            (None, Some(last)) => last.at + wall_time().saturating_sub(last.wall).max(0).unsigned_abs(),
        })
    }

    pub(crate) fn now(&self) -> Now {
        Now { at: self.at + whole_millis(self.read.elapsed()), wall: wall_time() }
    }
}

fn wall_time() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

pub(crate) fn timestamp(unix_millis: i64) -> Timestamp {
    Timestamp { seconds: unix_millis.div_euclid(1000), nanos: unix_millis.rem_euclid(1000) as i32 * 1_000_000 }
}

pub(crate) fn unix_millis(time: Timestamp) -> i64 {
    time.seconds.saturating_mul(1000).saturating_add((time.nanos / 1_000_000).into())
}

pub(crate) fn whole_millis(duration: std::time::Duration) -> u64 {
    duration.as_millis().min(LONGEST.into()) as u64
}

/// A duration in milliseconds, rounded up, if it is set and positive.
pub(crate) fn millis(duration: Option<Duration>) -> Option<u64> {
    let Duration { seconds, nanos } = duration?;
    let nanos = u128::try_from(i128::from(seconds) * 1_000_000_000 + i128::from(nanos)).ok()?;
    (nanos > 0).then(|| nanos.div_ceil(1_000_000).min(LONGEST.into()) as u64)
}

pub(crate) fn duration(millis: u64) -> Duration {
    Duration { seconds: (millis / 1000) as i64, nanos: (millis % 1000) as i32 * 1_000_000 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_takeover_asks_the_wall_clock_only_when_it_must_and_never_goes_back() {
        let day_after = |running: Option<u64>, age_in_days: i64| {
            let last = Now { at: 10 * DAY, wall: wall_time() - age_in_days * DAY as i64 };
            Clock::taking_over(running.map(|day| Clock::starting_at(day * DAY)), Some(last)).now().at / DAY
        };
        assert_eq!([day_after(Some(11), 730), day_after(Some(9), 730)], [11, 10]);
        assert_eq!([day_after(None, 3), day_after(None, -3)], [13, 10]);
    }
}
