//! Asks replicas for their schemas before a tap shows their calls.
//!
//! A release behind a proxy, which has not been seen yet, may have a secret field under another's number. The questions
//! may count against a limit that calls share, so it is the tap that waits.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use gateway_transcode::schema::DISCOVERY_WAIT;
use tidegate_rpc::Address;
use tokio::time::{Instant, sleep_until, timeout};

use super::backend::Backend;
use super::replica::Replica;

/// A sample has so many questions, or those that begin within `SAMPLE_TIME`.
const SAMPLE_SIZE: usize = 8;
const SAMPLE_TIME: Duration = Duration::from_millis(250);
/// That makes five questions a second, as JSON prompts.
const LONGEST_PAUSE: Duration = Duration::from_millis(1600);
/// The time for all taps to take their last look before a sample.
const GATHERING: Duration = Duration::from_millis(50);
/// So many waiting calls get a sample at once, or a busy tap would drop them. That is one question for twenty.
const CALLS_PER_SAMPLE: usize = 160;

/// The last one of a back end, which all taps share.
pub(super) struct TapSample {
    began: Instant,
    drawn_from: HashSet<Address>,
}

impl TapSample {
    fn next_due(&self, calls: usize) -> Instant {
        self.began + LONGEST_PAUSE.mul_f64(CALLS_PER_SAMPLE.saturating_sub(calls) as f64 / CALLS_PER_SAMPLE as f64)
    }
}

impl Backend {
    /// When a tap that holds so many `calls` should look for more, so that the next sample covers those too.
    pub async fn last_look_for_tap(&self, calls: usize) -> Option<Instant> {
        self.tap_sample.lock().await.as_ref()?.next_due(calls).checked_sub(GATHERING)
    }

    /// Asks `replicas`, which have just taken so many `calls`: as JSON would, or several times if there are secrets.
    pub async fn sample_for_tap(self: &Arc<Self>, mut replicas: Vec<Arc<Replica>>, calls: usize) {
        if !self.config().schema.is_by_reflection() || replicas.is_empty() {
            return;
        }
        if self.seen_secrets.lock().is_empty() {
            let ask = |replica| Some(self.sample_if_due(replica, &replica.control_link()?, SAMPLE_TIME)?.answered);
            let _ = timeout(SAMPLE_TIME, join_all(Vec::from_iter(replicas.iter().filter_map(ask)))).await;
            return;
        }
        let (called, drawn_from) = (Instant::now(), HashSet::from_iter(replicas.iter().map(|it| it.address.clone())));
        let mut last = self.tap_sample.lock().await;
        match &*last {
            Some(last) if last.began > called && last.drawn_from.is_superset(&drawn_from) => return,
            Some(last) => sleep_until(last.next_due(calls).max(called + GATHERING)).await,
            None => {}
        }
        let began = Instant::now();
        let is_at_a_limit = replicas.iter().any(|replica| replica.dispute.lock().doubt.has_limit());
        let size = if is_at_a_limit { 1 } else { SAMPLE_SIZE };
        fastrand::shuffle(&mut replicas);
        let asking = async {
            for replica in replicas.iter().cycle().take(size).take_while(|_| began.elapsed() < SAMPLE_TIME) {
                self.sample(replica).await;
            }
        };
        let _ = timeout(DISCOVERY_WAIT, asking).await;
        *last = Some(TapSample { began, drawn_from });
    }
}
