//! Passes a request's body to its attempts, and keeps it, up to a size, for those still to come.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use gateway_transport::Outgoing;
use gateway_transport::body::Body;
use gateway_transport::quota::Share;
use http_body::Body as _;
use smallvec::SmallVec;
use tonic::Status;

use super::recoding::Recoding;
use crate::limits::Limits;

/// Less than this is not counted against the process's limit: the limit on calls bounds it.
const UNCOUNTED_BYTES: usize = 8 << 10;
/// What keeping a chunk costs beside its bytes.
const CHUNK_OVERHEAD: usize = 64;

/// One attempt's place in the body.
pub(super) struct Feed {
    outgoing: Outgoing,
    /// The number of the next chunk to send.
    pub(super) position: usize,
    pub(super) done: bool,
    pub(super) recoding: Option<Box<Recoding>>,
}

impl Feed {
    pub(super) fn new(outgoing: Outgoing) -> Self {
        Self { outgoing, position: 0, done: false, recoding: None }
    }
}

impl AsMut<Self> for Feed {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

#[derive(Default)]
pub(super) struct Upload {
    /// `None` once it has ended.
    source: Option<Body>,
    /// Most requests are one chunk. Once they cannot be replayed, all but the last few are dropped in one go.
    kept: SmallVec<[Bytes; 1]>,
    /// The chunks before the first in `kept`.
    forgotten: usize,
    kept_bytes: usize,
    share: Option<Share>,
    replayable: bool,
}

impl Upload {
    pub(super) fn new(source: Body) -> Self {
        Self { source: Some(source), replayable: true, ..Self::default() }
    }

    /// Whether a new attempt could be given every byte.
    pub(super) fn is_replayable(&self) -> bool {
        self.replayable
    }

    /// Reads as fast as the fastest of `feeds` takes. An error is the caller's, and must end the call.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        feeds: &mut [impl AsMut<Feed>],
        limits: &Limits,
    ) -> Result<(), Status> {
        loop {
            let mut hungry = false;
            for feed in feeds.iter_mut() {
                hungry |= self.offer(cx, feed.as_mut())?;
            }
            if !self.replayable {
                let open = feeds.iter_mut().map(AsMut::as_mut).filter(|feed| !feed.done);
                self.forget_before(open.map(|feed| feed.position).min().unwrap_or(usize::MAX));
            }
            let Some(source) = &mut self.source else { return Ok(()) };
            if !hungry {
                return source.poll_stalled(cx, &limits.buffered);
            }
            let Poll::Ready(frame) = Pin::new(&mut *source).poll_frame(cx) else { return Ok(()) };
            // A gRPC request has no trailers, so any count as its end.
            let data = frame.transpose()?.and_then(|frame| frame.into_data().ok());
            if data.is_none() || source.is_end_stream() {
                self.source = None;
            }
            if let Some(data) = data {
                self.keep(data, limits);
            }
        }
    }

    /// Sends the rest to the attempt that has answered. A failed body resets the stream, and never ends it cleanly.
    pub(super) async fn finish(mut self, feed: Feed, limits: &Limits) -> Result<(), Status> {
        self.replayable = false;
        let mut feeds = [feed];
        poll_fn(|cx| match self.poll(cx, &mut feeds, limits) {
            Ok(()) if !feeds[0].done => Poll::Pending,
            ended => Poll::Ready(ended.inspect_err(|_| feeds[0].outgoing.cancel())),
        })
        .await
    }

    /// Sends what `feed` will take, and returns whether it wants more.
    fn offer(&self, cx: &mut Context<'_>, feed: &mut Feed) -> Result<bool, Status> {
        while !feed.done {
            let index = feed.position - self.forgotten;
            let Some(data) = self.kept.get(index) else {
                if self.source.is_some() {
                    return Ok(true);
                }
                let _ = feed.outgoing.finish(None);
                feed.done = true;
                break;
            };
            let last = self.source.is_none() && index + 1 == self.kept.len();
            let recoded = match feed.recoding.as_mut().map(|recoding| recoding.poll_chunk(cx, data)) {
                Some(Poll::Ready(chunk)) => Some(chunk?),
                Some(Poll::Pending) => break,
                None => None,
            };
            let Poll::Ready(sent) = feed.outgoing.poll_send(cx, recoded.as_ref().unwrap_or(data), last) else { break };
            feed.recoding.iter_mut().for_each(|recoding| recoding.sent());
            feed.position += 1;
            feed.done = last || sent.is_err();
        }
        Ok(false)
    }

    fn keep(&mut self, mut data: Bytes, limits: &Limits) {
        if self.replayable {
            self.kept_bytes += data.len() + CHUNK_OVERHEAD;
            self.replayable = self.kept_bytes <= limits.max_replay_size_per_call()
                && Share::resize(&mut self.share, &limits.replay, self.kept_bytes.saturating_sub(UNCOUNTED_BYTES));
            // A small chunk would keep alive the whole buffer that it was read into.
            if self.source.is_some() && data.len() < UNCOUNTED_BYTES / 4 {
                data = Bytes::copy_from_slice(&data);
            }
        }
        self.kept.push(data);
    }

    fn forget_before(&mut self, position: usize) {
        let count = (position - self.forgotten).min(self.kept.len());
        self.kept.drain(..count);
        self.forgotten += count;
        if self.kept.is_empty() && self.share.take().is_some() {
            self.kept = SmallVec::new();
        }
    }
}
