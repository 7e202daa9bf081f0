//! Limits the time that a caller's HTTP/2 headers may take. `h2` would hold an unfinished block for ever.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_HEADERS: u8 = 0x4;

/// Follows a client's frames (RFC 9113, section 4.1), and skips their payloads.
#[derive(Default)]
struct Frames {
    header: [u8; FRAME_HEADER_BYTES],
    filled: usize,
    payload_left: usize,
    /// The blocks of headers begun so far.
    blocks: u64,
    in_block: bool,
    last_of_block: bool,
}

impl Frames {
    fn new() -> Self {
        Self { payload_left: PREFACE_BYTES, ..Self::default() }
    }

    /// The number of the block that has begun and not ended.
    fn open_block(&self) -> Option<u64> {
        (self.in_block && (!self.last_of_block || self.payload_left > 0)).then_some(self.blocks)
    }

    fn advance(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.payload_left.min(bytes.len());
            self.payload_left -= skipped;
            let taken;
            (taken, bytes) = bytes[skipped..].split_at((FRAME_HEADER_BYTES - self.filled).min(bytes.len() - skipped));
            self.header[self.filled..][..taken.len()].copy_from_slice(taken);
            self.filled += taken.len();
            if self.filled < FRAME_HEADER_BYTES {
                return;
            }
            let [high, middle, low, kind, flags, ..] = self.header;
            (self.filled, self.payload_left) = (0, u32::from_be_bytes([0, high, middle, low]) as usize);
            self.blocks += u64::from(kind == HEADERS);
            (self.in_block, self.last_of_block) = (matches!(kind, HEADERS | CONTINUATION), flags & END_HEADERS != 0);
        }
    }
}

/// A connection whose reads fail once a block of headers has kept them waiting for too long.
pub(super) struct Timed<T> {
    inner: T,
    frames: Frames,
    limit: Duration,
    /// Set only for a block that did not arrive at once, which is rare.
    timer: Option<(u64, Pin<Box<Sleep>>)>,
}

impl<T> Timed<T> {
    pub(super) fn new(inner: T, limit: Duration) -> Self {
        Self { inner, frames: Frames::new(), limit, timer: None }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Timed<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (Self { inner, frames, limit, timer }, before) = (self.get_mut(), into.filled().len());
        if let Poll::Ready(read) = Pin::new(inner).poll_read(cx, into) {
            frames.advance(&into.filled()[before..]);
            return Poll::Ready(read);
        }
        timer.take_if(|(block, _)| frames.open_block() != Some(*block));
        let Some(block) = frames.open_block() else { return Poll::Pending };
        let (_, timer) = timer.get_or_insert_with(|| (block, Box::pin(sleep(*limit))));
        timer.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Timed<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_block_is_open_from_its_first_frame_header_to_its_last_byte(
            sent in vec((select(&[0, HEADERS, CONTINUATION][..]), select(&[0, END_HEADERS][..]), 0..300_u16), 0..8),
            step in 1..40_usize,
        ) {
            let (mut bytes, mut open) = (vec![HEADERS; PREFACE_BYTES], vec![false; PREFACE_BYTES]);
            for (kind, flags, length) in sent {
                bytes.extend([&[0], &length.to_be_bytes()[..], &[kind, flags, 0, 0, 0, 1]].concat());
                bytes.resize(bytes.len() + usize::from(length), HEADERS);
                open.extend([open[open.len() - 1]; FRAME_HEADER_BYTES - 1]);
                open.resize(bytes.len() - 1, kind != 0);
                open.push(kind != 0 && flags == 0);
            }
            let mut frames = Frames::new();
            for (chunk, open) in bytes.chunks(step).zip(open.chunks(step)) {
                frames.advance(chunk);
                prop_assert_eq!(frames.open_block().is_some(), open[open.len() - 1]);
            }
        }
    }
}
