//! Finds reflection that is denied for over a tenth of the questions, whatever calls get. They have other credentials.
//!
//! It is a CUSUM test: a denial adds to a score, and an answer takes 1 away.

const PER_DENIAL: u32 = 10;
/// Eight denials close together, which chance hardly ever gives. JSON stops there, until the score is 0 again.
const TO_STOP: u32 = 80;
const MAX_SCORE: u32 = 100;

#[derive(Default)]
pub(super) struct Denials {
    score: u32,
    stops_json: bool,
}

impl Denials {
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

    pub(super) fn denied(&mut self) {
        self.score = (self.score + PER_DENIAL).min(MAX_SCORE);
        self.stops_json |= self.score >= TO_STOP;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether JSON is stopped after each question.
    fn stops(denied: impl Iterator<Item = bool>) -> Vec<bool> {
        let mut denials = Denials::default();
        let ask = |is_denied| {
            if is_denied {
                denials.denied()
            } else {
                denials.answered()
            }
            denials.stops_json()
        };
        denied.map(ask).collect()
    }

    #[test]
    fn json_stops_and_stays_stopped_while_a_tenth_or_more_of_a_proxys_servers_refuse() {
        for (one_in, first_stop) in [(1, 7), (3, 27), (10, 700)] {
            let stops = stops((0..2000).map(|question| question % one_in == 0));
            assert_eq!(stops.iter().rposition(|is_stopped| !is_stopped), Some(first_stop - 1), "1 in {one_in}");
        }
    }

    #[test]
    fn random_denials_hardly_ever_stop_json() {
        for (share, most_stopped) in [(0.02, 0), (0.05, 3000)] {
            let mut random = fastrand::Rng::with_seed(1);
            let stopped = stops((0..1_000_000).map(|_| random.f64() < share)).into_iter().filter(|it| *it).count();
            assert!(stopped <= most_stopped, "{stopped} at {share}");
        }
    }

    #[test]
    fn json_comes_back_after_a_fault_of_any_length() {
        let stops = stops((0..2000).map(|question| question < 1000));
        assert_eq!(stops.iter().rposition(|is_stopped| *is_stopped), Some(1098));
    }
}
