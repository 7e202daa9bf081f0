//! Records spans, for whoever set up the [`Tracer`] to export.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use tidegate_proto::handshake::v1::Role;
use tokio::sync::mpsc;
use tokio::time::Instant;
use tonic::Code;

use super::{Context, TraceParent};
use crate::metrics::{Metrics, method_labels};
use crate::status::code_name;

/// Spans that may wait for export. More are dropped, so that a slow collector never slows a call.
const QUEUE: usize = 8192;
/// The most bytes of a name or an attribute, which may hold a caller's text.
const MAX_TEXT: usize = 256;

/// Makes spans. The default is off, and makes none.
#[derive(Clone, Default)]
pub struct Tracer(Option<Arc<Sink>>);

struct Sink {
    sample: f64,
    spans: mpsc::Sender<SpanRecord>,
    dropped: Arc<AtomicU64>,
}

/// A span's part in a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It answers a call.
    Server,
    /// It does work that was queued.
    Consumer,
    /// It is a step within a role.
    Internal,
}

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// At most 256 bytes.
    Text(String),
    /// A count or a code.
    Number(i64),
}

/// A span that has ended.
#[derive(Clone, Debug)]
pub struct SpanRecord {
    /// Who made it.
    pub role: Role,
    /// Its part in the trace.
    pub kind: Kind,
    /// What it did.
    pub name: String,
    /// Its trace and its own id.
    pub id: TraceParent,
    /// `None` for the root of a trace.
    pub parent_id: Option<u64>,
    /// When it began.
    pub start: SystemTime,
    /// How long it took.
    pub duration: Duration,
    /// What else is known of it.
    pub attributes: Vec<(&'static str, Value)>,
    /// Why it failed, if it did.
    pub error: Option<&'static str>,
}

impl Tracer {
    /// A tracer that starts a trace for the share `sample` of the calls that have none, and the spans that it records.
    pub fn new(sample: f64, metrics: &Metrics) -> (Self, mpsc::Receiver<SpanRecord>) {
        let (spans, receiver) = mpsc::channel(QUEUE);
        let dropped = Arc::new(AtomicU64::new(0));
        let sink = Sink { sample, spans, dropped: dropped.clone() };
        metrics.add(move |report| {
            let help = "Spans dropped because too many were waiting for export.";
            report.counter("tidegate_spans_dropped_total", help, &[], dropped.load(Relaxed));
        });
        (Self(Some(Arc::new(sink))), receiver)
    }

    /// Whether spans are exported.
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Begins a span if `context` is sampled, and makes it the parent in `context`.
    pub fn span(&self, role: Role, kind: Kind, name: &str, context: &mut Context) -> Option<Span> {
        let sink = self.0.as_ref().filter(|_| context.is_sampled())?;
        Some(Span::begin(sink.clone(), role, kind, name, context))
    }

    /// Begins the span of a call to `path`. A gateway may start a trace for one that has none.
    pub fn call(&self, role: Role, path: &str, context: &mut Context) -> Option<Span> {
        let starts = |sink: &Sink| role == Role::Gateway && context.parent.is_none() && fastrand::f64() < sink.sample;
        let sink = self.0.as_ref().filter(|sink| context.is_sampled() || starts(sink))?;
        let mut span = Span::begin(sink.clone(), role, Kind::Server, path.trim_start_matches('/'), context);
        let (service, method) = method_labels(path);
        span.text("rpc.system", "grpc").text("rpc.service", service).text("rpc.method", method);
        Some(span)
    }
}

/// A span that is running. It ends when it is dropped.
pub struct Span {
    record: Option<SpanRecord>,
    started: Instant,
    sink: Arc<Sink>,
}

impl Span {
    fn begin(sink: Arc<Sink>, role: Role, kind: Kind, name: &str, context: &mut Context) -> Self {
        let trace_id = context.parent.map_or_else(|| fastrand::u128(1..), |parent| parent.trace_id);
        let id = TraceParent { trace_id, span_id: fastrand::u64(1..), sampled: true };
        let record = SpanRecord {
            role,
            kind,
            name: shortened(name),
            id,
            parent_id: context.parent.replace(id).map(|parent| parent.span_id),
            start: SystemTime::now(),
            duration: Duration::ZERO,
            attributes: context
                .request_id()
                .map(|id| ("tidegate.request_id", Value::Text(id.into())))
                .into_iter()
                .collect(),
            error: None,
        };
        Self { record: Some(record), started: Instant::now(), sink }
    }

    /// Adds an attribute.
    pub fn text(&mut self, name: &'static str, text: &str) -> &mut Self {
        self.with(|record| record.attributes.push((name, Value::Text(shortened(text)))))
    }

    /// Adds an attribute.
    pub fn number(&mut self, name: &'static str, number: impl Into<i64>) -> &mut Self {
        self.with(|record| record.attributes.push((name, Value::Number(number.into()))))
    }

    /// Marks the span as failed.
    pub fn fail(&mut self, cause: &'static str) -> &mut Self {
        self.with(|record| record.error = Some(cause))
    }

    /// Notes how a call ended. As OpenTelemetry has it for a server, a code that blames the caller is no failure.
    pub fn status(&mut self, code: Code) -> &mut Self {
        use Code::{DataLoss, DeadlineExceeded, Internal, Unavailable, Unimplemented, Unknown};
        if matches!(code, Unknown | DeadlineExceeded | Unimplemented | Internal | Unavailable | DataLoss) {
            self.fail(code_name(code));
        }
        self.number("rpc.grpc.status_code", code as i32)
    }

    fn with(&mut self, change: impl FnOnce(&mut SpanRecord)) -> &mut Self {
        if let Some(record) = &mut self.record {
            change(record);
        }
        self
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let Some(record) = self.record.take() else { return };
        if self.sink.spans.try_send(SpanRecord { duration: self.started.elapsed(), ..record }).is_err() {
            self.sink.dropped.fetch_add(1, Relaxed);
        }
    }
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gateway_starts_a_trace_and_only_for_a_call_that_has_none() {
        let (tracer, _spans) = Tracer::new(1.0, &Metrics::default());
        assert!(tracer.call(Role::Journal, "/a.B/C", &mut Context::default()).is_none());
        let mut context = Context::default();
        assert!(tracer.call(Role::Gateway, "/a.B/C", &mut context).is_some() && context.is_sampled());
        context.parent = Some(TraceParent { trace_id: 1, span_id: 1, sampled: false });
        assert!(tracer.call(Role::Gateway, "/a.B/C", &mut context).is_none());
        let (tracer, _spans) = Tracer::new(0.0, &Metrics::default());
        assert!(tracer.call(Role::Gateway, "/a.B/C", &mut Context::default()).is_none());
    }

    #[test]
    fn spans_past_the_queue_are_dropped_and_counted() {
        let metrics = Metrics::default();
        let (tracer, spans) = Tracer::new(1.0, &metrics);
        for _ in 0..QUEUE + 3 {
            tracer.call(Role::Gateway, "/a.B/C", &mut Context::default());
        }
        assert_eq!(spans.len(), QUEUE);
        assert!(metrics.text().contains("tidegate_spans_dropped_total 3\n"));
    }
}
