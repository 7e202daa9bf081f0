//! What `tests/fuzz` holds this crate's parsers to. Each function panics if a rule is broken.

pub use crate::connection::fuzz::http2_frames;
use crate::envelope::{self, Boundaries, Decoder, TooLarge};

/// The envelopes that come out are the bytes that went in, however those are cut. The first byte says how.
pub fn envelopes(input: &[u8]) {
    const LIMIT: usize = 300;
    let Some((&cut, wire)) = input.split_first() else { return };
    let (mut decoder, mut boundaries, mut again) = (Decoder::new(LIMIT), Boundaries::default(), Vec::new());
    for chunk in wire.chunks(usize::from(cut) + 1) {
        decoder.push(chunk);
        boundaries.advance(chunk);
        loop {
            match decoder.pop() {
                Ok(Some(found)) => again.extend(envelope::encode(found.flags, &found.payload)),
                Ok(None) => break,
                Err(TooLarge(length)) => return assert!(length > LIMIT && wire.starts_with(&again)),
            }
        }
        assert_eq!(boundaries.is_between_envelopes(), decoder.is_empty());
        assert!(decoder.len() < LIMIT + 5);
    }
    assert_eq!(again, wire[..wire.len() - decoder.len()]);
}

#[test]
fn the_rules_hold_for_samples() {
    envelopes(b"\x02\x01\0\0\0\x02hi\0\0\0\0\0\0\0\0\0\x09cut");
    envelopes(b"\0\0\0\0\0\0\0\xff\xff\xff\xff");
    let settings = b"\0\0\x06\x04\0\0\0\0\0\0\x06\0\0\x20\0";
    http2_frames(&[&b"\x03"[..], settings, b"\0\0\x02\x01\x04\0\0\0\x01a"].concat());
}
