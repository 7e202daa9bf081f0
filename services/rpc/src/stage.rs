//! Lets a tower layer be written as one async function of a request and the layers below.
//!
//! Nothing is boxed, and tower's contract holds: the function gets the very service that was made ready.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use tonic::Status;
use tower::{Layer, Service};

use crate::{Request, Response};

/// The layers below a stage. They are ready for one call, and must be made ready again for another.
pub trait Next<Q = Request, A = Response>:
    Service<Q, Response = A, Error = Status, Future: Send> + Clone + Send + Sync + 'static
{
}

impl<S, Q, A> Next<Q, A> for S where
    S: Service<Q, Response = A, Error = Status, Future: Send> + Clone + Send + Sync + 'static
{
}

/// The layer that answers with `run(request, next)`. `run` is cloned for each call, so that must be cheap.
pub fn stage<Q, S, F, Answer>(run: F) -> StageLayer<F, Q>
where
    F: Fn(Q, S) -> Answer,
{
    stage_over(run)
}

/// The same where the layers below take another kind of request, `Below`.
pub fn stage_over<Below, F>(run: F) -> StageLayer<F, Below> {
    StageLayer { run, below: PhantomData }
}

/// `Box::pin(make())` for a large future. That would make it on the stack, and then copy all of its unused room.
#[inline]
pub fn boxed<F: Future>(make: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), make()))
}

/// Made by [`stage`].
pub struct StageLayer<F, Below> {
    run: F,
    below: PhantomData<fn(Below)>,
}

impl<F: Clone, Below, S> Layer<S> for StageLayer<F, Below> {
    type Service = Stage<F, Below, S>;

    fn layer(&self, next: S) -> Self::Service {
        Stage { run: self.run.clone(), next, below: PhantomData }
    }
}

/// The service of a [`StageLayer`].
pub struct Stage<F, Below, S> {
    run: F,
    next: S,
    below: PhantomData<fn(Below)>,
}

impl<F: Clone, Below, S: Clone> Clone for Stage<F, Below, S> {
    fn clone(&self) -> Self {
        Self { run: self.run.clone(), next: self.next.clone(), below: PhantomData }
    }
}

impl<F, Below, S, Q, A, Answer> Service<Q> for Stage<F, Below, S>
where
    F: Fn(Q, S) -> Answer,
    S: Service<Below, Error = Status> + Clone,
    Answer: Future<Output = Result<A, Status>>,
{
    type Response = A;
    type Error = Status;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.next.poll_ready(cx)
    }

    fn call(&mut self, request: Q) -> Answer {
        // A clone is not ready, so it is the clone that stays behind.
        let fresh = self.next.clone();
        (self.run)(request, std::mem::replace(&mut self.next, fresh))
    }
}
