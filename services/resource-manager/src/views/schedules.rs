//! Schedules.

use tidegate_proto::resource_manager::v1::ScheduleTotals;
use tidegate_proto::schedules::v1::{self as api, ListSchedulesRequest, ListSchedulesResponse, Overlap, Run};

use super::View;
use super::jobs::page_size;
use crate::scheduler::DEFAULT_CATCH_UP;
use crate::state::schedules::Schedule;
use crate::time::duration;
use crate::timetable::Timetable;

const TIMES_SHOWN: usize = 5;
const MAX_PAGE: u32 = 1000;
const FAILING_NAMED: usize = 100;

impl View<'_> {
    pub(crate) fn schedule(self, schedule: &Schedule) -> api::Schedule {
        let timetable = Timetable::of(&schedule.request).ok();
        let ticks = std::iter::successors(next_tick(schedule), |tick| timetable.as_ref()?.after(*tick));
        api::Schedule {
            next_times: ticks.take(TIMES_SHOWN).map(|tick| self.0.time_of(schedule, tick)).collect(),
            runs: schedule.progress.runs.iter().map(|run| self.run(run)).collect(),
            job: schedule.request.job.clone(),
            ..self.listed_schedule(schedule)
        }
    }

    pub(crate) fn list_schedules(self, request: &ListSchedulesRequest) -> ListSchedulesResponse {
        let mut rest = self.0.state.schedules.after(&request.page_token);
        let page = rest.by_ref().take(page_size(request.page_size, MAX_PAGE));
        let schedules: Vec<_> = page.map(|schedule| self.listed_schedule(schedule)).collect();
        let last = rest.next().and(schedules.last());
        ListSchedulesResponse { next_page_token: last.map(|last| last.name.clone()).unwrap_or_default(), schedules }
    }

    pub(super) fn schedule_totals(self) -> ScheduleTotals {
        let schedules = &self.0.state.schedules;
        ScheduleTotals {
            active: schedules.len() as u32 - schedules.paused,
            paused: schedules.paused,
            failing: schedules.failing.iter().take(FAILING_NAMED).cloned().collect(),
            ticks: Some(self.0.ticking.counts),
            oldest_due: Some(duration(self.0.until_next_tick().map_or(0, |wait| wait.min(0).unsigned_abs()))),
        }
    }

    fn listed_schedule(self, schedule: &Schedule) -> api::Schedule {
        let Schedule { request, progress, .. } = schedule;
        let in_utc = schedule.is_cron() && request.time_zone.is_empty();
        let problem = match [&progress.problem, self.0.ticking.obstacle(&request.name)].concat() {
            none if none.is_empty()
                && let Some(run) = schedule.stuck() =>
            {
                format!("it keeps being skipped: {}", run.detail)
            }
            problem => problem,
        };
        api::Schedule {
            name: request.name.clone(),
            cron: request.cron.clone(),
            every: request.every,
            time_zone: if in_utc { "UTC".to_owned() } else { request.time_zone.clone() },
            overlap: request.overlap().max(Overlap::Skip).into(),
            catch_up: request.catch_up.or(Some(duration(DEFAULT_CATCH_UP))),
            token: schedule.token.clone(),
            paused: progress.paused,
            problem,
            next_times: next_tick(schedule).map(|tick| self.0.time_of(schedule, tick)).into_iter().collect(),
            runs: progress.runs.first().map(|run| self.run(run)).into_iter().collect(),
            counts: Some(progress.counts.unwrap_or_default()),
            job: None,
            set_time: schedule.set.time,
        }
    }

    fn run(self, run: &Run) -> Run {
        Run { job_state: self.0.state.job(&run.job_id).map_or(run.job_state, |job| job.state().into()), ..run.clone() }
    }
}

fn next_tick(schedule: &Schedule) -> Option<i64> {
    schedule.progress.next_tick.filter(|_| !schedule.progress.paused)
}
