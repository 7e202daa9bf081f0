//! Gives up on a request body that stops arriving while the gateway gathers it.
//!
//! Such a body holds a share of `limits.max_buffered_size`, which other callers need. A byte now and then is no
//! progress, or a trickle could hold that share for ever.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame};
use tidegate_rpc::Reason;
use tokio::time::{Sleep, sleep};
use tonic::Status;

use crate::body::{Body, Relay};
use crate::quota::Quota;

/// So many bytes start the time anew.
const PROGRESS: usize = 16 << 10;

/// `body`, which fails with DEADLINE_EXCEEDED once it has made no progress for `limit`.
pub fn timed(body: Body, limit: Duration) -> Body {
    if body.is_end_stream() { body } else { Body::relayed(Timed { body, timer: StallTimer::new(limit) }) }
}

/// Times the waits for one body.
pub struct StallTimer {
    limit: Duration,
    /// Made at the first wait, so that a body that has already arrived needs none.
    sleep: Option<Pin<Box<Sleep>>>,
    arrived: usize,
}

impl StallTimer {
    pub fn new(limit: Duration) -> Self {
        Self { limit, sleep: None, arrived: 0 }
    }

    /// Starts the time anew at the next wait.
    pub fn restart(&mut self) {
        (self.sleep, self.arrived) = (None, 0);
    }

    pub fn poll_frame(&mut self, body: &mut Body, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Poll::Ready(frame) = Pin::new(body).poll_frame(cx) else {
            ready!(self.sleep.get_or_insert_with(|| Box::pin(sleep(self.limit))).as_mut().poll(cx));
            let message = format!(
                "the request's body stalled, with under {PROGRESS} bytes in {}; send it faster, or raise \
                 limits.body_timeout",
                humantime::format_duration(self.limit)
            );
            return Poll::Ready(Some(Err(Reason::BodyTimeout.error(message))));
        };
        if let Some(Ok(frame)) = &frame {
            self.arrived += frame.data_ref().map_or(0, Bytes::len);
        }
        if self.arrived >= PROGRESS {
            self.restart();
        }
        Poll::Ready(frame)
    }
}

struct Timed {
    body: Body,
    timer: StallTimer,
}

impl Relay for Timed {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        self.timer.poll_frame(&mut self.body, cx)
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        // It is the reader that is slow.
        self.timer.restart();
        self.body.poll_stalled(cx, buffered)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, StreamBody};
    use tidegate_rpc::status;

    use super::*;

    /// Reads a body of 100 chunks of `size` bytes, which come a second apart.
    async fn read(size: usize) -> Result<usize, Status> {
        let chunks = async_stream::stream! {
            for _ in 0..100 {
                sleep(Duration::from_secs(1)).await;
                yield Ok(Frame::data(Bytes::from(vec![0; size])));
            }
        };
        let body = timed(Body::new(StreamBody::new(chunks)), Duration::from_secs(10));
        Ok(body.collect().await?.to_bytes().len())
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_body_arrives_but_a_trickle_times_out() {
        assert_eq!(read(PROGRESS / 8).await.unwrap(), 100 * PROGRESS / 8);
        assert_eq!(status::reason(&read(1).await.unwrap_err()), Some("BODY_TIMEOUT"));
    }
}
