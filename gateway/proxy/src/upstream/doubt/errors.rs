//! Finds reflection that fails for over a tenth of the questions, however few calls there are.
//!
//! It is a CUSUM test: a failure adds to a score, and an answer takes 1 away.

pub(super) const ERROR: u32 = 10;
/// A hang takes seconds to show, so three must be enough.
pub(super) const HANG: u32 = 33;
/// Eight errors close together, which chance hardly ever gives. JSON stops there, until the score is 0 again.
const TO_STOP: u32 = 80;
const MAX_SCORE: u32 = 100;

#[derive(Default)]
pub(super) struct Errors {
    score: u32,
    stops_json: bool,
}

impl Errors {
    pub(super) fn stops_json(&self) -> bool {
        self.stops_json
    }

    pub(super) fn have_faded(&self) -> bool {
        self.score == 0
    }

    pub(super) fn answered(&mut self) {
        self.score = self.score.saturating_sub(1);
        self.stops_json &= self.score > 0;
    }

    pub(super) fn add(&mut self, weight: u32) {
        self.score = (self.score + weight).min(MAX_SCORE);
        self.stops_json |= self.score >= TO_STOP;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether JSON is stopped after each question.
    fn stops(weight: u32, failed: impl Iterator<Item = bool>) -> Vec<bool> {
        let mut errors = Errors::default();
        let ask = |has_failed| {
            if has_failed {
                errors.add(weight)
            } else {
                errors.answered()
            }
            errors.stops_json()
        };
        failed.map(ask).collect()
    }

    #[test]
    fn json_stops_and_stays_stopped_while_a_tenth_or_more_of_a_proxys_servers_refuse() {
        for (weight, one_in, first_stop) in
            [(ERROR, 1, 7), (ERROR, 3, 27), (ERROR, 10, 700), (HANG, 1, 2), (HANG, 10, 20)]
        {
            let stops = stops(weight, (0..2000).map(|question| question % one_in == 0));
            assert_eq!(stops.iter().rposition(|is_stopped| !is_stopped), Some(first_stop - 1), "1 in {one_in}");
        }
    }

    #[test]
    fn random_errors_hardly_ever_stop_json() {
        for (share, most_stopped) in [(0.02, 0), (0.05, 3000)] {
            let mut random = fastrand::Rng::with_seed(1);
            let stops = stops(ERROR, (0..1_000_000).map(|_| random.f64() < share));
            let stopped = stops.into_iter().filter(|is_stopped| *is_stopped).count();
            assert!(stopped <= most_stopped, "{stopped} at {share}");
        }
    }

    #[test]
    fn json_comes_back_after_a_fault_of_any_length() {
        let stops = stops(ERROR, (0..2000).map(|question| question < 1000));
        assert_eq!(stops.iter().rposition(|is_stopped| *is_stopped), Some(1098));
    }
}
