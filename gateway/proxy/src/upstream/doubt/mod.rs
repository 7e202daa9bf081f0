//! Tells a replica whose reflection fails now and then from a proxy before a release with broken reflection.
//!
//! JSON stops when any of four signs shows: `denials`, `excess`, `hangs` or `silence`.

mod denials;
mod excess;
mod hangs;
mod silence;
mod strain;
#[cfg(test)]
mod tests;

use gateway_transcode::schema::{is_busy, is_denial};
use tidegate_rpc::status::code_name;
use tokio::time::Instant;
use tonic::Code;

use self::denials::Denials;
use self::excess::Excess;
use self::hangs::Hangs;
pub(super) use self::hangs::{OVERDUE, Overdue};
use self::silence::Silence;
use self::strain::Strain;
use super::sampling::{Pace, Rate};

pub(super) const TIMED_OUT: &str = "reflection timed out";
/// What a question or a call that hangs counts as.
const HUNG: Code = Code::DeadlineExceeded;
/// Under a limit that they share.
const CALLS_PER_QUESTION: u32 = 10;

/// How a question went.
pub(super) enum Finding {
    Answered,
    /// After it was overdue.
    AnsweredLate,
    /// On the second try, which a proxy may have given to another server.
    AnsweredAfter(Code),
    Failed(Code, String),
    /// On both tries.
    Busy(Code, String),
    Hung,
}

#[derive(Default)]
pub(super) struct Doubt {
    denials: Denials,
    excess: Excess,
    hangs: Hangs,
    silence: Option<Silence>,
    strain: Strain,
    last_failure: String,
    is_urgent: bool,
}

impl Doubt {
    /// Why JSON is stopped, if it is.
    pub(super) fn cause(&self) -> Option<&str> {
        let is_silent = self.silence.as_ref().is_some_and(|silence| silence.stopped.is_some());
        let stops_json = is_silent || self.denials.stops_json() || self.excess.stops_json() || self.hangs.stops_json();
        stops_json.then_some(&self.last_failure)
    }

    /// Whether it needs no more questions than calls prompt.
    pub(super) fn is_over(&self) -> bool {
        self.cause().is_none() && self.denials.have_faded() && !self.has_overdue()
    }

    pub(super) fn pace(&self) -> Pace {
        let rate = if self.strain.has_quota() {
            Rate::Slow
        } else if self.excess.is_suspected() {
            Rate::Urgent
        } else if self.strain.shares_a_limit() && self.excess.calls_since_question() < CALLS_PER_QUESTION {
            Rate::Slow
        } else {
            Rate::Usual
        };
        Pace { rate, is_in_turn: self.strain.was_busy() }
    }

    /// Whether questions have met a limit, which more of them would use up.
    pub(super) fn has_limit(&self) -> bool {
        self.strain.has_limit()
    }

    /// Whether a quick question would stop JSON or bring it back sooner. A server that goes on refusing is not pressed.
    pub(super) fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.is_urgent)
    }

    pub(super) fn take_in(&mut self, finding: Finding) {
        self.count_hung_calls();
        let was_stopped = self.cause().is_some();
        let is_answered = matches!(finding, Finding::Answered | Finding::AnsweredLate);
        match finding {
            Finding::Answered => self.answered(),
            Finding::AnsweredLate => {
                self.hangs.answered_late();
                self.answered();
            }
            Finding::AnsweredAfter(code) => {
                self.failed(code, format!("some questions get {}", code_name(code)));
                self.end_silence();
            }
            Finding::Failed(code, cause) => self.failed(code, cause),
            Finding::Busy(code, cause) => {
                self.strain.refused(code);
                self.excess.met_limit();
                self.unanswered(cause);
            }
            Finding::Hung => {
                self.excess.failed(HUNG);
                self.unanswered(TIMED_OUT.to_owned());
            }
        }
        self.is_urgent = match self.cause() {
            Some(_) => is_answered || !was_stopped,
            None => !self.denials.have_faded(),
        };
    }

    fn answered(&mut self) {
        self.excess.answered();
        // A question that hangs counts only when it has timed out.
        if !self.has_overdue() {
            self.excess.resume_if_due();
        }
        self.end_silence();
    }

    fn end_silence(&mut self) {
        self.denials.answered();
        self.strain.answered(self.silence.take().and_then(|silence| silence.stopped));
    }

    fn failed(&mut self, code: Code, cause: String) {
        self.excess.failed(code);
        if is_busy(code) {
            self.strain.refused(code);
        } else if is_denial(code) {
            self.denials.denied();
        }
        self.unanswered(cause);
    }

    fn unanswered(&mut self, cause: String) {
        self.silence.get_or_insert_with(Silence::begin).goes_on();
        self.last_failure = cause;
    }

    /// Gives the time by which [`Self::call_answered`] knows the call.
    pub(super) fn call_sent(&mut self) -> Instant {
        self.count_hung_calls();
        self.hangs.call_sent()
    }

    pub(super) fn call_answered(&mut self, sent: Instant) {
        self.hangs.call_answered(sent);
    }

    /// Whether health checks should stand in for calls, which may be few, or stopped.
    pub(super) fn wants_probes(&mut self) -> bool {
        self.count_hung_calls();
        self.hangs.wants_probes()
    }

    pub(super) fn probe_answered(&mut self, sent: Instant) {
        self.hangs.probe_answered(sent);
    }

    pub(super) fn call_ended(&mut self, code: Code) {
        self.excess.calls_ended(code, 1);
        self.strain.call_ended(code);
        self.silence.iter_mut().for_each(|silence| silence.call_ended(code));
    }

    fn count_hung_calls(&mut self) {
        self.excess.calls_ended(HUNG, self.hangs.take_hung_calls());
    }

    /// Whether a question that has had no word since `heard` is overdue. With JSON stopped, no call can overtake it.
    pub(super) fn is_overdue(&self, heard: Instant) -> bool {
        heard.elapsed() >= OVERDUE && (self.hangs.is_overtaken(heard) || self.cause().is_some())
    }

    pub(super) fn count_overdue(&mut self) -> Overdue {
        self.count_hung_calls();
        if !self.hangs.is_slow() {
            self.unanswered(TIMED_OUT.to_owned());
        }
        self.hangs.count_overdue()
    }

    pub(super) fn has_overdue(&self) -> bool {
        self.hangs.overdue() > 0
    }
}
