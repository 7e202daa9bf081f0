//! The unit of every file: a length, a checksum of the payload, a checksum of those two and of the frame's own offset,
//! and the payload. The offset makes a frame valid only where it was written, and never inside a user's record.

use std::io::{self, Read};
use std::path::Path;

use bytes::Bytes;

use super::Damage;

pub(crate) const HEADER_BYTES: usize = 12;
/// Far above any frame that is written. It bounds what a forged header can make a reader allocate.
const MAX_PAYLOAD_BYTES: usize = 128 << 20;
const DOCUMENT_PART_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Flaw {
    #[error("the file ends too soon")]
    Short,
    #[error("a frame's header fails its checksum")]
    Header,
    #[error("a frame's contents fail their checksum")]
    Payload,
}

/// Adds a frame to `buffer`, for `offset` in its file. `fill` appends the payload.
pub(crate) fn push(buffer: &mut Vec<u8>, offset: u64, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = buffer.len();
    buffer.extend([0; HEADER_BYTES]);
    fill(buffer);
    let (header, payload) = buffer[start..].split_at_mut(HEADER_BYTES);
    header[..4].copy_from_slice(&(payload.len() as u32).to_be_bytes());
    header[4..8].copy_from_slice(&crc32fast::hash(payload).to_be_bytes());
    let checksum = header_checksum(&header[..8], offset);
    header[8..].copy_from_slice(&checksum);
}

/// The length, with its header, of the frame that `bytes` start with.
pub(crate) fn length(bytes: &[u8], offset: u64) -> Result<usize, Flaw> {
    let header: &[u8; HEADER_BYTES] = bytes.first_chunk().ok_or(Flaw::Short)?;
    let payload = u32::from_be_bytes([header[0], header[1], header[2], header[3]]) as usize;
    if payload > MAX_PAYLOAD_BYTES || header[8..] != header_checksum(&header[..8], offset) {
        return Err(Flaw::Header);
    }
    Ok(HEADER_BYTES + payload)
}

/// The payload of the frame that `bytes` start with.
pub(crate) fn payload(bytes: &[u8], offset: u64) -> Result<&[u8], Flaw> {
    let payload = bytes.get(HEADER_BYTES..length(bytes, offset)?).ok_or(Flaw::Short)?;
    if bytes[4..8] == crc32fast::hash(payload).to_be_bytes() { Ok(payload) } else { Err(Flaw::Payload) }
}

/// Each sound frame of a file that may be damaged anywhere, as its offset and its payload.
pub(crate) fn salvage(file: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let sound = |at: usize| Some((at, payload(&file[at..], at as u64).ok().filter(|payload| !payload.is_empty())?));
        let (at, payload) = (offset..file.len()).find_map(sound)?;
        offset = at + HEADER_BYTES + payload.len();
        Some((at, payload))
    })
}

/// A message of any size, as frames and then an empty one.
pub(crate) fn encode_document(document: &[u8], offset: u64) -> Vec<u8> {
    let mut frames = Vec::with_capacity(document.len() + 64 * HEADER_BYTES);
    for part in document.chunks(DOCUMENT_PART_BYTES).chain([&[][..]]) {
        let offset = offset + frames.len() as u64;
        push(&mut frames, offset, |payload| payload.extend(part));
    }
    frames
}

fn header_checksum(fields: &[u8], offset: u64) -> [u8; 4] {
    let mut covered = [0; 16];
    covered[..8].copy_from_slice(fields);
    covered[8..].copy_from_slice(&offset.to_be_bytes());
    crc32fast::hash(&covered).to_be_bytes()
}

/// Reads a file of frames from its start.
pub(crate) struct Reader<'a, R> {
    source: R,
    path: &'a Path,
    position: u64,
}

impl<'a, R: Read> Reader<'a, R> {
    pub(crate) fn new(source: R, path: &'a Path) -> Self {
        Self { source, path, position: 0 }
    }

    /// The next frame with its header, which was made for `offset`.
    pub(crate) fn frame(&mut self, offset: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.source.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
        let rest = length(&bytes, offset).map_err(|flaw| self.damage(flaw))? - HEADER_BYTES;
        bytes.reserve(rest);
        self.source.by_ref().take(rest as u64).read_to_end(&mut bytes)?;
        payload(&bytes, offset).map_err(|flaw| self.damage(flaw))?;
        self.position += bytes.len() as u64;
        Ok(bytes)
    }

    pub(crate) fn document<M: prost::Message + Default>(&mut self) -> io::Result<M> {
        let mut document = Vec::new();
        loop {
            match &self.frame(self.position)?[HEADER_BYTES..] {
                [] => return M::decode(Bytes::from(document)).map_err(|error| self.damage(error)),
                part => document.extend(part),
            }
        }
    }

    pub(crate) fn end(mut self) -> io::Result<()> {
        if self.source.read(&mut [0])? == 0 { Ok(()) } else { Err(self.damage("there are bytes after the last frame")) }
    }

    fn damage(&self, problem: impl ToString) -> io::Error {
        Damage { file: self.path.to_owned(), offset: self.position, problem: problem.to_string() }.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn a_frame_is_valid_only_whole_unchanged_and_in_its_place(data in vec(any::<u8>(), 0..60), offset: u32) {
            let (mut bytes, offset) = (Vec::new(), u64::from(offset));
            push(&mut bytes, offset, |payload| payload.extend(&data));
            prop_assert_eq!(payload(&bytes, offset), Ok(&data[..]));
            prop_assert_eq!(payload(&bytes, offset + 1), Err(Flaw::Header));
            for place in 0..bytes.len() {
                prop_assert_eq!(payload(&bytes[..place], offset), Err(Flaw::Short));
                for bit in 0..8 {
                    bytes[place] ^= 1 << bit;
                    prop_assert!(payload(&bytes, offset).is_err());
                    bytes[place] ^= 1 << bit;
                }
            }
        }

        #[test]
        fn noise_is_damage(noise in vec(any::<u8>(), 0..100)) {
            let error = Reader::new(&noise[..], Path::new("f")).document::<String>().unwrap_err();
            prop_assert_eq!(Damage::of(&error).map(|damage| damage.offset), Some(0));
        }
    }
}
