//! Does for a call in another protocol what `transport` does for plain gRPC, which it cannot through a transcoded
//! body: charges a slow reader for what waits, and ends the call with a status when the gateway stops.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use gateway_transport::body::Body;
use gateway_transport::quota::Quota;
use gateway_transport::shutting_down;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

/// No caller can hold up so little, so most replies need no task of their own.
const UNWATCHED_BYTES: usize = 8 << 10;
/// What a frame counts beside its bytes.
const FRAME_OVERHEAD: usize = 512;
const FRAMES_AHEAD: usize = 4;

pub(super) async fn unless_over<T>(
    grace_over: &CancellationToken,
    step: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    grace_over.run_until_cancelled(step).await.unwrap_or_else(|| Err(shutting_down()))
}

pub(super) fn apply(mut reply: Body, grace_over: CancellationToken, buffered: Arc<Quota>) -> Body {
    if reply.is_end_stream() {
        return reply;
    }
    Body::new(StreamBody::new(async_stream::try_stream! {
        let mut passed = 0;
        while let Some(frame) = unless_over(&grace_over, async { reply.frame().await.transpose() }).await? {
            passed += frame.data_ref().map_or(0, |data| data.len() + FRAME_OVERHEAD);
            if passed <= UNWATCHED_BYTES {
                yield frame;
                continue;
            }
            let (sender, mut receiver) = mpsc::channel(FRAMES_AHEAD);
            let pumping = async move { unless_over(&grace_over, pump(reply, sender, buffered)).await };
            let pumping = AbortOnDropHandle::new(tokio::spawn(pumping));
            yield frame;
            while let Some(frame) = receiver.recv().await {
                yield frame;
            }
            pumping.await.unwrap_or_else(|_| Err(shutting_down()))?;
            break;
        }
    }))
}

async fn pump(mut reply: Body, reader: mpsc::Sender<Frame<Bytes>>, buffered: Arc<Quota>) -> Result<(), Status> {
    loop {
        if reader.capacity() == 0 {
            // The reader may only be waiting for its turn.
            tokio::task::yield_now().await;
        }
        let mut room = pin!(reader.reserve());
        let room = poll_fn(|cx| match room.as_mut().poll(cx) {
            Poll::Ready(room) => Poll::Ready(Ok(room)),
            Poll::Pending => reply.poll_stalled(cx, &buffered).map_or_else(|end| Err(end).into(), |()| Poll::Pending),
        });
        let Ok(room) = room.await? else { return Ok(()) };
        let Some(frame) = reply.frame().await.transpose()? else { return Ok(()) };
        room.send(frame);
    }
}
