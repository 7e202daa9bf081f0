//! Notices a back end that is silent after a request, long before a keepalive ping is due.
//!
//! Stock servers hang up on the third ping that comes early, but start counting anew whenever they answer a call. So one
//! is sent at most between two answers. The silence only keeps new calls away, since a server may just be stalled.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// How long a request may go without any byte in return, before the ping.
const PATIENCE: Duration = Duration::from_secs(5);

/// What has happened on a connection since the last look.
#[derive(Default)]
pub(super) struct Traffic {
    pub(super) has_asked: bool,
    pub(super) was_answered: bool,
}

pub(super) struct EarlyPing {
    timeout: Duration,
    timer: Pin<Box<Sleep>>,
    /// Of the first request since anything was read.
    asked_at: Option<Instant>,
    pinged_at: Option<Instant>,
    is_spent: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Due {
    Ping,
    /// The ping has had no answer for `timeout`.
    Retirement,
}

impl EarlyPing {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, timer: Box::pin(sleep(PATIENCE)), asked_at: None, pinged_at: None, is_spent: false }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>, traffic: Traffic, last_read: Instant) -> Poll<Due> {
        self.is_spent &= !traffic.was_answered;
        if self.asked_at.is_some_and(|asked_at| asked_at < last_read) {
            (self.asked_at, self.pinged_at) = (None, None);
        }
        if traffic.has_asked {
            self.asked_at.get_or_insert_with(Instant::now);
        }
        loop {
            let due = match (self.asked_at, self.pinged_at) {
                (_, Some(pinged_at)) => pinged_at + self.timeout,
                (Some(asked_at), None) if !self.is_spent => asked_at + PATIENCE,
                _ => return Poll::Pending,
            };
            // Setting the timer for every request would cost more than letting it fire early.
            if due < self.timer.deadline() {
                self.timer.as_mut().reset(due);
            }
            ready!(self.timer.as_mut().poll(cx));
            if Instant::now() < due {
                self.timer.as_mut().reset(due);
            } else if self.pinged_at.take().is_some() {
                return Poll::Ready(Due::Retirement);
            } else {
                (self.pinged_at, self.is_spent) = (Some(Instant::now()), true);
                return Poll::Ready(Due::Ping);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::time::timeout;

    use super::*;

    /// What falls due within an hour of a request, and after how many seconds.
    async fn next(early: &mut EarlyPing, was_answered: bool, last_read: Instant) -> Option<(Due, u64)> {
        let (start, mut traffic) = (Instant::now(), Traffic { has_asked: true, was_answered });
        let due = poll_fn(|cx| early.poll(cx, std::mem::take(&mut traffic), last_read));
        Some((timeout(Duration::from_secs(3600), due).await.ok()?, start.elapsed().as_secs()))
    }

    #[tokio::test(start_paused = true)]
    async fn one_ping_goes_between_two_answers_and_only_its_silence_counts() {
        let mut early = EarlyPing::new(Duration::from_secs(20));
        assert_eq!(next(&mut early, false, Instant::now()).await, Some((Due::Ping, 5)));
        let pong = Instant::now();
        assert_eq!(next(&mut early, false, pong).await, None);
        let answer = Instant::now();
        assert_eq!(next(&mut early, true, answer).await, Some((Due::Ping, 5)));
        assert_eq!(next(&mut early, false, answer).await, Some((Due::Retirement, 20)));
        assert_eq!(next(&mut early, false, answer).await, None);
    }
}
