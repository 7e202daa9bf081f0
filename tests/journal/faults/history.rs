//! What the callers of one journal saw, and the checker that holds it against the journal's final records.

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use tidegate_proto::journal::v1::{NewEpochResponse, Record};

#[derive(Clone, Default)]
pub(super) struct History {
    pub(super) appends: Vec<Append>,
    pub(super) reads: Vec<Read>,
    pub(super) grants: Vec<NewEpochResponse>,
    /// The highest sequence that any caller has seen.
    pub(super) newest: u64,
}

/// One that was repeated until it had an answer. No two records are alike.
#[derive(Clone)]
pub(super) struct Append {
    pub(super) epoch: u64,
    pub(super) records: Vec<Bytes>,
    /// `newest` when it began.
    pub(super) after: u64,
    /// `None` if it was refused.
    pub(super) first: Option<u64>,
}

#[derive(Clone)]
pub(super) struct Read {
    pub(super) from: u64,
    /// `newest` when it began, if it went to the end of the journal.
    pub(super) must_reach: u64,
    pub(super) records: Vec<Record>,
}

impl History {
    pub(super) fn note_append(&mut self, append: Append) {
        self.newest = self.newest.max(append.first.map_or(0, |first| first + append.records.len() as u64 - 1));
        self.appends.push(append);
    }

    pub(super) fn note_read(&mut self, read: Read) {
        self.newest = self.newest.max(read.records.last().map_or(0, |last| last.sequence));
        self.reads.push(read);
    }

    /// Every broken promise, each as its kind and then its details.
    pub(super) fn violations(&self, log: &[Record]) -> Vec<String> {
        let mut found = Vec::new();
        let mut require =
            |holds: bool, violation: std::fmt::Arguments| found.extend((!holds).then(|| violation.to_string()));
        let at = |sequence: u64| log.get((sequence as usize).wrapping_sub(1)).map(|record| &record.data);

        let acknowledged = || self.appends.iter().filter_map(|append| Some((append, append.first?)));
        let (wanted, mut seen): (HashSet<_>, _) =
            (acknowledged().flat_map(|(append, _)| &append.records).collect(), HashSet::new());
        for (record, place) in log.iter().zip(1..) {
            require(record.sequence == place, format_args!("gap: record {place} has sequence {}", record.sequence));
            require(seen.insert(&record.data), format_args!("twice: record {place} is a copy"));
            require(wanted.contains(&record.data), format_args!("unwanted: record {place} was never acknowledged"));
        }

        let mut starts = BTreeMap::from([(0, 0)]);
        for NewEpochResponse { epoch, last_sequence } in &self.grants {
            require(starts.insert(*epoch, *last_sequence).is_none(), format_args!("shared: epoch {epoch}"));
        }
        for (append, first) in acknowledged() {
            let (epoch, last) = (append.epoch, first + append.records.len() as u64 - 1);
            require((first..=last).map(at).eq(append.records.iter().map(Some)), format_args!("lost: {first}-{last}"));
            require(first > append.after, format_args!("reordered: {first} began after {} was seen", append.after));
            let is_in_epoch = starts.get(&epoch).is_some_and(|&start| start < first)
                && starts.range(epoch + 1..).next().is_none_or(|(_, &end)| last <= end);
            require(is_in_epoch, format_args!("fenced: {first}-{last} lies outside its epoch {epoch}"));
        }

        for Read { from, must_reach, records } in &self.reads {
            for (record, due) in records.iter().zip(*from..) {
                require(
                    record.sequence == due && at(due) == Some(&record.data),
                    format_args!("differs: a read of {due}"),
                );
            }
            let reached = from + records.len() as u64 - 1;
            require(
                reached >= *must_reach,
                format_args!("stale: a read ended at {reached} after {must_reach} was seen"),
            );
        }
        found
    }
}

#[test]
fn the_checker_names_each_kind_of_broken_promise() {
    let log: Vec<_> =
        ["a", "b", "c"].into_iter().zip(1..).map(|(data, sequence)| Record { sequence, data: data.into() }).collect();
    let append = |epoch, data: &'static str, after, first| Append { epoch, records: vec![data.into()], after, first };
    let sound = History {
        appends: vec![
            append(0, "a", 0, Some(1)),
            append(0, "b", 1, Some(2)),
            append(1, "c", 2, Some(3)),
            append(0, "d", 3, None),
        ],
        reads: vec![Read { from: 1, must_reach: 2, records: log[..2].to_vec() }],
        grants: vec![NewEpochResponse { epoch: 1, last_sequence: 2 }],
        newest: 3,
    };
    assert_eq!(sound.violations(&log), [""; 0]);

    type Plant = fn(&mut History, &mut Vec<Record>);
    let plants: [(&str, Plant); 9] = [
        ("gap", |_, log| log[2].sequence = 4),
        ("twice", |_, log| log.push(Record { sequence: 4, data: "a".into() })),
        ("unwanted", |_, log| log.push(Record { sequence: 4, data: "d".into() })),
        ("lost", |_, log| log.truncate(2)),
        ("shared", |history, _| history.grants.push(history.grants[0])),
        ("reordered", |history, _| history.appends[1].after = 2),
        ("fenced", |history, _| history.appends[2].epoch = 0),
        ("differs", |history, _| history.reads[0].records[1].data = "c".into()),
        ("stale", |history, _| history.reads[0].must_reach = 3),
    ];
    for (kind, plant) in plants {
        let (mut history, mut log) = (sound.clone(), log.clone());
        plant(&mut history, &mut log);
        let found = history.violations(&log);
        assert!(found.len() == 1 && found[0].starts_with(kind), "{kind}: {found:?}");
    }
}
