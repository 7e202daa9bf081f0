//! Waits that grow between attempts.

use std::time::Duration;

/// Exponential backoff with ±20% jitter, so that peers that failed together do not return together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    next: Duration,
}

impl Backoff {
    /// Starts at `first`, and never exceeds `cap`.
    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, next: first }
    }

    /// The backoff between roles.
    pub const fn between_roles() -> Self {
        Self::new(Duration::from_millis(20), Duration::from_secs(1))
    }

    /// The time to wait before the next attempt.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.mul_f64(0.8 + 0.4 * fastrand::f64()).min(self.cap);
        self.next = self.next.mul_f64(1.6).min(self.cap.mul_f64(0.85));
        delay
    }

    /// Sleeps for [`Self::next_delay`].
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    /// Starts again from the first delay, after a success.
    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_the_cap_and_keep_their_jitter() {
        let mut backoff = Backoff::between_roles();
        let delays: Vec<_> = (0..40).map(|_| backoff.next_delay()).collect();
        assert!(delays[0] <= Duration::from_millis(24));
        assert!(delays[20..].iter().all(|delay| (680..=1000).contains(&delay.as_millis())));
        assert!(delays[20..].iter().any(|delay| *delay != delays[20]));
        backoff.reset();
        assert!(backoff.next_delay() <= Duration::from_millis(24));
    }
}
