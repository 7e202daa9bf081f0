//! The body of a caller's request.

use std::future::poll_fn;
use std::time::Duration;

use bytes::Bytes;
use gateway_transport::body::Body;
use gateway_transport::buffers::Held;
use gateway_transport::stall::StallTimer;
use http::request::Parts;
use http_body::Body as _;
use http_body_util::BodyExt;
use tonic::Status;

use super::refusal;

/// How long the rest of a refused HTTP/1 body is read and thrown away.
const LINGER: Duration = Duration::from_secs(5);

pub(super) struct RequestBody {
    body: Body,
    http1: bool,
    /// The caller is sending, and would see a closed HTTP/1 connection as a reset that hides our answer.
    under_way: bool,
    timer: StallTimer,
}

impl RequestBody {
    pub(super) fn new(head: &Parts, body: Body, timeout: Duration) -> Self {
        let http1 = head.version < http::Version::HTTP_2;
        Self {
            body,
            http1,
            under_way: !head.headers.contains_key(http::header::EXPECT),
            timer: StallTimer::new(timeout),
        }
    }

    /// The next bytes, however long they take. It is for a reader that holds no part of a message.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        self.read(false).await
    }

    /// More of a message that is being gathered. It fails if the caller stalls.
    pub(super) async fn more(&mut self) -> Result<Option<Bytes>, Status> {
        self.read(true).await
    }

    /// Gives the next message of a stream its own time.
    pub(super) fn message_ended(&mut self) {
        self.timer.restart();
    }

    async fn read(&mut self, timed: bool) -> Result<Option<Bytes>, Status> {
        self.under_way = true;
        while let Some(frame) =
            if timed { poll_fn(|cx| self.timer.poll_frame(&mut self.body, cx)).await } else { self.body.frame().await }
        {
            if let Ok(chunk) = frame.inspect_err(|_| self.under_way = false)?.into_data() {
                return Ok(Some(chunk));
            }
        }
        self.body = Body::empty();
        Ok(None)
    }

    pub(super) async fn read_all(&mut self, limit: usize, held: &mut Held) -> Result<Bytes, Status> {
        let Some(first) = self.more().await? else { return Ok(Bytes::new()) };
        if self.body.is_end_stream() && first.len() <= limit {
            return Ok(first);
        }
        let (mut all, mut next) = (Vec::new(), Some(first));
        while let Some(chunk) = next {
            if all.len() + chunk.len() > limit {
                return Err(refusal::too_large(limit));
            }
            held.resize(all.len() + chunk.len())?;
            all.extend_from_slice(&chunk);
            next = self.more().await?;
        }
        Ok(all.into())
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        if self.http1
            && self.under_way
            && !self.body.is_end_stream()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mut body = std::mem::take(&mut self.body);
            runtime.spawn(tokio::time::timeout(LINGER, async move { while let Some(Ok(_)) = body.frame().await {} }));
        }
    }
}
