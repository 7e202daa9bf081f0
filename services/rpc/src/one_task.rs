//! Runs a connection and all of its calls in one task.
//!
//! hyper wants a task for each call. Tokio runs a task that has just been woken next, so the connection would then write
//! once for every call. Here they take turns in the order of their waking, and many answers leave in one write.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::sync::mpsc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::task::coop::has_budget_remaining;

/// For hyper, which uses it only during its handshake or while it is polled. So a new future needs no wake-up.
#[derive(Clone)]
pub(crate) struct Spawner(mpsc::Sender<BoxFuture<'static, ()>>);

/// The limit on a connection's streams bounds what it holds.
pub(crate) struct OneTask(mpsc::Receiver<BoxFuture<'static, ()>>);

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, future: F) {
        // As in a task of its own, a panic ends only the one call.
        let _ = self.0.send(AssertUnwindSafe(future).catch_unwind().map(drop).boxed());
    }
}

impl OneTask {
    pub(crate) fn new() -> (Self, Spawner) {
        let (sender, spawned) = mpsc::channel();
        (Self(spawned), Spawner(sender))
    }

    /// Ends when `connection` and all that was spawned have ended.
    pub(crate) async fn run(self, connection: impl Future<Output = ()> + Send) {
        let mut running = FuturesUnordered::from_iter([InTurn(connection.boxed())]);
        poll_fn(move |cx| {
            loop {
                let polled = running.poll_next_unpin(cx);
                let before = running.len();
                self.0.try_iter().for_each(|spawned| running.push(InTurn(spawned)));
                if running.len() == before && polled != Poll::Ready(Some(())) {
                    return polled.map(drop);
                }
            }
        })
        .await;
    }
}

/// Ends the task's turn once tokio's budget for it is spent. Otherwise each turn would poll every woken call in vain.
struct InTurn<'a>(BoxFuture<'a, ()>);

impl Future for InTurn<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if has_budget_remaining() {
            return self.0.poll_unpin(cx);
        }
        // `FuturesUnordered` yields when its futures wake themselves.
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use hyper::rt::Executor;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_call_outlives_its_connection_and_the_panic_of_another() {
        let ((task, spawner), (sender, mut finished)) = (OneTask::new(), oneshot::channel());
        let connection = async move {
            spawner.execute(async { panic!("a faulty handler") });
            spawner.execute(async {
                tokio::task::yield_now().await;
                sender.send(()).unwrap();
            });
        };
        task.run(connection).await;
        assert_eq!(finished.try_recv(), Ok(()));
    }

    #[tokio::test]
    async fn calls_that_are_ready_together_are_each_polled_once() {
        let ((task, spawner), polls) = (OneTask::new(), Arc::new(AtomicUsize::new(0)));
        for _ in 0..4000 {
            let (polls, mut work) = (polls.clone(), Box::pin(tokio::task::coop::consume_budget()));
            spawner.execute(poll_fn(move |cx| {
                polls.fetch_add(1, Ordering::Relaxed);
                work.poll_unpin(cx)
            }));
        }
        task.run(async {}).await;
        assert_eq!(polls.load(Ordering::Relaxed), 4000);
    }
}
