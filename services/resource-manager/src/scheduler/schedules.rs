//! What users ask of schedules.

use prost::Message;
use tidegate_proto::internal::scheduler::v1::change::Kind;
use tidegate_proto::internal::scheduler::v1::{ScheduleProgress, ScheduleRecord};
use tidegate_proto::internal::schedules::v1::{Actor, Definition};
use tidegate_proto::schedules::v1::{Overlap, SetScheduleRequest};
use tidegate_rpc::{Reason, Refusal};

use super::Scheduler;
use crate::state::schedules::{PROGRESS_BYTES, Schedule};
use crate::submission::check_duration;
use crate::timetable::Timetable;

const MAX_SCHEDULES: usize = 20_000;
/// A snapshot copies them all at once.
const MAX_BYTES: u64 = 48 << 20;
const MAX_JOB_BYTES: usize = 256 << 10;
const MAX_NAME_BYTES: usize = 128;

impl Scheduler {
    pub(crate) fn schedule(&self, name: &str) -> Result<&Schedule, Refusal> {
        self.state.schedules.get(name).ok_or_else(|| {
            let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
            Reason::ScheduleUnknown
                .refusal(format!("there is no schedule {name:?}; `tidegate schedule list` shows them"))
        })
    }

    /// One that is replaced keeps its history, and a pause that a user has made.
    pub(crate) fn set_schedule(&mut self, definition: Definition, actor: &Actor) -> Result<(), Refusal> {
        let request = definition.request.clone().unwrap_or_default();
        let refuse = |fault| Reason::ScheduleInvalid.refusal(format!("the schedule is refused: {fault}"));
        let timetable = check(&request).map_err(refuse)?;
        let start = if request.every.is_some() { self.now.at as i64 } else { self.now.wall };
        let first = timetable.after(start).ok_or_else(|| refuse("its cron names a day that never comes".to_owned()))?;

        let earlier = self.state.schedules.get(&request.name);
        earlier.map(|earlier| check_owner(earlier, actor)).transpose()?;
        let others = self.state.schedules.bytes - earlier.map_or(0, Schedule::bytes);
        if (earlier.is_none() && self.state.schedules.len() >= MAX_SCHEDULES)
            || others + request.encoded_len() as u64 + PROGRESS_BYTES > MAX_BYTES
        {
            let message =
                format!("there may be {MAX_SCHEDULES} schedules, of {} MiB in all; delete some", MAX_BYTES >> 20);
            return Err(Reason::TooManySchedules.refusal(message));
        }

        let mut progress = earlier.map(|earlier| earlier.progress.clone()).unwrap_or_default();
        let has_same_times = |it: &Schedule| {
            it.is_cron() && (&it.request.cron, &it.request.time_zone) == (&request.cron, &request.time_zone)
        };
        // A deploy that sets it again must not cost it a tick that is just due.
        if progress.paused || !earlier.is_some_and(has_same_times) {
            (progress.next_tick, progress.gap_from, progress.gap_to) = (Some(first), i64::MIN, start);
        }
        progress.paused &= progress.problem.is_empty();
        (progress.name, progress.problem) = (request.name, String::new());
        self.ticking.forget(&progress.name);
        let (revision, set) = (self.random.u64(..), Some(self.now.moment()));
        self.record(Kind::Schedule(ScheduleRecord {
            definition: Some(definition),
            revision,
            set,
            progress: Some(progress),
        }));
        Ok(())
    }

    pub(crate) fn pause_schedule(&mut self, name: &str, paused: bool, actor: &Actor) -> Result<(), Refusal> {
        let schedule = self.schedule(name)?;
        check_owner(schedule, actor)?;
        let mut progress = ScheduleProgress { paused, problem: String::new(), ..schedule.progress.clone() };
        let now = self.clock_of(schedule);
        if schedule.progress.paused
            && !paused
            && let Some(next) = progress.next_tick.filter(|next| *next <= now)
        {
            progress.next_tick = match Timetable::of(&schedule.request) {
                Ok(Timetable::Every(period)) => Some(next + ((now - next) / period + 1) * period),
                timetable => timetable.ok().and_then(|timetable| timetable.after(now)),
            };
            (progress.gap_from, progress.gap_to) = (next - 1, now);
        }
        if progress != schedule.progress {
            self.record_progress(progress);
        }
        Ok(())
    }

    pub(crate) fn delete_schedule(&mut self, name: &str, actor: &Actor) -> Result<(), Refusal> {
        check_owner(self.schedule(name)?, actor)?;
        self.ticking.forget(name);
        self.record(Kind::ScheduleDeleted(name.to_owned()));
        Ok(())
    }

    pub(crate) fn pause_schedules_of(&mut self, token: &str) {
        if !self.state.schedules.tokens.contains_key(token) {
            return;
        }
        let running = self.state.schedules.after("").filter(|it| it.token == token && !it.progress.paused);
        for progress in running.map(|schedule| schedule.progress.clone()).collect::<Vec<_>>() {
            self.block_schedule(progress, &format!("its token {token:?} has been removed"));
        }
    }

    pub(super) fn block_schedule(&mut self, progress: ScheduleProgress, cause: &str) {
        let problem = format!("{cause}; put that right and resume it, or set it again with another token");
        self.record_progress(ScheduleProgress { paused: true, problem, ..progress });
    }

    /// The time on the clock that a schedule's ticks are on.
    pub(crate) fn clock_of(&self, schedule: &Schedule) -> i64 {
        if schedule.is_cron() { self.now.wall } else { self.now.at as i64 }
    }
}

fn check_owner(schedule: &Schedule, actor: &Actor) -> Result<(), Refusal> {
    tidegate_rpc::auth::require_owner(&schedule.request.name, &schedule.token, actor)
}

fn check(request: &SetScheduleRequest) -> Result<Timetable, String> {
    let SetScheduleRequest { name, job, .. } = request;
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let begins_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if name.len() > MAX_NAME_BYTES || !begins_well || !name.bytes().all(is_allowed) {
        return Err(format!(
            "its name must have up to {MAX_NAME_BYTES} letters, digits, . _ and -, and begin with no sign"
        ));
    }
    let job = job.as_ref().ok_or("it has no job")?;
    if job.encoded_len() > MAX_JOB_BYTES {
        return Err(format!("its job has {} bytes, and the limit is {MAX_JOB_BYTES}", job.encoded_len()));
    }
    if !job.request_id.is_empty() || !job.after.is_empty() {
        return Err("its job is made anew at each tick, so it can have no request_id or after".to_owned());
    }
    Overlap::try_from(request.overlap).map_err(|_| format!("{} is no overlap", request.overlap))?;
    check_duration("every", request.every)?;
    check_duration("catch_up", request.catch_up)?;
    Timetable::of(request)
}
