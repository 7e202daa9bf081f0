//! Buffers a connection's reads and writes, so that many frames cost one system call.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tidegate_rpc::Stream;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, Sleep, sleep, timeout};
use tokio_util::io::poll_read_buf;

use super::buffer::{self, Buffer, MAX_SLICES, Output};

/// How long a closing connection waits for its last bytes to be taken.
const LINGER: Duration = Duration::from_millis(500);

/// A connection. The protocol reads and writes one clone, and its driver flushes another.
#[derive(Clone)]
pub(super) struct Wire {
    state: Arc<Mutex<State>>,
    driver_flushes: bool,
}

struct State {
    stream: Stream,
    input: Buffer,
    output: Output,
    last_read: Instant,
    stall_limit: Option<Duration>,
    /// Runs while the peer takes no bytes.
    stalled: Option<Pin<Box<Sleep>>>,
}

impl State {
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let read = poll_read_buf(self.stream.as_mut(), cx, self.input.storage());
        match read {
            Poll::Ready(Ok(1..)) => self.last_read = Instant::now(),
            _ => self.input.take(0),
        }
        read
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if let Some(bytes) = self.output.as_slice() {
            return self.stream.as_mut().poll_write(cx, bytes);
        }
        let mut slices = [IoSlice::new(&[]); MAX_SLICES];
        let count =
            slices.iter_mut().zip(self.output.slices()).map(|(slot, slice)| *slot = IoSlice::new(slice)).count();
        self.stream.as_mut().poll_write_vectored(cx, &slices[..count])
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            let Poll::Ready(written) = self.poll_write(cx) else {
                let Some(limit) = self.stall_limit else { return Poll::Pending };
                ready!(self.stalled.get_or_insert_with(|| Box::pin(sleep(limit))).as_mut().poll(cx));
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            };
            self.stalled = None;
            match written {
                Ok(written @ 1..) => self.output.take(written),
                failed => {
                    self.output = Output::default();
                    return Poll::Ready(failed.and(Err(io::ErrorKind::WriteZero.into())));
                }
            }
        }
        self.stream.as_mut().poll_flush(cx)
    }
}

impl Wire {
    pub(super) fn new(stream: Stream) -> Self {
        let (input, output) = Default::default();
        let state = State { stream, input, output, last_read: Instant::now(), stall_limit: None, stalled: None };
        Self { state: Arc::new(Mutex::new(state)), driver_flushes: false }
    }

    /// A clone for `h2`, which asks for a flush after every large frame. Only [`Self::send`] flushes it.
    pub(super) fn flushed_by_driver(&self) -> Self {
        Self { state: self.state.clone(), driver_flushes: true }
    }

    /// Writes what it can. A failure is left for reading to find, since what the peer sent last may explain it.
    pub(super) fn send(&self, cx: &mut Context<'_>) {
        let _ = self.state.lock().poll_drain(cx);
    }

    /// Makes writing fail once the peer has taken no byte for `limit`.
    pub(super) fn limit_stalls(&self, limit: Duration) {
        self.state.lock().stall_limit = Some(limit);
    }

    /// Moves what has arrived to `other`, once that has sent all that it had. Returns how much, which is 0 at the end.
    pub(super) fn poll_pass_to(&self, other: &Self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let (mut from, mut to) = (self.state.lock(), other.state.lock());
        ready!(to.poll_drain(cx))?;
        if from.input.waiting().is_empty() {
            ready!(from.poll_fill(cx))?;
        }
        let moved = from.input.waiting().len();
        to.output = std::mem::take(&mut from.input).into();
        Poll::Ready(Ok(moved))
    }

    pub(super) fn last_read(&self) -> Instant {
        self.state.lock().last_read
    }

    /// Waits until the first bytes decide, and leaves them unread.
    pub(super) async fn starts_with(&self, prefix: &[u8]) -> io::Result<bool> {
        poll_fn(|cx| {
            let mut state = self.state.lock();
            while state.input.waiting().len() < prefix.len() && prefix.starts_with(state.input.waiting()) {
                if ready!(state.poll_fill(cx))? == 0 {
                    return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
                }
            }
            Poll::Ready(Ok(state.input.waiting().starts_with(prefix)))
        })
        .await
    }

    /// Closing a socket with unread bytes resets it, which can destroy the last answer. So this reads to the end first.
    pub(super) async fn close(mut self) {
        let _ = timeout(LINGER, async {
            self.shutdown().await?;
            tokio::io::copy(&mut self, &mut tokio::io::sink()).await
        })
        .await;
    }
}

impl AsyncRead for Wire {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state.lock();
        if state.input.waiting().is_empty() {
            ready!(state.poll_fill(cx))?;
        }
        let count = state.input.waiting().len().min(into.remaining());
        into.put_slice(&state.input.waiting()[..count]);
        state.input.take(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context<'_>, parts: &[IoSlice]) -> Poll<io::Result<usize>> {
        let (mut state, owner) = (self.state.lock(), buffer::take_owner());
        if state.output.is_full() {
            let drained = ready!(state.poll_drain(cx));
            if !self.driver_flushes {
                drained?;
            }
        }
        let owner = owner.filter(|_| state.stream.is_write_vectored());
        Poll::Ready(Ok(state.output.add(parts, owner.as_ref())))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.driver_flushes { Poll::Ready(Ok(())) } else { self.state.lock().poll_drain(cx) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state.lock();
        ready!(state.poll_drain(cx))?;
        state.stream.as_mut().poll_shutdown(cx)
    }
}
