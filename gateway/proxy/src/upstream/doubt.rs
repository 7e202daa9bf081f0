//! Tells a replica whose reflection fails now and then from a proxy before a release with broken reflection.
//!
//! It is a CUSUM test: a refusal adds to a score, and an answer takes 1 away. So the score grows while over a tenth of
//! the questions are refused, and otherwise fades.

const PER_ERROR: u32 = 10;
/// A hang takes seconds to show, so three must be enough.
const PER_HANG: u32 = 33;
/// Eight errors close together, which chance hardly ever gives. JSON stops there, until the score is 0 again.
const TO_STOP: u32 = 80;
const MAX_SCORE: u32 = 100;

#[derive(Clone, Copy)]
pub(super) enum Refusal {
    Error,
    Hang,
}

#[derive(Default)]
pub(super) struct Doubt {
    score: u32,
    /// The words of the last refusal, while JSON is stopped.
    cause: Option<String>,
}

impl Doubt {
    pub(super) fn score(&self) -> u32 {
        self.score
    }

    /// Why JSON is stopped, if it is.
    pub(super) fn cause(&self) -> Option<&str> {
        self.cause.as_deref()
    }

    pub(super) fn answered(&mut self) {
        self.score = self.score.saturating_sub(1);
        self.cause.take_if(|_| self.score == 0);
    }

    pub(super) fn refused(&mut self, refusal: Refusal, cause: &str) {
        let weight = match refusal {
            Refusal::Error => PER_ERROR,
            Refusal::Hang => PER_HANG,
        };
        self.score = (self.score + weight).min(MAX_SCORE);
        if self.score >= TO_STOP || self.cause.is_some() {
            self.cause = Some(cause.to_owned());
        }
    }

    /// Whether quick questions would stop JSON or bring it back sooner, given the score `before` the last one. A
    /// replica that is busy, or that goes on refusing, is not pressed.
    pub(super) fn is_being_decided(&self, before: u32) -> bool {
        self.score > 0 && (self.score < before || (self.score > before && self.cause.is_none()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether JSON is stopped after each question.
    fn stops(refusal: Refusal, refused: impl Iterator<Item = bool>) -> Vec<bool> {
        let mut doubt = Doubt::default();
        let ask = |is_refused| {
            if is_refused {
                doubt.refused(refusal, "no")
            } else {
                doubt.answered()
            }
            doubt.cause().is_some()
        };
        refused.map(ask).collect()
    }

    #[test]
    fn json_stops_and_stays_stopped_while_a_tenth_or_more_of_a_proxys_servers_refuse() {
        for (refusal, one_in, first_stop) in [
            (Refusal::Error, 1, 7),
            (Refusal::Error, 3, 27),
            (Refusal::Error, 10, 700),
            (Refusal::Hang, 1, 2),
            (Refusal::Hang, 10, 20),
        ] {
            let stops = stops(refusal, (0..2000).map(|question| question % one_in == 0));
            assert_eq!(stops.iter().rposition(|is_stopped| !is_stopped), Some(first_stop - 1), "1 in {one_in}");
        }
    }

    #[test]
    fn random_errors_hardly_ever_stop_json() {
        for (share, most_stopped) in [(0.02, 0), (0.05, 3000)] {
            let mut random = fastrand::Rng::with_seed(1);
            let stops = stops(Refusal::Error, (0..1_000_000).map(|_| random.f64() < share));
            let stopped = stops.into_iter().filter(|is_stopped| *is_stopped).count();
            assert!(stopped <= most_stopped, "{stopped} at {share}");
        }
    }

    #[test]
    fn json_comes_back_after_a_fault_of_any_length() {
        let stops = stops(Refusal::Error, (0..2000).map(|question| question < 1000));
        assert_eq!(stops.iter().rposition(|is_stopped| *is_stopped), Some(1098));
    }

    #[test]
    fn questions_are_quick_only_while_they_bring_a_decision_nearer() {
        let mut doubt = Doubt::default();
        let mut is_quick_after = |step: fn(&mut Doubt)| {
            let before = doubt.score();
            step(&mut doubt);
            doubt.is_being_decided(before)
        };
        let refuse = |doubt: &mut Doubt| doubt.refused(Refusal::Hang, "no");
        let steps: [fn(&mut Doubt); 7] = [Doubt::answered, refuse, |_| (), refuse, refuse, refuse, Doubt::answered];
        assert_eq!(steps.map(&mut is_quick_after), [false, true, false, true, false, false, true]);
    }
}
