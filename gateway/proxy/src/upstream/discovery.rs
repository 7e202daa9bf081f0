//! Keeps a back end's schema fresh.

use std::collections::BTreeSet;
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
use super::monitor::Reflection;
use super::replica::Replica;

/// How long the first discovery waits for the first health checks, so that the first calls can follow them.
const FIRST_CHECKS: Duration = Duration::from_millis(250);
pub(super) const FETCH_LIMIT: Duration = Duration::from_secs(10);
const AFTER_FAILURE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
/// While there is no schema at all, one replica that is slow to give it gets so long before the others are asked.
const HEAD_START: Duration = Duration::from_millis(300);
/// Spaces the fetches when many replicas connect.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
pub(super) const REPLICAS_ASKED_AT_ONCE: usize = 8;
const MAX_FORMER_METHODS: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SchemaSource {
    /// The back end has never answered.
    #[default]
    Unknown,
    /// It has answered that it has no reflection, or it is not asked.
    None,
    Reflection,
    DescriptorSet,
    ProtoFiles,
}

/// What is known about a back end's API.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiscoveredSchema {
    pub source: SchemaSource,
    /// The last good one.
    pub schema: Option<Arc<Schema>>,
    /// The paths of methods that an earlier schema had, and this one has not.
    pub former_methods: Arc<BTreeSet<String>>,
    /// It comes from before this process started, and the back end has not answered since.
    pub is_loaded: bool,
    /// Why the last try gave no schema.
    pub error: Option<String>,
    /// The first try is over, however it went.
    pub tried: bool,
    /// The back end was added more than [`DISCOVERY_WAIT`] ago.
    pub overdue: bool,
}

impl DiscoveredSchema {
    /// Takes in where the configuration says that the schema comes from.
    pub(super) fn configure(&mut self, config: &SchemaConfig, loaded: Option<Arc<Schema>>) {
        let source = match &loaded {
            Some(_) if config.descriptor_set.is_some() => SchemaSource::DescriptorSet,
            Some(_) => SchemaSource::ProtoFiles,
            None if !config.reflection => SchemaSource::None,
            // What files said stands until reflection says otherwise, so that a reload drops no route.
            None if self.schema.is_some() => return self.source = SchemaSource::Reflection,
            None => return,
        };
        // What has been worked out from the schema stays valid for as long as it is the same one.
        if self.schema != loaded {
            self.replace_schema(loaded);
        }
        (self.source, self.error, self.is_loaded) = (source, None, false);
    }

    /// Whether both would be saved alike.
    pub fn says_the_same(&self, other: &Self) -> bool {
        let schema = |discovered: &Self| discovered.schema.as_ref().map(Arc::as_ptr);
        (self.source, schema(self)) == (other.source, schema(other))
    }

    pub fn to_saved(&self, source: String) -> SavedSchema {
        SavedSchema {
            source,
            files: self.schema.as_ref().map(|schema| schema.packed_files()).unwrap_or_default(),
            services: self.schema.iter().flat_map(|schema| schema.services()).map(str::to_owned).collect(),
            former_methods: self.former_methods.iter().cloned().collect(),
        }
    }

    fn replace_schema(&mut self, new: Option<Arc<Schema>>) {
        let old = std::mem::replace(&mut self.schema, new);
        let newest_first = old.iter().flat_map(|old| old.methods()).map(|it| &it.path).chain(&*self.former_methods);
        let gone = newest_first.filter(|path| self.schema.as_ref().is_none_or(|new| new.method(path).is_none()));
        self.former_methods = Arc::new(gone.take(MAX_FORMER_METHODS).cloned().collect());
    }

    fn take_in(&mut self, outcome: Result<Arc<Schema>, FetchError>) {
        self.tried = true;
        self.error = outcome.as_ref().err().map(ToString::to_string);
        match outcome {
            Ok(schema) => {
                self.is_loaded = false;
                if self.schema.as_ref() != Some(&schema) {
                    self.replace_schema(Some(schema));
                }
                if matches!(self.source, SchemaSource::Unknown | SchemaSource::None) {
                    self.source = SchemaSource::Reflection;
                }
            }
            // What was loaded may be of another server that had this address.
            Err(FetchError::NoReflection(_) | FetchError::Invalid(_))
                if self.source == SchemaSource::Unknown || self.is_loaded =>
            {
                self.replace_schema(None);
                (self.source, self.is_loaded) = (SchemaSource::None, false);
            }
            Err(_) => {}
        }
    }
}

pub(super) async fn fetch_within_limit(
    reflection: Reflection,
    wanted: &BTreeSet<String>,
) -> Result<Schema, FetchError> {
    let fetched = timeout(FETCH_LIMIT, Schema::fetch(reflection, wanted)).await;
    fetched.unwrap_or_else(|_| Err(FetchError::Down("reflection timed out".to_owned())))
}

impl Backend {
    pub fn discovered(&self) -> DiscoveredSchema {
        self.discovered.lock().clone()
    }

    /// That of the replica that connected last, unless it comes from files.
    pub fn schema(&self) -> Option<Arc<Schema>> {
        self.discovered.lock().schema.clone()
    }

    /// Takes in what was known before a restart, unless the back end has answered meanwhile.
    pub fn load_saved(&self, saved: SavedSchema) {
        let schema = match (!saved.files.is_empty()).then(|| Schema::from_packed_files(&saved.files, saved.services)) {
            Some(Err(error)) => {
                tracing::warn!(backend = self.name(), %error, "its saved schema cannot be read");
                return;
            }
            schema => schema.and_then(Result::ok).map(Arc::new),
        };
        self.learn(|discovered| {
            if discovered.source == SchemaSource::Unknown {
                discovered.source = if schema.is_some() { SchemaSource::Reflection } else { SchemaSource::None };
                discovered.former_methods = Arc::new(saved.former_methods.into_iter().collect());
                (discovered.schema, discovered.is_loaded) = (schema, true);
            }
        });
    }

    fn learn(&self, change: impl FnOnce(&mut DiscoveredSchema)) {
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
            (_, Some(cause)) if discovered.error != before.error && discovered.source != SchemaSource::Unknown => {
                tracing::info!(backend = self.name(), cause, "got no new schema");
            }
            _ => {}
        }
        self.context.environment.learnt.notify_one();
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

    async fn until(&self, condition: impl Fn() -> bool) {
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
        let mut backoff = AFTER_FAILURE;
        loop {
            // Whatever has connected so far is covered by this fetch.
            self.context.connected.notified().now_or_never();
            let outcome = self.fetch().await;
            let pause = match &outcome {
                Some(Ok(_) | Err(FetchError::NoReflection(_))) => {
                    backoff.reset();
                    config.interval.get()
                }
                _ => backoff.next_delay().min(config.interval.get()),
            };
            match outcome {
                Some(outcome) => self.learn(|discovered| discovered.take_in(outcome)),
                None if self.is_hopeless(self.added) => self.learn(|discovered| discovered.tried = true),
                None => {}
            }
            let connected = async {
                sleep(MIN_INTERVAL).await;
                self.context.connected.notified().await;
            };
            // Replicas are asked before calls make them busy. One that is slow must not delay the next fetch.
            let describing = async {
                self.describe_each_replica().await;
                std::future::pending::<()>().await;
            };
            let _ = timeout(pause, select(pin!(connected), pin!(describing))).await;
        }
    }

    /// The connections for health checks, each with its reflection. The one that was opened last comes first, since it
    /// leads to the newest release.
    pub(super) fn reflecting_replicas(&self) -> impl Iterator<Item = (Link, Reflection)> + use<> {
        let control = |replica: &Arc<Replica>| Some((replica.control.load_full()?, replica.clone()));
        let mut connected: Vec<_> = self.replicas().iter().filter_map(control).collect();
        connected.sort_by_key(|(control, _)| std::cmp::Reverse(control.opened));
        let links =
            Vec::from_iter(connected.into_iter().map(|(control, replica)| (control.connection.link(), replica)));
        links.into_iter().map(|(link, replica)| (link.clone(), replica.reflection(link)))
    }

    /// `None` if no replica is connected.
    async fn fetch(self: &Arc<Self>) -> Option<Result<Arc<Schema>, FetchError>> {
        let (mut outcome, wanted, published) = (None, Arc::new(self.late_types.wanted()), self.schema());
        let ask = |(link, reflection): (Link, Reflection)| {
            let (backend, wanted, published) = (self.clone(), wanted.clone(), published.clone());
            async move { Ok(backend.note_answer(&link, fetch_within_limit(reflection, &wanted).await?, published)) }
        };
        // Replicas with no reflection, or one that hangs, must not hide another's schema. Mostly the first has it.
        let mut asks = Vec::from_iter(self.reflecting_replicas().map(ask)).into_iter();
        let mut running = FuturesUnordered::from_iter([asks.next()?]);
        let head_start = if published.is_some() { FETCH_LIMIT } else { HEAD_START };
        let mut early = timeout(head_start, running.next()).await.ok().flatten();
        loop {
            if !matches!(early, Some(Ok(_))) {
                running.extend(asks.by_ref().take(REPLICAS_ASKED_AT_ONCE - running.len()));
            }
            let Some(fetched) = (if early.is_some() { early.take() } else { running.next().await }) else { break };
            if fetched.is_ok() || matches!(outcome, None | Some(Err(FetchError::Down(_)))) {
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
