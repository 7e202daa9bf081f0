//! Waits that grow between attempts.

use std::time::Duration;

/// Any sensible multiplier has reached its cap by then.
const MAX_GROWTH_STEPS: u32 = 100;

/// Exponential backoff with jitter, so that callers that failed together do not return together.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    multiplier: f64,
    /// The least and the most that a wait is multiplied by, at random.
    jitter: (f64, f64),
    waits: u32,
}

impl Backoff {
    /// Starts at `first`, and grows to `cap`. The jitter only shortens a wait.
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, multiplier: 1.6, jitter: (0.7, 1.0), waits: 0 }
    }

    /// The backoff between roles.
    pub const fn between_roles() -> Self {
        Self::new(Duration::from_millis(20), Duration::from_secs(1))
    }

    /// Makes each wait `multiplier` times the one before.
    pub const fn multiplier(self, multiplier: f64) -> Self {
        Self { multiplier, ..self }
    }

    /// Multiplies each wait, once it is capped, by a random number from `least` to `most`.
    pub const fn jitter(self, least: f64, most: f64) -> Self {
        Self { jitter: (least, most), ..self }
    }

    /// The wait that follows so many earlier `waits`, for a caller that counts them itself. `random` is from 0 to 1.
    pub fn delay(&self, waits: u32, random: f64) -> Duration {
        let grown = self.first.as_secs_f64() * self.multiplier.powi(waits.min(MAX_GROWTH_STEPS) as i32);
        let (least, most) = self.jitter;
        let seconds = grown.min(self.cap.as_secs_f64()) * (least + (most - least) * random);
        Duration::try_from_secs_f64(seconds).unwrap_or(self.cap)
    }

    /// The time to wait before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.delay(self.waits, fastrand::f64());
        self.waits = self.waits.saturating_add(1);
        delay
    }

    /// Sleeps for [`Self::next_delay`].
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Starts again from the first delay, after a success.
    pub fn reset(&mut self) {
        self.waits = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_the_cap_and_keep_their_jitter() {
        let mut backoff = Backoff::between_roles();
        let delays: Vec<_> = (0..40).map(|_| backoff.next_delay()).collect();
        assert!(delays[0] <= Duration::from_millis(20));
        assert!(delays[20..].iter().all(|delay| (700..=1000).contains(&delay.as_millis())));
        assert!(delays[20..].iter().any(|delay| *delay != delays[20]));
        backoff.reset();
        assert!(backoff.next_delay() <= Duration::from_millis(20));
    }

    #[test]
    fn no_count_or_size_overflows() {
        let doubling = |first, cap| Backoff::new(first, cap).multiplier(2.0).jitter(1.0, 1.2);
        let seconds = doubling(Duration::from_secs(1), Duration::from_secs(5));
        assert_eq!([0, 1, 2, 3, u32::MAX].map(|waits| seconds.delay(waits, 0.0).as_secs()), [1, 2, 4, 5, 5]);
        assert_eq!(doubling(Duration::MAX, Duration::MAX).delay(9, 1.0), Duration::MAX);
        assert_eq!(doubling(Duration::ZERO, Duration::MAX).delay(u32::MAX, 1.0), Duration::ZERO);
    }
}
