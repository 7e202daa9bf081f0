//! The executor's figures.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Outcome};
use tidegate_rpc::metrics::{Metrics, Report};
use tokio::sync::watch;

use crate::executor::Executor;
use crate::output::Store;

/// Counts the attempts at commands that have ended here.
#[derive(Default)]
pub(crate) struct Tally {
    succeeded: AtomicU64,
    failed: AtomicU64,
    timed_out: AtomicU64,
    cancelled: AtomicU64,
    lost: AtomicU64,
    truncated: AtomicU64,
}

impl Tally {
    pub(crate) fn count(&self, outcome: &Outcome) {
        let counter = match outcome.end {
            Some(End::ExitCode(0)) if !outcome.unfinished => &self.succeeded,
            Some(End::Interruption(cause)) => match Interruption::try_from(cause) {
                Ok(Interruption::TimedOut) => &self.timed_out,
                Ok(Interruption::Cancelled) => &self.cancelled,
                _ => &self.lost,
            },
            _ => &self.failed,
        };
        counter.fetch_add(1, Ordering::Relaxed);
        self.truncated.fetch_add(outcome.output_truncated.into(), Ordering::Relaxed);
    }

    fn report(&self, report: &mut Report) {
        for (result, count) in [
            ("succeeded", &self.succeeded),
            ("failed", &self.failed),
            ("timed_out", &self.timed_out),
            ("cancelled", &self.cancelled),
            ("lost", &self.lost),
        ] {
            let (labels, count) = ([("result", result)], count.load(Ordering::Relaxed));
            report.counter("tidegate_executor_commands_total", "Attempts at commands that have ended.", &labels, count);
        }
        let cuts = self.truncated.load(Ordering::Relaxed);
        report.counter("tidegate_executor_truncated_outputs_total", "Attempts whose output was cut.", &[], cuts);
    }
}

pub(crate) fn add(metrics: &Metrics, executor: &Arc<Executor>, store: Store, registered: watch::Receiver<bool>) {
    let executor = Arc::downgrade(executor);
    metrics.add(move |report| {
        let Some(executor) = executor.upgrade() else { return };
        let slots = executor.holdings(|holdings| holdings.slots());
        for (name, help, value) in [
            ("tidegate_executor_registered", "1 while a resource manager has it.", (*registered.borrow()).into()),
            ("tidegate_executor_slots", "Slots for commands.", slots.slots),
            ("tidegate_executor_used_slots", "Slots that running commands hold.", slots.used_slots),
            ("tidegate_executor_queued_commands", "Commands that wait here for a slot.", slots.queued),
            ("tidegate_executor_delivering_calls", "Durable calls that are being delivered.", slots.delivering_calls),
        ] {
            report.gauge(name, help, &[], value);
        }
        report.gauge("tidegate_executor_output_bytes", "Disk space that kept output takes.", &[], store.used_bytes());
        executor.tally.report(report);
    });
}
