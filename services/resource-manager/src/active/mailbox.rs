//! Keeps executors apart from callers, so that no flood of calls delays a heartbeat or the lease.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

/// Senders beyond this wait for a place, and the server bounds how many they are.
const PLACES: usize = 4096;
/// The time that callers get for each batch. It also bounds what piles up while the journal is slow.
const CALLERS_SHARE: Duration = Duration::from_millis(20);

pub(super) struct Mailbox<T> {
    pub(super) executors: Inbox<T>,
    pub(super) callers: Inbox<T>,
    spent: Duration,
}

pub(super) struct Inbox<T> {
    pub(super) sender: mpsc::Sender<T>,
    receiver: mpsc::Receiver<T>,
    first: Option<T>,
}

impl<T> Inbox<T> {
    fn new() -> Self {
        let (sender, receiver) = mpsc::channel(PLACES);
        Self { sender, receiver, first: None }
    }

    async fn arrival(&mut self) {
        if self.first.is_none() {
            self.first = self.receiver.recv().await;
        }
    }

    fn take(&mut self) -> Option<T> {
        self.first.take().or_else(|| self.receiver.try_recv().ok())
    }
}

impl<T> Mailbox<T> {
    pub(super) fn new() -> Self {
        Self { executors: Inbox::new(), callers: Inbox::new(), spent: Duration::ZERO }
    }

    /// Waits until there is something to serve.
    pub(super) async fn arrival(&mut self) {
        let callers_may_come = !self.is_spent();
        tokio::select! {
            biased;
            () = self.executors.arrival() => {}
            () = self.callers.arrival(), if callers_may_come => {}
        }
    }

    /// Serves all that executors have sent, then callers until their share of this batch is spent.
    pub(super) fn serve(&mut self, mut serve: impl FnMut(T)) {
        std::iter::from_fn(|| self.executors.take()).take(PLACES).for_each(&mut serve);
        let (began, before) = (Instant::now(), self.spent);
        while !self.is_spent()
            && let Some(request) = self.callers.take()
        {
            serve(request);
            self.spent = before + began.elapsed();
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.spent >= CALLERS_SHARE
    }

    pub(super) fn begin_batch(&mut self) {
        self.spent = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn executors_go_first_and_slow_calls_wait_for_the_next_batch() {
        let (mut mailbox, mut served) = (Mailbox::new(), Vec::new());
        let mut serve_slowly = |name| {
            std::thread::sleep(CALLERS_SHARE);
            served.push(name);
        };
        for name in ["list", "submit"] {
            mailbox.callers.sender.try_send(name).unwrap();
        }
        for name in ["heartbeat", "result"] {
            mailbox.executors.sender.try_send(name).unwrap();
            mailbox.arrival().await;
            mailbox.serve(&mut serve_slowly);
        }
        assert!(mailbox.arrival().now_or_never().is_none());
        mailbox.begin_batch();
        mailbox.arrival().await;
        mailbox.serve(&mut serve_slowly);
        assert_eq!(served, ["heartbeat", "list", "result", "submit"]);
    }
}
