//! Ejects replicas: for failures in a row, or as [`Outliers`] decides.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::Code;

use super::backend::Backend;
use super::balance::Candidate;
use super::condition::{Condition, Standing};
use super::outliers::{Action, Observation, Outliers};
use super::replica::Replica;

#[derive(Default)]
pub(super) struct Ejector {
    /// Also held while an ejection is decided, so that two threads never eject the last two replicas.
    outliers: Mutex<Outliers>,
    /// Spares calls the lock while all is well.
    has_suspects: AtomicBool,
}

impl Ejector {
    pub(super) fn has_suspects(&self) -> bool {
        self.has_suspects.load(Relaxed)
    }
}

impl Backend {
    /// Notes how an attempt ended, with a code that no caller can bring about at will.
    pub(super) fn record(&self, replica: &Replica, code: Code) {
        if code == Code::Ok || !self.context.config.load().ejection.codes.contains(code) {
            if replica.failures_in_a_row.load(Relaxed) != 0 {
                replica.failures_in_a_row.store(0, Relaxed);
            }
            return;
        }
        let failures = replica.failures_in_a_row.fetch_add(1, Relaxed).saturating_add(1);
        let limit = self.config().ejection.failures;
        if limit != 0 && failures >= limit {
            let _deciding = self.ejector.outliers.lock();
            self.eject(replica, "its calls keep failing");
        }
    }

    /// Notes how an attempt fared, for comparing its replica with the others.
    pub(super) fn observe(&self, seen: Observation) {
        if !seen.fate.is_failure() && !self.ejector.has_suspects() {
            return;
        }
        let config = &self.context.config.load().ejection;
        if config.failures == 0 {
            return;
        }
        let mut outliers = self.ejector.outliers.lock();
        for (identity, action) in outliers.observe(seen, config.failures as usize, Instant::now()) {
            if let Some(replica) = self.replicas().iter().find(|replica| replica.identity() == identity) {
                self.act(replica, action);
            }
        }
        if self.ejector.has_suspects() != outliers.has_suspects() {
            self.ejector.has_suspects.store(outliers.has_suspects(), Relaxed);
        }
    }

    fn act(&self, replica: &Replica, action: Action) {
        replica.update(Condition::stop_avoiding);
        match action {
            Action::Avoid if self.can_spare(replica) => replica.update(|condition| condition.avoid(Instant::now())),
            Action::Avoid | Action::StopAvoiding => {}
            Action::Eject => self.eject(replica, "it hangs or fails on calls that other replicas answer"),
        }
    }

    fn eject(&self, replica: &Replica, cause: &str) {
        if self.can_spare(replica) {
            replica.failures_in_a_row.store(0, Relaxed);
            let time = replica.update(|condition| condition.eject(&self.config().ejection, Instant::now()));
            self.stats.ejections.fetch_add(1, Relaxed);
            tracing::warn!(backend = self.name(), replica = %replica.address, cause, ?time, "replica is ejected");
        }
    }

    /// Never the last good replica, and at most half, since a fault that all share would otherwise send every call to one.
    fn can_spare(&self, replica: &Replica) -> bool {
        let replicas = self.replicas();
        let good = replicas.iter().filter(|replica| replica.standing() == Standing::Good).count();
        let resting = replicas.iter().filter(|replica| replica.is_resting()).count();
        replica.standing() == Standing::Good && good > 1 && resting < replicas.len().div_ceil(2)
    }
}
