//! The layer that ends a call at its deadline. Unlike tower's `Timeout`, it covers the answer's whole stream.

use std::future::{Ready, ready};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::Either;
use http::Response;
use pin_project_lite::pin_project;
use tonic::Status;
use tower::{Layer, Service};

use super::expiry::{Expiring, Expiry};

/// Ends each call at the deadline that one function finds for it.
#[derive(Clone)]
pub struct DeadlineLayer<F>(F);

impl<F> DeadlineLayer<F> {
    /// A call for which `begin` returns no [`Expiry`] has no limit, and no timer.
    pub fn new<Q, E>(begin: F) -> Self
    where
        F: Fn(&mut Q) -> Result<Option<Expiry<E>>, Status>,
    {
        Self(begin)
    }
}

impl<F: Clone, S> Layer<S> for DeadlineLayer<F> {
    type Service = Timed<F, S>;

    fn layer(&self, next: S) -> Self::Service {
        Timed { begin: self.0.clone(), next }
    }
}

#[derive(Clone)]
pub struct Timed<F, S> {
    begin: F,
    next: S,
}

impl<F, S, Q, B, E> Service<Q> for Timed<F, S>
where
    F: Fn(&mut Q) -> Result<Option<Expiry<E>>, Status>,
    S: Service<Q, Response = Response<B>, Error = Status>,
    B: http_body::Body + Default + From<Expiring<B, E>>,
    E: Fn() -> Status,
{
    type Response = Response<B>;
    type Error = Status;
    type Future = Either<ResponseFuture<S::Future, E>, Ready<Result<Response<B>, Status>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.next.poll_ready(cx)
    }

    fn call(&mut self, mut request: Q) -> Self::Future {
        match (self.begin)(&mut request) {
            // A timer has a grain of a millisecond, in which the call would be under way.
            Ok(Some(expiry)) if expiry.has_passed() => Either::Right(ready(Err(expiry.error()))),
            Ok(expiry) => Either::Left(ResponseFuture { answer: self.next.call(request), expiry }),
            Err(refusal) => Either::Right(ready(Err(refusal))),
        }
    }
}

pin_project! {
    pub struct ResponseFuture<F, E> {
        #[pin]
        answer: F,
        expiry: Option<Expiry<E>>,
    }
}

impl<F, B, E> Future for ResponseFuture<F, E>
where
    F: Future<Output = Result<Response<B>, Status>>,
    B: http_body::Body + Default + From<Expiring<B, E>>,
    E: Fn() -> Status,
{
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        if let Some(expiry) = this.expiry {
            expiry.check(cx)?;
        }
        let response = std::task::ready!(this.answer.poll(cx))?;
        let Some(expiry) = this.expiry.take() else { return Poll::Ready(Ok(response)) };
        if response.body().is_end_stream() {
            return Poll::Ready(expiry.check_ending(response.headers()).map(|()| response));
        }
        Poll::Ready(Ok(response.map(|body| Expiring::new(body, expiry).into())))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use bytes::Bytes;
    use futures_util::FutureExt;
    use http_body::Frame;
    use http_body_util::{BodyExt, StreamBody};
    use tidegate_test_harness::layers::{Below, Running, assert_keeps_readiness, mock, start};
    use tokio::sync::mpsc;
    use tokio::time::advance;
    use tokio_stream::wrappers::UnboundedReceiverStream;
    use tonic::Code;

    use super::*;
    use crate::deadline::Deadline;
    use crate::{Body, status};

    const SECOND: Duration = Duration::from_secs(1);
    const TICK: Duration = Duration::from_millis(1);

    type Limit = Option<Duration>;
    type Answer = Response<Body>;

    fn begin(limit: &mut Limit) -> Result<Option<Expiry<impl Fn() -> Status + use<>>>, Status> {
        Ok(limit.map(|limit| Expiry::new(Deadline::after(limit), || Status::deadline_exceeded("late"))))
    }

    fn call(limit: Limit) -> (Running<Result<Answer, Status>>, Below<Limit, Answer>) {
        let (next, below) = mock();
        (start(DeadlineLayer::new(begin).layer(next), limit), below)
    }

    /// The body of a call that has a second, and what feeds it.
    fn stream() -> (Body, mpsc::UnboundedSender<Result<Frame<Bytes>, Status>>) {
        let ((mut call, mut below), (sender, frames)) = (call(Some(SECOND)), mpsc::unbounded_channel());
        below.answer(Response::new(Body::new(StreamBody::new(UnboundedReceiverStream::new(frames)))));
        (call.outcome().unwrap().into_body(), sender)
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_fails_at_its_deadline_and_one_with_none_waits_on() {
        let ((mut limited, _below), (mut unlimited, _also_below)) = (call(Some(SECOND)), call(None));
        advance(SECOND - TICK).await;
        limited.assert_pending();
        advance(2 * TICK).await;
        assert_eq!(limited.outcome().unwrap_err().message(), "late");
        advance(1_000_000 * SECOND).await;
        unlimited.assert_pending();
    }

    #[tokio::test]
    async fn a_call_with_no_time_left_is_not_begun() {
        let next = tower::service_fn(|_: Limit| -> Ready<Result<Answer, Status>> { panic!("the call was begun") });
        let answer = DeadlineLayer::new(begin).layer(next).call(Some(Duration::ZERO)).await;
        assert_eq!(answer.unwrap_err().message(), "late");
    }

    #[tokio::test(start_paused = true)]
    async fn the_deadline_ends_a_stream_and_frees_its_source() {
        let (mut body, sender) = stream();
        sender.send(Ok(Frame::data(Bytes::from("a")))).unwrap();
        assert!(body.frame().await.unwrap().unwrap().is_data());
        assert!(body.frame().now_or_never().is_none());
        assert_eq!(body.frame().await.unwrap().unwrap_err().message(), "late");
        assert!(sender.is_closed() && body.frame().await.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_stream_that_has_ended_never_expires() {
        let (mut body, sender) = stream();
        sender.send(Ok(Frame::trailers(status::trailers(&Status::ok(""))))).unwrap();
        drop(sender);
        assert!(body.frame().await.unwrap().unwrap().is_trailers());
        advance(2 * SECOND).await;
        assert!(body.frame().await.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn cancelled_means_expired_only_at_the_deadline() {
        for (after, expected) in [(SECOND / 2, Code::Cancelled), (SECOND - TICK, Code::DeadlineExceeded)] {
            let ((mut call, mut below), (mut body, sender)) = (call(Some(SECOND)), stream());
            advance(after).await;
            below.answer(status::response(&Status::cancelled("")));
            let code = call.outcome().map(|response| status::code(response.headers()).unwrap());
            assert_eq!(code.unwrap_or_else(|error| error.code()), expected);

            sender.send(Ok(Frame::trailers(status::trailers(&Status::cancelled(""))))).unwrap();
            let code = body.frame().await.unwrap().map(|end| status::code(end.trailers_ref().unwrap()).unwrap());
            assert_eq!(code.unwrap_or_else(|error| error.code()), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn it_keeps_readiness() {
        assert_keeps_readiness::<_, _, Limit, Answer>(DeadlineLayer::new(begin), || Some(SECOND));
    }
}
