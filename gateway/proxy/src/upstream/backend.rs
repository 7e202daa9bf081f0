//! One back end, which lives as long as its name is configured.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use arc_swap::{ArcSwap, Guard};
use gateway_spec::BackendConfig;
use gateway_transcode::schema::{Schema, Secrets};
use gateway_transport::quota::Share;
use parking_lot::Mutex;
use tidegate_rpc::Reason;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::Environment;
use super::admission::{Admission, NoPlace};
use super::budget::Budget;
use super::discovered::DiscoveredSchema;
use super::ejection::Ejector;
use super::late_types::LateTypes;
use super::replica::Replica;
use super::resolve::EndpointSet;
use super::sampling::SampleRate;
use super::settings::BackendSettings;
use super::stats::BackendStats;
use super::tap_sampling::TapSample;

const MOST_DESCRIBED: usize = 5;

/// What a back end shares with its replicas.
pub(super) struct Context {
    pub(super) name: String,
    pub(super) config: ArcSwap<BackendSettings>,
    pub(super) environment: Arc<Environment>,
    /// The replicas, the health of one, or the schema have changed.
    pub(super) changed: Notify,
    /// The schema should be fetched soon, as when a monitor has connected, perhaps to a new release.
    pub(super) refetch: Notify,
    /// A connection has failed, perhaps because the replica has moved.
    pub(super) lost: Notify,
}

pub struct Backend {
    pub stats: BackendStats,
    pub(super) context: Arc<Context>,
    pub(super) added: Instant,
    pub(super) replicas: ArcSwap<Vec<Arc<Replica>>>,
    pub(super) endpoints: Mutex<EndpointSet>,
    pub(super) discovered: Mutex<DiscoveredSchema>,
    /// The schemas that its connections have.
    pub(super) live_schemas: Mutex<Vec<Weak<Schema>>>,
    /// What those have marked since the gateway started. Callers and stored calls outlast a release.
    pub(super) seen_secrets: Mutex<Secrets>,
    pub(super) sample_rate: Mutex<SampleRate>,
    pub(super) tap_sample: tokio::sync::Mutex<Option<TapSample>>,
    pub(super) late_types: LateTypes,
    pub(super) budget: Budget,
    pub(super) turn: AtomicUsize,
    pub(super) ejector: Ejector,
    admission: Admission,
}

/// A call's place among `max_calls`.
pub(super) struct Permit {
    backend: Arc<Backend>,
    place: Share,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.place.shrink_to(0);
        self.backend.admission.offer_room();
    }
}

impl Backend {
    pub fn name(&self) -> &str {
        &self.context.name
    }

    pub fn config(&self) -> Arc<BackendSettings> {
        self.context.config.load_full()
    }

    pub fn limits(&self) -> &crate::limits::Limits {
        &self.context.environment.limits
    }

    pub fn replicas(&self) -> Guard<Arc<Vec<Arc<Replica>>>> {
        self.replicas.load()
    }

    pub fn calls(&self) -> usize {
        self.admission.calls.used()
    }

    pub fn queued(&self) -> usize {
        self.admission.queue.used()
    }

    /// The host names that cannot be resolved, each with its cause.
    pub fn unresolved(&self) -> Vec<String> {
        self.endpoints.lock().problems().collect()
    }

    /// The first few replicas with what ails them, for an error.
    pub(crate) fn describe_replicas(&self) -> String {
        let replicas = self.replicas();
        let described = replicas.iter().map(|replica| match replica.health() {
            (_, detail) if detail.is_empty() => replica.address.to_string(),
            (_, detail) => format!("{}: {detail}", replica.address),
        });
        self.unresolved().into_iter().chain(described).take(MOST_DESCRIBED).collect::<Vec<_>>().join("; ")
    }

    pub(super) fn try_admit(self: &Arc<Self>) -> Option<Permit> {
        self.admission.try_enter().map(|place| self.permit(place, &self.context.config.load()))
    }

    pub(super) async fn admit(self: Arc<Self>) -> Result<Permit, Status> {
        let config = self.config();
        let place = self.admission.enter(config.queue_timeout.get()).await.map_err(|refusal| {
            let queue = match refusal {
                NoPlace::QueueFull => format!("its queue of {} is full", config.max_queued),
                NoPlace::WaitedTooLong => format!("none ended within {:?}", config.queue_timeout.get()),
            };
            let (name, limit) = (self.name(), config.max_calls);
            let message =
                format!("back end {name} has its limit of {limit} calls, and {queue}; try again, or raise max_calls");
            Reason::BackendBusy.error(message)
        })?;
        Ok(self.permit(place, &config))
    }

    fn permit(self: &Arc<Self>, place: Share, config: &BackendConfig) -> Permit {
        self.budget.earn(config.retry_budget, self.calls());
        Permit { backend: self.clone(), place }
    }
}

/// A back end with the tasks that watch it. Dropping it stops them, and lets running calls finish.
pub struct Supervised {
    pub backend: Arc<Backend>,
    tasks: Vec<AbortOnDropHandle<()>>,
}

impl Supervised {
    /// It does nothing until it is configured.
    pub fn new(name: &str, config: &Arc<BackendSettings>, environment: Arc<Environment>) -> Self {
        let context = Context {
            name: name.to_owned(),
            config: ArcSwap::new(config.clone()),
            environment,
            changed: Notify::new(),
            refetch: Notify::new(),
            lost: Notify::new(),
        };
        let backend = Backend {
            stats: BackendStats::new(context.environment.workers),
            context: Arc::new(context),
            added: Instant::now(),
            replicas: ArcSwap::default(),
            endpoints: Mutex::default(),
            discovered: Mutex::default(),
            live_schemas: Mutex::default(),
            seen_secrets: Mutex::default(),
            sample_rate: Mutex::default(),
            tap_sample: None.into(),
            late_types: LateTypes::default(),
            budget: Budget::new(config.retry_budget, Instant::now()),
            turn: AtomicUsize::new(0),
            admission: Admission::default(),
            ejector: Ejector::default(),
        };
        Self { backend: Arc::new(backend), tasks: Vec::new() }
    }

    /// Puts `config` in force, with the schema that was `loaded` from its files. Connections and counts carry over.
    pub fn configure(&mut self, config: &Arc<BackendSettings>, loaded: Option<Arc<Schema>>) {
        let backend = &self.backend;
        backend.discovered.lock().configure(&config.schema, loaded);
        let before = backend.context.config.swap(config.clone());
        if before.config == config.config && !self.tasks.is_empty() {
            return;
        }
        backend.admission.calls.set_limit(config.max_calls as usize);
        backend.admission.queue.set_limit(config.max_queued as usize);
        backend.admission.offer_room();
        if before.tls != config.tls || before.protocol != config.protocol {
            // The replicas start afresh, so that no connection on the old terms takes another call.
            backend.stop_monitors();
        }
        if before.health != config.health {
            backend.replicas().iter().for_each(|replica| replica.recheck.notify_one());
        }
        backend.update_replicas();
        let tasks = [tokio::spawn(backend.clone().follow_dns()), tokio::spawn(backend.clone().discover())];
        self.tasks = tasks.map(AbortOnDropHandle::new).into();
    }

    /// Asks for its schema again, soon.
    pub fn refresh_schema(&self) {
        self.backend.context.refetch.notify_one();
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        self.tasks.clear();
        self.backend.stop_monitors();
    }
}
