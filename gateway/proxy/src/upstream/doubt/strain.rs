//! Remembers that a replica has been busy, so that questions take little of what it has for calls.

use std::time::Duration;

use gateway_transcode::schema::is_busy;
use tokio::time::Instant;
use tonic::Code;

const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// A restart gives UNAVAILABLE too, and then questions matter most. It is over within this time.
const RESTART: Duration = Duration::from_secs(30);
/// A stop that lasts so long, and ends, is taken for a quota that the usual rate would use up again.
const LONG_STOP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Strain {
    questions: Option<Refusals>,
    last_busy_call: Option<Instant>,
    /// No question has been answered since the last that found it busy.
    is_busy_now: bool,
    has_quota: bool,
}

struct Refusals {
    first: Instant,
    last: Instant,
    show_a_limit: bool,
}

fn is_recent(at: Instant) -> bool {
    at.elapsed() < REMEMBERED_FOR
}

impl Strain {
    pub(super) fn has_quota(&self) -> bool {
        self.has_quota
    }

    pub(super) fn was_busy(&self) -> bool {
        self.questions.as_ref().is_some_and(|refusals| is_recent(refusals.last))
    }

    pub(super) fn has_limit(&self) -> bool {
        self.questions.as_ref().is_some_and(|refusals| refusals.show_a_limit && is_recent(refusals.last))
    }

    /// Whether questions and calls have met one limit, so that each question may cost a call.
    pub(super) fn shares_a_limit(&self) -> bool {
        self.has_limit() && self.last_busy_call.is_some_and(is_recent) && !self.is_busy_now
    }

    pub(super) fn call_ended(&mut self, code: Code) {
        if is_busy(code) {
            self.last_busy_call = Some(Instant::now());
        }
    }

    pub(super) fn refused(&mut self, code: Code) {
        let now = Instant::now();
        self.questions.take_if(|refusals| !is_recent(refusals.last));
        let refusals = self.questions.get_or_insert(Refusals { first: now, last: now, show_a_limit: false });
        // One long outage shows none.
        refusals.show_a_limit |=
            code == Code::ResourceExhausted || (!self.is_busy_now && now - refusals.first > RESTART);
        (refusals.last, self.is_busy_now) = (now, true);
    }

    /// `stopped` is when the lack of answers had stopped JSON, if it had.
    pub(super) fn answered(&mut self, stopped: Option<Instant>) {
        self.has_quota |= self.is_busy_now && stopped.is_some_and(|stopped| stopped.elapsed() >= LONG_STOP);
        self.is_busy_now = false;
    }
}
