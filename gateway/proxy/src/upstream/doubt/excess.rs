//! Finds reflection that fails more often than calls do. Overload and random errors hit both alike.
//!
//! For each status code it is a CUSUM test of likelihood ratios, by rounds. A round is some calls and the questions
//! that follow them. A failure in it falls on any of those alike, or is `RATIO` times as likely to fall on a question.

use tonic::Code;

const CODES: usize = Code::Unauthenticated as usize + 1;
const RATIO: f64 = 16.0;
/// By chance a score gets there once in e^16 tries, which is nine million.
const TO_STOP: f64 = 16.0;
/// Later ones are too far from the round's calls to be held against them.
const QUESTIONS_PER_ROUND: u32 = 4;
const TO_PRESS: f64 = 4.0;
/// Lets odd failures fade. At most one question in 550 can fail unnoticed.
const PER_ROUND: f64 = 0.005;
/// A rate limit refuses two tries in a row so often that it outweighs the times when it runs out between them.
const PER_LIMIT: f64 = 0.25;
/// JSON comes back after so many times as many answers in a row as have come between two of the last failures.
const GAPS_TO_RESUME: u32 = 8;
const ANSWERS_TO_RESUME: (u32, u32) = (100, 3000);

#[derive(Default)]
pub(super) struct Excess {
    /// The calls that have ended since the last question.
    calls: Tally,
    round: Round,
    /// Before this round.
    scores: [f64; CODES],
    is_suspected: bool,
    answers_in_a_row: u32,
    /// The answers in a row before each of the last failures.
    gaps: [u32; 4],
    /// While JSON is stopped, how many answers in a row end that.
    to_resume: Option<u32>,
}

/// How many have ended with each code.
#[derive(Default)]
struct Tally([u32; CODES]);

#[derive(Default)]
struct Round {
    calls: Tally,
    questions: Tally,
}

impl Tally {
    fn add(&mut self, code: Code, count: u32) {
        self.0[code as usize] = self.0[code as usize].saturating_add(count);
    }

    fn total(&self) -> u32 {
        self.0.into_iter().fold(0, u32::saturating_add)
    }
}

impl Round {
    /// What it adds to the score of the code with this number.
    fn weight(&self, code: usize) -> f64 {
        let [calls, questions] = [&self.calls, &self.questions].map(|all| f64::from(all.total()));
        let [failed_calls, failed_questions] = [&self.calls, &self.questions].map(|all| f64::from(all.0[code]));
        if calls == 0.0 || code == Code::Ok as usize {
            return 0.0;
        }
        let per_failure = ((RATIO * questions + calls) / (questions + calls)).ln();
        failed_questions * RATIO.ln() - (failed_questions + failed_calls) * per_failure - PER_ROUND
    }
}

impl Excess {
    pub(super) fn stops_json(&self) -> bool {
        self.to_resume.is_some()
    }

    /// Whether more questions would soon decide.
    pub(super) fn is_suspected(&self) -> bool {
        self.to_resume.is_none() && self.is_suspected
    }

    pub(super) fn calls_since_question(&self) -> u32 {
        self.calls.total()
    }

    pub(super) fn calls_ended(&mut self, code: Code, count: u32) {
        self.calls.add(code, count);
    }

    pub(super) fn answered(&mut self) {
        self.count_question(Code::Ok);
        self.answers_in_a_row = self.answers_in_a_row.saturating_add(1);
    }

    pub(super) fn resume_if_due(&mut self) {
        if self.to_resume.is_some_and(|needed| self.answers_in_a_row >= needed) {
            *self = Self::default();
        }
    }

    pub(super) fn failed(&mut self, code: Code) {
        self.count_question(code);
        self.gaps.rotate_right(1);
        self.gaps[0] = std::mem::take(&mut self.answers_in_a_row);
        if self.stops_json() || self.score(code as usize) >= TO_STOP {
            let gap = self.gaps.into_iter().fold(0, u32::max);
            let needed = gap.saturating_mul(GAPS_TO_RESUME).clamp(ANSWERS_TO_RESUME.0, ANSWERS_TO_RESUME.1);
            self.to_resume = self.to_resume.max(Some(needed));
        }
    }

    pub(super) fn met_limit(&mut self) {
        self.scores = self.scores.map(|score| (score - PER_LIMIT).max(0.0));
        self.is_suspected = false;
    }

    fn count_question(&mut self, code: Code) {
        if self.calls.total() > 0 {
            self.scores = std::array::from_fn(|code| self.score(code));
            self.round = Round { calls: std::mem::take(&mut self.calls), questions: Tally::default() };
        }
        if self.round.questions.total() < QUESTIONS_PER_ROUND {
            self.round.questions.add(code, 1);
        }
        self.is_suspected = (0..CODES).any(|code| self.score(code) >= TO_PRESS);
    }

    fn score(&self, code: usize) -> f64 {
        (self.scores[code] + self.round.weight(code)).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Asks until JSON stops, with about so many `calls` for each question. Gives the questions that it took.
    fn questions_to_stop(
        excess: &mut Excess,
        calls: f64,
        [of_questions, of_calls]: [f64; 2],
        most: u32,
    ) -> Option<u32> {
        let mut random = Rng::with_seed(1);
        (1..=most).find(|_| {
            for _ in 0..(calls + random.f64()) as u32 {
                excess.calls_ended(if random.f64() < of_calls { Code::Unavailable } else { Code::NotFound }, 1);
            }
            if random.f64() < of_questions {
                excess.failed(Code::Unavailable)
            } else {
                excess.answered()
            }
            excess.stops_json()
        })
    }

    #[test]
    fn a_release_of_any_share_gets_few_calls_and_json_stays_stopped_until_it_has_gone() {
        for (share, calls) in [1.0, 0.3, 0.05, 0.02].into_iter().flat_map(|share| [(share, 0.1), (share, 4.0)]) {
            let mut excess = Excess::default();
            let questions = questions_to_stop(&mut excess, calls, [share, 0.0], 100_000).unwrap();
            assert!(f64::from(questions) * calls * share < 100.0, "{questions} at {share}, {calls}");
            let mut random = Rng::with_seed(2);
            for _ in 0..20_000 {
                if random.f64() < share {
                    excess.failed(Code::Unavailable)
                } else {
                    excess.answered()
                }
                excess.resume_if_due();
                assert!(excess.stops_json(), "at {share}, {calls}");
            }
            (0..ANSWERS_TO_RESUME.1).for_each(|_| excess.answered());
            excess.resume_if_due();
            assert!(!excess.stops_json());
        }
    }

    #[test]
    fn a_release_shows_though_a_proxy_never_gives_it_the_first_question_after_a_call() {
        let mut excess = Excess::default();
        for _ in 0..60 {
            excess.calls_ended(Code::Ok, 1);
            excess.answered();
            excess.failed(Code::Unavailable);
        }
        assert!(excess.stops_json());
    }

    #[test]
    fn calls_that_fail_now_and_then_do_not_hide_a_release() {
        assert!(questions_to_stop(&mut Excess::default(), 100.0, [0.3, 0.02], 100).is_some());
    }

    #[test]
    fn failures_that_hit_calls_too_never_stop_json() {
        for (share, calls) in [0.01, 0.1, 0.5, 0.9].into_iter().flat_map(|it| [(it, 0.1), (it, 2.0), (it, 30.0)]) {
            let stop = questions_to_stop(&mut Excess::default(), calls, [share; 2], 20_000);
            assert_eq!(stop, None, "at {share}, {calls}");
        }
    }

    #[test]
    fn odd_failures_fade() {
        assert_eq!(questions_to_stop(&mut Excess::default(), 10.0, [0.0002, 0.0], 50_000), None);
    }
}
