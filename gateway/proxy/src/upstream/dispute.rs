//! A replica whose last schema cannot be trusted, since one connection has given two that disagree, or gives none now.
//!
//! It may be a proxy that balances single calls. Nobody can tell which release gets the next, until only one answers.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::Duration;

use gateway_transcode::schema::Schema;
use gateway_transport::workers::off_the_runtime;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

use super::backend::Backend;
use super::description::Question;
use super::doubt::{Doubt, Finding, OVERDUE, Overdue};
use super::replica::Replica;
use super::sampling::URGENT_SPEEDUP;

/// So many answers in a row end a dispute. A release with a tenth of the calls is missed once in 37,000 times.
const ALIKE_TO_SETTLE: u32 = 100;
/// A long `schema.interval` spares a server on ordinary days, and must not prolong a stop.
const LONGEST_PAUSE: Duration = Duration::from_millis(300);
/// How many health checks go with each question while others hang.
const PROBES: RangeInclusive<u32> = 3..=6;
/// Files lift a stop, so in the middle of a release they would have JSON misread.
const VOUCH: &str = "once all its servers are alike, give its back end schema files";

#[derive(Default)]
pub(super) struct Dispute {
    /// The paths of the methods that it concerns, each with a field or value on which the schemas disagree.
    methods: HashMap<String, Arc<str>>,
    /// Some process behind it has no reflection.
    concerns_every_method: bool,
    pub(super) doubt: Doubt,
    /// While doubt stops JSON. It is dropped when that ends, which answers the question.
    stop: Option<(oneshot::Sender<()>, Question)>,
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

    /// The end of the doubt that stops JSON, if any does.
    pub(super) fn end_of_doubt(&self) -> Option<Question> {
        self.stop.as_ref().map(|(_, end)| end.clone())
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
                 reflection or, {VOUCH}"
            ));
        }
        if let Some(refusal) = dispute.doubt.cause() {
            return Some(format!(
                "{self} has stopped giving its schema, so it may be a proxy before a new release: {refusal}; mend its \
                 reflection or, {VOUCH}"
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

    pub(super) fn take_in_finding(self: &Arc<Self>, replica: &Arc<Replica>, finding: Finding) {
        let mut dispute = replica.dispute.lock();
        dispute.doubt.take_in(finding);
        self.follow_doubt(replica, &mut dispute);
    }

    /// Counts a question to `replica` as overdue, for as long as what this gives is kept.
    pub(super) fn count_overdue(self: &Arc<Self>, replica: &Arc<Replica>) -> Overdue {
        let mut dispute = replica.dispute.lock();
        let overdue = dispute.doubt.count_overdue();
        self.follow_doubt(replica, &mut dispute);
        overdue
    }

    fn follow_doubt(self: &Arc<Self>, replica: &Arc<Replica>, dispute: &mut Dispute) {
        match dispute.doubt.cause().map(|cause| format!("stopped giving its schema: {cause}")) {
            Some(cause) => {
                dispute.stop.get_or_insert_with(Question::open);
                self.stop_json(replica, dispute, &cause);
            }
            None if dispute.stop.take().is_some() && !dispute.has_several_releases() => {
                self.resume_json(replica, dispute);
            }
            None => {}
        }
        if !dispute.doubt.is_over() {
            self.begin_settling(replica, dispute);
        }
    }

    fn stop_json(self: &Arc<Self>, replica: &Arc<Replica>, dispute: &mut Dispute, cause: &str) {
        if !std::mem::replace(&mut dispute.has_stopped_json, true) {
            tracing::warn!(backend = self.name(), replica = %replica.address, cause, "a replica's JSON is refused");
        }
        self.begin_settling(replica, dispute);
    }

    fn resume_json(&self, replica: &Replica, dispute: &mut Dispute) {
        if std::mem::take(&mut dispute.has_stopped_json) {
            tracing::info!(backend = self.name(), replica = %replica.address, "gives one schema again");
            self.context.refetch.notify_one();
        }
    }

    fn begin_settling(self: &Arc<Self>, replica: &Arc<Replica>, dispute: &mut Dispute) {
        if !std::mem::replace(&mut dispute.is_settling, true) {
            tokio::spawn(settle(Arc::downgrade(self), Arc::downgrade(replica)));
        }
    }
}

/// A frozen server leaves a health check hanging too, and a release whose reflection hangs does not.
async fn probe(replica: Arc<Replica>) {
    let sent = replica.dispute.lock().doubt.call_sent();
    if !replica.check("").await.is_err_and(|error| error.code() == Code::DeadlineExceeded) {
        replica.dispute.lock().doubt.probe_answered(sent);
    }
}

/// Asks until no doubt is left, and the answers are alike.
async fn settle(backend: Weak<Backend>, replica: Weak<Replica>) -> Option<()> {
    loop {
        let is_urgent = replica.upgrade()?.dispute.lock().doubt.take_urgency();
        let pause = backend.upgrade()?.sampling_pause().min(LONGEST_PAUSE);
        sleep(if is_urgent { pause / URGENT_SPEEDUP } else { pause }).await;
        let (backend, replica) = (backend.upgrade()?, replica.upgrade()?);
        if backend.config().health.enabled && replica.dispute.lock().doubt.wants_probes() {
            // Their number varies, or a proxy that takes its servers in turns could give none to the frozen one.
            for _ in 0..fastrand::u32(PROBES) {
                tokio::spawn(probe(replica.clone()));
            }
        }
        let asking = tokio::spawn({
            let (backend, replica) = (backend.clone(), replica.clone());
            async move { backend.sample(&replica).await }
        });
        // Where questions hang, the next does not wait for the last.
        let patience = if replica.dispute.lock().doubt.has_overdue() { OVERDUE } else { Duration::MAX };
        let answer = timeout(patience, asking).await.ok().and_then(Result::ok).flatten();
        let mut dispute = replica.dispute.lock();
        if let Some(schema) = &answer {
            dispute.count(schema);
        }
        let is_agreed = dispute.alike > ALIKE_TO_SETTLE || !dispute.has_several_releases();
        // With files, the operator vouches for every replica.
        let is_vouched_for = !backend.config().schema.is_by_reflection();
        if (is_agreed && dispute.doubt.is_over()) || is_vouched_for {
            backend.resume_json(&replica, &mut dispute);
            let settled = dispute.has_several_releases().then(Instant::now).or(dispute.settled);
            let doubt = if is_vouched_for { Doubt::default() } else { std::mem::take(&mut dispute.doubt) };
            *dispute = Dispute { settled, doubt, ..Dispute::default() };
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
