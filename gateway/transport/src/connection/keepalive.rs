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
}

impl Keepalive {
    pub(super) fn new(pings: Pings, channel: Option<PingPong>) -> Self {
        Self { pings, channel, timer: Box::pin(sleep(pings.interval)), pinged_at: None }
    }

    /// Ready once the peer counts as gone. Silence is measured from the last byte read.
    pub(super) fn poll_dead(&mut self, cx: &mut Context<'_>, wire: &Wire, may_ping: bool) -> Poll<()> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let (now, last_read) = (Instant::now(), wire.last_read());
            if self.pinged_at.take().is_some_and(|pinged_at| last_read < pinged_at) {
                return Poll::Ready(());
            }
            let due = last_read + self.pings.interval;
            let next = match &mut self.channel {
                _ if due > now => due,
                Some(channel) if may_ping => {
                    // The last pong must be collected before another ping is allowed.
                    let _ = channel.poll_pong(cx);
                    let _ = channel.send_ping(Ping::opaque());
                    self.pinged_at = Some(now);
                    now + self.pings.timeout
                }
                _ => now + self.pings.interval,
            };
            self.timer.as_mut().reset(next);
        }
    }
}
