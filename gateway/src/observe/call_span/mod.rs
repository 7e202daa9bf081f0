//! Follows one call from its headers to the end of its answer.

mod web;

use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, ready};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use gateway_proxy::origin::Origin;
use gateway_proxy::routing::{Choice, Witness};
use gateway_proxy::security::Caller;
use gateway_proxy::upstream::{Backend, Call};
use gateway_spec::RouteConfig;
use gateway_transcode::{Abandonment, protocol_name};
use gateway_transport::body::{Body, Relay};
use gateway_transport::metadata::{JOB, is_grpc};
use gateway_transport::quota::Quota;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::{Body as _, Frame};
use parking_lot::Mutex;
use tidegate_proto::handshake::v1::Role;
use tidegate_rpc::metrics::CallStats;
use tidegate_rpc::status;
use tidegate_rpc::trace::{Context, REQUEST_ID, Span};
use tokio::time::Instant;
use tonic::{Code, Status};

use super::Observer;
use super::access_log::{Entry, WebEntry, logged_path};
use super::tap::{Taps, Watch};

/// `delivery` logs what became of the call within.
const DELIVER: &str = "/tidegate.internal.calls.v1.DeliveryService/Deliver";

/// Records its call when it is dropped, so one whose caller left counts too.
pub(crate) struct CallSpan {
    started: Instant,
    path: Option<PathAndQuery>,
    code: Code,
    account: Account,
    abandonment: Option<Abandonment>,
    /// Where it waits once it has ended well, if its reply has yet to be put into another protocol, which may fail.
    adapter: Weak<Mutex<Option<CallSpan>>>,
    /// The route of a request to a web back end, under which it is counted.
    web_route: Option<Arc<RouteConfig>>,
    /// Only while a log, a tap, request ids or traces are on.
    detail: Option<Box<Detail>>,
}

/// Where a call is counted.
enum Account {
    Unrouted(Arc<CallStats>),
    Backend {
        backend: Arc<Backend>,
        streams: Option<(bool, bool)>,
    },
    /// By the stack that every role shares, or not at all.
    Elsewhere,
}

struct Detail {
    observer: Arc<Observer>,
    protocol: &'static str,
    peer: Option<SocketAddr>,
    client: Option<IpAddr>,
    web: Option<WebEntry>,
    caller: Option<Caller>,
    context: Context,
    returned_id: Option<HeaderValue>,
    span: Option<Span>,
    error: Option<String>,
    job: Option<String>,
    /// The exact name of its protocol, while a tap is open.
    tapped_as: Option<&'static str>,
    /// With the status that the call has ended with.
    watch: Option<(Box<Watch>, Option<Status>)>,
}

impl Observer {
    /// Begins to watch a request in any protocol, and gives it a request id if that is wanted.
    pub(crate) fn begin(self: &Arc<Self>, request: &mut Request<Body>, origin: Origin) -> CallSpan {
        let logging = self.logging.load();
        let is_tapped = self.taps.have_room();
        let detailed = is_tapped
            || self.tracer.is_on()
            || logging.request_ids
            || logging.access_log.is_some()
            || logging.slow_call.is_some();
        let detail = detailed.then(|| {
            let mut context = Context::from_headers(request.headers());
            let returned_id = logging.request_ids.then(|| context.ensure_request_id().clone());
            if let Some(id) = &returned_id {
                request.headers_mut().insert(REQUEST_ID, id.clone());
            }
            let protocol = if is_grpc(request.headers()) { "grpc" } else { "http" };
            Box::new(Detail {
                observer: self.clone(),
                protocol,
                peer: origin.peer,
                client: origin.client,
                web: None,
                caller: None,
                context,
                returned_id,
                span: None,
                error: None,
                job: None,
                tapped_as: is_tapped.then(|| if protocol == "grpc" { protocol } else { protocol_name(request) }),
                watch: None,
            })
        });
        CallSpan {
            started: Instant::now(),
            path: request.uri().path_and_query().cloned(),
            code: Code::Cancelled,
            account: Account::Unrouted(self.unrouted.here().clone()),
            abandonment: None,
            adapter: Weak::new(),
            web_route: None,
            detail,
        }
    }
}

impl CallSpan {
    /// A request in another protocol has become this call.
    pub(crate) fn adapted(&mut self, call: &Request<Body>, adapter: Weak<Mutex<Option<Self>>>) {
        self.adapter = adapter;
        self.path = call.uri().path_and_query().cloned();
        self.abandonment = call.extensions().get().cloned();
    }

    /// A request in another protocol has its response. If it made no call, it is recorded only if it was refused.
    pub(crate) fn concluded(mut self, response: &mut Response<Body>) {
        if self.code == Code::Ok {
            if let Some(code) = response.extensions().get::<Code>() {
                self.ends_with(*code, response.headers());
            }
            return;
        }
        // The console asks for Tidegate's services, whether this gateway has them or not.
        if ["/tidegate/", "/tidegate.", "/_tidegate/"].iter().any(|prefix| self.path().starts_with(prefix)) {
            self.builtin();
        }
        match response.extensions().get::<Code>() {
            Some(code) => {
                self.ends_with(*code, response.headers());
                self.return_request_id(response.headers_mut());
            }
            None => (self.account, self.detail) = (Account::Elsewhere, None),
        }
    }

    /// The call is for one of Tidegate's own services, which count and trace their calls themselves.
    pub(crate) fn builtin(&mut self) {
        self.account = Account::Elsewhere;
    }

    /// The call is for some back end. If it is traced, its span becomes the parent in its headers.
    pub(crate) fn for_backend(&mut self, request: &mut Request<Body>, taps: &Taps) {
        if self.detail.as_ref().is_none_or(|detail| detail.tapped_as.is_none()) {
            taps.miss(request.uri().path());
        }
        let Some(detail) = &mut self.detail else { return };
        let watch = detail.tapped_as.and_then(|protocol| taps.watch(request, protocol, self.started));
        if let (Some(watch), Some(peer)) = (&watch, detail.peer) {
            let behind = detail.client.filter(|client| *client != peer.ip().to_canonical());
            watch.note(|call| call.peer = behind.map_or_else(|| peer.to_string(), |client| client.to_string()));
        }
        detail.watch = watch.map(|watch| (watch, None));
        detail.span = detail.observer.tracer.call(Role::Gateway, request.uri().path(), &mut detail.context);
        if detail.span.is_some() {
            detail.context.write(request.headers_mut());
        }
    }

    fn watch(&mut self) -> Option<&mut Watch> {
        self.detail.as_mut()?.watch.as_mut().map(|(watch, _)| &mut **watch)
    }

    /// The call has passed its guard, so its body is about to be read.
    pub(crate) fn admitted(&mut self, request: &mut Request<Body>) {
        self.watch().inspect(|watch| watch.copy_request(request));
    }

    pub(crate) fn follow(&mut self, call: &mut Call) {
        self.watch().inspect(|watch| watch.follow(call));
    }

    /// The response for `outcome`, which is watched to its end.
    pub(crate) fn answered(mut self, outcome: Result<Response<Body>, Status>) -> Response<Body> {
        let mut response = outcome.unwrap_or_else(|status| status::response(&status));
        self.return_request_id(response.headers_mut());
        if let Some(detail) = &mut self.detail {
            detail.job = response.headers().get(JOB).and_then(|id| id.to_str().ok()).map(logged_path);
            if let Some((watch, _)) = &detail.watch {
                watch.note(|call| call.job_id = detail.job.clone().unwrap_or_default());
                watch.copy_reply(&mut response);
            }
        }
        if let Some(code) = status::code(response.headers()) {
            self.ends_with(code, response.headers());
            return response;
        }
        response.map(|body| Body::relayed(SpanBody { body, call_span: Some(self) }))
    }

    fn return_request_id(&mut self, headers: &mut HeaderMap) {
        if let Some(id) = self.detail.as_mut().and_then(|detail| detail.returned_id.take()) {
            headers.entry(REQUEST_ID).or_insert(id);
        }
    }

    fn ends_with(&mut self, code: Code, trailers: &HeaderMap) {
        self.code = code;
        if let Some(detail) = self.detail.as_mut().filter(|_| code != Code::Ok) {
            detail.error = trailers.get(status::ERROR_MARK).and_then(|reason| reason.to_str().ok()).map(str::to_owned);
            detail.watch.iter_mut().for_each(|(_, ending)| *ending = status::read(trailers));
        }
    }

    /// The same for an error that has not been made into trailers.
    fn fails_with(&mut self, error: &Status) {
        self.ends_with(error.code(), &status::trailers(error));
    }

    fn path(&self) -> &str {
        self.path.as_ref().map_or("", PathAndQuery::path)
    }

    fn describe(&self, detail: Detail, duration: Duration) {
        let Detail { observer, protocol, peer, client, web, caller, context, span, error, job, watch, .. } = detail;
        if let Some((watch, ending)) = watch {
            watch.end(&ending.unwrap_or_else(|| Status::new(self.code, "")));
        }
        let (backend, may_be_unary) = match &self.account {
            Account::Backend { backend, streams } => {
                (Some(backend.name()), web.is_none() && streams.is_none_or(|s| s == (false, false)))
            }
            Account::Unrouted(_) | Account::Elsewhere => (None, false),
        };
        if let Some(mut span) = span {
            span.status(self.code);
            backend.map(|name| span.text("tidegate.backend", name));
        }
        let logging = observer.logging.load();
        let slow = may_be_unary && logging.slow_call.is_some_and(|limit| duration >= limit);
        if (!slow && logging.access_log.is_none()) || (self.code == Code::Ok && self.path() == DELIVER) {
            return;
        }
        let entry = Entry {
            time: SystemTime::now() - duration,
            method: logged_path(self.path()),
            code: status::code_name(self.code),
            duration_ms: duration.as_micros() as f64 / 1e3,
            protocol,
            backend: backend.map(str::to_owned),
            peer,
            client,
            web,
            caller: caller.map(|caller| caller.as_str().to_owned()),
            job,
            attempt: None,
            error,
            request_id: context.request_id().map(str::to_owned),
            trace_id: context.parent().map(|parent| format!("{:032x}", parent.trace_id)),
        };
        if slow {
            observer.slow_log.write(&entry);
        }
        if let Some(log) = &logging.access_log {
            log.write(entry);
        }
    }
}

impl Witness for CallSpan {
    fn routed(&mut self, choice: &Choice) {
        self.account = Account::Backend { backend: choice.backend.clone(), streams: choice.streams };
        if let Some(watch) = self.watch() {
            watch.routed(&choice.backend);
        }
    }

    fn verified(&mut self, caller: &Caller) {
        if let Some(detail) = &mut self.detail {
            detail.caller = Some(caller.clone());
        }
        self.watch().inspect(|watch| watch.note(|call| call.caller = caller.as_str().to_owned()));
    }
}

impl Drop for CallSpan {
    fn drop(&mut self) {
        let duration = self.started.elapsed();
        if let Some(abandonment) = self.abandonment.take().filter(|_| self.code == Code::Cancelled)
            && let Some(error) = abandonment.cause()
        {
            self.fails_with(error);
        }
        match &self.account {
            Account::Unrouted(stats) => stats.record(self.code, duration),
            Account::Backend { backend, streams } => {
                let (path, listed) =
                    self.web_route.as_ref().map_or((self.path(), streams.is_some()), |it| (&it.label, true));
                backend.stats.calls.record(path, listed, self.code, duration);
            }
            Account::Elsewhere => {}
        }
        if let Some(detail) = self.detail.take() {
            self.describe(*detail, duration);
        }
    }
}

struct SpanBody {
    body: Body,
    call_span: Option<CallSpan>,
}

impl SpanBody {
    fn end(&mut self, code: Option<Code>, trailers: &HeaderMap) {
        if let Some(mut call_span) = self.call_span.take() {
            call_span.ends_with(code.unwrap_or(Code::Unknown), trailers);
            if let Some(adapter) = call_span.adapter.upgrade().filter(|_| call_span.code == Code::Ok) {
                *adapter.lock() = Some(call_span);
            }
        }
    }
}

impl Relay for SpanBody {
    fn poll_frame(&mut self, cx: &mut task::Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => {
                if let Some(end) = frame.trailers_ref() {
                    self.end(status::code(end), end);
                }
            }
            Some(Err(error)) => self.end(Some(error.code()), &status::trailers(error)),
            None => self.end(None, &HeaderMap::new()),
        }
        Poll::Ready(frame)
    }

    fn poll_stalled(&mut self, cx: &mut task::Context<'_>, buffered: &Arc<Quota>) -> Result<(), Status> {
        let outcome = self.body.poll_stalled(cx, buffered);
        outcome.inspect_err(|error| self.end(Some(error.code()), &status::trailers(error)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
