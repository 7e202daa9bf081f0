//! What a call passes on to the calls that it causes.

use http::{HeaderMap, HeaderName, HeaderValue};

use super::TraceParent;

/// Names a call's trace and the span that made it.
pub const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
/// What other tracing systems keep with a trace.
pub const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
/// Names a call in logs.
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

const MAX_REQUEST_ID: usize = 128;
/// The most members that a `tracestate` may have.
const MAX_STATES: usize = 32;

tokio::task_local! {
    static CURRENT: Context;
}

/// A call's trace and request id, either of which may be missing.
#[derive(Clone, Debug, Default)]
pub struct Context {
    pub(super) parent: Option<TraceParent>,
    state: Vec<HeaderValue>,
    request_id: Option<HeaderValue>,
}

impl Context {
    /// Reads a request's headers, leaving out what is malformed.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let mut parents = headers.get_all(TRACEPARENT).into_iter();
        let only = parents.next().filter(|_| parents.next().is_none());
        let parent = only.and_then(|header| TraceParent::parse(header.as_bytes()));
        let state = parent.iter().flat_map(|_| headers.get_all(TRACESTATE)).take(MAX_STATES).cloned().collect();
        let request_id = headers
            .get(REQUEST_ID)
            .filter(|id| (1..=MAX_REQUEST_ID).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic));
        Self { parent, state, request_id: request_id.cloned() }
    }

    /// Reads the metadata that was stored with a call.
    pub fn from_metadata(metadata: &[tidegate_proto::tasks::v1::Header]) -> Self {
        let carried = metadata.iter().filter_map(|header| {
            let name = [TRACEPARENT, TRACESTATE, REQUEST_ID].into_iter().find(|name| *name == *header.name)?;
            Some((name, HeaderValue::from_bytes(&header.value).ok()?))
        });
        Self::from_headers(&carried.collect())
    }

    /// The context of the call that this task is answering.
    pub fn current() -> Self {
        CURRENT.try_with(Self::clone).unwrap_or_default()
    }

    /// Makes this the current context while `work` runs.
    pub fn scope<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(self, work)
    }

    /// Puts this context in `headers`, in place of the one that is there.
    pub fn write(&self, headers: &mut HeaderMap) {
        if let Some(parent) = self.parent {
            headers.insert(TRACEPARENT, parent.to_string().try_into().expect("digits and dashes"));
            headers.remove(TRACESTATE);
            for state in &self.state {
                headers.append(TRACESTATE, state.clone());
            }
        }
        if let Some(id) = &self.request_id {
            headers.insert(REQUEST_ID, id.clone());
        }
    }

    /// The span that new ones belong under.
    pub fn parent(&self) -> Option<TraceParent> {
        self.parent
    }

    /// Whether the trace is being recorded.
    pub fn is_sampled(&self) -> bool {
        self.parent.is_some_and(|parent| parent.sampled)
    }

    /// Up to 128 printable ASCII characters, with no space.
    pub fn request_id(&self) -> Option<&str> {
        self.request_id.as_ref()?.to_str().ok()
    }

    /// The request id, after making one up if there is none.
    pub fn ensure_request_id(&mut self) -> &HeaderValue {
        self.request_id.get_or_insert_with(|| format!("{:032x}", fastrand::u128(..)).try_into().expect("digits"))
    }
}
