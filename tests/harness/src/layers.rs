//! Tests one tower layer alone: the test plays the layers below, and polls each call by hand.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use tokio::task::coop::unconstrained;
use tonic::Status;
use tower::limit::ConcurrencyLimit;
use tower::util::MapErr;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_test::mock::{Handle, SendResponse};

/// Stands for the layers below. It panics if it is called without having been made ready.
pub type Mock<Q, A> = MapErr<tower_test::mock::Mock<Q, A>, fn(BoxError) -> Status>;

/// The test's end of a [`Mock`].
pub struct Below<Q, A>(Handle<Q, A>);

/// A service that takes `Q` and answers `A` when the test says so.
pub fn mock<Q, A>() -> (Mock<Q, A>, Below<Q, A>) {
    let (service, handle) = tower_test::mock::pair();
    (MapErr::new(service, Status::from_error as fn(BoxError) -> Status), Below(handle))
}

impl<Q, A> Below<Q, A> {
    /// The oldest request that has arrived, and the way to answer it.
    #[track_caller]
    pub fn take(&mut self) -> (Q, SendResponse<A>) {
        self.arrived().expect("a request has reached the layers below")
    }

    /// The same for a call that runs in a task, and may yet have to get there.
    pub async fn next(&mut self) -> (Q, SendResponse<A>) {
        self.0.next_request().await.expect("the call has not ended")
    }

    /// Answers the oldest request, and returns it.
    #[track_caller]
    pub fn answer(&mut self, answer: A) -> Q {
        let (request, reply) = self.take();
        reply.send_response(answer);
        request
    }

    /// Fails the oldest request.
    #[track_caller]
    pub fn fail(&mut self, error: Status) {
        self.take().1.send_error(error);
    }

    /// Asserts that no request waits.
    #[track_caller]
    pub fn assert_idle(&mut self) {
        assert!(self.arrived().is_none(), "a request has reached the layers below");
    }

    fn arrived(&mut self) -> Option<(Q, SendResponse<A>)> {
        poll_once(std::pin::pin!(self.0.next_request())).flatten()
    }
}

/// A call that moves only when the test asks about it.
pub struct Running<T> {
    future: Pin<Box<dyn Future<Output = T>>>,
    outcome: Option<T>,
}

/// Calls `service`, and lets the call go as far as it can.
pub fn start<S: Service<Q> + 'static, Q: 'static>(service: S, request: Q) -> Running<Result<S::Response, S::Error>> {
    let mut running = Running { future: Box::pin(service.oneshot(request)), outcome: None };
    running.step();
    running
}

impl<T> Running<T> {
    /// Lets the call go on, and asserts that it has not ended.
    #[track_caller]
    pub fn assert_pending(&mut self) {
        self.step();
        assert!(self.outcome.is_none(), "the call has ended");
    }

    /// Lets the call go on, and asserts that it ends.
    #[track_caller]
    pub fn outcome(&mut self) -> T {
        self.step();
        self.outcome.take().expect("the call has ended")
    }

    fn step(&mut self) {
        if self.outcome.is_none() {
            self.outcome = poll_once(self.future.as_mut());
        }
    }
}

fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Option<F::Output> {
    // The test's task never yields, so tokio would otherwise make its channels pretend to be empty.
    match Pin::new(&mut unconstrained(future)).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// Asserts that `layer` works between two of tower's `ConcurrencyLimit`s. They panic if a layer breaks the readiness
/// contract, such as by calling a clone of the service that it made ready. The layers below take `B` and answer `A`.
#[track_caller]
pub fn assert_keeps_readiness<L, Q: 'static, B, A>(layer: L, request: impl Fn() -> Q)
where
    L: Layer<ConcurrencyLimit<Mock<B, A>>, Service: Service<Q> + Clone + 'static>,
{
    let (next, mut below) = mock();
    let service = ConcurrencyLimit::new(layer.layer(ConcurrencyLimit::new(next, 1)), 3);
    let first = start(service.clone(), request());
    let unanswered = below.take();
    let readiness = service.clone().poll_ready(&mut Context::from_waker(Waker::noop()));
    assert!(readiness.is_pending(), "the layer says that it is ready while the limit below is reached");

    let mut second = start(service.clone(), request());
    below.assert_idle();
    drop((first, unanswered));
    second.assert_pending();
    below.take();
}
