//! What `tests/fuzz` holds the journal's readers to. Each function panics if a rule is broken.
//!
//! A fuzzer would never get past the checksums, so an input is a script that writes files. Each step is a kind, a length
//! and that many bytes. By its kind, a step adds a sound frame, adds the bytes as they are, or begins the next file.

use std::path::Path;

use crate::disk::Damage;
use crate::disk::frame::{self, HEADER_BYTES, Reader};

fn files(mut script: &[u8]) -> Vec<Vec<u8>> {
    let (mut files, mut file) = (Vec::new(), Vec::new());
    while let [kind, length, rest @ ..] = script {
        let (bytes, offset);
        ((bytes, script), offset) = (rest.split_at(usize::from(*length).min(rest.len())), file.len() as u64);
        match kind % 3 {
            0 => frame::push(&mut file, offset, |payload| payload.extend(bytes)),
            1 => file.extend(bytes),
            _ => files.push(std::mem::take(&mut file)),
        }
    }
    files.push(file);
    files
}

/// Reading from the start ends in damage at the first bad frame. Salvage finds every frame before that, and finds
/// only what is a sound frame in its place.
pub fn frames(script: &[u8]) {
    for file in files(script) {
        let salvaged: Vec<_> = frame::salvage(&file).collect();
        for (offset, payload) in &salvaged {
            let mut again = Vec::new();
            frame::push(&mut again, *offset as u64, |buffer| buffer.extend(*payload));
            assert!(file[*offset..].starts_with(&again));
        }
        let (mut reader, mut offset) = (Reader::new(&file[..], Path::new("f")), 0);
        let error = loop {
            match reader.frame(offset as u64) {
                Ok(read) => {
                    assert!(read.len() == HEADER_BYTES || salvaged.contains(&(offset, &read[HEADER_BYTES..])));
                    offset += read.len();
                }
                Err(error) => break error,
            }
        };
        assert_eq!(Damage::of(&error).map(|damage| damage.offset), Some(offset as u64));
    }
}

/// The first file is the mark of how far the log was synced, and the others are the log.
pub fn recovery(script: &[u8]) {
    let files = files(script);
    crate::store::fuzz::recovery(&files[0], &files[1..]);
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use tidegate_proto::internal::journal::v1::{Entry, LogFrame, LogId};

    use super::*;

    fn log(frames: &[LogFrame]) -> Vec<u8> {
        let step = |frame: &LogFrame| [vec![0, frame.encoded_len() as u8], frame.encode_to_vec()].concat();
        [2, 0].into_iter().chain(frames.iter().flat_map(step)).collect()
    }

    fn with(indexes: &[u64]) -> LogFrame {
        let entry = |&index| Entry { id: Some(LogId { term: 1, leader: 1, index }), payload: None };
        LogFrame { file_number: 1, entries: indexes.iter().map(entry).collect(), ..LogFrame::default() }
    }

    #[test]
    fn the_rules_hold_for_samples() {
        for script in [log(&[with(&[0, 1]), with(&[2])]), log(&[with(&[0, 2])]), b"\0\x02hi\x01\x01!\0\x01a".into()] {
            frames(&script);
            recovery(&script);
        }
    }
}
