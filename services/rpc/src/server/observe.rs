//! Counts and traces each call, to the end of its stream.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use bytes::Bytes;
use http_body::Frame;
use tidegate_proto::handshake::v1::Role;
use tokio::time::Instant;
use tonic::{Code, Status};

use crate::handshake::role_label;
use crate::metrics::{CallMetrics, CallStats, method_labels};
use crate::page::is_grpc;
use crate::stage::Next;
use crate::trace::{Context, Span, Tracer};
use crate::{Body, Node, Request, Response, catalog, status};

const METRICS: CallMetrics = CallMetrics {
    calls: ("tidegate_server_calls_total", "Calls to Tidegate's own services that have ended."),
    duration: ("tidegate_server_call_duration_seconds", "The time from the start of a call to the end of its stream."),
};

/// The methods that every role serves and that Tidegate's protos do not define.
const STANDARD_METHODS: [&str; 4] = [
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
];

pub(super) struct Observer {
    role: Role,
    tracer: Tracer,
    methods: HashMap<&'static str, Arc<CallStats>>,
    unknown: Arc<CallStats>,
}

impl Observer {
    pub(super) fn new(node: &Node, role: Role, serves: impl Fn(&str) -> bool) -> Arc<Self> {
        let paths = catalog::paths().chain(STANDARD_METHODS).filter(|path| serves(catalog::service_of(path)));
        let methods = paths.map(|path| (path, Arc::default())).collect();
        let observer = Arc::new(Self { role, tracer: node.tracer.clone(), methods, unknown: Arc::default() });
        let source = observer.clone();
        node.metrics.add(move |report| {
            for (path, stats) in source.methods.iter().chain([(&"", &source.unknown)]) {
                let (service, method) = method_labels(path);
                stats.report(report, &METRICS, &[("role", role_label(role)), ("service", service), ("method", method)]);
            }
        });
        observer
    }

    pub(super) async fn observe(self: Arc<Self>, request: Request, mut next: impl Next) -> Result<Response, Status> {
        if !is_grpc(request.headers()) {
            return next.call(request).await;
        }
        let (context, mut call) = self.begin(&request);
        let response = context.scope(next.call(request)).await?;
        if let Some(code) = status::code(response.headers()) {
            call.ends_with(code);
            return Ok(response);
        }
        Ok(response.map(|inner| Body::new(Observed { inner, call: Some(call) })))
    }

    fn begin(&self, request: &Request) -> (Context, Call) {
        let (path, mut context) = (request.uri().path(), Context::from_headers(request.headers()));
        let call = Call {
            stats: self.methods.get(path).unwrap_or(&self.unknown).clone(),
            // A gateway's own layers have decided whether its calls are traced.
            span: context.is_sampled().then(|| self.tracer.call(self.role, path, &mut context)).flatten(),
            started: Instant::now(),
            code: Code::Cancelled,
        };
        (context, call)
    }
}

/// Is recorded when it is dropped, so a call whose caller left counts too.
struct Call {
    stats: Arc<CallStats>,
    span: Option<Span>,
    started: Instant,
    code: Code,
}

impl Call {
    fn ends_with(&mut self, code: Code) {
        self.code = code;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.stats.record(self.code, self.started.elapsed());
        if let Some(span) = &mut self.span {
            span.status(self.code);
        }
    }
}

struct Observed {
    inner: Body,
    call: Option<Call>,
}

impl http_body::Body for Observed {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(cx));
        let code = match &frame {
            Some(Ok(data)) if data.is_data() => return Poll::Ready(frame),
            Some(Ok(trailers)) => trailers.trailers_ref().and_then(status::code),
            Some(Err(status)) => Some(status.code()),
            None => None,
        };
        if let Some(mut call) = self.call.take() {
            call.ends_with(code.unwrap_or(Code::Unknown));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }
}
