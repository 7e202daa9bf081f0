//! Steady unary calls, each with a text of its own.

use std::collections::HashSet;

use tidegate_test_backend::Call;
use tidegate_test_harness::within_patience;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{Gateway, text};

const CONNECTIONS: usize = 4;
const STREAMS: usize = 4;

pub(crate) struct Load {
    done: watch::Receiver<usize>,
    stop: CancellationToken,
    callers: JoinSet<()>,
}

impl Load {
    pub(crate) async fn start(gateway: &Gateway, path: &'static str) -> Self {
        let (count, done) = watch::channel(0);
        let mut load = Self { done, stop: CancellationToken::new(), callers: JoinSet::new() };
        for connection in 0..CONNECTIONS {
            let caller = gateway.caller().await;
            for stream in 0..STREAMS {
                let (caller, count, stop) = (caller.clone(), count.clone(), load.stop.clone());
                load.callers.spawn(async move {
                    let mut number = 0;
                    while !stop.is_cancelled() {
                        let request = text(&format!("{connection}.{stream}.{number}"));
                        assert_eq!(caller.call(path, &request, &[]).await.reply().text, request.text);
                        count.send_modify(|count| *count += 1);
                        number += 1;
                    }
                });
            }
        }
        load.advance(50).await;
        load
    }

    /// Waits for so many more calls.
    pub(crate) async fn advance(&mut self, calls: usize) {
        let target = *self.done.borrow() + calls;
        within_patience("more calls", self.done.wait_for(|done| *done >= target)).await.expect("callers are left");
    }

    /// Panics if any call failed. Returns how many were made.
    pub(crate) async fn finish(mut self) -> usize {
        self.advance(50).await;
        self.stop.cancel();
        self.callers.join_all().await;
        *self.done.borrow()
    }

    /// Panics unless the back ends, which `saw` these calls, ran each of the `made` exactly once.
    #[track_caller]
    pub(crate) fn assert_each_ran_once(made: usize, saw: &[Call]) {
        assert_eq!((saw.len(), saw.iter().map(|call| &call.texts).collect::<HashSet<_>>().len()), (made, made));
    }
}
