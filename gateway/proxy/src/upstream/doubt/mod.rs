//! Tells a replica whose reflection fails now and then from a proxy before a release with broken reflection.
//!
//! JSON stops when any of four signs shows: `errors`, `excess`, `busy`, or questions that are overdue.

mod busy;
mod errors;
mod excess;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use gateway_transcode::schema::is_busy;
use tokio::time::Instant;
use tonic::Code;

use self::busy::Busy;
use self::errors::Errors;
use self::excess::Excess;
use super::sampling::{Pace, Rate};

/// A question is overdue after so long without a word, if later calls are answered.
pub(super) const OVERDUE: Duration = Duration::from_secs(1);
const OVERDUE_TO_STOP: usize = 2;
/// For so long after an overdue question has been answered, the others are put down to a slow server.
const SLOW_FOR: Duration = Duration::from_secs(60);
const TIMED_OUT: &str = "reflection timed out";

/// How a question went.
pub(super) enum Finding {
    Answered,
    AnsweredLate,
    /// On the second try, which a proxy may have given to another server.
    AnsweredAfter(Code),
    Failed(Code, String),
    /// On both tries.
    Busy(String),
    Hung,
}

/// One is kept for each question that is overdue.
#[derive(Clone, Default)]
pub(super) struct Overdue(Arc<()>);

#[derive(Default)]
pub(super) struct Doubt {
    errors: Errors,
    excess: Excess,
    busy: Busy,
    overdue: Overdue,
    answered_late: Option<Instant>,
    /// When the youngest call began that has been answered.
    answered_call: Option<Instant>,
    last_failure: String,
    is_urgent: bool,
}

impl Doubt {
    /// Why JSON is stopped, if it is.
    pub(super) fn cause(&self) -> Option<&str> {
        if self.errors.stops_json() || self.excess.stops_json() || self.busy.stops_json() {
            return Some(&self.last_failure);
        }
        let is_slow = || self.answered_late.is_some_and(|at| at.elapsed() < SLOW_FOR);
        (self.overdue() >= OVERDUE_TO_STOP && !is_slow()).then_some(TIMED_OUT)
    }

    /// Whether it needs no more questions than calls prompt.
    pub(super) fn is_over(&self) -> bool {
        self.cause().is_none() && self.errors.have_faded() && !self.has_overdue()
    }

    pub(super) fn pace(&self) -> Pace {
        let rate = match () {
            () if self.busy.has_limit() => Rate::Slow,
            () if self.excess.is_suspected() => Rate::Urgent,
            () => Rate::Usual,
        };
        Pace { rate, is_in_turn: self.busy.was_lately() }
    }

    /// Whether a quick question would stop JSON or bring it back sooner. A replica that is busy, or that goes on
    /// refusing, is not pressed.
    pub(super) fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.is_urgent)
    }

    pub(super) fn take_in(&mut self, finding: Finding) {
        self.is_urgent = false;
        match finding {
            Finding::Answered | Finding::AnsweredLate => {
                self.answered_late = matches!(finding, Finding::AnsweredLate).then(Instant::now).or(self.answered_late);
                self.excess.answered();
                self.answered();
                self.is_urgent = !self.errors.have_faded() || self.excess.stops_json();
            }
            Finding::AnsweredAfter(code) => {
                self.failed(code, format!("some questions get {}", tidegate_rpc::status::code_name(code)));
                self.answered();
            }
            Finding::Failed(code, cause) => self.failed(code, cause),
            Finding::Busy(cause) => {
                self.busy.refused();
                self.excess.met_limit();
                self.last_failure = cause;
            }
            Finding::Hung => {
                self.errors.add(errors::HANG);
                (self.last_failure, self.is_urgent) = (TIMED_OUT.to_owned(), !self.errors.stops_json());
            }
        }
    }

    fn answered(&mut self) {
        self.errors.answered();
        self.busy.answered();
    }

    fn failed(&mut self, code: Code, cause: String) {
        self.excess.failed(code);
        self.last_failure = cause;
        if is_busy(code) {
            self.busy.refused();
        } else {
            self.errors.add(errors::ERROR);
            self.is_urgent = self.cause().is_none();
        }
    }

    pub(super) fn call_answered(&mut self, began: Option<Instant>) {
        self.answered_call = self.answered_call.max(began);
    }

    pub(super) fn call_ended(&mut self, code: Code) {
        self.excess.call_ended(code);
        self.busy.call_ended(code);
    }

    /// Whether a question that has no answer was overtaken by a call from after `then`, and so is not just in a busy
    /// server's queue. Once JSON has stopped, no call can show that.
    pub(super) fn takes_for_hanging(&self, then: Instant) -> bool {
        self.answered_call > Some(then) || self.cause().is_some()
    }

    pub(super) fn count_overdue(&self) -> Overdue {
        self.overdue.clone()
    }

    pub(super) fn has_overdue(&self) -> bool {
        self.overdue() > 0
    }

    fn overdue(&self) -> usize {
        Arc::strong_count(&self.overdue.0) - 1
    }
}
