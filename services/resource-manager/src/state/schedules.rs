//! The schedules, with indexes by which those that are not due cost nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use prost::Message;
use tidegate_proto::internal::scheduler::v1::{Moment, ScheduleProgress, ScheduleRecord};
use tidegate_proto::internal::schedules::v1::Definition;
use tidegate_proto::schedules::v1::{Run, SetScheduleRequest, TickOutcome};
use tidegate_proto::tasks::v1::JobState;

use super::{count, set};

const STUCK_TICKS: u64 = 3;

/// The most that a schedule's progress takes.
pub(crate) const PROGRESS_BYTES: u64 = 1000;

#[derive(Debug, PartialEq)]
pub(crate) struct Schedule {
    pub(crate) request: SetScheduleRequest,
    pub(crate) token: String,
    pub(crate) authority: String,
    pub(crate) revision: u64,
    pub(crate) set: Moment,
    pub(crate) progress: ScheduleProgress,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Schedules {
    by_name: BTreeMap<String, Schedule>,
    /// Those that are not paused, by their next tick on the wall clock or on the cluster's.
    pub(crate) by_wall_clock: BTreeSet<(i64, String)>,
    pub(crate) by_cluster_clock: BTreeSet<(i64, String)>,
    /// How many of those act as each token.
    pub(crate) tokens: BTreeMap<String, u32>,
    pub(crate) paused: u32,
    pub(crate) failing: BTreeSet<String>,
    pub(crate) bytes: u64,
}

impl Schedule {
    pub(crate) fn is_cron(&self) -> bool {
        self.request.every.is_none()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.request.encoded_len() as u64 + PROGRESS_BYTES
    }

    /// The latest ticks, if so many in a row have been skipped that the job before them seems stuck.
    pub(crate) fn stuck(&self) -> Option<&Run> {
        let is_long = |run: &&Run| run.outcome() == TickOutcome::Skipped && run.ticks >= STUCK_TICKS;
        self.progress.runs.first().filter(is_long).filter(|_| !self.progress.paused)
    }

    /// The last run that has a result, if that is a failure.
    pub(crate) fn last_failure(&self) -> Option<&Run> {
        let has_result = |run: &&Run| {
            run.outcome() == TickOutcome::Refused || matches!(run.job_state(), JobState::Succeeded | JobState::Failed)
        };
        self.progress.runs.iter().find(has_result).filter(|run| run.job_state() != JobState::Succeeded)
    }
}

impl Schedules {
    pub(crate) fn get(&self, name: &str) -> Option<&Schedule> {
        self.by_name.get(name)
    }

    pub(crate) fn len(&self) -> usize {
        self.by_name.len()
    }

    /// Those whose names come after `name`, in order.
    pub(crate) fn after(&self, name: &str) -> impl Iterator<Item = &Schedule> + use<'_> {
        self.by_name.range::<str, _>((Bound::Excluded(name), Bound::Unbounded)).map(|(_, schedule)| schedule)
    }

    pub(super) fn records(&self) -> impl Iterator<Item = ScheduleRecord> {
        self.by_name.values().map(|it| ScheduleRecord {
            definition: Some(Definition {
                request: Some(it.request.clone()),
                token: it.token.clone(),
                authority: it.authority.clone(),
            }),
            revision: it.revision,
            set: Some(it.set),
            progress: Some(it.progress.clone()),
        })
    }

    pub(super) fn insert(&mut self, ScheduleRecord { definition, revision, set, progress }: ScheduleRecord) {
        let Definition { request, token, authority } = definition.unwrap_or_default();
        let (request, set, progress) =
            (request.unwrap_or_default(), set.unwrap_or_default(), progress.unwrap_or_default());
        self.remove(&request.name);
        self.add(Schedule { request, token, authority, revision, set, progress });
    }

    pub(super) fn update(&mut self, progress: ScheduleProgress) {
        if let Some(schedule) = self.remove(&progress.name) {
            self.add(Schedule { progress, ..schedule });
        }
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Schedule> {
        self.by_name.remove(name).inspect(|schedule| self.index(schedule, false))
    }

    fn add(&mut self, schedule: Schedule) {
        self.index(&schedule, true);
        self.by_name.insert(schedule.request.name.clone(), schedule);
    }

    fn index(&mut self, schedule: &Schedule, is_there: bool) {
        let (name, progress) = (&schedule.request.name, &schedule.progress);
        count(&mut self.bytes, schedule.bytes(), is_there);
        if !progress.problem.is_empty()
            || schedule.stuck().is_some()
            || (!progress.paused && schedule.last_failure().is_some())
        {
            set(&mut self.failing, name.clone(), is_there);
        }
        if progress.paused {
            return count(&mut self.paused, 1, is_there);
        }
        if let Some(tick) = progress.next_tick {
            let by_time = if schedule.is_cron() { &mut self.by_wall_clock } else { &mut self.by_cluster_clock };
            set(by_time, (tick, name.clone()), is_there);
        }
        let of_token = self.tokens.entry(schedule.token.clone()).or_default();
        count(of_token, 1, is_there);
        if *of_token == 0 {
            self.tokens.remove(&schedule.token);
        }
    }
}
