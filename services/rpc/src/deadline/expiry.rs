//! A deadline's timer, which goes on from the wait for an answer into that answer's body.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use tokio::time::{Sleep, sleep_until};
use tonic::Status;

use super::Deadline;
use crate::{Body, status};

/// A call's deadline, and the error that the call ends with if it passes.
pub struct Expiry<E> {
    deadline: Deadline,
    timer: Pin<Box<Sleep>>,
    error: E,
}

impl<E: Fn() -> Status> Expiry<E> {
    /// `error` runs at the deadline, so it can say what the call is then waiting for.
    pub fn new(deadline: Deadline, error: E) -> Self {
        Self { deadline, timer: Box::pin(sleep_until(deadline.at())), error }
    }

    pub(super) fn has_passed(&self) -> bool {
        self.deadline.remaining().is_zero()
    }

    pub(super) fn error(&self) -> Status {
        (self.error)()
    }

    pub(super) fn check(&mut self, cx: &mut Context<'_>) -> Result<(), Status> {
        if self.timer.as_mut().poll(cx).is_ready() { Err((self.error)()) } else { Ok(()) }
    }

    /// The caller is told the real cause of an ending that the deadline explains.
    pub(super) fn check_ending(&self, trailers: &HeaderMap) -> Result<(), Status> {
        if status::code(trailers).is_some_and(|code| self.deadline.explains(code)) {
            return Err((self.error)());
        }
        Ok(())
    }
}

/// A body that fails at its call's deadline.
pub struct Expiring<B, E> {
    inner: B,
    /// `None` once the body has ended.
    expiry: Option<Expiry<E>>,
}

impl<B: Default, E: Fn() -> Status> Expiring<B, E> {
    pub(super) fn new(inner: B, expiry: Expiry<E>) -> Self {
        Self { inner, expiry: Some(expiry) }
    }

    /// The body within, unless the deadline has passed. In that case it is dropped, with all that it holds.
    pub fn unless_expired(&mut self, cx: &mut Context<'_>) -> Result<&mut B, Status> {
        if let Some(expiry) = &mut self.expiry
            && let Err(expired) = expiry.check(cx)
        {
            *self = Self { inner: B::default(), expiry: None };
            return Err(expired);
        }
        Ok(&mut self.inner)
    }
}

impl<B, E> http_body::Body for Expiring<B, E>
where
    B: http_body::Body<Data = Bytes, Error = Status> + Default + Unpin,
    E: Fn() -> Status + Unpin,
{
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(self.unless_expired(cx)?).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) if frame.is_data() => {}
            Some(Ok(frame)) => {
                if let (Some(expiry), Some(trailers)) = (self.expiry.take(), frame.trailers_ref()) {
                    expiry.check_ending(trailers)?;
                }
            }
            Some(Err(_)) | None => self.expiry = None,
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl<E: Fn() -> Status + Send + Unpin + 'static> From<Expiring<Body, E>> for Body {
    fn from(body: Expiring<Body, E>) -> Self {
        Self::new(body)
    }
}
