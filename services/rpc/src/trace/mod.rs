//! W3C trace context and request ids, and the spans that a process records.
//!
//! A [`Server`](crate::Server) makes a call's [`Context`] current while its handler runs, and a
//! [`Channel`](crate::Channel) sends the current one, so a role has nothing to do unless it queues work. Only a gateway
//! starts traces; other roles add spans to those that are sampled.

mod context;
mod parent;
mod span;

pub use self::context::{Context, REQUEST_ID, TRACEPARENT, TRACESTATE};
pub use self::parent::TraceParent;
pub use self::span::{Kind, Span, SpanRecord, Tracer, Value};
