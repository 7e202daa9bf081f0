//! Schedules, through changes of the clock, outages and failovers.

use jiff::Timestamp;
use tidegate_proto::internal::schedules::v1::{Actor, Decline, Definition};
use tidegate_proto::schedules::v1::{Overlap, Schedule, SetScheduleRequest, TickOutcome};
use tidegate_proto::tasks::v1::JobState;
use tidegate_proto::tasks::v1::outcome::End::ExitCode;

use super::rig::{Rig, reason};
use super::specs::{command, job};
use crate::time::{DAY, MINUTE, SECOND, duration, unix_millis};

const HOUR: u64 = 60 * MINUTE;

fn instant(text: &str) -> i64 {
    text.parse::<Timestamp>().unwrap().as_millisecond()
}

pub(super) fn cron(cron: &str, zone: &str) -> SetScheduleRequest {
    let job = Some(job([command()]));
    SetScheduleRequest { name: "s".into(), job, cron: cron.into(), time_zone: zone.into(), ..Default::default() }
}

pub(super) fn every(period: u64, overlap: Overlap) -> SetScheduleRequest {
    SetScheduleRequest { every: Some(duration(period)), overlap: overlap.into(), ..cron("", "") }
}

pub(super) fn owner() -> Actor {
    Actor { token: "ops".into(), is_admin: false }
}

impl Rig {
    fn with_schedule(now: &str, request: SetScheduleRequest) -> Self {
        let mut rig = Self::with_slots(4);
        rig.set_wall_clock(instant(now));
        rig.set(request);
        rig.settle();
        rig
    }

    pub(super) fn set(&mut self, request: SetScheduleRequest) {
        let definition = Definition { request: Some(request), token: owner().token, authority: String::new() };
        self.scheduler.set_schedule(definition, &owner()).unwrap();
    }

    fn shown(&self) -> Schedule {
        self.view().schedule(self.scheduler.schedule("s").unwrap())
    }

    /// Submitted, skipped and missed.
    fn counts(&self) -> [u64; 3] {
        self.shown().counts.map(|counts| [counts.submitted, counts.skipped, counts.missed]).unwrap()
    }

    /// Submits what is due, and gives the jobs' ids.
    fn tick(&mut self) -> Vec<String> {
        let mut ids = Vec::new();
        loop {
            ids.extend(self.scheduler.take_ticks().iter().map(|due| self.submit_tick(due).unwrap()));
            self.settle();
            if self.scheduler.until_next_tick().is_none_or(|wait| wait > 0) {
                return ids;
            }
        }
    }

    /// Lets time pass by the minute with jobs that end at once, and gives the UTC day and time of each.
    fn live(&mut self, millis: u64) -> Vec<String> {
        let mut times = Vec::new();
        for _ in 0..millis / MINUTE {
            self.advance(MINUTE);
            for _ in self.tick() {
                times.push(
                    Timestamp::from_millisecond(self.scheduler.now.wall).unwrap().strftime("%d %H:%M").to_string(),
                );
                self.finish(ExitCode(0));
            }
        }
        times
    }
}

#[test]
fn a_time_that_daylight_saving_skips_runs_after_the_gap_and_one_that_it_repeats_runs_once() {
    let (berlin, lord_howe) = ("Europe/Berlin", "Australia/Lord_Howe");
    let cases: [(_, _, _, _, &[&str]); 8] = [
        // At 01:00 UTC, 02:00 becomes 03:00.
        (berlin, "30 2 * * *", "2027-03-27T00:00Z", 72, &["27 01:30", "28 01:00", "29 00:30"]),
        (berlin, "*/30 * * * *", "2027-03-28T00:00Z", 2, &["28 00:30", "28 01:00", "28 01:30", "28 02:00"]),
        // At 01:00 UTC, 03:00 becomes 02:00.
        (berlin, "30 2 * * *", "2027-10-30T00:00Z", 72, &["30 00:30", "31 00:30", "01 01:30"]),
        (berlin, "*/30 * * * *", "2027-10-31T00:00Z", 2, &["31 00:30", "31 02:00"]),
        // At 15:30 UTC, 02:00 becomes 02:30.
        (lord_howe, "15 2 * * *", "2027-10-01T00:00Z", 72, &["01 15:45", "02 15:30", "03 15:15"]),
        (lord_howe, "*/20 * * * *", "2027-10-02T15:00Z", 1, &["02 15:10", "02 15:30", "02 15:40", "02 16:00"]),
        // At 15:00 UTC, 02:00 becomes 01:30.
        (lord_howe, "45 1 * * *", "2027-04-02T00:00Z", 72, &["02 14:45", "03 14:45", "04 15:15"]),
        (lord_howe, "*/20 * * * *", "2027-04-03T14:30Z", 1, &["03 14:40", "03 15:30"]),
    ];
    for (zone, expression, start, hours, expected) in cases {
        let mut rig = Rig::with_schedule(start, cron(expression, zone));
        let foretold = rig.shown().next_times.into_iter().map(|time| Timestamp::from_second(time.seconds).unwrap());
        let foretold: Vec<_> = foretold.map(|time| time.strftime("%d %H:%M").to_string()).collect();
        assert_eq!(rig.live(hours * HOUR), expected, "{expression} in {zone} from {start}");
        assert_eq!(
            (foretold.len(), &foretold[..expected.len()]),
            (5, &Vec::from_iter(expected.iter().map(|it| it.to_string()))[..])
        );
        assert_eq!(rig.counts(), [expected.len() as u64, 0, 0]);
    }
}

#[test]
fn a_tick_during_an_earlier_job_is_skipped_queued_or_allowed() {
    for (overlap, jobs, running) in [(Overlap::Unspecified, 1, 1), (Overlap::Queue, 3, 1), (Overlap::Allow, 3, 3)] {
        let mut rig = Rig::with_schedule("2027-01-01T00:00Z", every(10 * SECOND, overlap));
        rig.advance(10 * SECOND - 1);
        assert_eq!(rig.tick(), [""; 0]);
        let mut made = Vec::new();
        for pause in [1, 10 * SECOND, 10 * SECOND] {
            rig.advance(pause);
            made.extend(rig.tick());
        }
        assert_eq!((rig.counts(), rig.running().len()), ([jobs, 3 - jobs, 0], running));
        // A queued job runs in its turn, however the one before it ended.
        assert_eq!(made.iter().map(|_| rig.finish(ExitCode(1))).collect::<Vec<_>>(), made);
        assert_eq!(rig.shown().runs.last().unwrap().job_state(), JobState::Failed);
    }
}

#[test]
fn a_queue_behind_a_job_that_never_ends_is_bounded() {
    let mut rig = Rig::with_schedule("2027-01-01T00:00Z", every(SECOND, Overlap::Queue));
    for _ in 0..120 {
        rig.advance(SECOND);
        rig.tick();
    }
    assert_eq!(rig.counts(), [100, 20, 0]);
}

#[test]
fn after_an_outage_of_a_week_only_the_latest_tick_runs_and_only_within_the_catch_up() {
    let strict = SetScheduleRequest { catch_up: Some(duration(HOUR)), ..cron("@daily", "") };
    for (request, counts) in [
        (cron("@daily", ""), [1, 0, 6]),
        (cron("* * * * *", ""), [1, 0, 7 * 1440 + 119]),
        (every(HOUR, Overlap::Queue), [1, 0, 7 * 24 + 1]),
        (strict, [0, 0, 7]),
        (cron("0 0 2 * *", ""), [0, 0, 1]),
    ] {
        let mut rig = Rig::with_schedule("2027-01-01T00:00Z", request.clone());
        rig.advance(7 * DAY + 2 * HOUR);
        rig.fail_over();
        assert_eq!((rig.tick().len() as u64, rig.counts()), (counts[0], counts), "{request:?}");
        let missed = rig.shown().runs.pop().unwrap();
        assert_eq!((missed.outcome(), missed.ticks), (TickOutcome::Missed, counts[2]));
        assert!(unix_millis(rig.shown().next_times[0]) > rig.scheduler.now.wall);
    }
}

#[test]
fn a_wall_clock_that_is_set_back_repeats_no_tick() {
    let mut rig = Rig::with_schedule("2027-01-01T00:30Z", cron("@hourly", ""));
    assert_eq!(rig.live(2 * HOUR), ["01 01:00", "01 02:00"]);
    rig.set_wall_clock(instant("2027-01-01T00:40Z"));
    assert_eq!(rig.live(3 * HOUR), ["01 03:00"]);
}

#[test]
fn a_wall_clock_that_was_a_year_ahead_does_not_leave_a_schedule_waiting_for_a_year() {
    let mut rig = Rig::with_schedule("2027-01-01T00:30Z", cron("@hourly", ""));
    assert_eq!(rig.live(HOUR), ["01 01:00"]);
    rig.set_wall_clock(instant("2028-01-01T00:30Z"));
    assert_eq!(rig.live(MINUTE).len(), 1);
    rig.set_wall_clock(instant("2027-01-01T01:40Z"));
    assert_eq!(rig.live(2 * HOUR), ["01 02:00", "01 03:00"]);
}

#[test]
fn a_wall_clock_that_ticked_for_hours_a_year_ahead_does_not_either() {
    let mut rig = Rig::with_schedule("2027-01-01T00:30Z", cron("@hourly", ""));
    rig.set_wall_clock(instant("2028-01-01T00:30Z"));
    assert_eq!(rig.live(20 * HOUR).len(), 21);
    rig.set_wall_clock(instant("2027-01-01T20:40Z"));
    assert_eq!(rig.live(2 * HOUR), ["01 21:00", "01 22:00"]);
}

#[test]
fn every_pays_no_heed_to_the_wall_clock() {
    let mut rig = Rig::with_schedule("2027-01-01T00:00Z", every(HOUR, Overlap::Skip));
    for wall in ["2030-01-01T00:00Z", "2020-01-01T00:00Z"] {
        rig.set_wall_clock(instant(wall));
        assert_eq!(rig.live(HOUR), ["01 01:00"]);
    }
    assert_eq!(rig.counts(), [2, 0, 0]);
}

#[test]
fn a_failover_at_any_point_of_a_tick_leaves_one_job() {
    for steps_before in 0..4 {
        let allowed = SetScheduleRequest { overlap: Overlap::Allow.into(), ..cron("@hourly", "") };
        let mut rig = Rig::with_schedule("2027-01-01T00:59Z", allowed);
        rig.advance(MINUTE);
        let offered = if steps_before > 0 { rig.scheduler.take_ticks() } else { Vec::new() };
        if steps_before > 1 {
            rig.submit_tick(&offered[0]).unwrap();
        }
        if steps_before > 2 {
            rig.commit();
        }
        rig.fail_over();
        // The gateway that had it tries again, and another is offered it too.
        let again = rig.scheduler.take_ticks();
        let refusals: Vec<_> = offered.iter().chain(&again).filter_map(|due| rig.submit_tick(due).err()).collect();
        assert!(refusals.iter().all(|refusal| reason(refusal) == Some("SCHEDULE_CHANGED")));
        rig.wait(SECOND);
        assert_eq!((rig.scheduler.state.jobs.len(), rig.counts()), (1, [1, 0, 0]), "after {steps_before} steps");
    }
}

#[test]
fn a_pause_runs_none_of_its_ticks_and_setting_it_again_costs_no_tick() {
    let mut rig = Rig::with_schedule("2027-01-01T00:30Z", cron("@hourly", ""));
    rig.scheduler.pause_schedule("s", true, &owner()).unwrap();
    rig.set(cron("@hourly", ""));
    assert_eq!(rig.live(2 * HOUR), [""; 0]);
    rig.scheduler.pause_schedule("s", false, &owner()).unwrap();
    assert_eq!(rig.live(HOUR), ["01 03:00"]);
    rig.advance(30 * MINUTE);
    rig.set(cron("@hourly", ""));
    assert_eq!((rig.tick().len(), rig.counts()), (1, [2, 0, 0]));
}

#[test]
fn a_refused_tick_is_shown_and_a_removed_token_pauses_the_schedule() {
    let mut rig = Rig::with_schedule("2027-01-01T00:00Z", every(MINUTE, Overlap::Skip));
    rig.advance(MINUTE);
    let tick = rig.scheduler.take_ticks().remove(0).tick.unwrap();
    rig.scheduler.decline_tick(&tick, Decline::Tick, "no such method".into());
    let run = rig.shown().runs.remove(0);
    assert_eq!((run.outcome(), run.detail.as_str()), (TickOutcome::Refused, "no such method"));
    assert_eq!(rig.live(MINUTE).len(), 1);

    rig.scheduler.pause_schedules_of("ops");
    assert!(rig.shown().paused && rig.shown().problem.starts_with("its token \"ops\" has been removed"));
    assert_eq!(rig.live(HOUR), [""; 0]);
    let stranger = Actor { token: "ci".into(), is_admin: false };
    assert_eq!(rig.scheduler.delete_schedule("s", &stranger).unwrap_err().reason().name(), "SCHEDULE_FOREIGN");
}

#[test]
fn a_schedule_that_keeps_being_skipped_is_failing() {
    let mut rig = Rig::with_schedule("2030-01-01T00:00:00Z", every(MINUTE, Overlap::Skip));
    for ticks in 1..=4 {
        rig.wait(MINUTE);
        rig.tick();
        let is_failing = rig.scheduler.state.schedules.failing.contains("s");
        assert_eq!((rig.shown().problem.contains("has not ended"), is_failing), (ticks == 4, ticks == 4));
    }
}
