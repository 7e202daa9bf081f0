//! Keeps a request, up to a size, so that it can be sent again.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use http::request::Parts;
use http_body::Frame;
use parking_lot::Mutex;
use tonic::Status;

use crate::{Body, MAX_MESSAGE_BYTES, Request};

/// Any one message fits, however it was cut into frames by a sensible sender.
const MAX_KEPT_BYTES: usize = MAX_MESSAGE_BYTES + (1 << 20);

/// Hands out copies of a request. Once it is dropped, nothing more is kept.
pub(crate) struct Replay {
    head: Parts,
    state: Arc<Mutex<State>>,
}

struct State {
    source: Body,
    kept: Vec<Bytes>,
    kept_bytes: usize,
    /// Everything read from `source` is in `kept`, and another attempt may be asked for.
    keeping: bool,
    current_attempt: u64,
    reader: Option<Waker>,
}

impl Replay {
    pub(crate) fn new(request: Request) -> Self {
        let (head, source) = request.into_parts();
        let state = State { source, kept: Vec::new(), kept_bytes: 0, keeping: true, current_attempt: 0, reader: None };
        Self { head, state: Arc::new(Mutex::new(state)) }
    }

    /// The request from its start, which cuts off every earlier copy. `None` once it has outgrown the buffer or failed.
    pub(crate) fn attempt(&self) -> Option<Request> {
        let number = {
            let mut state = self.state.lock();
            if !state.keeping {
                return None;
            }
            if let Some(reader) = state.reader.take() {
                reader.wake();
            }
            state.current_attempt += 1;
            state.current_attempt
        };
        let copy = Copy { state: self.state.clone(), number, position: 0 };
        Some(Request::from_parts(self.head.clone(), Body::new(copy)))
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        self.state.lock().keeping = false;
    }
}

struct Copy {
    state: Arc<Mutex<State>>,
    number: u64,
    position: usize,
}

impl http_body::Body for Copy {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { state, number, position } = self.get_mut();
        let mut state = state.lock();
        if state.current_attempt != *number {
            return Poll::Ready(Some(Err(Status::aborted("a later attempt has replaced this one"))));
        }
        if let Some(data) = state.kept.get(*position) {
            *position += 1;
            return Poll::Ready(Some(Ok(Frame::data(data.clone()))));
        }
        if !state.keeping {
            state.kept = Vec::new();
        }
        state.reader = Some(cx.waker().clone());
        let frame = ready!(Pin::new(&mut state.source).poll_frame(cx));
        match frame.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref)) {
            None => state.source = Body::empty(),
            Some(Some(data)) if state.keeping && state.kept_bytes + data.len() <= MAX_KEPT_BYTES => {
                state.kept_bytes += data.len() + size_of::<Bytes>();
                state.kept.push(data.clone());
                *position += 1;
            }
            Some(_) => state.keeping = false,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let state = self.state.lock();
        state.current_attempt == self.number && self.position >= state.kept.len() && state.source.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, StreamBody};

    use super::*;

    fn replay(chunks: Vec<Result<Vec<u8>, Status>>) -> Replay {
        let frames = chunks.into_iter().map(|chunk| chunk.map(|bytes| Frame::data(Bytes::from(bytes))));
        Replay::new(Request::new(Body::new(StreamBody::new(tokio_stream::iter(frames)))))
    }

    async fn bytes(request: Request) -> Result<Bytes, Status> {
        Ok(request.into_body().collect().await?.to_bytes())
    }

    #[tokio::test]
    async fn a_second_attempt_gets_every_byte_and_the_first_is_cut_off() {
        let replay = replay(vec![Ok(b"ab".into()), Ok(b"cd".into())]);
        let mut first = replay.attempt().unwrap();
        first.body_mut().frame().await.unwrap().unwrap();
        let second = replay.attempt().unwrap();
        drop(replay);
        assert!(bytes(first).await.is_err());
        assert_eq!(bytes(second).await.unwrap(), "abcd");
    }

    #[tokio::test]
    async fn a_request_past_the_buffer_is_sent_once() {
        let replay = replay(vec![Ok(vec![0; MAX_MESSAGE_BYTES]), Ok(vec![0; MAX_MESSAGE_BYTES]), Ok(vec![0])]);
        assert_eq!(bytes(replay.attempt().unwrap()).await.unwrap().len(), 2 * MAX_MESSAGE_BYTES + 1);
        assert!(replay.attempt().is_none());
    }

    #[tokio::test]
    async fn a_cancelled_request_is_never_replayed_as_a_whole_one() {
        let replay = replay(vec![Ok(b"ab".into()), Err(Status::aborted(""))]);
        assert!(bytes(replay.attempt().unwrap()).await.is_err());
        assert!(replay.attempt().is_none());
    }
}
