//! Finds questions that hang while calls do not. At a server that is frozen or has a long queue, both wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

/// A question is overdue after so long without a word, if later calls are answered.
pub(in crate::upstream) const OVERDUE: Duration = Duration::from_secs(1);
const OVERDUE_TO_STOP: usize = 2;
/// For so long after an overdue question has been answered, the others are put down to a slow server.
const SLOW_FOR: Duration = Duration::from_secs(60);
/// Calls are counted in spans of this length.
const SPAN: Duration = Duration::from_millis(250);
/// A call has hung if it has no answer by then, which is a little longer than a question may last.
const CALL_LIMIT: Duration = Duration::from_secs(12);

/// One is kept for each question that is overdue.
#[derive(Clone, Default)]
pub(in crate::upstream) struct Overdue(Arc<()>);

#[derive(Default)]
pub(super) struct Hangs {
    overdue: Overdue,
    answered_late: Option<Instant>,
    /// When the youngest call that has been answered began, and how long that took.
    youngest_answered: Option<(Instant, Duration)>,
    /// When each span began, and how many of its calls have had no answer.
    unanswered: VecDeque<(Instant, u32)>,
}

impl Hangs {
    pub(super) fn stops_json(&self) -> bool {
        self.overdue() >= OVERDUE_TO_STOP && !self.is_slow() && !self.has_hanging_call(Duration::MAX)
    }

    /// Whether questions hang, and no call shows, or soon will no longer, that they are not alone in that.
    pub(super) fn wants_probes(&self) -> bool {
        self.overdue() > 0 && !self.has_hanging_call(CALL_LIMIT / 2)
    }

    fn has_hanging_call(&self, max_age: Duration) -> bool {
        self.unanswered.iter().any(|(at, calls)| *calls > 0 && (OVERDUE..max_age).contains(&at.elapsed()))
    }

    pub(super) fn is_slow(&self) -> bool {
        self.answered_late.is_some_and(|at| at.elapsed() < SLOW_FOR)
    }

    /// Whether a call has begun since `then`, and been answered in under half the time that has passed.
    pub(super) fn is_overtaken(&self, then: Instant) -> bool {
        self.youngest_answered.is_some_and(|(began, took)| began > then && took * 2 < then.elapsed())
    }

    pub(super) fn count_overdue(&self) -> Overdue {
        self.overdue.clone()
    }

    pub(super) fn overdue(&self) -> usize {
        Arc::strong_count(&self.overdue.0) - 1
    }

    pub(super) fn answered_late(&mut self) {
        self.answered_late = Some(Instant::now());
    }

    pub(super) fn take_hung_calls(&mut self) -> u32 {
        let expired = self.unanswered.iter().take_while(|(at, _)| at.elapsed() >= CALL_LIMIT).count();
        self.unanswered.drain(..expired).map(|(_, calls)| calls).sum()
    }

    pub(super) fn call_sent(&mut self) -> Instant {
        let now = Instant::now();
        match self.unanswered.back_mut() {
            Some((at, calls)) if now - *at < SPAN => *calls += 1,
            _ => self.unanswered.push_back((now, 1)),
        }
        now
    }

    pub(super) fn call_answered(&mut self, sent: Instant) {
        self.youngest_answered = self.youngest_answered.max(Some((sent, sent.elapsed())));
        self.probe_answered(sent);
    }

    /// It overtakes no question, since a server may answer it ahead of a long queue.
    pub(super) fn probe_answered(&mut self, sent: Instant) {
        if let Some((_, calls)) = self.unanswered.iter_mut().rfind(|(at, _)| *at <= sent) {
            *calls = calls.saturating_sub(1);
        }
    }
}
