//! A tap's own side: it collects what calls have left.

use std::collections::{BTreeMap, HashSet};
use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use gateway_proxy::routing::Snapshot;
use gateway_proxy::upstream::{Backend, Replica};
use gateway_transport::quota::Share;
use gateway_transport::workers::off_the_runtime;
use parking_lot::Mutex;
use tidegate_proto::gateway::v1::TapResponse;

use super::report::Report;
use super::{Recording, Tap, Taps};

/// A call that lasts longer than this is shown in parts.
const LONG_CALL: Duration = Duration::from_millis(250);

pub(crate) struct Reader {
    taps: Arc<Taps>,
    tap: Arc<Tap>,
    /// The calls that had not ended at the last look.
    under_way: Vec<Arc<Mutex<Recording>>>,
    numbered: u64,
    _place: Share,
}

impl Reader {
    pub(super) fn new(taps: Arc<Taps>, tap: Arc<Tap>, place: Share) -> Self {
        Self { taps, tap, under_way: Vec::new(), numbered: 0, _place: place }
    }

    /// What has happened since the last look. A call keeps its room in the tap until its last report is dropped.
    pub(crate) fn look(&mut self) -> Vec<Report> {
        let mut reports = Vec::new();
        self.under_way.extend(take(&mut *self.tap.waiting.lock()));
        self.under_way.retain(|shared| {
            let mut recording = shared.lock();
            let is_new = recording.call.number == 0;
            let has_news = is_new || !recording.messages.is_empty() || recording.call.dropped_messages > 0;
            if recording.has_ended() || (has_news && recording.started.elapsed() >= LONG_CALL) {
                if is_new {
                    self.numbered += 1;
                    recording.call.number = self.numbered;
                }
                reports.push(Report::take(&mut recording, shared.clone()));
            }
            !recording.has_ended()
        });
        reports
    }

    /// Decodes on another thread than those that carry calls.
    pub(crate) async fn show(reports: Vec<Report>, snapshot: Arc<Snapshot>) -> Vec<TapResponse> {
        let called = BTreeMap::from_iter(reports.iter().filter_map(Report::backend).map(|it| (it.name(), it)));
        let sample = |backend| Backend::sample_releases(backend, replicas_of(backend, &reports));
        join_all(Vec::from_iter(called.values().copied().map(sample))).await;
        let replicas = join_all(Vec::from_iter(called.into_values().map(Backend::describe_each_replica)));
        let (schemas, _) = tokio::join!(join_all(reports.iter().map(Report::schema)), replicas);
        // A caller's stubs may be those of any release of any back end, so each one's secrets are hidden.
        let all = Vec::from_iter(snapshot.backends().flat_map(|(backend, _)| backend.secrets()));
        let response = move |(report, schema): (Report, _)| TapResponse {
            call: Some(report.decode(schema, &all)),
            ..TapResponse::default()
        };
        off_the_runtime(move || reports.into_iter().zip(schemas).map(response).collect()).await
    }

    /// Says how many calls have been missed since this last did, if any have.
    pub(crate) fn losses(&self) -> Option<TapResponse> {
        let dropped_calls = self.tap.dropped.swap(0, Relaxed);
        (dropped_calls > 0).then(|| TapResponse { dropped_calls, ..TapResponse::default() })
    }
}

/// Those of `backend` that took the calls in `reports`, each once.
fn replicas_of(backend: &Backend, reports: &[Report]) -> Vec<Arc<Replica>> {
    let called = HashSet::<_>::from_iter(reports.iter().filter_map(Report::replica).map(Arc::as_ptr));
    backend.replicas().iter().filter(|replica| called.contains(&Arc::as_ptr(replica))).cloned().collect()
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.taps.close(&self.tap);
    }
}
