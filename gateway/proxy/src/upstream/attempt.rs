//! One sending of a call to one replica, up to the moment when it is known whether the caller should see its answer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use gateway_spec::RouteConfig;
use gateway_transport::body::Body;
use gateway_transport::{Fault, Incoming, header_list_size, metadata};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, TE};
use http::response::Parts;
use http::uri::Scheme;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, Version};
use http_body::Frame;
use http_body_util::StreamBody;
use tidegate_rpc::{Reason, retry, status};
use tokio::time::{Sleep, sleep};
use tonic::{Code, Status};

use super::cancellation::Cancellation;
use super::lease::Lease;
use super::replica::Replica;
use super::retry::policy::{Failure, Pushback};
use super::settings::BackendSettings;
use super::upload::Feed;

/// A crash between a reply's headers and its trailers shows within this time.
const BRIEF_HOLD: Duration = Duration::from_millis(50);
/// Below the stream's window, so that a hold never stalls the back end.
const MAX_HELD_BYTES: usize = 512 << 10;

/// What is waited for after the response headers, before they are passed on.
#[derive(Clone, Copy, Default)]
pub(super) struct Hold<'a> {
    /// The first message, or the status.
    pub(super) for_message: bool,
    /// The end of the reply, for a short time.
    pub(super) briefly: bool,
    /// Says what to remove from a status that comes during the wait.
    pub(super) route: Option<&'a RouteConfig>,
}

pub(super) struct Attempt {
    pub(super) feed: Feed,
    pub(super) lease: Lease,
    held: Option<Box<Held>>,
}

struct Held {
    head: Parts,
    incoming: Incoming,
    brief: Option<Pin<Box<Sleep>>>,
}

pub(super) enum Outcome {
    /// The call is committed to this attempt.
    Answered(Parts, Incoming),
    /// It is over, and this response is all of it. The code may be OK.
    Ended(Response<Body>, Failure),
}

/// Why an attempt was not sent.
pub(super) enum NotSent {
    /// This replica cannot take it, but another may.
    Unfit {
        replica: Arc<Replica>,
        /// The size of its metadata, if that is the cause.
        size: Option<usize>,
        refusal: Status,
    },
    /// It can be sent once its back end has described a type that it holds.
    Early(Status),
    Failed(Status),
}

impl From<NotSent> for Status {
    fn from(not_sent: NotSent) -> Self {
        let (NotSent::Unfit { refusal: status, .. } | NotSent::Early(status) | NotSent::Failed(status)) = not_sent;
        status
    }
}

impl AsMut<Feed> for Attempt {
    fn as_mut(&mut self) -> &mut Feed {
        &mut self.feed
    }
}

impl Attempt {
    pub(super) fn start(
        mut lease: Lease,
        uri: &Uri,
        mut headers: HeaderMap,
        config: &BackendSettings,
    ) -> Result<Self, NotSent> {
        headers.insert(TE, HeaderValue::from_static("trailers"));
        for (name, value) in &config.set_metadata {
            headers.insert(name.header(), value.header_value());
        }
        config.present_credential(&mut headers);
        let mut target = uri.clone().into_parts();
        target.scheme = Some(if config.tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP });
        target.authority = config.authority.as_deref().cloned().or(target.authority);
        target.authority.get_or_insert_with(|| lease.replica.authority.clone());

        let (mut head, ()) = Request::new(()).into_parts();
        (head.method, head.version, head.headers) = (Method::POST, Version::HTTP_2, headers);
        head.uri = Uri::from_parts(target).map_err(|error| NotSent::Failed(Status::internal(error.to_string())))?;
        let (request, path) = (Request::from_parts(head, ()), uri.path());

        let (size, limit) = (header_list_size(&request), lease.slot.max_header_list_size());
        if size > limit {
            let replica = lease.replica;
            let message = format!(
                "the metadata of {path} has {size} bytes, and {replica} takes {limit}; send less, or raise its limit"
            );
            let refusal = Reason::MetadataTooLarge.error(message);
            return Err(NotSent::Unfit { replica, size: Some(size), refusal });
        }
        let outgoing = lease.slot.send(request).map_err(|fault| NotSent::Failed(lease.explain(path, &fault, false)))?;
        if let Some(load) = &mut lease.load {
            load.sent(path);
        }
        Ok(Self { feed: Feed::new(outgoing), lease, held: None })
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>, path: &str, hold: Hold<'_>) -> Poll<Outcome> {
        let outcome = self.poll_outcome(cx, path, hold);
        if let (Poll::Pending, Some(load)) = (&outcome, &mut self.lease.load) {
            load.poll_reminder(cx);
        }
        outcome
    }

    fn poll_outcome(&mut self, cx: &mut Context<'_>, path: &str, hold: Hold<'_>) -> Poll<Outcome> {
        let (head, mut incoming, mut brief) = match self.held.take() {
            Some(held) => (held.head, held.incoming, held.brief),
            None => match ready!(self.lease.slot.poll_response(cx)).map(Response::into_parts) {
                Ok((mut head, incoming)) => match self.read_head(&mut head, path) {
                    Ok(None) => (head, incoming, None),
                    Ok(Some(code)) => return Poll::Ready(self.trailers_only(head, code)),
                    Err(status) => return Poll::Ready(self.failed(&status)),
                },
                Err(fault) => return Poll::Ready(self.broke(path, &fault, false)),
            },
        };
        if hold.for_message || hold.briefly {
            incoming.read_ahead(cx);
            let empty = hold.for_message && incoming.buffered() == 0;
            match incoming.ending() {
                Some(Err(fault)) if empty || (hold.briefly && fault.is_connection_lost()) => {
                    return Poll::Ready(self.broke(path, fault, true));
                }
                Some(Ok(Some(trailers))) if empty && status::code(trailers).is_some_and(|code| code != Code::Ok) => {
                    let mut trailers = trailers.clone();
                    for name in hold.route.iter().flat_map(|route| &route.remove_response_metadata) {
                        trailers.remove(name.header());
                    }
                    return Poll::Ready(self.failed_after_headers(head, trailers));
                }
                Some(_) => {}
                None => {
                    let mut briefly = || brief.get_or_insert_with(|| Box::pin(sleep(BRIEF_HOLD))).as_mut().poll(cx);
                    if empty || (hold.briefly && incoming.buffered() < MAX_HELD_BYTES && briefly().is_pending()) {
                        self.held = Some(Box::new(Held { head, incoming, brief }));
                        return Poll::Pending;
                    }
                }
            }
        }
        Poll::Ready(Outcome::Answered(head, incoming))
    }

    /// Makes response headers fit to pass on. Returns their code if they are Trailers-Only.
    fn read_head(&mut self, head: &mut Parts, path: &str) -> Result<Option<Code>, Status> {
        if let Some(load) = &mut self.lease.load {
            load.got_headers();
        }
        self.lease.limits().check_metadata(metadata::size(&head.headers), "the back end's response metadata")?;
        head.headers.remove(CONTENT_LENGTH);
        let http_status = std::mem::replace(&mut head.status, StatusCode::OK);
        if let Some(code) = status::code(&head.headers) {
            head.headers.remove(status::ERROR_MARK);
            if !metadata::is_grpc(&head.headers) {
                head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            }
            return Ok(Some(code));
        }
        let replica = &self.lease.replica;
        if http_status == StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE {
            let message = format!("{replica} found the metadata of {path} too large; send less, or raise its limit");
            return Err(Reason::MetadataTooLarge.error(message));
        }
        if http_status != StatusCode::OK || !metadata::is_grpc(&head.headers) {
            let code = status::from_http(http_status);
            let advice = match code {
                Code::Unavailable => "it may be a proxy that limits calls or has no server",
                _ => "check its address",
            };
            let message = format!("{replica} answered {path} with HTTP {http_status}, not gRPC; {advice}");
            return Err(Reason::BackendNotGrpc.error_with_code(code, message));
        }
        Ok(None)
    }

    fn trailers_only(&mut self, mut head: Parts, code: Code) -> Outcome {
        if code == Code::Cancelled {
            head.extensions.insert(Cancellation(self.lease.slot.retirement()));
        }
        self.lease.ended(code);
        let failure = Failure { code, never_ran: false, pushback: Pushback::from_trailers(&head.headers) };
        Outcome::Ended(Response::from_parts(head, Body::empty()), failure)
    }

    fn failed_after_headers(&mut self, head: Parts, trailers: HeaderMap) -> Outcome {
        let (trailers, code) = match super::reply::checked_trailers(trailers, self.lease.limits()) {
            Ok(checked) => checked,
            Err(status) => return self.failed(&status),
        };
        self.lease.ended(code);
        let failure = Failure { code, never_ran: false, pushback: Pushback::from_trailers(&trailers) };
        let body = Body::new(StreamBody::new(tokio_stream::once(Ok(Frame::trailers(trailers)))));
        Outcome::Ended(Response::from_parts(head, body), failure)
    }

    fn broke(&mut self, path: &str, fault: &Fault, answered: bool) -> Outcome {
        let status = self.lease.broke(path, fault, answered);
        Outcome::failed(&status, retry::never_ran(&status))
    }

    fn failed(&mut self, status: &Status) -> Outcome {
        self.lease.ended(status.code());
        Outcome::failed(status, false)
    }
}

impl Outcome {
    pub(super) fn failed(status: &Status, never_ran: bool) -> Self {
        Self::Ended(status::response(status), Failure { code: status.code(), never_ran, pushback: None })
    }
}
