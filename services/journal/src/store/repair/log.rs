//! Keeps a damaged log's entries up to the first that is lost. Later ones were made on top of it, so they go too.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use prost::Message;
use tidegate_proto::internal::journal::v1::entry::Payload;
use tidegate_proto::internal::journal::v1::write::Change;
use tidegate_proto::internal::journal::v1::{Batch, Checkpoint, Entry, LogFrame, LogId, Membership, Vote};

use super::{Finding, beyond_repair, sound};
use crate::disk::{Volume, frame};
use crate::store::identity::random_id;
use crate::store::log::recovery::recover;
use crate::store::log::{DIRECTORY, Log, id_of};

/// Where the new log is written, before it takes the place of the old.
const DRAFT: &str = "repair";

pub(super) struct SalvagedLog {
    is_damaged: bool,
    applied: Option<LogId>,
    /// Those that follow the checkpoint with no gap.
    entries: Vec<Entry>,
    vote: Vote,
}

impl SalvagedLog {
    pub(super) fn read(
        volume: &Volume,
        checkpoint: Option<&Checkpoint>,
        findings: &mut Vec<Finding>,
    ) -> io::Result<Self> {
        let applied = checkpoint.and_then(|checkpoint| checkpoint.applied);
        let (mut found, mut last) = (BTreeMap::new(), LogFrame::default());
        // Whether there are unreadable bytes after the last entry that was read.
        let mut end_is_lost = false;
        let names = Vec::from_iter(volume.list(DIRECTORY)?.into_iter().filter(|name| name.ends_with(".log")));
        let mut last_entry_at = (0, 0);
        for (position, name) in names.iter().enumerate() {
            let Some(file) = volume.open(&format!("{DIRECTORY}/{name}"))? else { continue };
            let (bytes, mut end) = (sound(file.read_all())?.unwrap_or_default(), 0);
            for (offset, payload) in frame::salvage(&bytes) {
                let Ok(mut frame) = LogFrame::decode(payload) else { continue };
                end_is_lost = (end_is_lost || offset > end) && frame.entries.is_empty();
                end = offset + frame::HEADER_BYTES + payload.len();
                if !frame.entries.is_empty() {
                    last_entry_at = (position, offset as u64);
                }
                found.split_off(&frame.truncate_from.unwrap_or(u64::MAX));
                found.extend(frame.entries.drain(..).map(|entry| (id_of(&entry).index, entry)));
                last = frame;
            }
            end_is_lost |= bytes[end..].iter().any(|byte| *byte != 0);
        }
        if last.purged.map(|id| id.index) > applied.map(|id| id.index) {
            return Err(beyond_repair(volume));
        }

        let first = applied.map_or(0, |id| id.index + 1);
        let mut later = found.split_off(&first);
        let entries: Vec<_> = (first..).map_while(|index| later.remove(&index)).collect();
        let damage = match sound(recover(volume))? {
            Ok(_) if names.is_empty() => Some(volume.damage(DIRECTORY, 0, "its files are missing")),
            outcome => outcome.err(),
        };
        let is_damaged = damage.is_some();
        if let Some(damage) = damage {
            // A sound frame after the damage, and no gap, show that it hid nothing that the checkpoint lacks.
            let in_file = |name: &String| damage.file.ends_with(name);
            let is_followed = names.iter().position(in_file).is_some_and(|file| (file, damage.offset) < last_entry_at);
            let may_be_cut = end_is_lost || !is_followed;
            findings.push(if later.is_empty() && !may_be_cut {
                Finding::harmless(
                    damage,
                    "the checkpoint has all that was there, so the log is written anew without it",
                )
            } else {
                Finding { damage, remedy: describe_loss(entries.last(), later.values()), drops_data: true }
            });
        }
        let newest = entries.last().map(id_of).or(applied).unwrap_or_default();
        let term = last.vote.map_or(0, |vote| vote.term).max(newest.term) + 1;
        Ok(Self { is_damaged, applied, entries, vote: Vote { term, candidate: newest.leader, committed: false } })
    }

    pub(super) fn membership(&self) -> Option<Membership> {
        self.entries.iter().rev().find_map(|entry| match &entry.payload {
            Some(Payload::Membership(membership)) => Some(membership.clone()),
            _ => None,
        })
    }

    /// The old log is kept, in a directory whose name begins with `damaged-`.
    pub(super) async fn apply(self, volume: &Volume) -> io::Result<()> {
        if !self.is_damaged {
            return Ok(());
        }
        let aside = format!("damaged-{:016x}", random_id());
        volume.create_directory(&aside)?;
        let draft = volume.below(&format!("{aside}/{DRAFT}"))?;
        let log = Log::start(&draft, Default::default())?;
        if let Some(applied) = self.applied {
            log.purge(applied);
        }
        log.save_vote(self.vote).await?;
        for entry in self.entries {
            log.append(vec![entry], Box::new(drop)).await?;
        }
        log.close().await?;
        if volume.list("")?.iter().any(|name| name == DIRECTORY) {
            volume.rename(DIRECTORY, &format!("{aside}/{DIRECTORY}"))?;
        }
        volume.rename(&format!("{aside}/{DRAFT}/{DIRECTORY}"), DIRECTORY)?;
        volume.sync_directory(&aside)?;
        volume.sync_directory("")
    }
}

fn describe_loss<'a>(last_kept: Option<&Entry>, dropped: impl Iterator<Item = &'a Entry>) -> String {
    let batch_of = |entry: &Entry| match &entry.payload {
        Some(Payload::Batch(batch)) => Batch::decode(batch.clone()).ok(),
        _ => None,
    };
    let (mut writes, mut whose) = (0, BTreeSet::new());
    for write in dropped.filter_map(batch_of).flat_map(|batch| batch.writes) {
        writes += 1;
        match write.change {
            _ if write.system => _ = whose.insert("jobs and durable calls".to_owned()),
            Some(Change::Append(append)) => _ = whose.insert(format!("journal {:?}", append.journal)),
            _ => {}
        }
    }
    let since = last_kept.and_then(batch_of).map_or("the last checkpoint".to_owned(), |batch| {
        prost_types::Timestamp { seconds: (batch.time / 1000) as i64, nanos: 0 }.to_string()
    });
    let whose = if whose.is_empty() { String::new() } else { format!(" ({})", Vec::from_iter(whose).join(", ")) };
    format!(
        "all that was written after {since} is dropped: the writes in the damaged part, and {writes} later ones{whose}; \
         calls that were accepted since then are lost, and those that were answered since then may run again"
    )
}
