//! A replica that has given schemas which disagree, over one connection.
//!
//! It is then a proxy that balances single calls. Nobody can tell which release gets the next, until only one answers.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gateway_transcode::schema::{DISCOVERY_WAIT, Schema};
use gateway_transport::workers::off_the_runtime;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::backend::Backend;
use super::replica::Replica;

/// So many answers in a row end a dispute. A release with a tenth of the calls is missed once in 37,000 times.
const ALIKE_TO_SETTLE: u32 = 100;
/// A sample has so many questions, or those that begin within `SAMPLE_TIME`.
const SAMPLE_SIZE: usize = 8;
const SAMPLE_TIME: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Dispute {
    /// The paths of the methods that it concerns, each with a field or value on which the schemas disagree.
    methods: HashMap<String, Arc<str>>,
    /// The answers since the last that disagreed.
    alike: u32,
    /// An answer from before the last dispute ended may be that of a release that has gone.
    settled: Option<Instant>,
}

impl Dispute {
    pub(super) fn outdates(&self, answered: Instant) -> bool {
        self.settled.is_some_and(|settled| answered < settled)
    }
}

impl Replica {
    /// Why no schema can be trusted for the method at `path`, or for some method if there is no `path`.
    pub fn dispute(&self, path: Option<&str>) -> Option<String> {
        let dispute = self.dispute.lock();
        let name = path.map_or_else(|| dispute.methods.values().min(), |path| dispute.methods.get(path))?;
        Some(format!(
            "{self} has given schemas that disagree about {name}, so it may be a proxy that balances calls between \
             releases; finish or undo the release, or give the gateway the servers' own addresses"
        ))
    }
}

impl Backend {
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
                if let Some(link) = replica.control_link() {
                    let _ = self.fetch_over(replica, &link, &self.late_types.wanted()).await;
                }
            }
        };
        let _ = timeout(DISCOVERY_WAIT, asking).await;
        // Its reflection is left alone for most of the time.
        *next = Instant::now() + (began.elapsed() * 9).min(LONGEST_REST);
    }

    /// One connection to `replica` has said `before`, and now `after`.
    pub(super) async fn compare(self: &Arc<Self>, replica: &Arc<Replica>, before: Arc<Schema>, after: Arc<Schema>) {
        if Arc::ptr_eq(&before, &after) {
            return;
        }
        let both_ways = move || Vec::from_iter(before.conflicts_with(&after).chain(after.conflicts_with(&before)));
        let conflicts = off_the_runtime(both_ways).await;
        let Some((_, name)) = conflicts.first() else { return };
        let mut dispute = replica.dispute.lock();
        if dispute.methods.is_empty() {
            tracing::warn!(backend = self.name(), replica = %replica.address, %name, "gave schemas that disagree");
            spawn_settling(self, replica);
        }
        dispute.methods.extend(conflicts);
        dispute.alike = 0;
    }
}

/// It stands apart so that the compiler can tell that the task, which comes back to `compare`, is `Send`.
fn spawn_settling(backend: &Arc<Backend>, replica: &Arc<Replica>) {
    tokio::spawn(settle(Arc::downgrade(backend), Arc::downgrade(replica)));
}

/// Asks until the answers are alike. That takes one `schema.interval` at least.
async fn settle(backend: Weak<Backend>, replica: Weak<Replica>) -> Option<()> {
    loop {
        let pause = backend.upgrade()?.config().schema.interval.get() / ALIKE_TO_SETTLE;
        sleep(pause).await;
        let (backend, replica) = (backend.upgrade()?, replica.upgrade()?);
        let has_answered = match replica.control_link() {
            Some(link) => backend.fetch_over(&replica, &link, &backend.late_types.wanted()).await.is_ok(),
            None => false,
        };
        let mut dispute = replica.dispute.lock();
        dispute.alike += u32::from(has_answered);
        // With files, the operator vouches for every replica.
        if dispute.alike > ALIKE_TO_SETTLE || !backend.config().schema.is_by_reflection() {
            *dispute = Dispute { settled: Some(Instant::now()), ..Dispute::default() };
            tracing::info!(backend = backend.name(), replica = %replica.address, "gives one schema again");
            backend.context.connected.notify_one();
            return None;
        }
    }
}
