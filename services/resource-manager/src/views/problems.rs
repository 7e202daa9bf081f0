//! The limits that are near or reached, and other trouble with storage, for the log, `status` and the console.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use tidegate_proto::resource_manager::v1::Quota;

use super::View;
use crate::scheduler::disk::Floor;
use crate::scheduler::quotas::{DISK_ADVICE, Limit};
use crate::scheduler::route_quotas;

/// A limit is near from this part of it.
const NEAR_PERCENT: u128 = 80;
const SCHEDULES_NAMED: usize = 10;

impl View<'_> {
    /// By a name that stays the same while the figures in the text change.
    pub(crate) fn problems(self, quotas: &[(Option<Limit>, Quota)]) -> BTreeMap<String, String> {
        let (scheduler, mut problems) = (self.0, BTreeMap::new());
        for (kind, Quota { name, backend, used, limit }) in quotas {
            let problem = match kind {
                Some(kind) if is_near(*used, *limit) => {
                    let (quota, advice) = (kind.describe(*limit), kind.advice(backend));
                    format!("back end {backend:?} is at {}% of its quota of {quota}; {advice}", percent(*used, *limit))
                }
                None if scheduler.room(Floor::Calls) == 0 => {
                    let work =
                        if scheduler.room(Floor::Jobs) == 0 { "durable calls and jobs" } else { "durable calls" };
                    problems.insert(
                        "disk full".into(),
                        format!("the journal's disk is too full for new {work}; {DISK_ADVICE}"),
                    );
                    continue;
                }
                None if is_near(*used, *limit) || scheduler.room(Floor::Low) == 0 => {
                    format!(
                        "the journal's disk has room for only {} more of durable calls; {DISK_ADVICE}",
                        ByteSize(limit - used)
                    )
                }
                _ => continue,
            };
            problems.insert(format!("quota {backend} {name}"), problem);
        }
        for (route, limits) in &scheduler.state.routes {
            for (kind, used, limit) in scheduler.route_quotas(*route, limits).filter(|it| is_near(it.1, it.2)) {
                let (name, quota, advice) = (&limits.name, kind.describe(limit), route_quotas::advice(kind));
                let problem = format!("route {name} is at {}% of its quota of {quota}; {advice}", percent(used, limit));
                problems.insert(format!("route {route} {}", kind.name()), problem);
            }
        }
        let (used, limit) = (scheduler.state.index.memory.jobs, scheduler.settings.job_memory);
        if is_near(used, limit) {
            let problem = format!(
                "unfinished jobs take {}% of the resource manager's --job-memory; wait for some to end, cancel them, or raise it",
                percent(used, limit)
            );
            problems.insert("memory".into(), problem);
        }
        if self.holds_deliveries() {
            problems.insert("held".into(), format!("deliveries wait for room on the journal's disk; {DISK_ADVICE}"));
        }
        for (subject, message) in scheduler.refusals.recent(scheduler.now.at) {
            problems.insert(format!("refusal {subject}"), format!("work was refused in the last minute: {message}"));
        }
        if let Some(cause) = &scheduler.disk.trouble {
            problems.insert("archive".into(), format!("jobs and calls cannot be moved to disk or looked up: {cause}"));
        }
        if let Some(lost) = scheduler.disk.totals().map(|totals| totals.lost_records).filter(|lost| *lost > 0) {
            let problem = format!(
                "{lost} stored jobs or calls were lost to damage, and answer DATA_LOSS until their retention ends; check \
                 the journal's disk. `tidegate job list` marks them, and those that were pending are among the failed"
            );
            problems.insert("lost".into(), problem);
        }
        if let Some(count) = scheduler.disk.totals().map(|totals| totals.jobs_needing_attention).filter(|it| *it > 0) {
            let jobs = if count == 1 { "1 job needs".to_owned() } else { format!("{count} jobs need") };
            let problem =
                format!("{jobs} attention, being neither done nor undone; see `tidegate job list --attention`");
            problems.insert("attention".into(), problem);
        }
        let schedules = &scheduler.state.schedules;
        for schedule in schedules.failing.iter().take(SCHEDULES_NAMED).filter_map(|name| schedules.get(name)) {
            let (name, problem) = (&schedule.request.name, &schedule.progress.problem);
            let problem = match schedule.last_failure() {
                _ if !problem.is_empty() => format!("schedule {name} is paused: {problem}"),
                _ if let Some(run) = schedule.stuck() => format!("schedule {name} keeps being skipped: {}", run.detail),
                Some(run) if run.job_id.is_empty() => format!("the job of schedule {name} is refused: {}", run.detail),
                _ => format!("the last job of schedule {name} has failed; see `tidegate schedule show {name}`"),
            };
            problems.insert(format!("schedule {name}"), problem);
        }
        problems
    }

    pub(super) fn is_refusing(self) -> bool {
        self.0.refusals.recent(self.0.now.at).next().is_some()
            || self.0.disk.trouble.is_some()
            || self.holds_deliveries()
    }

    fn holds_deliveries(self) -> bool {
        self.0.disk.is_known()
            && self.0.state.index.call_lines().any(|(backend, _)| !self.0.has_room_for_a_reply(backend))
    }
}

fn percent(used: u64, limit: u64) -> u128 {
    (100 * u128::from(used)).checked_div(limit.into()).unwrap_or(100)
}

fn is_near(used: u64, limit: u64) -> bool {
    used > 0 && percent(used, limit) >= NEAR_PERCENT
}
