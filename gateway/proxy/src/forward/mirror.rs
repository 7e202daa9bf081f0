//! Sends copies of calls to a second back end. A copy never slows or fails the call.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use gateway_transcode::Converted;
use gateway_transport::body::{Body, Relay};
use gateway_transport::metadata;
use gateway_transport::quota::{Quota, Share};
use http::{HeaderValue, Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tidegate_rpc::deadline::Deadline;
use tidegate_rpc::stage::Next;
use tokio::sync::mpsc;
use tonic::Status;
use tower::ServiceExt;

use crate::upstream::Call;

/// A copy that falls this many frames behind is cancelled.
const MAX_LAG: usize = 256;
/// For a copy whose call has no deadline, since no caller will ever cancel it.
const MAX_TIME: Duration = Duration::from_secs(60);

/// The layer. The copy passes the same layers below as the call, under no route's policy.
pub(super) fn send_a_copy<S: Next<Box<Call>, Response<Body>>>(mut call: Box<Call>, mut next: S) -> S::Future {
    if let Some(backend) = call.mirror.take() {
        let deadline = call.deadline.unwrap_or_else(|| Deadline::after(MAX_TIME));
        let request = tee(&mut call.request, backend.limits().buffered.clone());
        let answer = next.clone().oneshot(Call::new(request, backend, Arc::default(), Some(deadline)));
        tokio::spawn(async move {
            if let Ok(mut response) = answer.await {
                while response.body_mut().frame().await.is_some() {}
            }
        });
    }
    next.call(call)
}

/// A request whose body gets each frame as that of `request` is read.
fn tee(request: &mut Request<Body>, buffered: Arc<Quota>) -> Request<Body> {
    let (sender, mut frames) = mpsc::channel::<Piece>(MAX_LAG);
    let body = async_stream::try_stream! {
        while let Some((data, _share)) = frames.recv().await.ok_or_else(|| Status::cancelled("the call was cut off"))? {
            yield Frame::data(data);
        }
    };
    let mut copy = metadata::head_of(request).map(|()| Body::new(StreamBody::new(body)));
    copy.headers_mut().insert(metadata::MIRRORED, HeaderValue::from_static("true"));
    if let Some(converted) = request.extensions().get::<Converted>() {
        copy.extensions_mut().insert(converted.clone());
    }
    let source = std::mem::take(request.body_mut());
    *request.body_mut() = Body::relayed(Tee { source, copy: Some(sender), buffered });
    copy
}

/// `None` is the clean end. Without it, the copy is cancelled.
type Piece = Option<(Bytes, Share)>;

struct Tee {
    source: Body,
    copy: Option<mpsc::Sender<Piece>>,
    buffered: Arc<Quota>,
}

impl Tee {
    fn send(&mut self, piece: Piece) {
        self.copy.take_if(|copy| copy.try_send(piece).is_err());
    }
}

impl Relay for Tee {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.source).poll_frame(cx)).transpose()?;
        let data = frame.as_ref().and_then(Frame::data_ref);
        if let Some(data) = data {
            match self.buffered.take(data.len()) {
                Some(share) => self.send(Some((data.clone(), share))),
                None => self.copy = None,
            }
        }
        if data.is_none() || self.source.is_end_stream() {
            self.send(None);
        }
        Poll::Ready(frame.map(Ok))
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        self.source.poll_stalled(cx, buffered)
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_end_stream()
    }
}
