//! Reads the log's files, without changing them, and tells a torn tail from damage.
//!
//! A bad frame is a torn tail only if it is in the newest file, past the mark, and no frame follows it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use tidegate_proto::internal::journal::v1::LogFrame;

use super::index::{Index, Place};
use super::writer::LogFile;
use super::{DIRECTORY, MARK, decode, file_name, id_of};
use crate::disk::{Damage, File, Volume, frame};

#[derive(Default)]
pub(in crate::store) struct Recovered {
    pub(in crate::store) index: Index,
    pub(in crate::store) files: VecDeque<LogFile>,
    pub(super) tail: Tail,
    pub(in crate::store) torn: Option<Damage>,
}

/// The sound frames at the end of the newest file that are not known to have been synced.
#[derive(Default)]
pub(super) struct Tail {
    pub(super) offset: u64,
    pub(super) frames: Bytes,
}

pub(in crate::store) fn recover(volume: &Volume) -> io::Result<Recovered> {
    let names = volume.list(DIRECTORY)?;
    let numbers: Vec<u64> = names.iter().filter_map(|name| name.strip_suffix(".log")?.parse().ok()).collect();
    let (marked_file, marked_end) = read_mark(volume)?.unwrap_or_default();
    let newest = numbers.last().copied().unwrap_or_default().max(marked_file);

    let mut recovered = Recovered::default();
    for number in numbers.first().copied().unwrap_or(newest.max(1))..=newest {
        let name = file_name(number);
        let file = volume.open(&name)?.ok_or_else(|| volume.damage(&name, 0, "the file is missing"))?;
        let synced = match number {
            _ if number == marked_file && number == newest => marked_end,
            _ if number == marked_file => file.len()?.max(marked_end),
            _ if number == newest => 0,
            _ => file.len()?,
        };
        recovered.replay(number, &Arc::new(file), synced)?;
    }

    let expected = recovered.index.purged.map_or(0, |purged| purged.index.saturating_add(1));
    if let (Some(first), Some(oldest)) = (recovered.index.first(), numbers.first())
        && first.index != expected
    {
        let problem = format!("entries {expected} to {} should come before it", first.index.saturating_sub(1));
        return Err(volume.damage(&file_name(*oldest), 0, problem).into());
    }
    Ok(recovered)
}

impl Recovered {
    /// The first `synced` bytes of the file are known to have been durable.
    fn replay(&mut self, number: u64, file: &Arc<File>, synced: u64) -> io::Result<()> {
        let bytes = file.read_all()?;
        let (mut summary, mut end) = (LogFile { number, last_index: None }, 0);
        let problem = loop {
            match decode(&bytes, end, end as u64) {
                Ok((frame, _)) if frame.file_number != number => {
                    return Err(file.damage(end as u64, "the frame belongs to another file").into());
                }
                Ok((frame, length)) => {
                    summary.last_index = summary.last_index.max(frame.entries.last().map(|last| id_of(last).index));
                    self.apply(frame, &Place { file: file.clone(), offset: end as u64 })?;
                    end += length;
                }
                Err(problem) => break problem,
            }
        };
        let flaw = file.damage(end as u64, problem);
        let is_padding = bytes[end..].iter().all(|&byte| byte == 0);
        if (end as u64) < synced || (!is_padding && has_later_frame(&bytes, end)) {
            return Err(flaw.into());
        }
        self.files.push_back(summary);
        self.tail = Tail { offset: synced, frames: bytes.slice(synced as usize..end) };
        self.torn = (!is_padding).then_some(flaw);
        Ok(())
    }

    fn apply(&mut self, frame: LogFrame, place: &Place) -> Result<(), Damage> {
        let index = &mut self.index;
        (index.vote, index.committed) = (frame.vote, frame.committed);
        if let Some(from) = frame.truncate_from {
            index.truncate_from(from);
        }
        if let Some(through) = frame.purged {
            index.purge(through);
        }
        let pushed = frame.entries.iter().try_for_each(|entry| index.push_written(id_of(entry), place.clone()));
        pushed.map_err(|hole| place.file.damage(place.offset, hole.to_string()))
    }
}

fn has_later_frame(bytes: &[u8], bad: usize) -> bool {
    // A sound header says where the next frame would be, which spares a search through the records.
    let from = bad + frame::length(&bytes[bad..], bad as u64).unwrap_or(1);
    (from..bytes.len()).any(|at| frame::payload(&bytes[at..], at as u64).is_ok_and(|payload| !payload.is_empty()))
}

fn read_mark(volume: &Volume) -> io::Result<Option<(u64, u64)>> {
    let Some(file) = volume.open(MARK)? else { return Ok(None) };
    let bytes = file.read_all()?;
    match frame::payload(&bytes, 0) {
        Ok(mut mark) => Ok(mark.try_get_u64().ok().zip(mark.try_get_u64().ok())),
        Err(flaw) => {
            if !bytes.is_empty() {
                tracing::warn!("{}; it is only a hint, and is written anew", file.damage(0, flaw.to_string()));
            }
            Ok(None)
        }
    }
}
