//! A replica whose last schema cannot be trusted, since one connection has given two that disagree, or gives none now.
//!
//! It may be a proxy that balances single calls. Nobody can tell which release gets the next, until only one answers.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gateway_transcode::schema::Schema;
use gateway_transport::workers::off_the_runtime;
use tokio::time::{Instant, sleep};

use super::backend::Backend;
use super::doubt::{Doubt, Refusal};
use super::replica::Replica;

/// So many answers in a row end a dispute. A release with a tenth of the calls is missed once in 37,000 times.
const ALIKE_TO_SETTLE: u32 = 100;
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// Telling chance from a broken release takes many questions, and meanwhile JSON is misread or refused.
const URGENT_SPEEDUP: u32 = 10;

#[derive(Default)]
pub(super) struct Dispute {
    /// The paths of the methods that it concerns, each with a field or value on which the schemas disagree.
    methods: HashMap<String, Arc<str>>,
    /// Some process behind it has no reflection.
    concerns_every_method: bool,
    pub(super) doubt: Doubt,
    /// When the youngest call began that it has answered.
    answered_call: Option<Instant>,
    /// A task is asking it.
    is_settling: bool,
    has_stopped_json: bool,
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

    pub(super) fn call_answered(&mut self, began: Option<Instant>) {
        self.answered_call = self.answered_call.max(began);
    }

    /// Whether a question that has no answer was overtaken by a call from after `then`, and so is not just in a busy
    /// server's queue. Once JSON has stopped, no call can show that.
    pub(super) fn takes_for_hanging(&self, then: Instant) -> bool {
        self.answered_call > Some(then) || self.doubt.cause().is_some()
    }

    fn has_several_releases(&self) -> bool {
        self.concerns_every_method || !self.methods.is_empty()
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
        if dispute.concerns_every_method {
            return Some(format!(
                "{self} has lost its reflection, so it may be a proxy before a release without any; give every server \
                 reflection, or give its back end schema files"
            ));
        }
        if let Some(refusal) = dispute.doubt.cause() {
            return Some(format!(
                "{self} has stopped giving its schema, so it may be a proxy before a new release: {refusal}; mend its \
                 reflection, or give its back end schema files"
            ));
        }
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
        self.stop_json(replica, &mut dispute, &format!("gave schemas that disagree about {name}"));
        dispute.methods.extend(conflicts);
        dispute.changed_to(&latest);
    }

    /// One connection to `replica` has given a schema, and has since led to a process with no reflection.
    pub(super) fn dispute_every_method(self: &Arc<Self>, replica: &Arc<Replica>) {
        self.sample_rate.lock().lift();
        let mut dispute = replica.dispute.lock();
        self.stop_json(replica, &mut dispute, "lost its reflection");
        (dispute.concerns_every_method, dispute.alike) = (true, 0);
    }

    /// One connection to `replica` has given a schema, and now does not, because of `cause`.
    pub(super) fn count_refusal(self: &Arc<Self>, replica: &Arc<Replica>, refusal: Refusal, cause: &str) {
        let mut dispute = replica.dispute.lock();
        dispute.doubt.refused(refusal, cause);
        if dispute.doubt.cause().is_some() {
            self.stop_json(replica, &mut dispute, &format!("stopped giving its schema: {cause}"));
        }
        self.begin_settling(replica, &mut dispute);
    }

    fn stop_json(self: &Arc<Self>, replica: &Arc<Replica>, dispute: &mut Dispute, cause: &str) {
        if !std::mem::replace(&mut dispute.has_stopped_json, true) {
            tracing::warn!(backend = self.name(), replica = %replica.address, cause, "a replica's JSON is refused");
        }
        self.begin_settling(replica, dispute);
    }

    fn begin_settling(self: &Arc<Self>, replica: &Arc<Replica>, dispute: &mut Dispute) {
        if !std::mem::replace(&mut dispute.is_settling, true) {
            tokio::spawn(settle(Arc::downgrade(self), Arc::downgrade(replica)));
        }
    }
}

/// Asks until no doubt is left, and the answers are alike.
async fn settle(backend: Weak<Backend>, replica: Weak<Replica>) -> Option<()> {
    let mut last_score = 0;
    loop {
        let is_urgent = {
            let (replica, before) = (replica.upgrade()?, last_score);
            let doubt = &replica.dispute.lock().doubt;
            last_score = doubt.score();
            doubt.is_being_decided(before)
        };
        let pause = backend.upgrade()?.sampling_pause().min(LONGEST_PAUSE);
        sleep(if is_urgent { pause / URGENT_SPEEDUP } else { pause }).await;
        let (backend, replica) = (backend.upgrade()?, replica.upgrade()?);
        let answer = backend.sample(&replica).await;
        let mut dispute = replica.dispute.lock();
        if let Some(schema) = &answer {
            dispute.count(schema);
        }
        let is_agreed = dispute.alike > ALIKE_TO_SETTLE || !dispute.has_several_releases();
        // With files, the operator vouches for every replica.
        if (is_agreed && dispute.doubt.score() == 0) || !backend.config().schema.is_by_reflection() {
            if dispute.has_stopped_json {
                tracing::info!(backend = backend.name(), replica = %replica.address, "gives one schema again");
                backend.context.refetch.notify_one();
            }
            let settled = dispute.has_several_releases().then(Instant::now).or(dispute.settled);
            *dispute = Dispute { settled, ..Dispute::default() };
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
