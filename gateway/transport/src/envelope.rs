//! The framing that gRPC, gRPC-Web and Connect share: a byte of flags, a length of four bytes, and the payload.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::buffers::SMALL_BUFFER;

/// The flag of a compressed payload.
pub const COMPRESSED: u8 = 0x01;
const PREFIX_BYTES: usize = 5;

#[derive(Debug, PartialEq)]
pub struct Envelope {
    pub flags: u8,
    pub payload: Bytes,
}

/// The length that an envelope announced, when it is over the limit.
#[derive(Debug, PartialEq)]
pub struct TooLarge(pub usize);

pub fn encode(flags: u8, payload: &[u8]) -> Bytes {
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + payload.len());
    bytes.put_u8(flags);
    bytes.put_u32(u32::try_from(payload.len()).expect("limits keep payloads under 4 GiB"));
    bytes.put_slice(payload);
    bytes.into()
}

/// Gathers whole envelopes from chunks that are cut anywhere.
pub struct Decoder {
    buffer: BytesMut,
    limit: usize,
}

impl Decoder {
    pub fn new(limit: usize) -> Self {
        Self { buffer: BytesMut::new(), limit }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole envelope. One over the limit is refused by its prefix, before it is buffered.
    pub fn pop(&mut self) -> Result<Option<Envelope>, TooLarge> {
        let Some(mut prefix) = self.buffer.get(..PREFIX_BYTES) else { return Ok(None) };
        let (flags, length) = (prefix.get_u8(), prefix.get_u32() as usize);
        if length > self.limit {
            return Err(TooLarge(length));
        }
        if self.buffer.len() - PREFIX_BYTES < length {
            return Ok(None);
        }
        self.buffer.advance(PREFIX_BYTES);
        let payload = self.buffer.split_to(length).freeze();
        if length > SMALL_BUFFER {
            // Or a long stream would keep the room of its largest message.
            self.buffer = BytesMut::from(&*self.buffer);
        }
        Ok(Some(Envelope { flags, payload }))
    }

    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }
}

/// Follows the envelopes of a stream without keeping them.
#[derive(Default)]
pub struct Boundaries {
    prefix_seen: usize,
    /// While a prefix is being read, the part of the length seen so far.
    payload_left: u32,
}

impl Boundaries {
    pub fn advance(&mut self, mut chunk: &[u8]) {
        while !chunk.is_empty() {
            if self.prefix_seen < PREFIX_BYTES {
                let byte = chunk.get_u8();
                if self.prefix_seen > 0 {
                    self.payload_left = self.payload_left << 8 | u32::from(byte);
                }
                self.prefix_seen += 1;
            } else {
                let skipped = chunk.len().min(self.payload_left as usize);
                chunk.advance(skipped);
                self.payload_left -= skipped as u32;
            }
            if self.prefix_seen == PREFIX_BYTES && self.payload_left == 0 {
                self.prefix_seen = 0;
            }
        }
    }

    pub fn is_between_envelopes(&self) -> bool {
        self.prefix_seen == 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn envelopes_survive_any_cutting(sent in vec((any::<u8>(), vec(any::<u8>(), 0..300)), 0..8), cut in 1..40_usize) {
            let wire: Vec<u8> = sent.iter().flat_map(|(flags, payload)| encode(*flags, payload)).collect();
            let (mut decoder, mut boundaries, mut received) = (Decoder::new(300), Boundaries::default(), Vec::new());
            for chunk in wire.chunks(cut) {
                decoder.push(chunk);
                boundaries.advance(chunk);
                while let Some(envelope) = decoder.pop().unwrap() {
                    received.push((envelope.flags, envelope.payload.to_vec()));
                }
                prop_assert_eq!(boundaries.is_between_envelopes(), decoder.is_empty());
            }
            prop_assert_eq!(received, sent);
        }

        #[test]
        fn noise_is_refused_or_buffered_within_the_limit(noise in vec(prop_oneof![4 => Just(0), 1 => any::<u8>()], 0..200)) {
            let (mut decoder, mut boundaries) = (Decoder::new(20), Boundaries::default());
            boundaries.advance(&noise);
            for byte in noise {
                decoder.push(&[byte]);
                if let Err(TooLarge(length)) = decoder.pop() {
                    prop_assert!(length > 20);
                    break;
                }
                prop_assert!(decoder.buffer.len() < PREFIX_BYTES + 20);
            }
        }
    }
}
