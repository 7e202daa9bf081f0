//! The one body type of requests and responses inside the gateway.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use tonic::Status;

use crate::meter::Meter;

/// A stream of bytes and optional trailers.
///
/// An error in a request body cancels the call. It is never passed on as a clean end.
#[derive(Default)]
pub(crate) struct Body(Kind);

#[derive(Default)]
enum Kind {
    #[default]
    Empty,
    Boxed(UnsyncBoxBody<Bytes, Status>),
    Relayed(Box<dyn Relay>),
}

/// A body that comes from a peer, and so has work to do even while its reader is held up.
pub(crate) trait Relay: Send {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>>;

    /// Takes in what has arrived, at the cost of `buffered`, and keeps time. It yields no frame.
    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Meter>) -> Result<(), Status>;

    fn is_end_stream(&self) -> bool;
}

impl Body {
    pub(crate) fn new(body: impl http_body::Body<Data = Bytes, Error = Status> + Send + 'static) -> Self {
        Self(Kind::Boxed(body.boxed_unsync()))
    }

    pub(crate) fn empty() -> Self {
        Self(Kind::Empty)
    }

    pub(crate) fn full(bytes: impl Into<Bytes>) -> Self {
        Self::new(Full::new(bytes.into()).map_err(|never| match never {}))
    }

    pub(crate) fn relayed(relay: impl Relay + 'static) -> Self {
        Self(Kind::Relayed(Box::new(relay)))
    }

    /// For a reader that cannot take a frame now: see [`Relay::poll_stalled`]. An error ends the body.
    pub(crate) fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Meter>) -> Result<(), Status> {
        match &mut self.0 {
            Kind::Relayed(relay) => relay.poll_stalled(cx, buffered),
            Kind::Empty | Kind::Boxed(_) => Ok(()),
        }
    }
}

impl From<tonic::body::Body> for Body {
    fn from(body: tonic::body::Body) -> Self {
        if http_body::Body::is_end_stream(&body) { Self::empty() } else { Self::new(body) }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        match &mut self.get_mut().0 {
            Kind::Empty => Poll::Ready(None),
            Kind::Boxed(body) => Pin::new(body).poll_frame(cx),
            Kind::Relayed(relay) => relay.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Empty => true,
            Kind::Boxed(body) => body.is_end_stream(),
            Kind::Relayed(relay) => relay.is_end_stream(),
        }
    }

    fn size_hint(&self) -> http_body::SizeHint {
        match &self.0 {
            Kind::Empty => http_body::SizeHint::with_exact(0),
            Kind::Boxed(body) => body.size_hint(),
            Kind::Relayed(_) => http_body::SizeHint::default(),
        }
    }
}
