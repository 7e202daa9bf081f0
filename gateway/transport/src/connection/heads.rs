//! Watches a caller's blocks of HTTP/2 headers. `h2` would hold an unfinished block for ever.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::frames::{Frames, Part};

pub(super) const PREFACE_BYTES: usize = 24;
const HEADERS: u8 = 0x1;
const PUSH_PROMISE: u8 = 0x5;
const CONTINUATION: u8 = 0x9;
const END_HEADERS: u8 = 0x4;

/// Follows a client's blocks of headers.
pub(super) struct Blocks {
    frames: Frames,
    begun: u64,
    in_block: bool,
    last_of_block: bool,
    pub(super) has_promise: bool,
}

impl Blocks {
    pub(super) fn new() -> Self {
        Self {
            frames: Frames::after(PREFACE_BYTES),
            begun: 0,
            in_block: false,
            last_of_block: false,
            has_promise: false,
        }
    }

    /// The number of the block that has begun and not ended.
    pub(super) fn open_block(&self) -> Option<u64> {
        (self.in_block && (!self.last_of_block || self.frames.is_in_payload())).then_some(self.begun)
    }

    pub(super) fn advance(&mut self, bytes: &[u8]) {
        self.frames.advance(bytes, |part| {
            if let Part::Header { kind, flags } = part {
                self.begun += u64::from(kind == HEADERS);
                self.has_promise |= kind == PUSH_PROMISE;
                self.in_block = matches!(kind, HEADERS | CONTINUATION);
                self.last_of_block = flags & END_HEADERS != 0;
            }
        });
    }
}

/// A connection whose reads fail once a block of headers has kept them waiting for too long.
pub(super) struct Timed<'a, T> {
    inner: T,
    blocks: Blocks,
    limit: Duration,
    /// Set only for a block that did not arrive at once, which is rare.
    timer: Option<(u64, Pin<Box<Sleep>>)>,
    /// Set once a PUSH_PROMISE begins, which no client may send (RFC 9113, section 8.4).
    has_promise: &'a AtomicBool,
}

impl<'a, T> Timed<'a, T> {
    pub(super) fn new(inner: T, limit: Duration, has_promise: &'a AtomicBool) -> Self {
        Self { inner, blocks: Blocks::new(), limit, timer: None, has_promise }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Timed<'_, T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (Self { inner, blocks, limit, timer, has_promise }, before) = (self.get_mut(), into.filled().len());
        if let Poll::Ready(read) = Pin::new(inner).poll_read(cx, into) {
            blocks.advance(&into.filled()[before..]);
            has_promise.store(blocks.has_promise, Relaxed);
            return Poll::Ready(read);
        }
        timer.take_if(|(block, _)| blocks.open_block() != Some(*block));
        let Some(block) = blocks.open_block() else { return Poll::Pending };
        let (_, timer) = timer.get_or_insert_with(|| (block, Box::pin(sleep(*limit))));
        timer.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Timed<'_, T> {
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

    use super::super::frames::FRAME_HEADER_BYTES;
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
            let mut blocks = Blocks::new();
            for (chunk, open) in bytes.chunks(step).zip(open.chunks(step)) {
                blocks.advance(chunk);
                prop_assert_eq!(blocks.open_block().is_some(), open[open.len() - 1]);
            }
        }
    }
}
