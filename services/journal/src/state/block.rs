//! The contents of a segment's file: frames that each hold a sequence, and the records from it with their lengths.
//!
//! The bytes depend only on the replicated log, so a file is the same on every node, and any can mend another's.

use bytes::{Buf, Bytes};
use tidegate_proto::internal::journal::v1::Position;
use tidegate_proto::journal::v1::Record;

use crate::disk::frame::{self, Flaw};

/// A block ends with the record that takes it to this size, which bounds what is read to check one record.
const BLOCK_BYTES: usize = 64 << 10;
const SEQUENCE_BYTES: usize = 8;
pub(crate) const LENGTH_BYTES: usize = 4;
/// What a block takes beyond its records and their lengths.
pub(crate) const HEAD_BYTES: usize = frame::HEADER_BYTES + SEQUENCE_BYTES;

/// Adds one block of the first `records` to `buffer`, moves `end` past it, and returns the records that are left.
pub(super) fn push<'a>(buffer: &mut Vec<u8>, end: &mut Position, records: &'a [Bytes]) -> &'a [Bytes] {
    let (mut count, mut body_bytes) = (0, 0);
    while count < records.len() && body_bytes < BLOCK_BYTES {
        body_bytes += LENGTH_BYTES + records[count].len();
        count += 1;
    }
    let file_bytes = HEAD_BYTES + body_bytes;
    buffer.reserve(file_bytes);
    frame::push(buffer, end.file_offset, |payload| {
        payload.extend(end.sequence.to_be_bytes());
        for record in &records[..count] {
            payload.extend((record.len() as u32).to_be_bytes());
            payload.extend_from_slice(record);
        }
    });
    end.sequence += count as u64;
    end.file_offset += file_bytes as u64;
    end.body_offset += body_bytes as u64;
    &records[count..]
}

/// One or more whole blocks that have passed their checksums.
pub(crate) struct Blocks {
    bytes: Bytes,
    payloads: Vec<std::ops::Range<usize>>,
}

pub(crate) struct Block {
    pub(crate) first_sequence: u64,
    /// The records with their lengths, as the segment's URL serves them.
    pub(crate) body: Bytes,
}

impl Blocks {
    /// The sound blocks that `bytes`, from `offset` in their file, start with.
    pub(crate) fn check(mut bytes: Bytes, offset: u64) -> Result<Self, Flaw> {
        let (mut payloads, mut end) = (Vec::new(), 0);
        loop {
            let payload = frame::payload(&bytes[end..], offset + end as u64);
            match payload.and_then(|payload| (payload.len() > SEQUENCE_BYTES).then_some(payload).ok_or(Flaw::Payload)) {
                Ok(payload) => {
                    let start = end + frame::HEADER_BYTES;
                    end = start + payload.len();
                    payloads.push(start..end);
                }
                Err(flaw) if end == 0 => return Err(flaw),
                Err(_) => break,
            }
        }
        bytes.truncate(end);
        Ok(Self { bytes, payloads })
    }

    /// The block that `bytes` start with, whatever its payload's checksum says, if its records fill it exactly.
    pub(crate) fn unchecked(mut bytes: Bytes, offset: u64) -> Option<Self> {
        let length = frame::length(&bytes, offset).ok().filter(|length| *length <= bytes.len())?;
        bytes.truncate(length);
        let payloads = Vec::from_iter((length > HEAD_BYTES).then_some(frame::HEADER_BYTES..length));
        let block = Self { bytes, payloads };
        let end = block.placed_records().last().map(|(place, record)| place + record.len());
        (end == Some(length)).then_some(block)
    }

    /// Each record, with its offset from the start of the first block.
    pub(crate) fn placed_records(&self) -> impl Iterator<Item = (usize, Bytes)> {
        self.payloads.iter().zip(self.iter()).flat_map(|(payload, block)| {
            block.records().scan(payload.start + SEQUENCE_BYTES, |end, Record { data, .. }| {
                *end += LENGTH_BYTES + data.len();
                Some((*end - data.len(), data))
            })
        })
    }

    pub(crate) fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub(crate) fn file_bytes(&self) -> u64 {
        self.bytes.len() as u64
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Block> {
        self.payloads.iter().map(|range| {
            let mut body = self.bytes.slice(range.clone());
            Block { first_sequence: body.get_u64(), body }
        })
    }
}

impl Block {
    pub(crate) fn records(self) -> impl Iterator<Item = Record> {
        let mut body = self.body;
        (0..).map_while(move |position| {
            let sequence = self.first_sequence.wrapping_add(position);
            let length = body.try_get_u32().ok()? as usize;
            (length <= body.len()).then(|| Record { sequence, data: body.split_to(length) })
        })
    }
}
