//! The simulation's schedules, with gateways that are slow, repeat themselves and outlive managers.

use std::collections::BTreeSet;

use tidegate_proto::internal::schedules::v1::{Decline, DueTick};
use tidegate_proto::schedules::v1::{Overlap, SetScheduleRequest};

use super::Simulation;
use crate::scheduler::tests::schedules::{cron, every, owner};
use crate::state::State;
use crate::time::SECOND;

const PERIOD: u64 = 2 * SECOND;
const PERIODIC: [(&str, Overlap); 3] = [("skip", Overlap::Skip), ("queue", Overlap::Queue), ("allow", Overlap::Allow)];

#[derive(Default)]
pub(super) struct Ticks {
    offered: Vec<DueTick>,
    /// The ticks that have made jobs, before and after the commit.
    submitted: Vec<(String, i64)>,
    made: BTreeSet<(String, i64)>,
    pub(super) seen: BTreeSet<&'static str>,
}

impl Ticks {
    pub(super) fn crash(&mut self) {
        self.submitted.clear();
    }

    pub(super) fn check(&mut self, state: &State) {
        for tick in self.submitted.drain(..) {
            assert!(self.made.insert(tick.clone()), "{tick:?} made two jobs");
        }
        for schedule in state.schedules.after("") {
            let (name, counts) = (&schedule.request.name, schedule.progress.counts.unwrap_or_default());
            assert_eq!(counts.submitted as usize, self.made.iter().filter(|(of, _)| of == name).count());
            let accounted = counts.submitted + counts.skipped + counts.missed + counts.refused;
            let next = (schedule.set.at + (accounted + 1) * PERIOD) as i64;
            assert!(schedule.is_cron() || schedule.progress.next_tick == Some(next), "{name} lost count of a tick");

            let jobs = || state.jobs.values().filter(|job| job.header.schedule == *name && !job.has_ended());
            match schedule.request.overlap() {
                Overlap::Queue => assert!(jobs().skip(1).all(|job| !job.task(0).assigned), "a queued job overtook"),
                Overlap::Skip => assert!(jobs().count() <= 1, "a tick was not skipped"),
                _ => {}
            }
            let cases = [
                (counts.skipped > 0, "a skipped tick"),
                (counts.missed > 0, "a missed tick"),
                (name == "queue" && jobs().count() > 1, "a queued tick"),
                (schedule.is_cron() && counts.submitted > 1, "a cron's ticks"),
            ];
            self.seen.extend(cases.into_iter().filter(|(holds, _)| *holds).map(|(_, case)| case));
        }
    }
}

impl Simulation {
    pub(super) fn set_schedules(&mut self) {
        for (name, overlap) in PERIODIC {
            self.rig.set(SetScheduleRequest { name: name.into(), ..every(PERIOD, overlap) });
        }
        self.rig.set(SetScheduleRequest { overlap: Overlap::Allow.into(), ..cron("* * * * *", "") });
    }

    pub(super) fn tick_step(&mut self) {
        let offered = &self.ticks.offered;
        let due = self.random.choice(&offered[offered.len().saturating_sub(4)..]).cloned();
        match (self.random.u8(..20), due) {
            (0..2, _) => self.rig.set_wall_clock(self.rig.scheduler.now.wall + self.random.i64(-150_000..250_000)),
            (2, _) => self.rig.scheduler.pause_schedule("s", self.random.u8(..3) == 0, &owner()).unwrap(),
            (3, Some(due)) => {
                let decline = self.random.choice([Decline::ForNow, Decline::Tick]).unwrap();
                self.rig.scheduler.decline_tick(&due.tick.unwrap(), decline, "no route".into());
            }
            (4..14, Some(due)) => match (self.rig.submit_tick(&due), due.tick.unwrap()) {
                (Ok(_), tick) => self.ticks.submitted.push((tick.schedule, tick.due.unwrap())),
                (Err(_), _) => _ = self.ticks.seen.insert("a stale tick"),
            },
            _ => self.ticks.offered.extend(self.rig.scheduler.take_ticks()),
        }
    }
}
