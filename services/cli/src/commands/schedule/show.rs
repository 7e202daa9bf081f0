//! Shows schedules.

use std::io::{self, Write};

use jiff::tz::TimeZone;
use prost_types::Timestamp;
use tidegate_proto::schedules::v1::{Run, Schedule, TickCounts, TickOutcome};

use crate::commands::tasks::words;
use crate::output::{self, enum_words};

pub(super) fn one(schedule: &Schedule) -> io::Result<()> {
    let TickCounts { submitted, skipped, missed, refused } = schedule.counts.unwrap_or_default();
    let mut facts = vec![
        ("schedule", schedule.name.clone()),
        ("state", state(schedule).to_owned()),
        ("problem", schedule.problem.clone()),
        ("when", when(schedule)),
        ("overlap", enum_words(schedule.overlap().as_str_name(), "OVERLAP_")),
        ("catch-up", span(schedule.catch_up)),
        ("token", schedule.token.clone()),
        ("ticks", format!("{submitted} submitted, {skipped} skipped, {missed} missed, {refused} refused")),
    ];
    let labels = ["next"].into_iter().chain(std::iter::repeat(""));
    facts.extend(labels.zip(&schedule.next_times).map(|(label, at)| (label, time(schedule, Some(*at)))));
    output::facts(&facts)?;
    if schedule.runs.is_empty() {
        return Ok(());
    }
    writeln!(io::stdout())?;
    let row = |run: &Run| {
        let detail = if run.ticks == 0 { "triggered" } else { &run.detail };
        vec![time(schedule, run.time), result(run), run.job_id.clone(), detail.to_owned()]
    };
    output::table(&["TIME", "RESULT", "JOB", "DETAIL"], schedule.runs.iter().map(row))
}

pub(super) fn table(schedules: &[Schedule]) -> io::Result<()> {
    let row = |it: &Schedule| {
        let (next, last) = (time(it, it.next_times.first().copied()), it.runs.first().map(result).unwrap_or_default());
        vec![it.name.clone(), state(it).to_owned(), when(it), next, last, it.problem.clone()]
    };
    output::table(&["SCHEDULE", "STATE", "WHEN", "NEXT", "LAST RUN", "PROBLEM"], schedules.iter().map(row))
}

fn state(schedule: &Schedule) -> &'static str {
    if schedule.paused { "paused" } else { "active" }
}

fn when(schedule: &Schedule) -> String {
    match schedule.every {
        Some(_) => format!("every {}", span(schedule.every)),
        None => format!("{} ({})", schedule.cron, schedule.time_zone),
    }
}

fn result(run: &Run) -> String {
    match (run.outcome(), enum_words(run.outcome().as_str_name(), "_OUTCOME_")) {
        (TickOutcome::Submitted, _) => words::state(run.job_state().as_str_name()),
        (_, outcome) if run.ticks > 1 => format!("{outcome} {} times", run.ticks),
        (_, outcome) => outcome,
    }
}

fn span(span: Option<prost_types::Duration>) -> String {
    span.and_then(|span| span.try_into().ok())
        .map(|span| humantime::format_duration(span).to_string())
        .unwrap_or_default()
}

/// On the clock of the schedule's zone, since that is what its cron is about.
fn time(schedule: &Schedule, at: Option<Timestamp>) -> String {
    let zone = TimeZone::get(&schedule.time_zone).ok().filter(|_| schedule.time_zone != "UTC");
    match zone.zip(at.and_then(|at| jiff::Timestamp::from_second(at.seconds).ok())) {
        Some((zone, instant)) => instant.display_with_offset(zone.to_offset(instant)).to_string(),
        None => words::time(at),
    }
}
