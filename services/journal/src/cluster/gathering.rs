//! Decides how long a batch waits for more writes.
//!
//! Callers that have just been answered tend to write again at once. Without a wait they split into two halves that take
//! turns, so every write waits for two commits and shares its own with only half of the others.

use std::time::Duration;

use tokio::time::Instant;

/// Fewer writers than this gain too little, so a light load never waits.
const LEAST_WRITERS: usize = 8;
const LONGEST_WAIT: Duration = Duration::from_millis(2);

/// The writes that the next batch can hope for.
#[derive(Clone, Copy)]
pub(super) struct Gathering {
    expected: usize,
    pub(super) until: Instant,
}

impl Gathering {
    /// A commit that `took` so long has `answered` some callers, while others were `waiting`.
    pub(super) fn after(answered: usize, waiting: usize, took: Duration, now: Instant) -> Option<Self> {
        let writers = answered + waiting;
        // Waiting for longer than a commit takes would lose more than it saves.
        (writers >= LEAST_WRITERS)
            .then(|| Self { expected: writers - writers / 8, until: now + took.min(LONGEST_WAIT) })
    }

    pub(super) fn is_over(self, waiting: usize, now: Instant) -> bool {
        waiting >= self.expected || now >= self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_waits_briefly_for_most_of_a_crowd_and_never_for_a_few() {
        let (now, millisecond) = (Instant::now(), Duration::from_millis(1));
        assert!(
            Gathering::after(1, 0, millisecond, now).is_none() && Gathering::after(4, 3, millisecond, now).is_none()
        );
        let crowd = Gathering::after(32, 32, millisecond, now).unwrap();
        assert_eq!(
            [crowd.is_over(55, now), crowd.is_over(56, now), crowd.is_over(1, now + millisecond)],
            [false, true, true]
        );
        assert!(Gathering::after(32, 32, 1000 * millisecond, now).unwrap().is_over(1, now + LONGEST_WAIT));
    }
}
