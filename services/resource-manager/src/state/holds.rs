//! The times for which Tidegate itself held a method's calls. They do not count toward expiry.

use std::ops::Range;

/// Past this the two oldest become one, which only gives their calls more time.
const MAX_HOLDS: usize = 64;

/// In order, and apart from each other.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Holds(Vec<Range<u64>>);

impl Holds {
    pub(super) fn add(&mut self, mut hold: Range<u64>) {
        self.0.retain(|other| {
            let is_apart = other.end < hold.start || hold.end < other.start;
            if !is_apart {
                hold = hold.start.min(other.start)..hold.end.max(other.end);
            }
            is_apart
        });
        self.0.insert(self.0.partition_point(|other| other.start < hold.start), hold);
        if self.0.len() > MAX_HOLDS {
            self.0[0].start = self.0.remove(0).start;
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Range<u64>> {
        self.0.iter()
    }

    /// How long calls have been held since `at`.
    pub(crate) fn since(&self, at: u64) -> u64 {
        self.0.iter().map(|hold| hold.end.saturating_sub(hold.start.max(at))).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_time_counts_twice_and_none_is_forgotten() {
        let mut holds = Holds::default();
        for hold in [10..20, 20..30, 50..60, 10..30] {
            holds.add(hold);
        }
        assert_eq!([0, 15, 40, 60].map(|at| holds.since(at)), [30, 25, 10, 0]);
        (1..1000).for_each(|hundreds| holds.add(hundreds * 100..hundreds * 100 + 1));
        assert!(holds.0.len() == MAX_HOLDS && holds.since(0) >= 30 + 999);
    }
}
