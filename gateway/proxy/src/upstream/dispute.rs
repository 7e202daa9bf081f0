//! A replica that has given schemas which disagree, over one connection.
//!
//! It is then a proxy that balances single calls. Nobody can tell which release gets the next, until only one answers.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use gateway_transcode::schema::Schema;
use gateway_transport::workers::off_the_runtime;
use tokio::time::{Instant, sleep};

use super::backend::Backend;
use super::replica::Replica;

/// So many answers in a row end a dispute. A release with a tenth of the calls is missed once in 37,000 times.
const ALIKE_TO_SETTLE: u32 = 100;

#[derive(Default)]
pub(super) struct Dispute {
    /// The paths of the methods that it concerns, each with a field or value on which the schemas disagree.
    methods: HashMap<String, Arc<str>>,
    /// The answers since the last that disagreed.
    alike: u32,
    /// The last of those answers.
    latest: Weak<Schema>,
    /// An answer from before the last dispute ended may be that of a release that has gone.
    settled: Option<Instant>,
}

impl Dispute {
    pub(super) fn outdates(&self, answered: Instant) -> bool {
        self.settled.is_some_and(|settled| answered < settled)
    }

    fn count(&mut self, answer: &Arc<Schema>) {
        (self.alike, self.latest) = (self.alike + 1, Arc::downgrade(answer));
    }

    /// The count begins again, unless a connection that was last asked long ago has only caught up with the others.
    fn changed_to(&mut self, answer: &Arc<Schema>) {
        if self.latest.as_ptr() != Arc::as_ptr(answer) {
            (self.alike, self.latest) = (0, Arc::downgrade(answer));
        }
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
    /// One connection to `replica` has said `before`, and now `after`.
    pub(super) async fn compare(self: &Arc<Self>, replica: &Arc<Replica>, before: Arc<Schema>, after: Arc<Schema>) {
        if Arc::ptr_eq(&before, &after) {
            return;
        }
        let latest = after.clone();
        let both_ways = move || {
            let conflicts = Vec::from_iter(before.conflicts_with(&after).chain(after.conflicts_with(&before)));
            (conflicts, before.includes(&after) || after.includes(&before))
        };
        // One process may give more files or fewer, as types are asked for, but not other ones.
        let (conflicts, may_be_one_process) = off_the_runtime(both_ways).await;
        if !may_be_one_process {
            self.sample_rate.lock().lift();
        }
        let Some((_, name)) = conflicts.first() else { return };
        let mut dispute = replica.dispute.lock();
        if dispute.methods.is_empty() {
            tracing::warn!(backend = self.name(), replica = %replica.address, %name, "gave schemas that disagree");
            spawn_settling(self, replica);
        }
        dispute.methods.extend(conflicts);
        dispute.changed_to(&latest);
    }
}

/// It stands apart so that the compiler can tell that the task, which comes back to `compare`, is `Send`.
fn spawn_settling(backend: &Arc<Backend>, replica: &Arc<Replica>) {
    tokio::spawn(settle(Arc::downgrade(backend), Arc::downgrade(replica)));
}

/// Asks until the answers are alike. That takes one `schema.interval` at least.
async fn settle(backend: Weak<Backend>, replica: Weak<Replica>) -> Option<()> {
    loop {
        let pause = backend.upgrade()?.sampling_pause();
        sleep(pause).await;
        let (backend, replica) = (backend.upgrade()?, replica.upgrade()?);
        let answer = backend.sample(&replica).await;
        let mut dispute = replica.dispute.lock();
        if let Some(schema) = &answer {
            dispute.count(schema);
        }
        // With files, the operator vouches for every replica.
        if dispute.alike > ALIKE_TO_SETTLE || !backend.config().schema.is_by_reflection() {
            *dispute = Dispute { settled: Some(Instant::now()), ..Dispute::default() };
            tracing::info!(backend = backend.name(), replica = %replica.address, "gives one schema again");
            backend.context.refetch.notify_one();
            return None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_that_catches_up_does_not_prolong_a_dispute() {
        let (old, new, mut dispute) = (Arc::new(Schema::own()), Arc::new(Schema::own()), Dispute::default());
        dispute.changed_to(&new);
        dispute.count(&new);
        dispute.changed_to(&new);
        assert_eq!(dispute.alike, 1);
        dispute.changed_to(&old);
        assert_eq!(dispute.alike, 0);
    }
}
