//! Learns which of a back end's guards against abuse close its connections, so that later ones stay clear of them.
//!
//! A guard is meant for one client, but it fails the calls of every caller that shares the connection. Its threshold is
//! never announced and most servers have none, so nothing is held back before a back end has complained.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use http::uri::Authority;
use tokio::time::Instant;

const MAX_PING_DOUBLINGS: u32 = 8;
/// Netty allows 200 resets in 30 s. A careful connection has this many streams at most, and takes no more once this many
/// have been cancelled in one window. So any 30 s see two windows' worth, and then the streams that were left.
pub(super) const CAREFUL_STREAMS: usize = 64;
const CANCEL_WINDOW: Duration = Duration::from_secs(30);

/// What connections to one replica have been lost over.
#[derive(Default)]
pub struct Complaints {
    pings: AtomicU32,
    cancels: AtomicBool,
    small_frames: AtomicBool,
    silences: AtomicU32,
}

impl Complaints {
    /// Takes in why a connection was closed, after so many `cancels` of late.
    pub(super) fn note(&self, replica: &Authority, cause: &str, cancels: usize) {
        if cause.contains("too_many_pings") {
            self.pings.fetch_add(1, Relaxed);
            tracing::warn!(%replica, "pinged too often; doubling keepalive_interval");
        } else if cause.contains("too_many_data_frames") {
            if !self.small_frames.swap(true, Relaxed) {
                tracing::warn!(%replica, "sent too many small messages; keeping new calls away from such streams");
            }
        } else if cancels >= CAREFUL_STREAMS && !self.cancels.swap(true, Relaxed) {
            // Servers word this in many ways, so any error counts.
            tracing::warn!(%replica, cause, "lost a connection after many cancellations; spreading them from now on");
        } else {
            tracing::debug!(%replica, cause, "a connection ended");
        }
    }

    /// How often it has fallen silent. What cut off one connection has mostly cut off the idle ones too, which are not
    /// pinged and would each lose a call. So a connection takes calls only while this is as it was at its opening.
    pub(super) fn silences(&self) -> u32 {
        self.silences.load(Relaxed)
    }

    /// A connection has fallen silent that was opened after so many `silences`.
    pub(super) fn note_silence(&self, silences: u32) {
        self.silences.fetch_max(silences.saturating_add(1), Relaxed);
    }

    pub(super) fn ping_interval(&self, configured: Duration) -> Duration {
        configured * (1 << self.pings.load(Relaxed).min(MAX_PING_DOUBLINGS))
    }

    pub(super) fn of_cancels(&self) -> bool {
        self.cancels.load(Relaxed)
    }

    pub(super) fn of_small_frames(&self) -> bool {
        self.small_frames.load(Relaxed)
    }
}

/// Counts one connection's cancellations, in windows.
pub(super) struct RecentCancels {
    window_start: Instant,
    count: usize,
}

impl RecentCancels {
    pub(super) fn new(now: Instant) -> Self {
        Self { window_start: now, count: 0 }
    }

    pub(super) fn add(&mut self, now: Instant) {
        if now - self.window_start >= CANCEL_WINDOW {
            *self = Self::new(now);
        }
        self.count += 1;
    }

    pub(super) fn count(&self, now: Instant) -> usize {
        if now - self.window_start < CANCEL_WINDOW { self.count } else { 0 }
    }
}
