//! Sends copies of calls to a second back end. A copy never slows or fails the call.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tidegate_rpc::deadline::Deadline;
use tokio::sync::mpsc;
use tonic::Status;

use crate::body::{Body, Relay};
use crate::metadata::MIRRORED;
use crate::quota::{Quota, Share};
use crate::routing::Snapshot;
use crate::spec::MirrorConfig;
use crate::upstream::Options;

/// A copy that falls this many frames behind is cancelled.
const MAX_LAG: usize = 256;
/// For a copy whose call has no deadline, since no caller will ever cancel it.
const MAX_TIME: Duration = Duration::from_secs(60);

pub(super) fn copy(
    snapshot: &Snapshot,
    mirror: &MirrorConfig,
    request: &mut Request<Body>,
    deadline: Option<Deadline>,
) {
    let chosen = mirror.percent.is_none_or(|percent| fastrand::f64() * 100.0 < percent);
    let Some(backend) = snapshot.backend(&mirror.backend).filter(|_| chosen).cloned() else { return };

    let (sender, mut frames) = mpsc::channel::<Piece>(MAX_LAG);
    let body = async_stream::try_stream! {
        while let Some((data, _share)) = frames.recv().await.ok_or_else(|| Status::cancelled("the call was cut off"))? {
            yield Frame::data(data);
        }
    };
    let mut copy = Request::from_parts(super::head_of(request), Body::new(StreamBody::new(body)));
    copy.headers_mut().insert(MIRRORED, HeaderValue::from_static("true"));
    let (source, buffered) = (std::mem::take(request.body_mut()), backend.limits().buffered.clone());
    *request.body_mut() = Body::relayed(Tee { source, copy: Some(sender), buffered });

    let (route, deadline) =
        (snapshot.settings.default_route.config.clone(), deadline.or_else(|| Some(Deadline::after(MAX_TIME))));
    tokio::spawn(async move {
        let sending = Options { route: &route, deadline, idempotent: false, single_reply: false };
        if let Ok(mut response) = backend.send(copy, sending).await {
            while response.body_mut().frame().await.is_some() {}
        }
    });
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
