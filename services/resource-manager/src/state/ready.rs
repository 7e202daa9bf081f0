//! The commands of a line that lack nothing but an executor.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A task's place in line: by priority, then by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub(crate) priority: Reverse<i32>,
    pub(crate) job: u64,
    pub(crate) index: u32,
}

/// A set of ranks, in which a run of a job's tasks takes one entry: its first rank, and the index after its last.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Ready(BTreeMap<Rank, u32>);

impl Ready {
    pub(crate) fn first(&self) -> Option<Rank> {
        self.0.first_key_value().map(|(rank, _)| *rank)
    }

    /// `rank` must not be in the set.
    pub(super) fn insert(&mut self, rank: Rank) {
        let next = Rank { index: rank.index + 1, ..rank };
        let end = self.0.remove(&next).unwrap_or(next.index);
        match self.run_up_to(rank) {
            Some((_, run_end)) if *run_end == rank.index => *run_end = end,
            _ => _ = self.0.insert(rank, end),
        }
    }

    /// Says whether it was in the set.
    pub(super) fn remove(&mut self, rank: Rank) -> bool {
        let Some((start, run_end)) = self.run_up_to(rank).filter(|(_, end)| rank.index < **end) else { return false };
        let end = std::mem::replace(run_end, rank.index);
        if start == rank.index {
            self.0.remove(&rank);
        }
        if rank.index + 1 < end {
            self.0.insert(Rank { index: rank.index + 1, ..rank }, end);
        }
        true
    }

    /// The last run of the same job that starts at or before `rank`.
    fn run_up_to(&mut self, rank: Rank) -> Option<(u32, &mut u32)> {
        let (start, end) = self.0.range_mut(..=rank).next_back()?;
        (start.job == rank.job).then_some((start.index, end))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_is_a_set_with_as_few_runs_as_can_be() {
        let (mut ready, mut plain, mut random) = (Ready::default(), BTreeSet::new(), fastrand::Rng::with_seed(1));
        for _ in 0..5000 {
            let job = random.u64(..3);
            let rank = Rank { priority: Reverse(job as i32 % 2), job, index: random.u32(..6) };
            if random.bool() {
                assert_eq!(ready.remove(rank), plain.remove(&rank));
            } else if plain.insert(rank) {
                ready.insert(rank);
            }
            let ends = plain.iter().filter(|rank| !plain.contains(&Rank { index: rank.index + 1, ..**rank }));
            assert!(ready.0.values().copied().eq(ends.map(|rank| rank.index + 1)));
            assert_eq!(ready.first(), plain.first().copied());
        }
    }
}
