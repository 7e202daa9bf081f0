//! Ties things to the whole life of an answer, where tower's layers end at its headers.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use tonic::Status;

use crate::{Body, Response};

/// Fails `answer`, before or after its headers, as soon as `interruption` completes.
///
/// It is borrowed because an async function holds an argument twice, and each call's future is copied to the heap.
pub(crate) async fn interruptible(
    answer: Pin<&mut impl Future<Output = Result<Response, Status>>>,
    interruption: impl Future<Output = Status> + Send + 'static,
) -> Result<Response, Status> {
    let mut interruption = Box::pin(interruption);
    tokio::select! {
        biased;
        status = &mut interruption => Err(status),
        response = answer => Ok(response?.map(|inner| Body::new(Interruptible { inner, interruption: Some(interruption) }))),
    }
}

/// Keeps `guard` until the response has been sent or dropped.
pub(crate) fn holding(response: Response, guard: impl Send + 'static) -> Response {
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            let _ = &guard;
            frame
        }))
    })
}

struct Interruptible<F> {
    inner: Body,
    interruption: Option<Pin<Box<F>>>,
}

impl<F: Future<Output = Status>> http_body::Body for Interruptible<F> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if let Some(interruption) = &mut self.interruption
            && let Poll::Ready(status) = interruption.as_mut().poll(cx)
        {
            *self = Self { inner: Body::empty(), interruption: None };
            return Poll::Ready(Some(Err(status)));
        }
        let frame = std::task::ready!(Pin::new(&mut self.inner).poll_frame(cx));
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) {
            self.interruption = None;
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
