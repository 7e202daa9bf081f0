//! Lets a tower layer be written as one async function.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tonic::Status;
use tower::{Layer, Service};

use crate::{Request, Response};

/// The layers below a stage. They are always ready: a full queue refuses a call and never holds it back.
pub(crate) trait Next:
    Service<Request, Response = Response, Error = Status, Future: Send> + Clone + Send + Sync + 'static
{
}

impl<S> Next for S where
    S: Service<Request, Response = Response, Error = Status, Future: Send> + Clone + Send + Sync + 'static
{
}

/// One step in the life of a call. It is cloned for each call, so it must be cheap to clone.
pub(crate) trait Stage: Clone + Send + Sync + 'static {
    fn call(self, request: Request, next: impl Next) -> impl Future<Output = Result<Response, Status>> + Send;
}

/// The tower layer that runs `stage`.
pub(crate) fn layer<T: Stage, S>(stage: T) -> impl Layer<S, Service = Staged<T, S>> {
    tower::layer::layer_fn(move |next| Staged { stage: stage.clone(), next })
}

#[derive(Clone)]
pub(crate) struct Staged<T, S> {
    stage: T,
    next: S,
}

impl<T: Stage, S: Next> Service<Request> for Staged<T, S> {
    type Response = Response;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response, Status>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.next.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        Box::pin(self.stage.clone().call(request, self.next.clone()))
    }
}
