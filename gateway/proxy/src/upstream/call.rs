//! A call on its way to a back end, and what it is waiting for.

use std::sync::Arc;

use gateway_spec::RouteConfig;
use gateway_transport::Link;
use gateway_transport::body::Body;
use http::{HeaderValue, Request};
use parking_lot::Mutex;
use tidegate_rpc::deadline::{Deadline, Expiry};
use tidegate_rpc::retry;
use tonic::Status;

use super::backend::{Backend, Permit};
use super::lease::Lease;
use super::replica::Replica;

/// A gRPC request, and how it is to be sent. The layers pass it in a box, since it is large.
pub struct Call {
    pub request: Request<Body>,
    pub backend: Arc<Backend>,
    pub route: Arc<RouteConfig>,
    pub deadline: Option<Deadline>,
    /// The version that the back end and the caller are told.
    pub version: Option<u32>,
    /// The verified caller's name.
    pub caller: Option<HeaderValue>,
    /// The back end that gets a copy.
    pub mirror: Option<Arc<Backend>>,
    /// The schema says that the method may run twice.
    pub idempotent: bool,
    /// The only stream that it may use, since its request was made for the process at the other end.
    pub reserved: Option<Box<Lease>>,
    /// Its response is to have [`gateway_transcode::AnsweredBy`], as that of a converted request has anyway.
    pub asks_schema: bool,
    /// The schema says that the answer is one message.
    pub(crate) single_reply: bool,
    pub(super) progress: Progress,
    pub(super) permit: Option<Permit>,
}

impl Call {
    /// A call with no version, caller or mirror, of whose method nothing is known.
    pub fn new(
        request: Request<Body>,
        backend: Arc<Backend>,
        route: Arc<RouteConfig>,
        deadline: Option<Deadline>,
    ) -> Box<Self> {
        Box::new(Self {
            request,
            backend,
            route,
            deadline,
            version: None,
            caller: None,
            mirror: None,
            idempotent: false,
            reserved: None,
            asks_schema: false,
            single_reply: false,
            progress: Progress::default(),
            permit: None,
        })
    }

    /// Makes the call say which replica it is sent to.
    pub fn follow(&mut self) -> Progress {
        Progress(Some(self.progress.0.get_or_insert_default().clone()))
    }
}

/// Where the lower layers leave word for a deadline's error, or for a tap. Other calls keep none.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<Mutex<Waiting>>>);

#[derive(Default)]
pub(super) enum Waiting {
    #[default]
    ForConnection,
    InQueue,
    ForReplica {
        replica: Arc<Replica>,
        link: Link,
        /// False while every attempt so far has been refused.
        may_have_run: bool,
    },
}

impl Progress {
    /// The replica that has answered, or was tried last, and the connection to it.
    pub fn replica(&self) -> Option<(Arc<Replica>, Link)> {
        match &*self.0.as_ref()?.lock() {
            Waiting::ForReplica { replica, link, .. } => Some((replica.clone(), link.clone())),
            Waiting::ForConnection | Waiting::InQueue => None,
        }
    }

    pub(super) fn note(&self, waiting: impl FnOnce() -> Waiting) {
        if let Some(noted) = &self.0 {
            *noted.lock() = waiting();
        }
    }
}

/// For the deadline's layer.
pub(crate) fn begin_deadline(call: &mut Call) -> Option<Expiry<impl Fn() -> Status + use<>>> {
    let deadline = call.deadline?;
    let (uri, backend, waiting) =
        (call.request.uri().clone(), call.backend.clone(), call.progress.0.get_or_insert_default().clone());
    let is_routes = call.route.timeout.is_some_and(|timeout| timeout.get() == deadline.timeout());
    Some(Expiry::new(deadline, move || {
        let name = backend.name();
        let (peer, may_have_run) = match &*waiting.lock() {
            Waiting::ForConnection => {
                (format!("a connection to back end {name} ({})", backend.describe_replicas()), false)
            }
            Waiting::InQueue => (format!("a place in the queue of back end {name}"), false),
            Waiting::ForReplica { replica, may_have_run, .. } => (replica.to_string(), *may_have_run),
        };
        let limit = if is_routes { ", for all of its route's `timeout`" } else { "" };
        let expired = deadline.expired(uri.path(), format_args!("{peer}{limit}"));
        if may_have_run { expired } else { retry::mark_unsent(expired) }
    }))
}
