//! Finds a call a replica, and a stream on a connection to it.

use std::future::ready;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Either;
use gateway_spec::{BackendConfig, Balance};
use gateway_transport::{Fault, StreamPermit};
use http::{HeaderMap, Uri};
use tidegate_rpc::Reason;
use tokio::time::{Instant, timeout};
use tonic::{Code, Status};
use xxhash_rust::xxh64::xxh64;

use super::backend::Backend;
use super::balance::{self, Strategy};
use super::class::ConnectionClass;
use super::condition::{MAX_REDIAL_PAUSE, Standing};
use super::description::Description;
use super::load::Load;
use super::pool::NoSlot;
use super::replica::Replica;
use crate::limits::Limits;

/// What the balancer is asked for: a stream for one attempt at the call to `uri`.
pub struct LeaseRequest {
    pub(super) backend: Arc<Backend>,
    pub(super) uri: Uri,
    pub(super) needs: Needs,
}

/// What a call asks of a replica.
#[derive(Clone)]
pub(super) struct Needs {
    /// The replicas that have had an attempt, which come last.
    pub(super) tried: Vec<Arc<Replica>>,
    /// Set once a replica has proved unable to take the call.
    unfit: Option<Box<Unfit>>,
    /// If the lease is to come with its connection's schema, how long after the question that is waited for.
    pub(super) patience_for_schema: Option<Duration>,
    key: Option<u64>,
    pub(super) class: ConnectionClass,
    wait_for_ready: bool,
}

#[derive(Clone)]
struct Unfit {
    refusal: Status,
    replicas: Vec<Arc<Replica>>,
}

impl Needs {
    pub(super) fn new(headers: &HeaderMap, config: &BackendConfig, wait_for_ready: bool) -> Self {
        let key =
            config.hash_key.as_ref().and_then(|name| headers.get(name.header())).map(|key| xxh64(key.as_bytes(), 0));
        Self {
            tried: Vec::new(),
            unfit: None,
            patience_for_schema: None,
            key,
            class: ConnectionClass::of(headers),
            wait_for_ready,
        }
    }

    /// The call ends with `refusal` if no other replica could take it.
    pub(super) fn rule_out(&mut self, unfit: impl Iterator<Item = Arc<Replica>>, refusal: Status) {
        let mut replicas = self.unfit.take().map(|unfit| unfit.replicas).unwrap_or_default();
        replicas.extend(unfit);
        self.unfit = Some(Box::new(Unfit { refusal, replicas }));
    }

    pub(super) fn has_tried(&self, replica: &Arc<Replica>) -> bool {
        is_among(replica, &self.tried)
    }

    pub(super) fn ruled_out(&self) -> usize {
        self.unfit.as_ref().map_or(0, |unfit| unfit.replicas.len())
    }

    fn rules_out(&self, replica: &Arc<Replica>) -> bool {
        self.unfit.as_ref().is_some_and(|unfit| is_among(replica, &unfit.replicas))
    }
}

fn is_among(replica: &Arc<Replica>, list: &[Arc<Replica>]) -> bool {
    list.iter().any(|listed| Arc::ptr_eq(listed, replica))
}

/// A stream to a replica.
pub struct Lease {
    pub(super) slot: StreamPermit,
    pub(super) replica: Arc<Replica>,
    /// `None` for the gateway's own calls, which count for nothing.
    pub(super) load: Option<Load>,
    pub(super) description: Description,
    /// When its call was sent, if that goes by its description.
    pub(super) sent_at: Option<Instant>,
    pub(super) class: ConnectionClass,
}

impl Lease {
    pub(super) fn uncounted(slot: StreamPermit, replica: Arc<Replica>) -> Self {
        Self { slot, replica, load: None, description: Description::None, sent_at: None, class: ConnectionClass::Usual }
    }

    fn new(slot: StreamPermit, load: Load, class: ConnectionClass) -> Self {
        let replica = load.replica.clone();
        Self { load: Some(load), class, ..Self::uncounted(slot, replica) }
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.replica.context.environment.limits
    }

    pub(super) fn ended(&mut self, code: Code) {
        self.slot.ended();
        if let Some(load) = &mut self.load {
            load.ended(code);
        }
        self.tell_doubt(code);
    }

    /// How calls end shows whether reflection fails more often than the rest.
    fn tell_doubt(&self, code: Code) {
        if self.sent_at.is_some() {
            self.replica.dispute.lock().doubt.call_ended(code);
        }
    }

    /// Notes that the stream broke, and returns the error for the call to `path`. A replica that has `answered` has run
    /// the call, whatever it says afterwards.
    pub(super) fn broke(&mut self, path: &str, fault: &Fault, answered: bool) -> Status {
        self.slot.ended();
        let status = self.explain(path, fault, answered);
        // GOAWAY is good manners, and a connection for odd metadata may have been closed over just that.
        let is_blameless = fault.is_connection_lost() && (fault.is_refusal() || self.class != ConnectionClass::Usual);
        match &mut self.load {
            Some(load) if is_blameless => load.excuse(),
            Some(load) => load.ended(status.code()),
            None => {}
        }
        self.tell_doubt(status.code());
        status
    }

    pub(super) fn explain(&self, path: &str, fault: &Fault, answered: bool) -> Status {
        let (code, reason, advice) =
            if !answered && fault.is_protest() && self.class == ConnectionClass::MalformedMetadata {
                let advice = "send only base64 under names that end in -bin, and only ASCII in other metadata";
                (Code::InvalidArgument, Reason::MetadataRejected, advice)
            } else if !answered && fault.is_refusal() {
                (fault.code(), Reason::BackendRefused, "the call did not run, so try again")
            } else if fault.is_connection_lost() {
                (fault.code(), Reason::ConnectionLost, "the call may have run, so repeat it if that is safe")
            } else {
                (fault.code(), Reason::StreamReset, "see the back end's log")
            };
        reason.error_with_code(code, format!("{path} failed at {}: {fault}; {advice}", self.replica))
    }
}

/// The balancer, below every layer. It answers at once if the chosen replica has a connection with room.
pub fn balance(request: LeaseRequest) -> impl Future<Output = Result<Lease, Status>> + Unpin {
    let LeaseRequest { backend, uri, needs } = request;
    let chosen = backend.choose(&backend.context.config.load(), &needs, &[]);
    let (chosen, wait) = match (chosen.as_ref().and_then(|load| load.replica.try_slot(needs.class)), chosen) {
        (Some(slot), Some(load)) => match backend.with_description(Lease::new(slot, load, needs.class), &needs) {
            Ok(lease) => return Either::Left(ready(Ok(lease))),
            Err(wait) => (Some(backend.load_on(&wait.replica)), Some(wait)),
        },
        (_, chosen) => (chosen, None),
    };
    Either::Right(backend.described_lease(chosen, wait, needs, uri).boxed())
}

impl Backend {
    /// Tries one replica after another. Nothing has been sent yet, so this is free for any call.
    pub(super) async fn lease(
        self: &Arc<Self>,
        mut chosen: Option<Load>,
        needs: &Needs,
        uri: &Uri,
    ) -> Result<Lease, Status> {
        let (started, mut failed, mut full) = (Instant::now(), Vec::new(), false);
        loop {
            let mut changed = pin!(self.context.changed.notified());
            changed.as_mut().enable();
            let config = self.config();
            if config.is_web() {
                // A stored call may name a back end that was for gRPC when the call was accepted.
                return Err(Reason::NoReplica.error(format!("back end {} no longer speaks gRPC", self.name())));
            }
            let queue_until = started + config.queue_timeout.get();
            // Asked before the choice and after it, since another thread may end a look-up or start one meanwhile.
            let was_resolving = self.is_resolving();
            if let Some(load) = chosen.take().or_else(|| self.choose(&config, needs, &failed)) {
                match load.replica.slot(needs.class, queue_until).await {
                    Ok(slot) => return Ok(Lease::new(slot, load, needs.class)),
                    Err(refusal) => full |= refusal == NoSlot::Full,
                }
                failed.push(load.replica.clone());
                continue;
            }
            let (name, path) = (self.name(), uri.path());
            if full {
                let message = format!(
                    "{path} found all {} connections to each replica of back end {name} full; try again, or raise its \
                     max_connections",
                    config.max_connections
                );
                return Err(Reason::ConnectionsFull.error(message));
            }
            // A replica that could take it may only be away for now.
            let may_fit =
                |replica: &Arc<Replica>| !needs.rules_out(replica) && replica.max_header_list_size().is_some();
            if let Some(unfit) = &needs.unfit
                && !self.replicas().iter().any(may_fit)
            {
                return Err(unfit.refusal.clone());
            }
            let resolving = (was_resolving || self.is_resolving()) && started.elapsed() < config.connect_timeout.get();
            if !needs.wait_for_ready && !resolving {
                let replicas = self.describe_replicas();
                let unfit = needs.unfit.as_ref().map(|unfit| format!(". Besides, {}", unfit.refusal.message()));
                let message = format!(
                    "no replica of back end {name} can take {path} ({replicas}); check that it runs{}",
                    unfit.unwrap_or_default()
                );
                return Err(Reason::NoReplica.error(message));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
            let _ = timeout(MAX_REDIAL_PAUSE, changed).await;
            failed.clear();
        }
    }

    pub(super) fn lease_of(self: &Arc<Self>, slot: StreamPermit, replica: &Arc<Replica>, needs: &Needs) -> Lease {
        Lease::new(slot, self.load_on(replica), needs.class)
    }

    pub(super) fn load_on(self: &Arc<Self>, replica: &Arc<Replica>) -> Load {
        Load::new(self.clone(), replica.clone(), self.replicas().len() > 1)
    }

    pub(super) fn choose(
        self: &Arc<Self>,
        config: &BackendConfig,
        needs: &Needs,
        failed: &[Arc<Replica>],
    ) -> Option<Load> {
        let strategy = match (config.balance, needs.key) {
            (Balance::RoundRobin, _) => Strategy::RoundRobin(self.turn.fetch_add(1, Relaxed)),
            (Balance::Hash, Some(key)) => Strategy::Hash(key),
            _ => Strategy::LeastLoaded,
        };
        let replicas = self.replicas();
        let replica = balance::choose(&replicas, strategy, |replica| {
            let was_tried = needs.has_tried(replica);
            match replica.standing() {
                _ if is_among(replica, failed) || needs.rules_out(replica) => None,
                Standing::Good => Some(if was_tried { 2 } else { 0 }),
                Standing::Doubtful => Some(if was_tried { 3 } else { 1 }),
                Standing::Redial => Some(4),
                Standing::Out => None,
            }
        })?;
        Some(Load::new(self.clone(), replica.clone(), replicas.len() > 1))
    }
}
