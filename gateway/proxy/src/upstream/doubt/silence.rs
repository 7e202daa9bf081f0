//! Finds reflection that gives no answer at all, while calls are served.
//!
//! That may be a release, or a limit on the gateway's questions. Nothing tells the two apart until an answer comes.

use std::time::Duration;

use gateway_transcode::schema::is_busy;
use tokio::time::Instant;
use tonic::Code;

/// A limit of one question a second lets one through in this time.
const TO_STOP: Duration = Duration::from_secs(2);
/// A call that finds it busy outweighs so many that are served.
const PER_BUSY_CALL: i32 = 4;
const MAX_BALANCE: i32 = 16;

/// It lasts from a question with no answer to the next answer.
pub(super) struct Silence {
    since: Instant,
    /// Above 0 if the latest calls were mostly served.
    balance: i32,
    /// When it stopped JSON.
    pub(super) stopped: Option<Instant>,
}

impl Silence {
    pub(super) fn begin() -> Self {
        Self { since: Instant::now(), balance: 0, stopped: None }
    }

    pub(super) fn call_ended(&mut self, code: Code) {
        let weight = if is_busy(code) { -PER_BUSY_CALL } else { 1 };
        self.balance = (self.balance + weight).clamp(-MAX_BALANCE, MAX_BALANCE);
    }

    pub(super) fn goes_on(&mut self) {
        if self.balance > 0 && self.since.elapsed() >= TO_STOP {
            self.stopped.get_or_insert_with(Instant::now);
        }
    }
}
