//! Keeps the start of a request's body, for a server that refuses the request unread, as HTTP/2's GOAWAY does.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use gateway_transport::body::Body;
use gateway_transport::quota::{Quota, Share};
use http_body::Frame;
use parking_lot::Mutex;
use tidegate_rpc::Reason;
use tonic::Status;

use crate::limits::Limits;

/// What keeping a chunk costs beside its bytes.
const CHUNK_OVERHEAD: usize = 64;

/// Dropping it frees what was kept, and keeps no more.
pub(super) struct Replay(Arc<Mutex<State>>);

struct State {
    source: Body,
    has_ended: bool,
    /// All that has been read, unless that was too much.
    kept: Option<Vec<Bytes>>,
    size: usize,
    limit: usize,
    quota: Arc<Quota>,
    share: Option<Share>,
    /// The number of the one reader that may go on.
    reader: u32,
}

struct Reader {
    state: Arc<Mutex<State>>,
    number: u32,
    /// What earlier readers had read.
    backlog: std::vec::IntoIter<Bytes>,
}

impl Replay {
    pub(super) fn new(source: Body, limits: &Limits) -> Self {
        let (limit, quota, kept) = (limits.max_replay_size_per_call(), limits.replay.clone(), Some(Vec::new()));
        Self(Arc::new(Mutex::new(State {
            source,
            has_ended: false,
            kept,
            size: 0,
            limit,
            quota,
            share: None,
            reader: 0,
        })))
    }

    /// The body from its start, if all that was read has been kept. Any earlier one breaks off.
    pub(super) fn body(&self) -> Option<Body> {
        let mut state = self.0.lock();
        let backlog = state.kept.clone()?.into_iter();
        state.reader += 1;
        Some(Body::new(Reader { state: self.0.clone(), number: state.reader, backlog }))
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        (state.kept, state.share) = (None, None);
    }
}

impl State {
    fn keep(&mut self, chunk: &Bytes) {
        let Some(kept) = &mut self.kept else { return };
        self.size += chunk.len() + CHUNK_OVERHEAD;
        if self.size <= self.limit && Share::resize(&mut self.share, &self.quota, self.size) {
            // A copy, since a chunk keeps alive the whole buffer that it was read into.
            kept.push(Bytes::copy_from_slice(chunk));
        } else {
            (self.kept, self.share) = (None, None);
        }
    }
}

impl http_body::Body for Reader {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(chunk) = self.backlog.next() {
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        let mut state = self.state.lock();
        if state.reader != self.number {
            return Poll::Ready(Some(Err(Reason::CallerLeft.error("the request has been sent anew"))));
        }
        let frame = if state.has_ended { None } else { ready!(Pin::new(&mut state.source).poll_frame(cx)) };
        match &frame {
            Some(Ok(frame)) => frame.data_ref().into_iter().for_each(|chunk| state.keep(chunk)),
            Some(Err(_)) => state.kept = None,
            None => state.has_ended = true,
        }
        Poll::Ready(frame)
    }
}
