//! The receiving half of a stream.
//!
//! `h2` spends some hundred bytes on every unread frame, however small, and closes a connection that has too many. So
//! frames are taken from it at once and merged here. The peer gets its window back only as they are passed on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use http::HeaderMap;
use http_body::Frame;
use tidegate_rpc::Reason;
use tonic::Status;

use super::Fault;
use crate::body::Relay;
use crate::buffers::buffers_full;
use crate::quota::{Quota, Share};

/// Below this size, a frame is cheaper to copy than to keep.
const SMALL_FRAME: usize = 2 << 10;
const MERGED_FRAME: usize = 16 << 10;

/// How a stream ended: with trailers, without, or badly.
pub(crate) type Ending = Result<Option<HeaderMap>, Fault>;

pub struct Incoming {
    stream: RecvStream,
    chunks: Chunks,
    ending: Option<Ending>,
    share: Option<Share>,
}

impl Incoming {
    pub(super) fn new(stream: RecvStream) -> Self {
        Self { stream, chunks: Chunks::default(), ending: None, share: None }
    }

    /// Takes in all that has arrived, and asks to be woken for more.
    pub fn read_ahead(&mut self, cx: &mut Context<'_>) {
        while self.ending.is_none() {
            match self.stream.poll_data(cx) {
                Poll::Ready(Some(Ok(data))) => self.chunks.push(data),
                Poll::Ready(Some(Err(error))) => self.ending = Some(Err(Fault(error))),
                Poll::Ready(None) => match self.stream.poll_trailers(cx) {
                    Poll::Ready(trailers) => self.ending = Some(trailers.map_err(Fault)),
                    Poll::Pending => return,
                },
                Poll::Pending => return,
            }
        }
    }

    /// The bytes that have been read ahead.
    pub fn buffered(&self) -> usize {
        self.chunks.bytes
    }

    /// What follows those bytes, once it has been read.
    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Fault>>> {
        if self.chunks.bytes == 0 {
            self.read_ahead(cx);
        }
        let Some(data) = self.chunks.pop() else {
            let Some(ending) = &mut self.ending else { return Poll::Pending };
            let ending = std::mem::replace(ending, Ok(None));
            return Poll::Ready(ending.map(|trailers| trailers.map(Frame::trailers)).transpose());
        };
        // The end of a stream gives back the rest of its window anyway.
        if self.ending.is_none() || data.len() >= SMALL_FRAME {
            let _ = self.stream.flow_control().release_capacity(data.len());
        }
        if let Some(share) = &mut self.share {
            share.shrink_to(self.chunks.bytes);
        }
        Poll::Ready(Some(Ok(Frame::data(data))))
    }
}

/// As a caller's request.
impl Relay for Incoming {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        self.poll_next(cx).map_err(|fault| Reason::CallerLeft.error(format!("the caller left: {fault}")))
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        self.read_ahead(cx);
        if Share::resize(&mut self.share, buffered, self.chunks.bytes) {
            return Ok(());
        }
        Err(buffers_full(buffered))
    }

    fn is_end_stream(&self) -> bool {
        self.chunks.bytes == 0
            && self.ending.as_ref().map_or_else(|| self.stream.is_end_stream(), |ending| matches!(ending, Ok(None)))
    }
}

/// A queue of bytes, in the order of its fields. A lone chunk costs no allocation.
#[derive(Default)]
struct Chunks {
    first: Option<Bytes>,
    middle: VecDeque<Bytes>,
    merging: BytesMut,
    bytes: usize,
}

impl Chunks {
    fn push(&mut self, data: Bytes) {
        let length = data.len();
        if self.bytes == 0 {
            self.first = Some(data).filter(|_| length > 0);
        } else {
            if !self.merging.is_empty() && (length >= SMALL_FRAME || self.merging.len() + length > MERGED_FRAME) {
                self.middle.push_back(std::mem::take(&mut self.merging).freeze());
            }
            if length >= SMALL_FRAME { self.middle.push_back(data) } else { self.merging.extend_from_slice(&data) }
        }
        self.bytes += length;
    }

    fn pop(&mut self) -> Option<Bytes> {
        if self.bytes == 0 {
            return None;
        }
        let data = self.first.take().or_else(|| self.middle.pop_front());
        let data = data.unwrap_or_else(|| std::mem::take(&mut self.merging).freeze());
        self.bytes -= data.len();
        Some(data)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn bytes_come_out_in_order_and_no_chunk_is_empty(
            steps in prop::collection::vec(prop::option::weighted(0.8, prop_oneof![0..3_usize, 0..3000_usize]), 0..60)
        ) {
            let (mut chunks, mut pushed, mut popped) = (Chunks::default(), Vec::new(), Vec::new());
            for (number, step) in steps.into_iter().enumerate() {
                match step {
                    Some(length) => {
                        pushed.extend(vec![number as u8; length]);
                        chunks.push(vec![number as u8; length].into());
                    }
                    None => popped.extend(chunks.pop()),
                }
            }
            popped.extend(std::iter::from_fn(|| chunks.pop()));
            prop_assert!(popped.iter().all(|chunk| !chunk.is_empty()));
            prop_assert_eq!(popped.concat(), pushed);
        }
    }
}
