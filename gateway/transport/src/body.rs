//! The one body type of requests and responses inside the gateway.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use tidegate_rpc::deadline::Expiring;
use tidegate_rpc::status;
use tonic::Status;

use crate::quota::Quota;

/// A stream of bytes and optional trailers.
///
/// An error in a request body cancels the call. It is never passed on as a clean end.
#[derive(Default)]
pub struct Body(Kind);

#[derive(Default)]
enum Kind {
    #[default]
    Empty,
    Boxed(UnsyncBoxBody<Bytes, Status>),
    Relayed(Box<dyn Relay>),
    Deferred(BoxFuture<'static, Result<Bytes, Status>>),
}

/// A body that comes from a peer, and so has work to do even while its reader is held up.
pub trait Relay: Send {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>>;

    /// Takes in what has arrived, at the cost of `buffered`, and keeps time. It yields no frame.
    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status>;

    fn is_end_stream(&self) -> bool;
}

impl Body {
    pub fn new(body: impl http_body::Body<Data = Bytes, Error = Status> + Send + 'static) -> Self {
        Self(Kind::Boxed(body.boxed_unsync()))
    }

    pub fn empty() -> Self {
        Self(Kind::Empty)
    }

    pub fn full(bytes: impl Into<Bytes>) -> Self {
        Self::new(Full::new(bytes.into()).map_err(|never| match never {}))
    }

    pub fn relayed(relay: impl Relay + 'static) -> Self {
        Self(Kind::Relayed(Box::new(relay)))
    }

    /// A whole request that is costly to read and convert, so that `make` runs only once its caller has been let in.
    pub fn deferred(make: impl Future<Output = Result<Bytes, Status>> + Send + 'static) -> Self {
        Self(Kind::Deferred(Box::pin(make)))
    }

    pub fn is_deferred(&self) -> bool {
        matches!(self.0, Kind::Deferred(_))
    }

    /// Makes a deferred body now, so that a faulty request starts no call. Returns its bytes, if it was one.
    pub async fn resolve(&mut self) -> Result<Option<Bytes>, Status> {
        std::future::poll_fn(|cx| self.poll_resolve(cx)).await
    }

    fn poll_resolve(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Status>> {
        let Kind::Deferred(make) = &mut self.0 else { return Poll::Ready(Ok(None)) };
        let made = ready!(make.as_mut().poll(cx));
        *self = Self::empty();
        let bytes = made?;
        if !bytes.is_empty() {
            *self = Self::full(bytes.clone());
        }
        Poll::Ready(Ok(Some(bytes)))
    }

    /// For a reader that cannot take a frame now: see [`Relay::poll_stalled`]. An error ends the body.
    pub fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        match &mut self.0 {
            Kind::Relayed(relay) => relay.poll_stalled(cx, buffered),
            Kind::Empty | Kind::Boxed(_) | Kind::Deferred(_) => Ok(()),
        }
    }
}

impl From<tonic::body::Body> for Body {
    fn from(body: tonic::body::Body) -> Self {
        if http_body::Body::is_end_stream(&body) { Self::empty() } else { Self::new(body) }
    }
}

impl<E: Fn() -> Status + Send + Unpin + 'static> From<Expiring<Body, E>> for Body {
    fn from(reply: Expiring<Body, E>) -> Self {
        Self::relayed(reply)
    }
}

/// A back end's reply under a deadline. Like any other, it ends with trailers.
impl<E: Fn() -> Status + Send + Unpin> Relay for Expiring<Body, E> {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(http_body::Body::poll_frame(Pin::new(self), cx));
        Poll::Ready(frame.map(|frame| frame.or_else(|expired| Ok(Frame::trailers(status::trailers(&expired))))))
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        self.unless_expired(cx)?.poll_stalled(cx, buffered)
    }

    fn is_end_stream(&self) -> bool {
        http_body::Body::is_end_stream(self)
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        match &mut self.0 {
            Kind::Empty => Poll::Ready(None),
            Kind::Boxed(body) => Pin::new(body).poll_frame(cx),
            Kind::Relayed(relay) => relay.poll_frame(cx),
            Kind::Deferred(_) => {
                ready!(self.poll_resolve(cx))?;
                self.poll_frame(cx)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Empty => true,
            Kind::Boxed(body) => body.is_end_stream(),
            Kind::Relayed(relay) => relay.is_end_stream(),
            Kind::Deferred(_) => false,
        }
    }

    fn size_hint(&self) -> http_body::SizeHint {
        match &self.0 {
            Kind::Empty => http_body::SizeHint::with_exact(0),
            Kind::Boxed(body) => body.size_hint(),
            Kind::Relayed(_) | Kind::Deferred(_) => http_body::SizeHint::default(),
        }
    }
}
