//! Gives every failure one shape: a marked status with `ErrorInfo` for gRPC, and a line of text for a page.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use tonic::{Code, Status};

use crate::page::{error_page, is_grpc};
use crate::stage::Next;
use crate::status::ERROR_MARK;
use crate::{Body, Reason, Request, Response, status};

/// It never fails: each error below becomes an answer.
pub(super) async fn settle(request: Request, mut next: impl Next) -> Result<Response, Status> {
    let grpc = is_grpc(request.headers());
    let outcome = next.call(request).await;
    if !grpc {
        return Ok(outcome.unwrap_or_else(|status| error_page(&status)));
    }
    let mut response = outcome.unwrap_or_else(|status| status::response(&status));
    mark(response.headers_mut());
    Ok(response.map(|body| Body::new(Marked(body))))
}

/// Marks an error that tonic made, or that a handler made without a [`Reason`].
fn mark(trailers: &mut HeaderMap) {
    if status::code(trailers).is_none_or(|code| code == Code::Ok) || trailers.contains_key(ERROR_MARK) {
        return;
    }
    let Some(bare) = status::read(trailers) else { return };
    let marked = match (bare.code(), bare.message()) {
        // gRPC's own rule for this is RESOURCE_EXHAUSTED.
        (Code::OutOfRange, message) if message.contains("message length too large") => {
            Reason::MessageTooLarge.error(format!("{message}; send less at a time"))
        }
        (Code::Unimplemented, "") => Reason::MethodUnknown.error("no such method; reflection lists those served"),
        (code, message) => status::marked(code, status::code_name(code), message),
    };
    trailers.extend(status::trailers(&marked));
}

/// Ends with trailers, never with a reset, so that the caller learns the cause.
struct Marked(Body);

impl http_body::Body for Marked {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(frame) = ready!(Pin::new(&mut self.0).poll_frame(cx)) else { return Poll::Ready(None) };
        let mut frame = frame.unwrap_or_else(|status| Frame::trailers(status::trailers(&status)));
        if let Some(trailers) = frame.trailers_mut() {
            mark(trailers);
            self.0 = Body::empty();
        }
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}
