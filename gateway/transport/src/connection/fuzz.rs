//! The scanners that follow a peer's frames, against a reader that has all the bytes at once.

use std::sync::atomic::Ordering::Relaxed;

use super::frames::FRAME_HEADER_BYTES;
use super::heads::{Blocks, PREFACE_BYTES};
use super::peer_settings::Settings;

/// They agree on the limit on headers, on an open block, and on a PUSH_PROMISE. The first byte says how to cut.
pub fn http2_frames(input: &[u8]) {
    let Some((&cut, wire)) = input.split_first() else { return };
    let (mut settings, mut blocks) = (Settings::new(), Blocks::new());
    blocks.advance(&[0; PREFACE_BYTES]);
    for chunk in wire.chunks(usize::from(cut) + 1) {
        settings.advance(chunk);
        blocks.advance(chunk);
    }

    let (mut rest, mut limit, mut is_open, mut has_promise) = (wire, u32::MAX, false, false);
    while let Some((&[high, middle, low, kind, flags, ..], after)) = rest.split_first_chunk::<FRAME_HEADER_BYTES>() {
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        let (payload, next) = after.split_at(length.min(after.len()));
        for setting in payload.as_chunks::<6>().0 {
            if let (4, [0, 6, value @ ..]) = (kind, *setting) {
                limit = u32::from_be_bytes(value);
            }
        }
        is_open = matches!(kind, 1 | 9) && (flags & 4 == 0 || payload.len() < length);
        has_promise |= kind == 5;
        rest = next;
    }
    assert_eq!((settings.stated.max_header_list_size.load(Relaxed), blocks.open_block().is_some()), (limit, is_open));
    assert_eq!(blocks.has_promise, has_promise);
}
