//! Checks every frame of a data directory, without changing it.

use std::io;

use super::segments::Segments;
use super::{Contents, checkpoint, identity};
use crate::disk::{Damage, Volume};

/// What a check of a data directory found.
#[derive(Debug, Default)]
pub struct Report {
    /// The first damage in each file that has any.
    pub damage: Vec<Damage>,
    /// The end of the log, if a crash tore it. It was never acknowledged, and the next start drops it.
    pub torn_tail: Option<Damage>,
    /// The entries of the log that were checked.
    pub log_entries: u64,
    /// The segments that were checked. Records that are newer than the last checkpoint are checked in the log.
    pub segments: u64,
    /// The bytes of those segments.
    pub segment_bytes: u64,
}

pub(crate) fn verify(volume: &Volume) -> io::Result<Report> {
    let mut report = Report::default();
    if let Some(contents) = report.note(Contents::read(volume))? {
        (report.log_entries, report.torn_tail) = (contents.log.index.len() as u64, contents.log.torn);
    } else {
        report.note(identity::load(volume))?;
        report.note(super::recover(volume))?;
    }

    let segments = Segments::new(volume.clone());
    let saved = report.note(volume.load(checkpoint::FILE))?.flatten().unwrap_or_default();
    for extent in checkpoint::extents(&saved) {
        let (mut offset, end) = (0, extent.end.file_offset);
        while offset < end
            && let Some(blocks) = report.note(segments.read_file(extent.id, offset, end))?
        {
            offset += blocks.file_bytes();
        }
        report.segments += 1;
        report.segment_bytes += offset;
    }
    Ok(report)
}

impl Report {
    /// Records damage and goes on. Any other error ends the check.
    fn note<T>(&mut self, outcome: io::Result<T>) -> io::Result<Option<T>> {
        outcome.map(Some).or_else(|error| {
            let damage = Damage::of(&error).cloned().ok_or(error)?;
            if !self.damage.contains(&damage) {
                self.damage.push(damage);
            }
            Ok(None)
        })
    }
}
