//! The manager's figures. Only the active one has any but the first, so a sum over a cluster counts nothing twice.

use tidegate_proto::resource_manager::v1::{GetClusterResponse, ScheduleTotals};
use tidegate_rpc::Leadership;
use tidegate_rpc::metrics::Report;

use crate::Role;

pub(crate) fn add(role: &Role) {
    let (leadership, overview) = (role.leadership.subscribe(), role.overview.subscribe());
    role.node.metrics.add(move |report| {
        let is_active = *leadership.borrow() == Leadership::Here;
        report.gauge("tidegate_manager_active", "1 on the active resource manager.", &[], is_active);
        if is_active {
            let cluster = overview.borrow().clone();
            report_totals(report, &cluster);
            report_backlogs(report, &cluster);
            report_schedules(report, &cluster.schedules.unwrap_or_default());
        }
    });
}

fn report_totals(report: &mut Report, cluster: &GetClusterResponse) {
    for (name, help, value) in [
        ("tidegate_manager_epoch", "Rises with each takeover.", cluster.epoch),
        ("tidegate_manager_executors", "Executors that are connected.", cluster.executors.into()),
        ("tidegate_manager_slots", "Their slots.", cluster.slots.into()),
        ("tidegate_manager_used_slots", "Slots that commands hold.", cluster.used_slots.into()),
        ("tidegate_manager_jobs", "Jobs and durable calls that are kept.", cluster.jobs.into()),
        (
            "tidegate_manager_job_memory_bytes",
            "The memory that unfinished jobs are reckoned to take.",
            cluster.job_memory_bytes,
        ),
        ("tidegate_manager_job_memory_limit_bytes", "The most that they may take.", cluster.job_memory_limit_bytes),
        (
            "tidegate_manager_refusing",
            "1 if work was refused or held at a limit in the last minute.",
            cluster.refusing.into(),
        ),
        (
            "tidegate_manager_lost_records",
            "Stored jobs and calls that were lost to damage.",
            cluster.lost_records.into(),
        ),
        (
            "tidegate_manager_jobs_needing_attention",
            "Jobs that have ended neither done nor undone.",
            cluster.jobs_needing_attention.into(),
        ),
    ] {
        report.gauge(name, help, &[], value);
    }
    let tasks = cluster.tasks.unwrap_or_default();
    for (state, count) in [
        ("waiting", tasks.waiting),
        ("running", tasks.running),
        ("succeeded", tasks.succeeded),
        ("failed", tasks.failed),
        ("timed_out", tasks.timed_out),
        ("cancelled", tasks.cancelled),
        ("lost", tasks.lost),
        ("dependency_failed", tasks.dependency_failed),
        ("expired", tasks.expired),
        ("skipped", tasks.skipped),
    ] {
        report.gauge("tidegate_manager_tasks", "The tasks of the jobs that are kept.", &[("state", state)], count);
    }
}

fn report_backlogs(report: &mut Report, cluster: &GetClusterResponse) {
    for queue in &cluster.queues {
        for (name, help, value) in [
            ("tidegate_manager_queue_waiting_commands", "A queue's commands that no executor has.", queue.waiting),
            ("tidegate_manager_queue_assigned_commands", "A queue's commands that executors have.", queue.assigned),
        ] {
            report.gauge(name, help, &[("queue", &queue.name)], value);
        }
    }
    for quota in &cluster.quotas {
        for (name, help, value) in [
            ("tidegate_manager_quota_used", "The calls or bytes that count toward a quota.", quota.used),
            ("tidegate_manager_quota_limit", "The calls or bytes at which new calls are refused.", quota.limit),
        ] {
            report.gauge(name, help, &[("quota", &quota.name), ("backend", &quota.backend)], value);
        }
    }
    for (backend, count) in &cluster.failed_calls {
        let help = "Durable calls that have failed, and are kept.";
        report.gauge("tidegate_manager_failed_calls", help, &[("backend", backend)], *count);
    }
    for pause in &cluster.pauses {
        let labels = [("backend", pause.backend.as_str()), ("method", &pause.method)];
        report.gauge("tidegate_manager_paused", "1 for each pause of deliveries.", &labels, 1_u32);
    }
    for backlog in &cluster.backlogs {
        let oldest_due = backlog.oldest_due.unwrap_or_default().seconds.unsigned_abs();
        for (name, help, value) in [
            ("tidegate_manager_pending_calls", "Durable calls that have not ended.", backlog.pending.into()),
            ("tidegate_manager_pending_call_bytes", "The size of their requests.", backlog.pending_bytes),
            ("tidegate_manager_delivering_calls", "Those of them that are on their way.", backlog.delivering.into()),
            ("tidegate_manager_oldest_due_call_seconds", "How long the oldest of them has been due.", oldest_due),
        ] {
            report.gauge(name, help, &[("backend", &backlog.backend)], value);
        }
    }
}

fn report_schedules(report: &mut Report, schedules: &ScheduleTotals) {
    for (state, count) in [("active", schedules.active), ("paused", schedules.paused)] {
        report.gauge("tidegate_manager_schedules", "The schedules.", &[("state", state)], count);
    }
    let ticks = schedules.ticks.unwrap_or_default();
    for (outcome, count) in [
        ("submitted", ticks.submitted),
        ("skipped", ticks.skipped),
        ("missed", ticks.missed),
        ("refused", ticks.refused),
    ] {
        report.counter(
            "tidegate_manager_schedule_ticks_total",
            "The ticks of all schedules.",
            &[("outcome", outcome)],
            count,
        );
    }
    for name in &schedules.failing {
        let help = "1 for each schedule that Tidegate has paused, or whose last run was refused or has failed.";
        report.gauge("tidegate_manager_schedule_failing", help, &[("schedule", name)], 1_u32);
    }
    let (help, oldest_due) =
        ("How long the oldest tick that is due has waited.", schedules.oldest_due.unwrap_or_default());
    report.gauge("tidegate_manager_oldest_due_tick_seconds", help, &[], oldest_due.seconds.unsigned_abs());
}
