//! Lets in HTTP/2 callers that give a Unix socket's path as their `:authority`, as gRPC's C core and Java do.
//!
//! `h2` resets such a request before we see it, so its bytes are mended on their way in. The value keeps its place and
//! its length, which keeps the two ends' tables of headers (RFC 7541) in step.

use std::io;
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use http::uri::Authority;
use tidegate_rpc::Stream;
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;

use super::frames::FRAME_HEADER_BYTES;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HEADERS: u8 = 0x1;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;
/// `h2` refuses a larger frame.
const MAX_FRAME: usize = 16 << 10;
/// The place of `:authority` in HPACK's static table.
const AUTHORITY: usize = 1;
const HUFFMAN: u8 = 0x80;

pub fn mend_socket_authority(stream: Stream) -> Stream {
    let (reader, writer) = tokio::io::split(stream);
    Box::pin(tokio::io::join(StreamReader::new(FramedRead::new(reader, Mender::Preface)), writer))
}

/// What comes next.
enum Mender {
    Preface,
    FrameHeader,
    /// The payload of a HEADERS frame, whose block starts after `skipped` bytes.
    Headers {
        length: usize,
        skipped: usize,
    },
    /// So many bytes that pass as they come.
    Other(usize),
}

impl Decoder for Mender {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, bytes: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let (taken, next) = match *self {
            Self::Preface if bytes.starts_with(PREFACE) => (PREFACE.len(), Self::FrameHeader),
            Self::Preface if !PREFACE.starts_with(bytes) => (bytes.len(), Self::Other(usize::MAX)),
            Self::FrameHeader if let Some(&[high, middle, low, kind, flags, ..]) = bytes.get(..FRAME_HEADER_BYTES) => {
                let length = u32::from_be_bytes([0, high, middle, low]) as usize;
                let skipped = usize::from(flags & PADDED != 0) + 5 * usize::from(flags & PRIORITY != 0);
                let next = match length {
                    0 => Self::FrameHeader,
                    ..=MAX_FRAME if kind == HEADERS => Self::Headers { length, skipped },
                    _ => Self::Other(length),
                };
                (FRAME_HEADER_BYTES, next)
            }
            Self::Headers { length, skipped } if bytes.len() >= length => {
                bytes.get_mut(skipped..length).and_then(mend);
                (length, Self::FrameHeader)
            }
            Self::Other(left) if bytes.len() >= left => (left, Self::FrameHeader),
            Self::Other(left) if !bytes.is_empty() => (bytes.len(), Self::Other(left - bytes.len())),
            _ => return Ok(None),
        };
        *self = next;
        Ok(Some(bytes.split_to(taken).freeze()))
    }
}

/// Replaces the first `:authority` that `block` spells out, if it is none, with as many letters.
fn mend(block: &mut [u8]) -> Option<()> {
    let mut at = 0;
    loop {
        let (bits, is_literal) = match block.get(at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let index = integer(block, &mut at, bits)?;
        if !is_literal {
            continue;
        }
        let is_authority =
            index == AUTHORITY || (index == 0 && Text::take(block, &mut at)?.read(block)? == b":authority");
        let value = Text::take(block, &mut at)?;
        if is_authority {
            if Authority::try_from(value.read(block)?).is_err() {
                block[value.prefix] &= !HUFFMAN;
                block[value.bytes].fill(b'x');
            }
            return Some(());
        }
    }
}

/// Where a string is in a block.
struct Text {
    prefix: usize,
    bytes: Range<usize>,
}

impl Text {
    fn take(block: &[u8], at: &mut usize) -> Option<Self> {
        let (prefix, length) = (*at, integer(block, at, 7)?);
        let bytes = *at..*at + length;
        *at = bytes.end;
        (bytes.end <= block.len()).then_some(Self { prefix, bytes })
    }

    fn read(&self, block: &[u8]) -> Option<Vec<u8>> {
        let (bytes, mut text) = (&block[self.bytes.clone()], Vec::new());
        if block[self.prefix] & HUFFMAN == 0 {
            return Some(bytes.to_vec());
        }
        httlib_huffman::decode(bytes, &mut text, httlib_huffman::DecoderSpeed::FourBits).ok().map(|()| text)
    }
}

/// Takes a number that starts in the low `bits` of a byte (RFC 7541, section 5.1).
fn integer(block: &[u8], at: &mut usize, bits: u32) -> Option<usize> {
    let mut next = || block.get(*at).map(|byte| usize::from(*byte)).inspect(|_| *at += 1);
    let full = (1 << bits) - 1;
    let mut value = next()? & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn passed(sent: &[u8], step: usize) -> Vec<u8> {
        let (mut mender, mut waiting, mut passed) = (Mender::Preface, BytesMut::new(), Vec::new());
        for chunk in sent.chunks(step) {
            waiting.extend_from_slice(chunk);
            while let Some(bytes) = mender.decode(&mut waiting).unwrap() {
                passed.extend(bytes);
            }
        }
        passed
    }

    /// The same block as DATA, which must stay as it is, and then as HEADERS.
    fn connection(data: &[u8], headers: &[u8]) -> Vec<u8> {
        let frame = |kind, block: &[u8]| [&[0, 0, block.len() as u8, kind, 4, 0, 0, 0, 1], block].concat();
        [PREFACE, &frame(0, data), &frame(HEADERS, headers)].concat()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_an_authority_that_is_none_is_changed(
            text in "localhost|tmp%2F[a-z]{0,30}|/run/[a-z]{1,9}",
            name in prop::sample::select(vec![&b"\x41"[..], b"\x01", b"\x40\x0a:authority"]),
            huffman: bool,
            step in 1..40_usize,
        ) {
            let mut value = if huffman { Vec::new() } else { text.clone().into_bytes() };
            if huffman {
                httlib_huffman::encode(text.as_bytes(), &mut value).unwrap();
            }
            let block = |flag, value: &[u8]| [b"\x83\x44\x02/%", name, &[flag | value.len() as u8], value].concat();
            let sent = block(if huffman { HUFFMAN } else { 0 }, &value);
            let expected = if text == "localhost" { sent.clone() } else { block(0, &vec![b'x'; value.len()]) };
            prop_assert_eq!(passed(&connection(&sent, &sent), step), connection(&sent, &expected));
        }

        #[test]
        fn noise_keeps_its_length_and_other_protocols_their_bytes(noise in vec(any::<u8>(), 0..200), step in 1..40_usize) {
            let (framed, http1) = (connection(&noise, &noise), [b"POST /", &noise[..]].concat());
            prop_assert_eq!(passed(&framed, step).len(), framed.len());
            prop_assert_eq!(passed(&http1, step), http1);
        }
    }
}
