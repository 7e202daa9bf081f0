//! A request's body on its way to a web back end.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use gateway_transport::body::Body;
use http_body::{Body as _, Frame};
use parking_lot::Mutex;
use tidegate_rpc::Reason;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::sync::PollSender;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::limits::Limits;

/// A wait this long for the back end gives the caller its `body_timeout` anew. Every chunk has a shorter one.
const HELD_UP: Duration = Duration::from_millis(100);

/// It is read by a task of its own, so that what a slow back end leaves waiting counts against the limit on buffers.
pub(super) struct Upload {
    /// When it last moved, or why the caller's side of it has failed.
    progress: Arc<Mutex<Result<Instant, Status>>>,
    _task: AbortOnDropHandle<()>,
}

/// `None` is the end. A channel that closes without it has broken off.
struct Chunks(mpsc::Receiver<Option<Bytes>>);

impl Upload {
    /// Takes over `body`, and leaves in its place the one to send. Trailers are dropped, since no guard has seen them.
    pub(super) fn start(body: &mut Body, limits: &Limits) -> Option<Self> {
        if body.is_end_stream() {
            return None;
        }
        let (sender, receiver) = mpsc::channel(1);
        let (mut source, mut timer) = (std::mem::replace(body, Body::new(Chunks(receiver))), limits.stall_timer());
        let (progress, buffered) = (Arc::new(Mutex::new(Ok(Instant::now()))), limits.buffered.clone());
        let noted = progress.clone();
        let task = tokio::spawn(async move {
            let mut sender = PollSender::new(sender);
            let copied = async {
                loop {
                    let began = Instant::now();
                    let room = poll_fn(|cx| {
                        let room = sender.poll_reserve(cx);
                        if room.is_pending() {
                            source.poll_stalled(cx, &buffered)?;
                        }
                        room.map(|room| Ok::<_, Status>(room.is_ok()))
                    });
                    if !room.await? {
                        return Ok(());
                    }
                    if began.elapsed() >= HELD_UP {
                        timer.restart();
                    }
                    let frame = poll_fn(|cx| timer.poll_frame(&mut source, cx)).await.transpose()?;
                    let chunk = frame.and_then(|frame| frame.into_data().ok());
                    *noted.lock() = Ok(Instant::now());
                    let is_end = chunk.is_none();
                    if sender.send_item(chunk).is_err() || is_end {
                        return Ok(());
                    }
                }
            };
            if let Err(fault) = copied.await {
                *noted.lock() = Err(fault);
            }
        });
        Some(Self { progress, _task: AbortOnDropHandle::new(task) })
    }

    pub(super) fn last_moved(&self) -> Option<Instant> {
        self.progress.lock().as_ref().ok().copied()
    }

    pub(super) fn fault(&self) -> Option<Status> {
        self.progress.lock().as_ref().err().cloned()
    }
}

impl http_body::Body for Chunks {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let next = ready!(self.0.poll_recv(cx)).ok_or_else(|| Reason::CallerLeft.error("the request broke off"));
        Poll::Ready(next.map(|chunk| chunk.map(Frame::data)).transpose())
    }
}
