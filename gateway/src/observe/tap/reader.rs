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
use tokio::time::{Instant, sleep_until};

use super::report::{Report, UnknownTypes};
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

    /// What has happened since this was last called, once a new release of those back ends has had its chance to show.
    pub(crate) async fn next_reports(&mut self) -> Vec<Report> {
        let mut reports = self.look();
        let last_look = |backend| Backend::last_look_for_tap(backend, calls_to(backend, &reports));
        let last_looks = Vec::from_iter(backends_of(&reports).map(|backend| last_look(backend.as_ref())));
        let last_look = join_all(last_looks).await.into_iter().flatten().max();
        if let Some(last_look) = last_look.filter(|at| *at > Instant::now()) {
            // Their connections are asked meanwhile, since they may close.
            tokio::join!(sleep_until(last_look), join_all(reports.iter().map(Report::schema)));
            reports.extend(self.look());
        }
        let sample = |it| Backend::sample_for_tap(it, replicas_of(it, &reports), calls_to(it, &reports));
        join_all(Vec::from_iter(backends_of(&reports).map(sample))).await;
        reports
    }

    /// A call keeps its room in the tap until its last report is dropped.
    fn look(&mut self) -> Vec<Report> {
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
        let replicas = join_all(Vec::from_iter(backends_of(&reports).map(Backend::describe_each_replica)));
        let (schemas, _) = tokio::join!(join_all(reports.iter().map(Report::schema)), replicas);
        // A caller's stubs may be those of any release of any back end, so each one's secrets are hidden.
        let all = Vec::from_iter(snapshot.backends().flat_map(|(backend, _)| backend.secrets()));
        let decode = move || {
            let mut unknown = UnknownTypes::default();
            let calls =
                reports.into_iter().zip(schemas).map(|(report, schema)| report.decode(schema, &all, &mut unknown));
            (calls.map(|call| TapResponse { call: Some(call), ..TapResponse::default() }).collect(), unknown)
        };
        let (responses, unknown) = off_the_runtime(decode).await;
        for (backend, names) in unknown.into_values() {
            tokio::spawn(async move { backend.learn_types(&names).await });
        }
        responses
    }

    /// Says how many calls have been missed since this last did, if any have.
    pub(crate) fn losses(&self) -> Option<TapResponse> {
        let dropped_calls = self.tap.dropped.swap(0, Relaxed);
        (dropped_calls > 0).then(|| TapResponse { dropped_calls, ..TapResponse::default() })
    }
}

/// Each once.
fn backends_of(reports: &[Report]) -> impl Iterator<Item = &Arc<Backend>> {
    BTreeMap::from_iter(reports.iter().filter_map(Report::backend).map(|it| (it.name(), it))).into_values()
}

fn calls_to(backend: &Backend, reports: &[Report]) -> usize {
    reports.iter().filter_map(Report::backend).filter(|it| it.name() == backend.name()).count()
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
