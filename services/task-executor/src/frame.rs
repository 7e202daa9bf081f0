//! The framing of a keeper's socket and of output files: a kind, a 32-bit little-endian length, and that many bytes.

use std::io::{self, Read};

pub(crate) const HEADER_BYTES: usize = 5;

/// What a frame holds. The numbers are stored in output files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Stdout = 1,
    Stderr = 2,
    /// The command is over.
    End = 3,
    /// Output was dropped from here on.
    Cut = 4,
    Start = 5,
    Stop = 6,
}

pub(crate) fn put(buffer: &mut Vec<u8>, kind: Kind, payload: &[u8]) {
    let length = u32::try_from(payload.len()).expect("messages and chunks are far smaller than 4 GiB");
    buffer.push(kind as u8);
    buffer.extend_from_slice(&length.to_le_bytes());
    buffer.extend_from_slice(payload);
}

pub(crate) fn encode(kind: Kind, payload: &[u8]) -> Vec<u8> {
    let mut buffer = Vec::with_capacity(HEADER_BYTES + payload.len());
    put(&mut buffer, kind, payload);
    buffer
}

/// Reads a frame's kind and length.
pub(crate) fn read_header(reader: &mut impl Read) -> io::Result<(Kind, usize)> {
    let mut header = [0; HEADER_BYTES];
    reader.read_exact(&mut header)?;
    let [number, length @ ..] = header;
    let length = u32::from_le_bytes(length) as usize;
    [Kind::Stdout, Kind::Stderr, Kind::End, Kind::Cut, Kind::Start, Kind::Stop]
        .into_iter()
        .find(|kind| *kind as u8 == number && length <= 2 * tidegate_rpc::MAX_MESSAGE_BYTES)
        .map(|kind| (kind, length))
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "a frame's header is damaged"))
}

/// Reads a whole frame into `payload`.
pub(crate) fn read(reader: &mut impl Read, payload: &mut Vec<u8>) -> io::Result<Kind> {
    let (kind, length) = read_header(reader)?;
    payload.clear();
    payload.reserve(length);
    if reader.take(length as u64).read_to_end(payload)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(kind)
}
