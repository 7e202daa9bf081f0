//! The sending half of a stream.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{Reason, SendStream};
use http::HeaderMap;

use super::buffer::Payload;
use crate::quota::{Quota, Share};

/// So much is queued between two requests for room. A request wakes its own task, which splits the connection's write.
const UNCHECKED_BYTES: usize = 16 << 10;
/// What a frame costs beside its bytes, so that tiny frames use that allowance up too.
const FRAME_OVERHEAD: usize = 256;
/// A server built on `h2` closes a connection with too many unread frames below [`FRAME_OVERHEAD`]: 128 at the least.
const MAX_SMALL_FRAMES: usize = 64;

/// The stream takes no more. Its receiving half tells why.
pub struct Closed;

/// Dropping it never ends the stream cleanly.
pub struct Outgoing {
    stream: SendStream<Payload>,
    unchecked: usize,
    /// Counts the streams of its connection that wait for room, if anybody wants to know.
    blocked: Option<Arc<Quota>>,
    waiting: Option<Share>,
    /// The small frames sent, if they are counted.
    small_frames: Option<usize>,
    /// Its part in `blocked` once it has sent too many.
    chatty: Option<Share>,
}

impl Outgoing {
    pub(super) fn new(stream: SendStream<Payload>, blocked: Option<Arc<Quota>>) -> Self {
        Self { stream, unchecked: UNCHECKED_BYTES, blocked, waiting: None, small_frames: None, chatty: None }
    }

    /// Counts as blocked once it has sent many small frames, since there is no telling whether they have been read.
    pub(super) fn counting_small_frames(self) -> Self {
        Self { small_frames: Some(0), ..self }
    }

    /// Queues `data` once the peer has room for some of it.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, data: &Bytes, last: bool) -> Poll<Result<(), Closed>> {
        if data.is_empty() {
            // Peers count empty frames as abuse, unless they end a stream.
            return Poll::Ready(if last { self.finish(None) } else { Ok(()) });
        }
        if self.unchecked == 0 {
            let room = self.poll_room(cx);
            if let Some(blocked) = &self.blocked {
                Share::resize(&mut self.waiting, blocked, room.is_pending().into());
            }
            ready!(room)?;
            self.unchecked = UNCHECKED_BYTES;
        }
        if let Some(count) = &mut self.small_frames
            && data.len() < FRAME_OVERHEAD
        {
            *count += 1;
            if *count == MAX_SMALL_FRAMES {
                self.chatty = self.blocked.as_ref().and_then(|blocked| blocked.take(1));
            }
        }
        self.unchecked = self.unchecked.saturating_sub(data.len() + FRAME_OVERHEAD);
        Poll::Ready(self.stream.send_data(Payload(data.clone()), last).map_err(|_| Closed))
    }

    fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Closed>> {
        self.stream.reserve_capacity(1);
        while self.stream.capacity() == 0 {
            ready!(self.stream.poll_capacity(cx)).and_then(Result::ok).ok_or(Closed)?;
        }
        Poll::Ready(Ok(()))
    }

    pub fn finish(&mut self, trailers: Option<HeaderMap>) -> Result<(), Closed> {
        match trailers {
            Some(trailers) => self.stream.send_trailers(trailers),
            None => self.stream.send_data(Payload(Bytes::new()), true),
        }
        .map_err(|_| Closed)
    }

    pub fn cancel(&mut self) {
        self.stream.send_reset(Reason::CANCEL);
    }

    pub(super) fn fail(&mut self) {
        self.stream.send_reset(Reason::INTERNAL_ERROR);
    }

    pub(super) fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.stream.poll_reset(cx).map(drop)
    }
}
