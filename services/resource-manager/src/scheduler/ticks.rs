//! Turns the ticks of schedules into jobs.
//!
//! A tick is due until the record that moves `next_tick` past it, and its job is in the same batch as that record. So
//! it makes one job, however often it is offered to gateways, and whoever is the manager.

use std::collections::HashMap;

use prost_types::Timestamp;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{JobHeader, ScheduleProgress};
use tidegate_proto::internal::schedules::v1::{Decline, DueTick, Tick};
use tidegate_proto::schedules::v1::{Overlap, Run, TickCounts, TickOutcome};
use tidegate_proto::tasks::v1::JobState;
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use crate::state::schedules::Schedule;
use crate::time::{DAY, MINUTE, Now, SECOND, millis, timestamp};
use crate::timetable::Timetable;

pub(crate) const DEFAULT_CATCH_UP: u64 = DAY;
/// A tick this late still counts as on time.
const SLACK: u64 = SECOND;
/// How long a gateway has for a tick before another is offered it.
const OFFER: u64 = 2 * SECOND;
const TICKS_PER_ROUND: usize = 256;
const BYTES_PER_ROUND: u64 = 4 << 20;
/// Bounds the time that a round spends on counting the ticks of an outage.
const STEPS_PER_ROUND: u32 = 2_000;
/// Ticks that are older than this are not counted, since the clock was most likely wrong.
const LONGEST_OUTAGE: i64 = 366 * DAY as i64;
/// How long it may take a new token to reach every gateway.
const NEW_FOR: u64 = 2 * MINUTE;
const RUNS_KEPT: usize = 10;
const DETAIL_BYTES: usize = 400;
const MAX_QUEUED: usize = 100;
const MAX_OVERLAPPING: usize = 1000;

/// What only the active manager knows.
#[derive(Default)]
pub(crate) struct Ticking {
    /// By schedule: until when a gateway has its tick, and why the last could not submit it.
    offers: HashMap<String, (u64, String)>,
    last_round: Option<Now>,
    pub(crate) counts: TickCounts,
}

impl Ticking {
    pub(super) fn forget(&mut self, schedule: &str) {
        self.offers.remove(schedule);
    }

    pub(crate) fn obstacle(&self, schedule: &str) -> &str {
        self.offers.get(schedule).map_or("", |(_, cause)| cause)
    }
}

impl Scheduler {
    /// The ticks for one gateway to submit.
    pub(crate) fn take_ticks(&mut self) -> Vec<DueTick> {
        let now = self.now;
        if self.ticking.last_round.replace(now).is_none_or(|last| now.wall_step(last) > SECOND) {
            self.follow_clock_back();
        }
        let is_free = |name: &&String| self.ticking.offers.get(*name).is_none_or(|(until, _)| *until <= now.at);
        let schedules = &self.state.schedules;
        let on_clocks = [(&schedules.by_wall_clock, now.wall), (&schedules.by_cluster_clock, now.at as i64)];
        let [on_wall, on_cluster] = on_clocks.map(|(by_time, now)| {
            by_time.iter().take_while(move |(tick, _)| *tick <= now).map(|(_, name)| name).filter(is_free)
        });
        let due: Vec<_> = itertools::interleave(on_wall, on_cluster).take(TICKS_PER_ROUND).cloned().collect();

        let (mut ticks, mut steps, mut bytes) = (Vec::new(), STEPS_PER_ROUND, 0);
        for name in due {
            let Some(tick) = self.latest_tick(&name, &mut steps) else { continue };
            let Some(schedule) = self.state.schedules.get(&name) else { continue };
            bytes += schedule.bytes();
            ticks.push(self.due_tick(schedule, Some(tick)));
            self.ticking.offers.entry(name).or_default().0 = now.at + OFFER;
            if bytes >= BYTES_PER_ROUND {
                break;
            }
        }
        ticks
    }

    /// How long it is until some tick is due. It is negative if one has been for so long.
    pub(crate) fn until_next_tick(&self) -> Option<i64> {
        let schedules = &self.state.schedules;
        let on_wall = schedules.by_wall_clock.first().map(|(tick, _)| tick - self.now.wall);
        on_wall.into_iter().chain(schedules.by_cluster_clock.first().map(|(tick, _)| tick - self.now.at as i64)).min()
    }

    pub(crate) fn due_tick(&self, schedule: &Schedule, due: Option<i64>) -> DueTick {
        DueTick {
            tick: Some(Tick { schedule: schedule.request.name.clone(), revision: schedule.revision, due }),
            job: schedule.request.job.clone(),
            token: schedule.token.clone(),
            authority: schedule.authority.clone(),
            is_new: self.now.at < schedule.set.at + NEW_FOR,
        }
    }

    /// Accounts for the ticks that are due and are to make no job, and gives the one that is, if any.
    fn latest_tick(&mut self, name: &str, steps: &mut u32) -> Option<i64> {
        let schedule = self.state.schedules.get(name)?;
        let (now, mut progress) = (self.clock_of(schedule), schedule.progress.clone());
        let timetable = match Timetable::of(&schedule.request) {
            Ok(timetable) => timetable,
            Err(fault) => {
                self.block_schedule(progress, &fault);
                return None;
            }
        };
        let first = progress.next_tick?;
        let Passed { count, last, latest, is_known } = passed(&timetable, first, now, steps);
        if count > 0 {
            let run = Run { ticks: count, ..self.run_at(schedule, last, TickOutcome::Missed) };
            let goes_on = progress.gap_to == first - 1;
            (progress.gap_from, progress.gap_to) = (if goes_on { progress.gap_from } else { first - 1 }, latest - 1);
            progress.next_tick = Some(latest);
            self.add_run(progress, Run { detail: "a later tick was due before it could be submitted".into(), ..run });
        }
        if !is_known {
            return None;
        }

        let schedule = self.state.schedules.get(name)?;
        let catch_up = schedule.request.catch_up.map_or(DEFAULT_CATCH_UP, |it| millis(Some(it)).unwrap_or(0));
        let run = self.run_at(schedule, latest, TickOutcome::Missed);
        let has_run = |it: &Run| it.time == run.time && it.ticks > 0 && it.outcome() == TickOutcome::Submitted;
        let progress = ScheduleProgress { next_tick: timetable.after(latest), ..schedule.progress.clone() };
        if schedule.is_cron() && progress.runs.iter().any(has_run) {
            self.record_progress(progress);
        } else if now.abs_diff(latest) > catch_up.max(SLACK) {
            self.add_run(progress, Run { detail: "it was older than the schedule's catch-up".into(), ..run });
        } else if let Err(overlap) = self.check_overlap(schedule) {
            self.add_run(progress, Run { outcome: TickOutcome::Skipped.into(), detail: overlap, ..run });
        } else {
            return Some(latest);
        }
        None
    }

    /// A clock that was far ahead and has been put right must not leave a schedule waiting until that time.
    fn follow_clock_back(&mut self) {
        let (wall, mut rewound) = (self.now.wall, Vec::new());
        for schedule in self.state.schedules.after("").filter(|it| it.is_cron() && wall < it.progress.gap_to) {
            let from = wall.max(schedule.progress.gap_from);
            let next_tick = Timetable::of(&schedule.request).ok().and_then(|timetable| timetable.after(from));
            if next_tick.is_some_and(|tick| tick <= schedule.progress.gap_to) {
                rewound.push(ScheduleProgress { next_tick, gap_to: from, ..schedule.progress.clone() });
            }
        }
        rewound.into_iter().for_each(|progress| self.record_progress(progress));
    }

    /// Makes `header` that of the job of a tick or a trigger, if the schedule is to have one.
    pub(super) fn prepare_run(&self, tick: &Tick, header: &mut JobHeader) -> Result<(), Refusal> {
        let schedule = self.schedule_of(tick)?;
        let name = &schedule.request.name;
        self.check_overlap(schedule).map_err(|overlap| {
            Reason::ScheduleOverlaps
                .refusal(format!("schedule {name:?} makes no job now: {overlap}; wait, or cancel it"))
        })?;
        if schedule.request.overlap() == Overlap::Queue {
            header.after = self.unfinished_jobs(name).cloned().collect();
        }
        if header.name.is_empty() {
            header.name.clone_from(name);
        }
        header.schedule.clone_from(name);
        header.tick_time = Some(tick.due.map_or(self.now.timestamp(), |due| self.time_of(schedule, due)));
        Ok(())
    }

    pub(super) fn note_run(&mut self, tick: &Tick, header: &JobHeader) {
        let run = Run {
            time: header.tick_time,
            outcome: TickOutcome::Submitted.into(),
            job_id: header.job_id.clone(),
            job_state: JobState::Waiting.into(),
            ..Run::default()
        };
        self.end_tick(tick, run);
    }

    pub(crate) fn decline_tick(&mut self, tick: &Tick, decline: Decline, mut cause: String) {
        let Ok((schedule, Some(due))) = self.schedule_of(tick).map(|schedule| (schedule, tick.due)) else { return };
        cause.truncate(cause.floor_char_boundary(DETAIL_BYTES));
        match decline {
            Decline::Tick => {
                self.end_tick(tick, Run { detail: cause, ..self.run_at(schedule, due, TickOutcome::Refused) })
            }
            Decline::Token => self.block_schedule(schedule.progress.clone(), &cause),
            Decline::ForNow | Decline::Unspecified => {
                self.ticking.offers.insert(tick.schedule.clone(), (self.now.at + OFFER, cause));
            }
        }
    }

    /// A job that `schedule` may have made has ended.
    pub(super) fn note_result(&mut self, schedule: &str, job_id: &str, state: JobState) {
        let Some(mut progress) = self.state.schedules.get(schedule).map(|it| it.progress.clone()) else { return };
        if let Some(run) = progress.runs.iter_mut().find(|run| run.job_id == job_id) {
            run.set_job_state(state);
            self.record(Kind::ScheduleProgress(progress));
        }
    }

    /// The wall clock's time of a tick.
    pub(crate) fn time_of(&self, schedule: &Schedule, tick: i64) -> Timestamp {
        timestamp(self.now.wall + (tick - self.clock_of(schedule)))
    }

    pub(super) fn record_progress(&mut self, progress: ScheduleProgress) {
        self.ticking.forget(&progress.name);
        self.record(Kind::ScheduleProgress(progress));
    }

    fn schedule_of(&self, tick: &Tick) -> Result<&Schedule, Refusal> {
        let is_due = |it: &Schedule| tick.due.is_none() || (!it.progress.paused && it.progress.next_tick == tick.due);
        self.state.schedules.get(&tick.schedule).filter(|it| it.revision == tick.revision && is_due(it)).ok_or_else(
            || {
                Reason::ScheduleChanged
                    .refusal(format!("schedule {:?} has changed meanwhile; try again", tick.schedule))
            },
        )
    }

    fn check_overlap(&self, schedule: &Schedule) -> Result<(), String> {
        let mut jobs = self.unfinished_jobs(&schedule.request.name);
        match (schedule.request.overlap(), jobs.next()) {
            (Overlap::Unspecified | Overlap::Skip, Some(job_id)) => Err(format!("job {job_id} has not ended")),
            (overlap, _) => match if overlap == Overlap::Queue { MAX_QUEUED } else { MAX_OVERLAPPING } {
                most if 1 + jobs.count() >= most => Err(format!("{most} of its jobs have not ended")),
                _ => Ok(()),
            },
        }
    }

    fn unfinished_jobs(&self, schedule: &str) -> impl Iterator<Item = &String> {
        self.state.index.scheduled.get(schedule).into_iter().flatten().map(|job| &self.state.jobs[job].header.job_id)
    }

    fn run_at(&self, schedule: &Schedule, tick: i64, outcome: TickOutcome) -> Run {
        Run { time: Some(self.time_of(schedule, tick)), outcome: outcome.into(), ticks: 1, ..Run::default() }
    }

    fn end_tick(&mut self, tick: &Tick, run: Run) {
        let Some(schedule) = self.state.schedules.get(&tick.schedule) else { return };
        let mut progress = schedule.progress.clone();
        if let Some(due) = tick.due {
            progress.next_tick = Timetable::of(&schedule.request).ok().and_then(|timetable| timetable.after(due));
        }
        self.add_run(progress, Run { ticks: tick.due.is_some().into(), ..run });
    }

    fn add_run(&mut self, mut progress: ScheduleProgress, mut run: Run) {
        for counts in [progress.counts.get_or_insert_default(), &mut self.ticking.counts] {
            *match run.outcome() {
                TickOutcome::Submitted => &mut counts.submitted,
                TickOutcome::Skipped => &mut counts.skipped,
                TickOutcome::Refused => &mut counts.refused,
                TickOutcome::Missed | TickOutcome::Unspecified => &mut counts.missed,
            } += run.ticks;
        }
        // One entry for all, so that they do not push out the runs that made jobs.
        if run.job_id.is_empty() && progress.runs.first().is_some_and(|last| last.outcome == run.outcome) {
            run.ticks += progress.runs.remove(0).ticks;
        }
        progress.runs.insert(0, run);
        progress.runs.truncate(RUNS_KEPT);
        self.record_progress(progress);
    }
}

/// The ticks that came before the latest that is due.
struct Passed {
    count: u64,
    last: i64,
    latest: i64,
    /// Otherwise the steps ran out, and `latest` is only as far as they came.
    is_known: bool,
}

fn passed(timetable: &Timetable, first: i64, now: i64, steps: &mut u32) -> Passed {
    if let Timetable::Every(period) = timetable {
        let count = (now - first) / period;
        let latest = first + count * period;
        return Passed { count: count as u64, last: latest - period, latest, is_known: true };
    }
    let mut passed = Passed { count: 0, last: first, latest: first, is_known: true };
    while let Some(next) = timetable.after(passed.latest.max(now - LONGEST_OUTAGE)).filter(|next| *next <= now) {
        let Some(left) = steps.checked_sub(1) else { return Passed { is_known: false, ..passed } };
        *steps = left;
        passed = Passed { count: passed.count + 1, last: passed.latest, latest: next, ..passed };
    }
    passed
}
