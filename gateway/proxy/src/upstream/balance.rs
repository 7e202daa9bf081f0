//! Chooses a replica.

use std::time::Duration;

use xxhash_rust::xxh64::xxh64;

/// Latencies closer than this, or than a factor of two, count as equal, so that noise does not starve a replica.
const NOISE: Duration = Duration::from_millis(2);
/// One choice in so many ignores latency, which lets a replica show that it has recovered.
const EXPLORE: u32 = 16;

pub(super) trait Candidate {
    /// Calls in flight.
    fn load(&self) -> usize;
    fn latency(&self) -> Duration;
    /// The same for one address in every gateway.
    fn identity(&self) -> u64;
}

#[derive(Clone, Copy)]
pub(super) enum Strategy {
    LeastLoaded,
    /// Holds a number that rises with each call.
    RoundRobin(usize),
    /// Holds the hash of the call's key.
    Hash(u64),
}

/// Chooses among the candidates of the lowest `rank`. Those with none are never chosen.
pub(super) fn choose<C: Candidate>(all: &[C], strategy: Strategy, rank: impl Fn(&C) -> Option<u8>) -> Option<&C> {
    // The usual case costs the same for any number of replicas.
    match (all, strategy) {
        ([], _) => return None,
        ([only], _) => return rank(only).map(|_| only),
        (_, Strategy::LeastLoaded) => {
            let (a, b) = two_of(all);
            if rank(a) == Some(0) && rank(b) == Some(0) {
                return Some(less_loaded(a, b));
            }
        }
        _ => {}
    }
    let ranked: Vec<_> = all.iter().filter_map(|candidate| Some((rank(candidate)?, candidate))).collect();
    let lowest = ranked.iter().map(|(rank, _)| *rank).min()?;
    let best: Vec<_> = ranked.into_iter().filter(|(rank, _)| *rank == lowest).map(|(_, candidate)| candidate).collect();
    match strategy {
        _ if best.len() == 1 => Some(best[0]),
        Strategy::LeastLoaded => Some(two_of(&best)).map(|(a, b)| less_loaded(*a, *b)),
        Strategy::RoundRobin(turn) => Some(best[turn % best.len()]),
        // Rendezvous hashing: a replica that comes or goes moves only its own keys.
        Strategy::Hash(key) => best.into_iter().max_by_key(|candidate| xxh64(&key.to_le_bytes(), candidate.identity())),
    }
}

fn two_of<T>(all: &[T]) -> (&T, &T) {
    let first = fastrand::usize(..all.len());
    (&all[first], &all[(first + fastrand::usize(1..all.len())) % all.len()])
}

fn less_loaded<'a, C: Candidate>(a: &'a C, b: &'a C) -> &'a C {
    let (latency_a, latency_b) = (a.latency(), b.latency());
    let differ = latency_a.max(latency_b) > 2 * latency_a.min(latency_b) + NOISE && fastrand::u32(..EXPLORE) != 0;
    let cost =
        |load: usize, latency: Duration| (load as u128 + 1) * if differ { (latency + NOISE).as_micros() } else { 1 };
    if cost(a.load(), latency_a) <= cost(b.load(), latency_b) { a } else { b }
}

/// The running average after one more `sample`. An outlier, such as a stream that answers late, moves it only a little.
pub(super) fn average(latency: Duration, sample: Duration) -> Duration {
    (latency * 3 + sample.min(latency * 4 + NOISE * 2)) / 4
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Fake(u64, usize, u64);

    impl Candidate for Fake {
        fn load(&self) -> usize {
            self.1
        }

        fn latency(&self) -> Duration {
            Duration::from_micros(self.2)
        }

        fn identity(&self) -> u64 {
            self.0
        }
    }

    fn shares(all: &[Fake], strategy: impl Fn(usize) -> Strategy, rank: impl Fn(&Fake) -> Option<u8>) -> Vec<usize> {
        fastrand::seed(1);
        let mut counts = vec![0; all.len()];
        (0..3000).for_each(|call| counts[choose(all, strategy(call), &rank).unwrap().0 as usize] += 1);
        counts
    }

    #[test]
    fn noise_in_latency_leaves_the_shares_even() {
        let counts = shares(&[Fake(0, 0, 100), Fake(1, 0, 900)], |_| Strategy::LeastLoaded, |_| Some(0));
        assert!(counts.iter().all(|count| (1400..1600).contains(count)), "{counts:?}");
    }

    #[test]
    fn a_slow_replica_gets_few_calls_and_a_busy_one_none() {
        let slow = shares(&[Fake(0, 0, 100), Fake(1, 0, 50_000)], |_| Strategy::LeastLoaded, |_| Some(0));
        assert!((1..200).contains(&slow[1]), "{slow:?}");
        let busy = shares(&[Fake(0, 0, 100), Fake(1, 5, 100), Fake(2, 0, 100)], |_| Strategy::LeastLoaded, |_| Some(0));
        assert_eq!(busy[1], 0);
    }

    #[test]
    fn only_the_best_rank_takes_turns() {
        let all = [0, 1, 2, 3].map(|id| Fake(id, 0, 0));
        let rank = |fake: &Fake| [Some(1), None, Some(1), Some(2)][fake.0 as usize];
        assert_eq!(shares(&all, Strategy::RoundRobin, rank), [1500, 0, 1500, 0]);
        assert!(choose(&all, Strategy::LeastLoaded, |_| None).is_none());
    }

    #[test]
    fn losing_a_replica_moves_only_its_own_keys() {
        let all = [0, 1, 2].map(|id| Fake(id, 0, 0));
        let counts = shares(&all, |key| Strategy::Hash(key as u64), |_| Some(0));
        assert!(counts.iter().all(|count| (900..1100).contains(count)), "{counts:?}");
        for key in (0..1000).map(Strategy::Hash) {
            let (before, after) = (choose(&all, key, |_| Some(0)), choose(&all[..2], key, |_| Some(0)));
            assert!([2, after.unwrap().0].contains(&before.unwrap().0));
        }
    }

    #[test]
    fn one_outlier_stays_within_the_noise_but_a_trend_shows() {
        let minute = Duration::from_secs(60);
        assert!(average(Duration::from_micros(200), minute) < NOISE);
        assert!((0..10).fold(Duration::ZERO, |latency, _| average(latency, minute)) > Duration::from_millis(100));
    }
}
