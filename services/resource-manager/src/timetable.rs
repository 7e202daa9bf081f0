//! When a schedule ticks.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use tidegate_proto::schedules::v1::SetScheduleRequest;

use crate::time::{SECOND, millis};

const FIELDS: [(&str, &str); 5] = [
    ("minute", "0 to 59"),
    ("hour", "0 to 23"),
    ("day of the month", "1 to 31"),
    ("month", "1 to 12, or JAN to DEC"),
    ("day of the week", "0 to 7, or SUN to SAT"),
];
const MAX_CRON_BYTES: usize = 512;

/// Its times are milliseconds: since 1970 for `Cron`, and on the cluster's clock for `Every`.
pub(crate) enum Timetable {
    Cron(Box<Cron>, TimeZone),
    Every(i64),
}

impl Timetable {
    pub(crate) fn of(request: &SetScheduleRequest) -> Result<Self, String> {
        match (request.cron.trim(), request.every) {
            (cron, every) if cron.is_empty() == every.is_none() => Err("it needs either a cron or an every".to_owned()),
            (_, Some(_)) if !request.time_zone.is_empty() => {
                Err("every does not follow the clock, so it has no time zone; use a cron".to_owned())
            }
            (_, Some(every)) => match millis(Some(every)).unwrap_or(0) {
                period @ SECOND.. => Ok(Self::Every(period as i64)),
                period => Err(format!("every must be 1s or more, not {:?}", Duration::from_millis(period))),
            },
            (cron, None) => Ok(Self::Cron(Box::new(parse(cron)?), zone(&request.time_zone)?)),
        }
    }

    /// The first tick after `time`, which for `Every` must itself be a tick or the start.
    pub(crate) fn after(&self, time: i64) -> Option<i64> {
        let (cron, zone) = match self {
            Self::Every(period) => return Some(time + period),
            Self::Cron(cron, zone) => (cron, zone),
        };
        // On the clock's face, since the library would run a wildcard's times twice in an hour that is repeated.
        let mut face = zone.to_datetime(Timestamp::from_millisecond(time.div_euclid(1000) * 1000).ok()?);
        loop {
            face = cron.find_next_occurrence(&face, false).ok()?;
            let tick = instant(face, zone)?.as_millisecond();
            if tick > time {
                return Some(tick);
            }
        }
    }
}

/// A time that is skipped comes right after the gap, and one that is repeated the first time round.
fn instant(face: DateTime, zone: &TimeZone) -> Option<Timestamp> {
    let readings = zone.to_ambiguous_timestamp(face);
    let earlier = readings.earlier().ok()?;
    match readings.offset() {
        AmbiguousOffset::Gap { .. } => Some(zone.following(earlier).next()?.timestamp()),
        _ => Some(earlier),
    }
}

fn zone(name: &str) -> Result<TimeZone, String> {
    if name.is_empty() {
        return Ok(TimeZone::UTC);
    }
    TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        format!("{:?} is no time zone; write one such as Europe/Berlin", &name[..name.floor_char_boundary(64)])
    })
}

fn parse(text: &str) -> Result<Cron, String> {
    if text.len() > MAX_CRON_BYTES {
        return Err(format!("its cron has {} bytes, and the limit is {MAX_CRON_BYTES}", text.len()));
    }
    let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).build();
    let steps = text.split_whitespace().zip(FIELDS).zip([60, 24, 31, 12, 7]);
    for ((field, (name, _)), most) in steps {
        if field.split(',').any(|part| part.split_once('/').and_then(|(_, step)| step.parse().ok()) > Some(most)) {
            return Err(format!("in its cron, {field:?} steps over all of the {name}'s values; use every"));
        }
    }
    parser.parse(text).map_err(|error| {
        let fields: Vec<_> = text.split_whitespace().collect();
        if fields.len() != FIELDS.len() {
            return format!(
                "its cron {text:?} needs five fields (minute, hour, day of the month, month and day of the week), or a \
                 name such as @daily; for seconds, use every"
            );
        }
        // The library does not say which field it means.
        let is_wrong = |place: &usize| {
            let mut alone = ["*"; FIELDS.len()];
            alone[*place] = fields[*place];
            parser.parse(&alone.join(" ")).is_err()
        };
        match (0..FIELDS.len()).find(is_wrong).map(|place| (fields[place], FIELDS[place])) {
            Some((field, (name, range))) => {
                format!("in its cron, {field:?} is no {name}; write {range}, and each range from low to high")
            }
            None => format!("its cron {text:?} is wrong ({error})"),
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn timetable(cron: &str, zone: &str) -> Result<Timetable, String> {
        Timetable::of(&SetScheduleRequest { cron: cron.into(), time_zone: zone.into(), ..Default::default() })
    }

    #[test]
    fn a_mistake_is_named_with_its_field() {
        for (cron, zone, expected) in [
            ("", "", "either a cron or an every"),
            ("61 * * * *", "", "\"61\" is no minute; write 0 to 59"),
            ("*/90 * * * *", "", "steps over all of the minute's values; use every"),
            ("0 24 * * *", "", "\"24\" is no hour"),
            ("0 0 * Janvier *", "", "\"Janvier\" is no month"),
            ("0 0 * * 8", "", "\"8\" is no day of the week"),
            ("*/0 * * * *", "", "\"*/0\" is no minute"),
            ("0 0 0 * * *", "", "needs five fields"),
            ("@reboot", "", "needs five fields"),
            ("@daily", "Europe/Berlinn", "\"Europe/Berlinn\" is no time zone"),
            ("@daily", "Etc/Unknown", "is no time zone"),
        ] {
            let fault = timetable(cron, zone).err().unwrap();
            assert!(fault.contains(expected), "{cron:?} gave {fault}");
        }
        assert!(timetable(" 0\u{a0}3 * *\tmon-fri ", "europe/berlin").is_ok());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_is_refused_or_ticks_forward(
            cron in "(([*]|[0-9]{1,2}|L|mon|é)([-/,#][0-9]{1,3})?W? ){5}",
            time in 0..4_000_000_000_000_i64,
        ) {
            if let Some(tick) = timetable(&cron, "Australia/Lord_Howe").ok().and_then(|it| it.after(time)) {
                prop_assert!(tick > time && tick % 60_000 == 0);
            }
        }
    }
}
