//! The executor's figures.

use std::sync::Arc;

use tidegate_rpc::metrics::Metrics;
use tokio::sync::watch;

use crate::executor::Executor;
use crate::output::Store;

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
        executor.counts.report(report);
    });
}
