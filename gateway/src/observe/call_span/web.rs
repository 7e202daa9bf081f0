//! Follows a request to a web back end, whose outcome is in its status and not in trailers.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use gateway_proxy::upstream::web::code_of;
use gateway_spec::RouteConfig;
use gateway_transport::Tunnel;
use gateway_transport::body::{Body, Relay};
use gateway_transport::quota::Quota;
use http::{Request, Response};
use http_body::{Body as _, Frame};
use tidegate_proto::handshake::v1::Role;
use tonic::{Code, Status};

use super::CallSpan;
use crate::observe::access_log::{WebEntry, logged_path};

impl CallSpan {
    pub(crate) fn for_web(&mut self, request: &Request<Body>) {
        if let Some(detail) = &mut self.detail {
            detail.protocol = "web";
            detail.web = Some(WebEntry { http_method: logged_path(request.method().as_str()), http_status: None });
        }
    }

    /// The request has this route. If it is traced, its span becomes the parent in its headers.
    pub(crate) fn takes(&mut self, route: &Arc<RouteConfig>, request: &mut Request<Body>) {
        self.web_route = Some(route.clone());
        let Some(detail) = &mut self.detail else { return };
        detail.span = detail.observer.tracer.call(Role::Gateway, &route.label, &mut detail.context);
        if detail.span.is_some() {
            detail.context.write(request.headers_mut());
        }
    }

    /// Watches `response` to its end, or to that of its WebSocket.
    pub(crate) fn answered_by_web(mut self, mut response: Response<Body>) -> Response<Body> {
        self.return_request_id(response.headers_mut());
        let code = response.extensions().get().copied().unwrap_or_else(|| code_of(response.status()));
        self.ends_with(code, response.headers());
        if let Some(web) = self.detail.as_mut().and_then(|detail| detail.web.as_mut()) {
            web.http_status = Some(response.status().as_u16());
        }
        if response.body().is_end_stream() || response.extensions().get::<Code>().is_some() {
            Tunnel::hold(&response, self);
            return response;
        }
        response.map(|body| Body::relayed(Watched { body, call_span: self }))
    }
}

/// A caller that leaves, as every reader of events does in the end, keeps the code of its status.
struct Watched {
    body: Body,
    call_span: CallSpan,
}

impl Relay for Watched {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        Poll::Ready(frame.map(|frame| frame.inspect_err(|error| self.call_span.fails_with(error))))
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        self.body.poll_stalled(cx, buffered).inspect_err(|error| self.call_span.fails_with(error))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
