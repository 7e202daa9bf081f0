//! Warns of slow calls.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::access_log::Entry;

/// In an overload every call is slow, and a line for each would make it worse.
const LINES_PER_SECOND: u32 = 10;

#[derive(Default)]
pub(super) struct SlowLog(Mutex<Allowance>);

#[derive(Default)]
struct Allowance {
    second_began: Option<Instant>,
    lines: u32,
    left_out: u64,
}

impl Allowance {
    /// If a line may be written, the number of calls that were left out since the last.
    fn take(&mut self, now: Instant) -> Option<u64> {
        if self.second_began.is_none_or(|began| now - began >= Duration::from_secs(1)) {
            (self.second_began, self.lines) = (Some(now), 0);
        }
        if self.lines == LINES_PER_SECOND {
            self.left_out += 1;
            return None;
        }
        self.lines += 1;
        Some(std::mem::take(&mut self.left_out))
    }
}

impl SlowLog {
    pub(super) fn write(&self, entry: &Entry) {
        let Some(left_out) = self.0.lock().take(Instant::now()) else { return };
        tracing::warn!(
            method = entry.method,
            backend = entry.backend,
            code = entry.code,
            duration_ms = entry.duration_ms,
            request_id = entry.request_id,
            trace_id = entry.trace_id,
            left_out = (left_out > 0).then_some(left_out),
            "slow call"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_the_next_line_says_by_how_much() {
        let (mut allowance, start) = (Allowance::default(), Instant::now());
        assert_eq!((0..25).filter_map(|_| allowance.take(start)).collect::<Vec<_>>(), [0; 10]);
        let later = start + Duration::from_secs(1);
        assert_eq!([allowance.take(later), allowance.take(later)], [Some(15), Some(0)]);
    }
}
