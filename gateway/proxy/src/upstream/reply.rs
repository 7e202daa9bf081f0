//! The body of a back end's answer. It always ends with trailers that hold a status.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use gateway_spec::RouteConfig;
use gateway_transport::body::{Body, Relay};
use gateway_transport::quota::Quota;
use gateway_transport::{Incoming, metadata, replies};
use http::{HeaderMap, Uri};
use http_body::Frame;
use tidegate_rpc::status;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::attempt::Attempt;
use super::backend::Permit;
use super::lease::Lease;
use super::upload::Upload;
use crate::limits::Limits;

/// What a call hands to its answer.
#[derive(Default)]
pub(super) struct ReplyOptions {
    pub(super) uri: Uri,
    /// Set only if it removes response metadata.
    pub(super) route: Option<Arc<RouteConfig>>,
    pub(super) _permit: Option<Permit>,
}

/// `None` once it has ended, which frees all that the call held.
struct Reply(Option<Open>);

struct Open {
    incoming: Incoming,
    /// The request goes on in a task of its own, so that a caller that is slow to read can still write.
    uploading: Option<AbortOnDropHandle<Result<(), Status>>>,
    lease: Lease,
    reply_options: ReplyOptions,
}

pub(super) fn body(attempt: Attempt, incoming: Incoming, upload: Upload, reply_options: ReplyOptions) -> Body {
    let Attempt { feed, lease, .. } = attempt;
    let uploading = (!feed.done).then(|| {
        let environment = lease.replica.context.environment.clone();
        AbortOnDropHandle::new(tokio::spawn(async move { upload.finish(feed, &environment.limits).await }))
    });
    Body::relayed(Reply(Some(Open { incoming, uploading, lease, reply_options })))
}

/// A back end's trailers, fit to pass on, and their code.
pub(super) fn checked_trailers(mut trailers: HeaderMap, limits: &Limits) -> Result<(HeaderMap, Code), Status> {
    limits.check_metadata(metadata::size(&trailers), "the back end's trailing metadata")?;
    let code = status::code(&trailers).ok_or_else(replies::no_status)?;
    if code != Code::Ok {
        trailers.remove(status::ERROR_MARK);
    }
    Ok((trailers, code))
}

impl Open {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame<Bytes>, Status>> {
        let Poll::Ready(next) = self.incoming.poll_next(cx) else {
            if let Some(load) = &mut self.lease.load {
                load.poll_reminder(cx);
            }
            return Poll::Pending;
        };
        let ending = match next.transpose() {
            Ok(Some(frame)) if frame.is_data() => {
                if let Some(load) = &mut self.lease.load {
                    load.got_data();
                }
                return Poll::Ready(Ok(frame));
            }
            Ok(end) => {
                let trailers = end.and_then(|end| end.into_trailers().ok()).unwrap_or_default();
                let ending = checked_trailers(trailers, self.lease.limits());
                self.lease.ended(ending.as_ref().map_or_else(Status::code, |(_, code)| *code));
                ending
            }
            Err(fault) => {
                if let Some(Ok(failed_upload)) = self.uploading.take().and_then(FutureExt::now_or_never) {
                    failed_upload?;
                }
                Err(self.lease.broke(self.reply_options.uri.path(), &fault, true))
            }
        };
        let (mut trailers, _) = ending?;
        for name in self.reply_options.route.iter().flat_map(|route| &route.remove_response_metadata) {
            trailers.remove(name.header());
        }
        Poll::Ready(Ok(Frame::trailers(trailers)))
    }
}

impl Relay for Reply {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Some(open) = &mut self.0 else { return Poll::Ready(None) };
        let frame = ready!(open.poll_frame(cx)).unwrap_or_else(|status| Frame::trailers(status::trailers(&status)));
        if frame.is_trailers() {
            self.0 = None;
        }
        Poll::Ready(Some(Ok(frame)))
    }

    fn poll_stalled(&mut self, cx: &mut Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        let Some(open) = &mut self.0 else { return Ok(()) };
        open.incoming.poll_stalled(cx, buffered).inspect_err(|_| self.0 = None)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}
