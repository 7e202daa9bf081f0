//! Counts how attempts end.

use std::sync::atomic::{AtomicU64, Ordering};

use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Interruption, Outcome};
use tidegate_rpc::metrics::Report;

/// Counts the attempts at commands that have ended here.
#[derive(Default)]
pub(crate) struct AttemptCounts {
    succeeded: AtomicU64,
    failed: AtomicU64,
    timed_out: AtomicU64,
    cancelled: AtomicU64,
    lost: AtomicU64,
    truncated: AtomicU64,
}

impl AttemptCounts {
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

    pub(crate) fn report(&self, report: &mut Report) {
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
