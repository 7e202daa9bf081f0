//! Tells a replica that hangs, or answers INTERNAL or UNKNOWN, from a caller whose requests would fare so anywhere.
//!
//! Such a failure proves nothing alone: the request may be malformed or heavy, or its deadline too short. So it is only
//! noted, and it is *confirmed* when another replica answers the same method, within the time that the failed call had.
//! All are forgotten when their own replica answers anything, and one is when a working replica fails in the same way.
//!
//! Bad requests can still keep meeting one replica, by their hash key or in step with a round robin. So a replica that
//! is one failure short of ejection is first *avoided* for a while. Bad requests then fail elsewhere, which excuses it.
//! Otherwise it gets calls again, and the next such failure ejects it.

use std::time::Duration;

use tokio::time::Instant;

/// A shorter wait is within the noise of scheduling, so it says nothing about a replica.
const LEAST_WAIT: Duration = Duration::from_millis(10);
/// A replica's failures are forgotten this long after its last.
const MEMORY: Duration = Duration::from_secs(300);
const MAX_SUSPECTS: usize = 32;
/// For each suspect.
const MAX_UNCONFIRMED: usize = 16;
/// The most answers for which a replica is avoided.
const MAX_AVOIDED_ANSWERS: usize = 50;

/// How one attempt fared.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub(super) replica: u64,
    pub(super) method: u64,
    /// Tells attempts apart, since one that is kept waiting is observed again and again.
    pub(super) attempt: u64,
    pub(super) fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fate {
    /// With a message or OK, after so long.
    Answered(Duration),
    /// For so long, whether a deadline passed, the caller left, or it still waits.
    Unanswered(Duration),
    Internal,
}

/// What is to be done with a replica.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Action {
    Avoid,
    StopAvoiding,
    Eject,
}

#[derive(Default)]
pub(super) struct Outliers {
    suspects: Vec<Suspect>,
}

/// A replica that has failed since it last answered.
struct Suspect {
    replica: u64,
    last_failure: Instant,
    unconfirmed: Vec<Observation>,
    /// Each with the replica whose answer confirmed it. There are no more than eject a replica.
    confirmed: Vec<(Observation, u64)>,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    /// The others have given so many answers since a failure was last confirmed.
    Watched {
        answers: usize,
    },
    Avoided {
        answers_left: usize,
    },
    LastChance,
}

impl Fate {
    /// Whether it can tell anything while there is no suspect.
    pub(super) fn is_failure(self) -> bool {
        match self {
            Self::Answered(_) => false,
            Self::Unanswered(wait) => wait >= LEAST_WAIT,
            Self::Internal => true,
        }
    }
}

impl Observation {
    /// Whether this answer shows that a healthy replica would not have had that `failure`.
    fn confirms(&self, failure: &Self) -> bool {
        self.method == failure.method
            && match (self.fate, failure.fate) {
                (Fate::Answered(latency), Fate::Unanswered(wait)) => latency <= wait,
                (Fate::Answered(_), Fate::Internal) => true,
                _ => false,
            }
    }

    /// Whether this is that `failure` over again. Equal deadlines give waits that differ a little.
    fn repeats(&self, failure: &Self) -> bool {
        self.method == failure.method
            && match (self.fate, failure.fate) {
                (Fate::Unanswered(wait), Fate::Unanswered(earlier)) => wait >= earlier - earlier / 4,
                (Fate::Internal, Fate::Internal) => true,
                _ => false,
            }
    }
}

impl Outliers {
    /// While there is none, only an observation that [is a failure](Fate::is_failure) can change anything.
    pub(super) fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// Returns what to do with which replicas. `failures` is the number that ejects one.
    pub(super) fn observe(&mut self, seen: Observation, failures: usize, now: Instant) -> Vec<(u64, Action)> {
        self.suspects.retain(|suspect| now.saturating_duration_since(suspect.last_failure) < MEMORY);
        match seen.fate {
            Fate::Answered(_) => self.answered(&seen, failures),
            fate if fate.is_failure() => self.failed(seen, now),
            _ => Vec::new(),
        }
    }

    fn answered(&mut self, answer: &Observation, failures: usize) -> Vec<(u64, Action)> {
        let mut actions = Vec::new();
        self.suspects.retain_mut(|suspect| {
            let is_own = suspect.replica == answer.replica;
            let action = if is_own { suspect.start_over() } else { suspect.confirm(answer, failures) };
            actions.extend(action.map(|action| (suspect.replica, action)));
            !is_own
        });
        actions
    }

    fn failed(&mut self, failure: Observation, now: Instant) -> Vec<(u64, Action)> {
        let known = self.suspects.iter().position(|suspect| suspect.replica == failure.replica);
        let mut actions = Vec::new();
        for other in self.suspects.iter_mut().filter(|suspect| suspect.replica != failure.replica) {
            // Only a replica that works can excuse another, or two that hang would excuse each other for ever.
            let works = known.is_none() || other.confirmed.iter().any(|(_, witness)| *witness == failure.replica);
            if works {
                actions.extend(other.excuse(&failure).map(|action| (other.replica, action)));
            }
        }
        let index = known.unwrap_or_else(|| self.add_suspect(failure.replica, now));
        let suspect = &mut self.suspects[index];
        let is_alike = suspect.confirmed.iter().any(|(earlier, _)| failure.repeats(earlier));
        if matches!(suspect.stage, Stage::LastChance) && is_alike {
            self.suspects.remove(index);
            actions.push((failure.replica, Action::Eject));
        } else {
            suspect.note(failure, now);
        }
        actions
    }

    fn add_suspect(&mut self, replica: u64, now: Instant) -> usize {
        if self.suspects.len() == MAX_SUSPECTS
            && let Some(weakest) = (0..MAX_SUSPECTS).min_by_key(|index| self.suspects[*index].confirmed.len())
        {
            self.suspects.remove(weakest);
        }
        let (unconfirmed, confirmed, stage) = (Vec::new(), Vec::new(), Stage::Watched { answers: 0 });
        self.suspects.push(Suspect { replica, last_failure: now, unconfirmed, confirmed, stage });
        self.suspects.len() - 1
    }
}

impl Suspect {
    fn note(&mut self, failure: Observation, now: Instant) {
        self.last_failure = now;
        if self.confirmed.iter().any(|(earlier, _)| earlier.attempt == failure.attempt) {
            return;
        }
        self.unconfirmed.retain(|earlier| earlier.attempt != failure.attempt);
        if self.unconfirmed.len() == MAX_UNCONFIRMED {
            // The shortest wait is the hardest to confirm, so a flood of short deadlines pushes out only its like.
            let wait = |index: &usize| match self.unconfirmed[*index].fate {
                Fate::Unanswered(wait) => wait,
                _ => Duration::MAX,
            };
            self.unconfirmed.remove((0..MAX_UNCONFIRMED).min_by_key(wait).unwrap_or_default());
        }
        self.unconfirmed.push(failure);
    }

    /// Takes in another replica's answer.
    fn confirm(&mut self, answer: &Observation, failures: usize) -> Option<Action> {
        match self.stage {
            Stage::Watched { answers } => {
                self.stage = Stage::Watched { answers: answers + 1 };
                let failure = *self.unconfirmed.iter().find(|failure| answer.confirms(failure))?;
                self.confirmed.push((failure, answer.replica));
                // A burst of failures counts once, or the good calls after some bad ones would confirm them all.
                self.unconfirmed.clear();
                if self.confirmed.len() + 1 < failures {
                    self.stage = Stage::Watched { answers: 0 };
                    return None;
                }
                // Long enough for a caller that keeps its pace to send its next bad request.
                self.stage = Stage::Avoided { answers_left: (2 * answers + failures).min(MAX_AVOIDED_ANSWERS) };
                Some(Action::Avoid)
            }
            Stage::Avoided { answers_left } if self.confirmed.iter().any(|(failure, _)| answer.confirms(failure)) => {
                if answers_left > 1 {
                    self.stage = Stage::Avoided { answers_left: answers_left - 1 };
                    return Some(Action::Avoid);
                }
                self.stage = Stage::LastChance;
                Some(Action::StopAvoiding)
            }
            Stage::Avoided { .. } | Stage::LastChance => None,
        }
    }

    /// Takes in a failure of a replica that works.
    fn excuse(&mut self, elsewhere: &Observation) -> Option<Action> {
        let index = self.confirmed.iter().position(|(failure, _)| elsewhere.repeats(failure))?;
        self.confirmed.remove(index);
        self.start_over()
    }

    fn start_over(&mut self) -> Option<Action> {
        let before = std::mem::replace(&mut self.stage, Stage::Watched { answers: 0 });
        matches!(before, Stage::Avoided { .. }).then_some(Action::StopAvoiding)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAILURES: usize = 5;
    const OK: Fate = Fate::Answered(Duration::from_millis(20));

    fn unanswered(millis: u64) -> Fate {
        Fate::Unanswered(Duration::from_millis(millis))
    }

    /// Replicas that take turns, less those that are avoided or ejected.
    struct Fleet {
        outliers: Outliers,
        now: Instant,
        last_actions: Vec<Action>,
        calls: u64,
    }

    impl Fleet {
        fn of(replicas: usize) -> Self {
            let last_actions = vec![Action::StopAvoiding; replicas];
            Self { outliers: Outliers::default(), now: Instant::now(), last_actions, calls: 0 }
        }

        fn observe(&mut self, replica: u64, method: u64, attempt: u64, fate: Fate) {
            let seen = Observation { replica, method, attempt, fate };
            for (replica, action) in self.outliers.observe(seen, FAILURES, self.now) {
                self.last_actions[replica as usize] = action;
            }
        }

        /// Makes so many calls to one method. `fate` is given the number of a call, and its replica.
        fn run(&mut self, calls: u64, fate: impl Fn(u64, u64) -> Fate) -> &mut Self {
            for _ in 0..calls {
                let open = self.with(Action::StopAvoiding);
                let replica = open[self.calls as usize % open.len()];
                self.observe(replica, 0, self.calls, fate(self.calls, replica));
                self.calls += 1;
            }
            self
        }

        fn with(&self, action: Action) -> Vec<u64> {
            (0..).zip(&self.last_actions).filter(|(_, last)| **last == action).map(|(replica, _)| replica).collect()
        }
    }

    #[test]
    fn a_replica_that_alone_fails_is_avoided_and_then_ejected() {
        for failure in [Fate::Internal, unanswered(150)] {
            let (mut fleet, fate) = (Fleet::of(2), |_, replica| if replica == 0 { failure } else { OK });
            assert_eq!(fleet.run(8, fate).with(Action::Avoid), [0]);
            assert_eq!(fleet.run(7, fate).with(Action::Eject), [0]);
            assert!(!fleet.outliers.has_suspects());
        }
    }

    #[test]
    fn two_replicas_that_hang_do_not_excuse_each_other() {
        let fate = |_, replica| if replica < 2 { unanswered(150) } else { OK };
        assert_eq!(Fleet::of(4).run(60, fate).with(Action::Eject), [0, 1]);
    }

    #[test]
    fn bad_requests_eject_nobody_even_in_step_with_the_turns() {
        for failure in [Fate::Internal, unanswered(150)] {
            for (replicas, period) in [(2, 1), (2, 2), (2, 4), (3, 3), (3, 2), (10, 10)] {
                let fate = |call, _| if call % period == 0 { failure } else { OK };
                assert!(Fleet::of(replicas).run(1000, fate).with(Action::Eject).is_empty(), "{replicas} {period}");
            }
        }
    }

    #[test]
    fn bad_requests_that_stop_at_any_moment_eject_nobody() {
        for (period, last) in [1, 2].into_iter().flat_map(|period| (0..60).map(move |last| (period, last))) {
            let fate = |call, _| if call <= last && call % period == 0 { Fate::Internal } else { OK };
            assert_eq!(Fleet::of(2).run(100, fate).with(Action::StopAvoiding), [0, 1], "{period} {last}");
        }
    }

    #[test]
    fn failures_that_all_have_now_and_then_shield_nobody() {
        let fate = |call, replica| if replica == 0 || call % 97 == 0 { Fate::Internal } else { OK };
        assert_eq!(Fleet::of(20).run(1000, fate).with(Action::Eject), [0]);
    }

    #[test]
    fn a_deadline_that_no_replica_meets_ejects_nobody_and_shields_nobody() {
        let mut fleet = Fleet::of(2);
        assert_eq!(
            fleet.run(100, |_, replica| [unanswered(15), OK][replica as usize]).with(Action::StopAvoiding),
            [0, 1]
        );
        let fate = |call: u64, replica| match (call % 7, replica) {
            (0, 0) => unanswered(150),
            (0, _) => OK,
            _ => unanswered(15),
        };
        assert_eq!(fleet.run(200, fate).with(Action::Eject), [0]);
    }

    #[test]
    fn other_methods_and_one_long_wait_confirm_nothing() {
        let mut fleet = Fleet::of(2);
        for call in 0..100 {
            fleet.observe(0, 1, call, Fate::Internal);
            fleet.observe(0, 0, u64::MAX, unanswered(1000 * call));
            fleet.observe(1, 0, call, OK);
        }
        assert_eq!(fleet.with(Action::StopAvoiding), [0, 1]);
    }

    #[test]
    fn any_answer_clears_a_replica_and_so_does_time() {
        let (mut fleet, fate) = (Fleet::of(2), |_, replica| if replica == 0 { Fate::Internal } else { OK });
        fleet.run(8, fate).observe(0, 1, 0, OK);
        assert_eq!(fleet.with(Action::StopAvoiding), [0, 1]);
        fleet.run(6, fate).now += MEMORY;
        assert_eq!(fleet.run(6, fate).with(Action::StopAvoiding), [0, 1]);
    }

    #[test]
    fn memory_is_bounded() {
        let mut fleet = Fleet::of(1000);
        for call in 0..20_000 {
            fleet.observe(call / 100, call, call, Fate::Internal);
        }
        assert_eq!(fleet.outliers.suspects.len(), MAX_SUSPECTS);
        assert!(fleet.outliers.suspects.iter().all(|suspect| suspect.unconfirmed.len() == MAX_UNCONFIRMED));
    }
}
