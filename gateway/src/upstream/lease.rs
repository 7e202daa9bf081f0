//! Finds a call a replica, and a stream on a connection to it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::{HeaderMap, Uri};
use tidegate_rpc::status;
use tokio::time::{Instant, timeout};
use tonic::{Code, Status};
use xxhash_rust::xxh64::xxh64;

use super::backend::Backend;
use super::balance::{self, Strategy};
use super::condition::{MAX_REDIAL_PAUSE, Standing};
use super::pool::{Lane, NoSlot};
use super::replica::Replica;
use super::unsent;
use crate::config::{BackendConfig, Balance};
use crate::engine::{Fault, Slot};
use crate::limits::Limits;

/// What a call asks of a replica.
#[derive(Clone)]
pub(super) struct Wish {
    /// The replicas that have had an attempt, which come last.
    pub(super) tried: Vec<Arc<Replica>>,
    key: Option<u64>,
    lane: Lane,
    wait_for_ready: bool,
}

impl Wish {
    pub(super) fn new(headers: &HeaderMap, config: &BackendConfig, wait_for_ready: bool) -> Self {
        let key = config.hash_key.as_ref().and_then(|name| headers.get(&name.0.0)).map(|key| xxh64(key.as_bytes(), 0));
        Self { tried: Vec::new(), key, lane: Lane::of(headers), wait_for_ready }
    }
}

/// A call's part in a replica's load, from when it is chosen.
pub(super) struct Load {
    backend: Arc<Backend>,
    replica: Arc<Replica>,
    /// Until the response headers. A lone replica is not timed.
    started: Option<Instant>,
}

impl Load {
    fn stop_clock(&mut self, answered: bool) {
        if let Some(started) = self.started.take() {
            self.replica.record_latency(started.elapsed(), answered);
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop_clock(false);
        self.replica.calls.fetch_sub(1, Relaxed);
    }
}

/// A stream to a replica.
pub(super) struct Lease {
    pub(super) slot: Slot,
    pub(super) replica: Arc<Replica>,
    /// `None` for the gateway's own calls, which count for nothing.
    load: Option<Load>,
}

impl Lease {
    pub(super) fn uncounted(slot: Slot, replica: Arc<Replica>) -> Self {
        Self { slot, replica, load: None }
    }

    fn new(slot: Slot, load: Load) -> Self {
        Self { slot, replica: load.replica.clone(), load: Some(load) }
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.replica.context.environment.limits
    }

    pub(super) fn answered(&mut self) {
        self.load.iter_mut().for_each(|load| load.stop_clock(true));
    }

    pub(super) fn ended(&self, code: Code) {
        self.load.iter().for_each(|load| load.backend.record(&self.replica, code));
    }

    /// The error for a call to `path` whose stream broke.
    pub(super) fn broken(&self, path: &str, fault: &Fault) -> Status {
        let (reason, advice) = match fault {
            _ if fault.is_refusal() => (unsent::BACKEND_REFUSED, "the call did not run, so try again"),
            _ if fault.is_connection_lost() => {
                ("CONNECTION_LOST", "the call may have run, so repeat it if that is safe")
            }
            _ => ("STREAM_RESET", "see the back end's log"),
        };
        status::error(fault.code(), reason, format!("{path} failed at {}: {fault}; {advice}", self.replica))
    }
}

impl Backend {
    /// A lease, if the chosen replica has a connection with room. Otherwise [`Self::lease`] goes on with that choice.
    pub(super) fn try_lease(self: &Arc<Self>, config: &BackendConfig, wish: &Wish) -> Result<Lease, Option<Load>> {
        let load = self.choose(config, wish, &[]).ok_or(None)?;
        match load.replica.try_slot(wish.lane) {
            Some(slot) => Ok(Lease::new(slot, load)),
            None => Err(Some(load)),
        }
    }

    /// Tries one replica after another. Nothing has been sent yet, so this is free for any call.
    pub(super) async fn lease(
        self: Arc<Self>,
        mut chosen: Option<Load>,
        wish: Wish,
        uri: Uri,
    ) -> Result<Lease, Status> {
        let (started, mut failed, mut full) = (Instant::now(), Vec::new(), false);
        loop {
            let mut changed = pin!(self.context.changed.notified());
            changed.as_mut().enable();
            let config = self.config();
            let queue_until = started + config.queue_timeout.get();
            // Asked before the choice and after it, since another thread may end a look-up or start one meanwhile.
            let was_resolving = self.is_resolving();
            if let Some(load) = chosen.take().or_else(|| self.choose(&config, &wish, &failed)) {
                match load.replica.slot(wish.lane, queue_until).await {
                    Ok(slot) => return Ok(Lease::new(slot, load)),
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
                return Err(status::error(Code::ResourceExhausted, unsent::CONNECTIONS_FULL, message));
            }
            let resolving = (was_resolving || self.is_resolving()) && started.elapsed() < config.connect_timeout.get();
            if !wish.wait_for_ready && !resolving {
                let replicas = self.describe_replicas();
                let message = format!("no replica of back end {name} can take {path} ({replicas}); check that it runs");
                return Err(status::error(Code::Unavailable, unsent::NO_REPLICA, message));
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
            let _ = timeout(MAX_REDIAL_PAUSE, changed).await;
            failed.clear();
        }
    }

    fn choose(self: &Arc<Self>, config: &BackendConfig, wish: &Wish, failed: &[Arc<Replica>]) -> Option<Load> {
        let strategy = match (config.balance, wish.key) {
            (Balance::RoundRobin, _) => Strategy::RoundRobin(self.turn.fetch_add(1, Relaxed)),
            (Balance::Hash, Some(key)) => Strategy::Hash(key),
            _ => Strategy::LeastLoaded,
        };
        let replicas = self.replicas();
        let replica = balance::choose(&replicas, strategy, |replica| {
            let is_in = |list: &[Arc<Replica>]| list.iter().any(|listed| Arc::ptr_eq(listed, replica));
            match replica.standing() {
                _ if is_in(failed) => None,
                Standing::Good => Some(if is_in(&wish.tried) { 2 } else { 0 }),
                Standing::Doubtful => Some(if is_in(&wish.tried) { 3 } else { 1 }),
                Standing::Redial => Some(4),
                Standing::Out => None,
            }
        })?;
        replica.calls.fetch_add(1, Relaxed);
        Some(Load { backend: self.clone(), replica: replica.clone(), started: (replicas.len() > 1).then(Instant::now) })
    }
}
