//! Keeps a back end's schema fresh.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use gateway_spec::SchemaConfig;
use gateway_transcode::schema::{DISCOVERY_WAIT, FetchError, Schema};
use gateway_transport::Link;
use tidegate_proto::internal::calls::v1::SavedSchema;
use tidegate_rpc::Backoff;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::backend::Backend;
use super::condition::Health;
use super::discovered::DiscoveredSchema;
use super::replica::Replica;

/// How long the first discovery waits for the first health checks, so that the first calls can follow them.
const FIRST_CHECKS: Duration = Duration::from_millis(250);
pub(super) const FETCH_LIMIT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const AFTER_FAILURE: Backoff = Backoff::new(FIRST_PAUSE, Duration::from_secs(5));
/// While there is no schema at all, one replica that is slow to give it gets so long before the others are asked.
const HEAD_START: Duration = Duration::from_millis(300);
/// Spaces the fetches when many replicas connect.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
pub(super) const REPLICAS_ASKED_AT_ONCE: usize = 8;

impl Backend {
    pub fn discovered(&self) -> DiscoveredSchema {
        self.discovered.lock().clone()
    }

    /// That of the replica that connected last, unless it comes from files.
    pub fn schema(&self) -> Option<Arc<Schema>> {
        self.discovered.lock().schema.clone()
    }

    /// Takes in what was known before a restart, if anything, unless the back end has said better meanwhile.
    pub fn load_saved(&self, saved: Option<SavedSchema>) {
        let saved = saved.filter(|_| self.discovered.lock().wants_saved()).and_then(
            |SavedSchema { files, services, former_methods, .. }| {
                let schema = (!files.is_empty()).then(|| Schema::from_packed_files(&files, services)).transpose();
                let warn = |error: &_| tracing::warn!(backend = self.name(), %error, "its saved schema cannot be read");
                Some((schema.inspect_err(warn).ok()?.map(Arc::new), former_methods))
            },
        );
        self.learn(|discovered| {
            if let Some((schema, former_methods)) = saved.filter(|_| discovered.wants_saved()) {
                discovered.take_in_saved(schema, former_methods);
            }
            discovered.has_sought_saved = true;
        });
    }

    pub(super) fn learn(&self, change: impl FnOnce(&mut DiscoveredSchema)) {
        let mut discovered = self.discovered.lock();
        let before = discovered.clone();
        change(&mut discovered);
        if *discovered == before {
            return;
        }
        match (&discovered.schema, &discovered.error) {
            (Some(schema), _) if discovered.schema != before.schema => {
                tracing::info!(backend = self.name(), services = schema.services().count(), "learnt a schema");
            }
            (_, Some(cause)) if discovered.error != before.error && discovered.is_refused => {
                tracing::warn!(backend = self.name(), cause, "got no new schema");
            }
            (_, Some(cause)) if discovered.error != before.error => {
                tracing::info!(backend = self.name(), cause, "got no new schema");
            }
            _ => {}
        }
        self.context.environment.learnt.notify_one();
        self.context.changed.notify_waiters();
    }

    pub(super) async fn discover(self: Arc<Self>) {
        let ageing = async {
            sleep_until(self.added + DISCOVERY_WAIT).await;
            self.learn(|discovered| discovered.overdue = true);
        };
        let learning = async {
            let checked = || self.replicas().iter().all(|replica| replica.health().0 != Health::Unchecked);
            let _ = timeout(FIRST_CHECKS, self.until(|| !self.is_resolving() && checked())).await;
            let config = self.config();
            if config.schema.is_by_reflection() {
                return self.follow_reflection(&config.schema).await;
            }
            self.learn(|discovered| discovered.tried = true);
            if config.schema.is_in_files() {
                self.follow_files(&config.schema).await;
            }
        };
        tokio::join!(ageing, learning);
    }

    pub(super) async fn until(&self, condition: impl Fn() -> bool) {
        loop {
            let mut changed = pin!(self.context.changed.notified());
            changed.as_mut().enable();
            if condition() {
                return;
            }
            changed.await;
        }
    }

    async fn follow_files(&self, config: &SchemaConfig) {
        loop {
            sleep(config.interval.get()).await;
            let config = config.clone();
            if let Ok(Some(loaded)) = tokio::task::spawn_blocking(move || Schema::from_files(&config)).await {
                self.learn(|discovered| match loaded {
                    Ok(schema) => discovered.take_in(Ok(Arc::new(schema))),
                    Err(cause) => discovered.error = Some(cause),
                });
            }
        }
    }

    async fn follow_reflection(self: &Arc<Self>, config: &SchemaConfig) {
        // A refusal may be a passing fault or a lasting rule, so its pauses grow to the whole interval.
        let (mut backoff, mut after_refusal) = (AFTER_FAILURE, Backoff::new(FIRST_PAUSE, config.interval.get()));
        loop {
            // Whatever has connected so far is covered by this fetch.
            self.context.refetch.notified().now_or_never();
            let outcome = self.fetch().await;
            let pause = match &outcome {
                Some(Ok(_)) => {
                    backoff.reset();
                    after_refusal.reset();
                    config.interval.get()
                }
                Some(Err(FetchError::NoReflection(..))) => {
                    backoff.reset();
                    after_refusal.next_delay()
                }
                _ => backoff.next_delay().min(config.interval.get()),
            };
            match outcome {
                Some(outcome) => self.learn(|discovered| discovered.take_in(outcome)),
                None if self.is_hopeless(self.added) => self.learn(|discovered| discovered.tried = true),
                None => {}
            }
            let prompted = async {
                sleep(MIN_INTERVAL).await;
                select(pin!(self.context.refetch.notified()), pin!(self.add_late_types())).await;
            };
            // Replicas are asked before calls make them busy. One that is slow must not delay the next fetch.
            let describing = async {
                self.describe_each_replica().await;
                std::future::pending::<()>().await;
            };
            let _ = timeout(pause, select(pin!(prompted), pin!(describing))).await;
        }
    }

    /// The connections for health checks. The one that was opened last comes first, since it leads to the newest
    /// release.
    pub(super) fn control_links(&self) -> Vec<(Arc<Replica>, Link)> {
        let control = |replica: &Arc<Replica>| Some((replica.control.load_full()?, replica.clone()));
        let mut connected: Vec<_> = self.replicas().iter().filter_map(control).collect();
        connected.sort_by_key(|(control, _)| std::cmp::Reverse(control.opened));
        connected.into_iter().map(|(control, replica)| (replica, control.connection.link())).collect()
    }

    /// `None` if no replica is connected.
    async fn fetch(self: &Arc<Self>) -> Option<Result<Arc<Schema>, FetchError>> {
        let (mut outcome, wanted, published) = (None, Arc::new(self.late_types.wanted()), self.schema());
        let ask = |(replica, link): (Arc<Replica>, Link)| {
            let (backend, wanted) = (self.clone(), wanted.clone());
            async move { backend.fetch_over(&replica, &link, &wanted).await }
        };
        // Replicas with no reflection, or one that hangs, must not hide another's schema. Mostly the first has it.
        let mut asks = Vec::from_iter(self.control_links().into_iter().map(ask)).into_iter();
        let mut running = FuturesUnordered::from_iter([asks.next()?]);
        let head_start = if published.is_some() { FETCH_LIMIT } else { HEAD_START };
        let mut early = timeout(head_start, running.next()).await.ok().flatten();
        loop {
            if !matches!(early, Some(Ok(_))) {
                running.extend(asks.by_ref().take(REPLICAS_ASKED_AT_ONCE - running.len()));
            }
            let Some(fetched) = (if early.is_some() { early.take() } else { running.next().await }) else { break };
            if fetched.is_ok() || matches!(outcome, None | Some(Err(FetchError::Down(_) | FetchError::Busy(..)))) {
                outcome = Some(fetched);
            }
            if matches!(outcome, Some(Ok(_))) {
                break;
            }
        }
        if let Some(Ok(schema)) = &outcome {
            self.late_types.fetched(&wanted, schema);
        }
        outcome
    }

    /// Asks for a new connection to each replica that is down, ahead of its backoff.
    pub fn hurry(&self) {
        self.replicas().iter().filter(|replica| replica.is_down()).for_each(|replica| replica.recheck.notify_one());
    }

    /// Whether every replica has failed to connect since `wanted`.
    pub fn is_hopeless(&self, wanted: Instant) -> bool {
        !self.is_resolving() && self.replicas().iter().all(|replica| replica.is_hopeless(wanted))
    }
}
