//! Finds reflection that only ever says that it is busy, while calls are served.
//!
//! That may be a release, or a limit on the gateway's questions. Nothing tells the two apart until an answer comes.

use std::time::Duration;

use gateway_transcode::schema::is_busy;
use tokio::time::Instant;
use tonic::Code;

/// A limit of one question a second lets one through in this time.
const TO_STOP: Duration = Duration::from_secs(2);
/// A stop that lasts so long, and then ends, is taken for a limit that the usual rate would meet again.
const LONG_STOP: Duration = Duration::from_secs(1);
const MAX_SERVED: u32 = 8;
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Busy {
    last: Option<Instant>,
    /// Since the last answer.
    spell: Option<Spell>,
    has_limit: bool,
}

struct Spell {
    since: Instant,
    /// By how many the latest calls that were served outnumber those that found it busy.
    served: u32,
    stopped: Option<Instant>,
}

impl Busy {
    pub(super) fn stops_json(&self) -> bool {
        self.spell.as_ref().is_some_and(|spell| spell.stopped.is_some())
    }

    pub(super) fn has_limit(&self) -> bool {
        self.has_limit
    }

    pub(super) fn was_lately(&self) -> bool {
        self.last.is_some_and(|last| last.elapsed() < REMEMBERED_FOR)
    }

    pub(super) fn call_ended(&mut self, code: Code) {
        if let Some(Spell { served, .. }) = &mut self.spell {
            *served = if is_busy(code) { served.saturating_sub(1) } else { MAX_SERVED.min(*served + 1) };
        }
    }

    pub(super) fn refused(&mut self) {
        let now = *self.last.insert(Instant::now());
        let spell = self.spell.get_or_insert(Spell { since: now, served: 0, stopped: None });
        if spell.served > 0 && now - spell.since >= TO_STOP {
            spell.stopped.get_or_insert(now);
        }
    }

    pub(super) fn answered(&mut self) {
        let stopped = self.spell.take().and_then(|spell| spell.stopped);
        self.has_limit |= stopped.is_some_and(|stopped| stopped.elapsed() >= LONG_STOP);
    }
}
