//! Asks a replica for its schema more often, in case it is a proxy.
//!
//! A proxy changes its servers and keeps its connections, so a release behind it shows only by answering a question.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use gateway_transcode::schema::{DISCOVERY_WAIT, Schema};
use http::HeaderMap;
use http::header::{SERVER, VIA};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::backend::Backend;
use super::description::Question;
use super::replica::Replica;

/// Parts of the `server` header. Some gRPC servers send one too, such as Kestrel.
const PROXY_NAMES: [&str; 8] = ["envoy", "nginx", "openresty", "apisix", "caddy", "awselb", "google", "cloudflare"];
const SAMPLES_PER_INTERVAL: u32 = 100;
/// Reflection is left alone for so many times as long as it took.
const REST_FACTOR: u32 = 9;
/// However long it took, a proxy is asked again after so many usual pauses.
const MAX_PAUSES: u32 = 10;
/// After so many answers in a row, a new schema is served. While releases take turns, each change would be costly.
const ALIKE_TO_PUBLISH: u32 = 3;
/// A tap's sample has so many questions, or those that begin within `SAMPLE_TIME`.
const SAMPLE_SIZE: usize = 8;
const SAMPLE_TIME: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_secs(1);

/// What is kept for a replica that is known to be a proxy.
#[derive(Default)]
pub(super) struct Sampling {
    /// When it may be asked next. `None` while it is being asked.
    due: Option<Instant>,
    /// The question under way, if the last answer is too old for calls to go by.
    awaited: Option<Question>,
    /// What its schema costs it to give. A slower answer has only waited in a queue.
    fastest: Option<Duration>,
    latest: Weak<Schema>,
    /// How many samples in a row gave `latest`.
    alike: u32,
}

impl Sampling {
    fn rest(&mut self, pause: Duration) {
        let rest = (self.fastest.unwrap_or_default() * REST_FACTOR).clamp(pause, pause * MAX_PAUSES);
        (self.due, self.awaited) = (Some(Instant::now() + rest), None);
    }

    /// Counts an answer, and tells whether it is the one that shows its schema to have come to stay.
    fn confirms(&mut self, schema: &Arc<Schema>) -> bool {
        let before = std::mem::replace(&mut self.latest, Arc::downgrade(schema));
        self.alike = if before.ptr_eq(&self.latest) { self.alike.saturating_add(1) } else { 1 };
        self.alike == ALIKE_TO_PUBLISH
    }
}

impl Replica {
    /// `headers` are those of an answer from it.
    pub(super) fn look_for_proxy(&self, headers: &HeaderMap) {
        if are_from_proxy(headers) {
            self.take_for_proxy();
        }
    }

    pub(super) fn take_for_proxy(&self) {
        self.sampling.get_or_init(|| Mutex::new(Sampling { due: Some(Instant::now()), ..Sampling::default() }));
    }

    pub(super) fn gave_schema_in(&self, time: Duration) {
        if let Some(mut sampling) = self.sampling.get().map(Mutex::lock) {
            sampling.fastest = Some(sampling.fastest.map_or(time, |fastest| fastest.min(time)));
        }
    }
}

fn are_from_proxy(headers: &HeaderMap) -> bool {
    let server = headers.get(SERVER).and_then(|it| it.to_str().ok()).unwrap_or_default().to_ascii_lowercase();
    PROXY_NAMES.iter().any(|name| server.contains(name))
        || headers.contains_key(VIA)
        || headers.contains_key("x-envoy-upstream-service-time")
}

impl Backend {
    /// Asks `replica` once. If it keeps to a new schema, the back end's next fetch is brought forward.
    pub(super) async fn sample(self: &Arc<Self>, replica: &Arc<Replica>) -> Option<Arc<Schema>> {
        let schema = self.fetch_over(replica, &replica.control_link()?, &self.late_types.wanted()).await.ok()?;
        let is_confirmed = replica.sampling.get().is_some_and(|sampling| sampling.lock().confirms(&schema));
        if is_confirmed && self.schema().is_none_or(|published| !Arc::ptr_eq(&published, &schema)) {
            self.context.connected.notify_one();
        }
        Some(schema)
    }

    pub(super) fn sampling_pause(&self) -> Duration {
        self.config().schema.interval.get() / SAMPLES_PER_INTERVAL
    }

    /// A request that the gateway encodes is about to go to `replica`. If that is a proxy, it is asked when due. After
    /// a lull in such requests, this gives the question that they should wait for.
    pub(super) fn sample_proxy(self: &Arc<Self>, replica: &Arc<Replica>) -> Option<Question> {
        let shared = replica.sampling.get().filter(|_| self.config().schema.is_by_reflection())?;
        let (mut sampling, since) = (shared.lock(), Instant::now());
        if let Some(due) = sampling.due.take_if(|due| *due <= since) {
            let (backend, replica, pause) = (self.clone(), replica.clone(), self.sampling_pause());
            let task = tokio::spawn(async move {
                backend.sample(&replica).await;
                replica.sampling.get().inspect(|sampling| sampling.lock().rest(pause));
            });
            sampling.awaited =
                (since - due >= pause).then(|| Question { answered: task.map(drop).boxed().shared(), since });
        }
        sampling.awaited.clone()
    }

    /// If it has secret fields, asks `replicas` a few times more. A release behind a proxy, which has not been seen
    /// yet, may have such a field under another's number.
    pub async fn sample_releases(self: &Arc<Self>, mut replicas: Vec<Arc<Replica>>) {
        if self.seen_secrets.lock().is_empty() {
            return;
        }
        let mut next = self.next_sample.lock().await;
        sleep_until(*next).await;
        let began = Instant::now();
        fastrand::shuffle(&mut replicas);
        let asking = async {
            for replica in replicas.iter().cycle().take(SAMPLE_SIZE).take_while(|_| began.elapsed() < SAMPLE_TIME) {
                self.sample(replica).await;
            }
        };
        let _ = timeout(DISCOVERY_WAIT, asking).await;
        *next = Instant::now() + (began.elapsed() * REST_FACTOR).min(LONGEST_REST);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;
    use crate::upstream::fixture::backend;

    fn replica_of(backend: &Backend) -> Arc<Replica> {
        let authority = http::uri::Authority::from_static("a.test");
        Arc::new(Replica::new("a.test:1".parse().unwrap(), authority, backend.context.clone()))
    }

    #[tokio::test(start_paused = true)]
    async fn a_proxy_rests_by_its_fastest_answer_and_never_for_long() {
        let backend = backend("a", "");
        let replica = replica_of(&backend);
        replica.take_for_proxy();
        for (answer, rest) in [(2000, 3000), (100, 900), (2000, 900), (5, 300), (9000, 300)] {
            replica.gave_schema_in(Duration::from_millis(answer));
            let mut sampling = replica.sampling.get().unwrap().lock();
            sampling.rest(backend.sampling_pause());
            assert_eq!(sampling.due, Some(Instant::now() + Duration::from_millis(rest)), "after {answer} ms");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn calls_wait_for_a_proxy_s_answer_only_after_a_lull() {
        let backend = backend("a", "");
        let replica = replica_of(&backend);
        let waits_after = async |millis| {
            advance(Duration::from_millis(millis)).await;
            let (first, second) = (backend.sample_proxy(&replica), backend.sample_proxy(&replica));
            assert_eq!(first.is_some(), second.is_some());
            tokio::task::yield_now().await;
            first.is_some()
        };
        assert!(!waits_after(60_000).await);
        replica.take_for_proxy();
        for (millis, waits) in [(60_000, true), (100, false), (250, false), (599, false), (600, true)] {
            assert_eq!(waits_after(millis).await, waits, "after {millis} ms");
        }
    }

    #[test]
    fn a_proxy_is_told_from_a_server_that_names_itself() {
        for (name, value, expected) in [
            ("server", "istio-envoy", true),
            ("server", "nginx/1.22.1", true),
            ("server", "Google Frontend", true),
            ("via", "2.0 kong/3.9", true),
            ("x-envoy-upstream-service-time", "1", true),
            ("server", "Kestrel", false),
            ("content-type", "application/grpc", false),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(are_from_proxy(&headers), expected, "{name}: {value}");
        }
    }
}
