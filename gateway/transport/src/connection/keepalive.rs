//! Notices a peer that has gone silent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use h2::{Ping, PingPong};
use tokio::time::{Instant, Sleep, sleep};

use super::Wire;

/// When a silent peer is pinged, and how long it then has to say anything.
#[derive(Clone, Copy, Debug)]
pub struct Pings {
    pub interval: Duration,
    pub timeout: Duration,
}

pub(super) struct Keepalive {
    pings: Pings,
    channel: Option<PingPong>,
    timer: Pin<Box<Sleep>>,
    pinged_at: Option<Instant>,
    /// A ping is due, and waits until it is allowed.
    is_overdue: bool,
}

impl Keepalive {
    pub(super) fn new(pings: Pings, channel: Option<PingPong>) -> Self {
        Self { pings, channel, timer: Box::pin(sleep(pings.interval)), pinged_at: None, is_overdue: false }
    }

    pub(super) fn ping(&mut self, cx: &mut Context<'_>) {
        if let Some(channel) = &mut self.channel {
            // The last pong must be collected before another ping is allowed.
            let _ = channel.poll_pong(cx);
            let _ = channel.send_ping(Ping::opaque());
        }
    }

    /// Ready once the peer counts as gone. Silence is measured from the last byte read.
    pub(super) fn poll_dead(&mut self, cx: &mut Context<'_>, wire: &Wire, may_ping: bool) -> Poll<()> {
        loop {
            if !(may_ping && std::mem::take(&mut self.is_overdue)) {
                ready!(self.timer.as_mut().poll(cx));
            }
            let (now, last_read) = (Instant::now(), wire.last_read());
            if self.pinged_at.take().is_some_and(|pinged_at| last_read < pinged_at) {
                return Poll::Ready(());
            }
            let due = last_read + self.pings.interval;
            self.is_overdue = due <= now && !may_ping;
            let next = if due > now {
                due
            } else if may_ping && self.channel.is_some() {
                self.ping(cx);
                self.pinged_at = Some(now);
                now + self.pings.timeout
            } else {
                now + self.pings.interval
            };
            self.timer.as_mut().reset(next);
        }
    }
}
