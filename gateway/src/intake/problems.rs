//! What deliveries have shown to be wrong with the configuration, for the log and `tidegate status`.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const MAX_PROBLEMS: usize = 256;

/// Each problem, with the time until which it is shown unless it is met again.
#[derive(Default)]
pub(crate) struct Problems(Mutex<BTreeMap<String, Instant>>);

impl Problems {
    pub(crate) fn report(&self, problem: String, shown_for: Duration) {
        let (mut problems, now) = (self.0.lock(), Instant::now());
        problems.retain(|_, until| *until > now);
        if let Some(until) = problems.get_mut(&problem) {
            *until = now + shown_for;
        } else if problems.len() < MAX_PROBLEMS {
            tracing::warn!("{problem}");
            problems.insert(problem, now + shown_for);
        }
    }

    pub(crate) fn current(&self) -> Vec<String> {
        let now = Instant::now();
        self.0.lock().iter().filter(|(_, until)| **until > now).map(|(problem, _)| problem.clone()).collect()
    }

    /// A reload may have put them right, and the next delivery shows any that it has not.
    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}
