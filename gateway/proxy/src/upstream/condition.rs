//! What is known about one replica, and whether it should therefore get calls.

use std::time::Duration;

use gateway_spec::EjectionConfig;
use tokio::time::Instant;

/// The longest pause between the connections that calls try to a replica that refuses them.
pub(super) const MAX_REDIAL_PAUSE: Duration = Duration::from_millis(100);
/// How long a suspected replica is avoided while no other replica answers the calls that would settle its case.
const AVOIDANCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Unchecked,
    Serving,
    /// By its own word.
    NotServing,
    /// It takes connections, but its health checks fail or time out.
    Unresponsive,
    /// Connections to it fail promptly.
    Refusing,
    /// Connections to it time out.
    Silent,
}

/// How willingly a replica is chosen, best first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    Good,
    /// Only when no good one is left.
    Doubtful,
    /// Worth one more connection, when nothing else is left.
    Redial,
    Out,
}

#[derive(Default)]
pub(super) struct Condition {
    pub(super) health: Health,
    /// Why it is not serving.
    pub(super) detail: String,
    down: Option<Down>,
    ejected_until: Option<Instant>,
    ejections: u32,
    avoided_until: Option<Instant>,
}

struct Down {
    since: Instant,
    last_dial: Instant,
}

impl Condition {
    pub(super) fn standing(&self, now: Instant) -> Standing {
        match (self.health, &self.down) {
            (Health::Serving, _) if !self.is_resting(now) => Standing::Good,
            (Health::Serving | Health::Unchecked | Health::Unresponsive, _) => Standing::Doubtful,
            (Health::Refusing, Some(Down { since, last_dial }))
                if now >= *last_dial + ((*last_dial - *since) / 2).min(MAX_REDIAL_PAUSE) =>
            {
                Standing::Redial
            }
            _ => Standing::Out,
        }
    }

    pub(super) fn is_down(&self) -> bool {
        self.down.is_some()
    }

    /// Whether there is no point in waiting for a connection that was wanted at `wanted`.
    pub(super) fn is_hopeless(&self, wanted: Instant) -> bool {
        self.health == Health::Silent || self.down.as_ref().is_some_and(|down| down.last_dial >= wanted)
    }

    pub(super) fn is_ejected(&self, now: Instant) -> bool {
        self.ejected_until.is_some_and(|until| now < until)
    }

    /// Whether it is ejected or avoided.
    pub(super) fn is_resting(&self, now: Instant) -> bool {
        self.is_ejected(now) || self.avoided_until.is_some_and(|until| now < until)
    }

    pub(super) fn avoid(&mut self, now: Instant) {
        self.avoided_until = Some(now + AVOIDANCE);
    }

    pub(super) fn stop_avoiding(&mut self) {
        self.avoided_until = None;
    }

    pub(super) fn dial_failed(&mut self, timed_out: bool, detail: String, now: Instant) {
        (self.health, self.detail) = (if timed_out { Health::Silent } else { Health::Refusing }, detail);
        self.down = Some(Down { since: self.down.as_ref().map_or(now, |down| down.since), last_dial: now });
    }

    /// A replica that was down has restarted, so its record is cleared.
    pub(super) fn dial_succeeded(&mut self) {
        if self.is_down() {
            *self = Self::default();
        }
    }

    /// An old connection proves nothing about a replica that takes no new ones.
    pub(super) fn checked(&mut self, health: Health, detail: String) {
        if !self.is_down() {
            (self.health, self.detail) = (health, detail);
        }
    }

    /// Returns for how long. Each ejection lasts longer than the last; each such time without one undoes a step.
    pub(super) fn eject(&mut self, config: &EjectionConfig, now: Instant) -> Duration {
        let (step, longest) = (config.time.get(), config.max_time.get().max(config.time.get()));
        let behaved = self.ejected_until.map_or(Duration::ZERO, |until| now.saturating_duration_since(until));
        let steps = self.ejections.saturating_sub(behaved.div_duration_f64(step) as u32) + 1;
        self.ejections = steps.min(longest.div_duration_f64(step).ceil() as u32);
        let time = step.saturating_mul(steps).min(longest);
        self.ejected_until = Some(now + time);
        time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ejections_grow_to_a_cap_and_are_forgiven() {
        let (config, mut now, mut condition) = (EjectionConfig::default(), Instant::now(), Condition::default());
        condition.checked(Health::Serving, String::new());
        let mut times = Vec::new();
        for _ in 0..40 {
            let time = condition.eject(&config, now);
            assert_eq!((condition.standing(now), condition.standing(now + time)), (Standing::Doubtful, Standing::Good));
            now += time;
            times.push(time.as_secs());
        }
        assert_eq!((&times[..3], times[39]), (&[10, 20, 30][..], 300));
        assert_eq!(condition.eject(&config, now + Duration::from_secs(300)).as_secs(), 10);
    }

    #[test]
    fn calls_redial_a_refusing_replica_at_a_bounded_rate_and_a_silent_one_never() {
        let (start, mut condition) = (Instant::now(), Condition::default());
        let later = start + Duration::from_secs(60);
        condition.dial_failed(false, String::new(), start);
        condition.dial_failed(false, String::new(), later);
        condition.checked(Health::Serving, String::new());
        assert_eq!(condition.standing(later + MAX_REDIAL_PAUSE / 2), Standing::Out);
        assert_eq!(condition.standing(later + MAX_REDIAL_PAUSE), Standing::Redial);
        condition.dial_failed(true, String::new(), later);
        assert_eq!(condition.standing(later + Duration::from_secs(60)), Standing::Out);
        condition.dial_succeeded();
        assert_eq!(condition.standing(later), Standing::Doubtful);
    }
}
