//! The layer that settles a call's version, and names it in the answer.

use std::future::{Ready, ready};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::future::Either;
use http::Response;
use pin_project_lite::pin_project;
use tonic::Status;
use tower::{Layer, Service};

use super::announce;

/// Settles the version of each call by one function, which may refuse the call, and may tell the next hop.
#[derive(Clone)]
pub struct VersionLayer<F>(F);

impl<F> VersionLayer<F> {
    /// The answer names the version that `settle` returns, if any.
    pub fn new<Q>(settle: F) -> Self
    where
        F: Fn(&mut Q) -> Result<Option<u32>, Status>,
    {
        Self(settle)
    }
}

impl<F: Clone, S> Layer<S> for VersionLayer<F> {
    type Service = Versioned<F, S>;

    fn layer(&self, next: S) -> Self::Service {
        Versioned { settle: self.0.clone(), next }
    }
}

#[derive(Clone)]
pub struct Versioned<F, S> {
    settle: F,
    next: S,
}

impl<F, S, Q, B> Service<Q> for Versioned<F, S>
where
    F: Fn(&mut Q) -> Result<Option<u32>, Status>,
    S: Service<Q, Response = Response<B>, Error = Status>,
{
    type Response = Response<B>;
    type Error = Status;
    type Future = Either<ResponseFuture<S::Future>, Ready<Result<Response<B>, Status>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.next.poll_ready(cx)
    }

    fn call(&mut self, mut request: Q) -> Self::Future {
        match (self.settle)(&mut request) {
            Ok(version) => Either::Left(ResponseFuture { answer: self.next.call(request), version }),
            Err(refusal) => Either::Right(ready(Err(refusal))),
        }
    }
}

pin_project! {
    pub struct ResponseFuture<F> {
        #[pin]
        answer: F,
        version: Option<u32>,
    }
}

impl<F: Future<Output = Result<Response<B>, Status>>, B> Future for ResponseFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let mut answer = this.answer.poll(cx);
        if let Poll::Ready(Ok(response)) = &mut answer {
            announce(response.headers_mut(), *this.version);
        }
        answer
    }
}

#[cfg(test)]
mod tests {
    use tidegate_test_harness::layers::{assert_keeps_readiness, mock, start};

    use super::*;
    use crate::Reason;
    use crate::version::{VERSION, VersionRange};

    type Offer = Option<&'static str>;

    fn negotiate(offer: &mut Offer) -> Result<Option<u32>, Status> {
        let Some(offer) = offer else { return Ok(None) };
        Ok(Some(VersionRange::new(2, 4).unwrap().negotiate(offer.parse().ok(), "a.B")?))
    }

    #[test]
    fn the_answer_names_the_version_only_if_one_was_settled() {
        for (offer, named) in [(Some("1-3"), Some("3")), (None, None)] {
            let (next, mut below) = mock();
            let mut call = start(VersionLayer::new(negotiate).layer(next), offer);
            call.assert_pending();
            below.answer(Response::new(()));
            assert_eq!(call.outcome().unwrap().headers().get(VERSION).map(|it| it.to_str().unwrap()), named);
        }
    }

    #[test]
    fn a_call_that_shares_no_version_goes_no_further() {
        let (next, mut below) = mock::<Offer, Response<()>>();
        let refusal = start(VersionLayer::new(negotiate).layer(next), Some("5")).outcome().unwrap_err();
        assert_eq!(Reason::of(&refusal), Some(Reason::VersionMismatch));
        below.assert_idle();
    }

    #[test]
    fn it_keeps_readiness() {
        assert_keeps_readiness::<_, _, Offer, Response<()>>(VersionLayer::new(negotiate), || Some("2"));
    }
}
