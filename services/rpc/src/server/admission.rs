//! Bounds the calls and the request bytes in flight, in a separate queue for each traffic class.

use std::sync::Arc;

use futures_util::TryStreamExt;
use http_body_util::{BodyStream, StreamBody};
use parking_lot::Mutex;
use tidegate_proto::handshake::v1::Role;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

use super::routes::Target;
use crate::auth::Access;
use crate::body::holding;
use crate::handshake::role_label;
use crate::metrics::Metrics;
use crate::stage::Next;
use crate::{Body, Class, Reason, Request, Response};

const MIB: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Admission(Arc<Queues>);

struct Queues {
    open: Queue,
    /// Apart from `open`, so that strangers who wait cannot keep out health checks and handshakes.
    open_bulk: Queue,
    control: Queue,
    ordinary: Queue,
    bulk: Queue,
}

#[derive(Clone)]
struct Queue {
    name: &'static str,
    max_calls: usize,
    max_bytes: usize,
    calls: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
}

impl Admission {
    pub(super) fn new() -> Self {
        Self(Arc::new(Queues {
            open: Queue::new("open", 1024, 16 * MIB),
            open_bulk: Queue::new("open_bulk", 8192, 16 * MIB),
            control: Queue::new("control", 1024, 128 * MIB),
            ordinary: Queue::new("ordinary", 4096, 256 * MIB),
            bulk: Queue::new("bulk", 8192, 256 * MIB),
        }))
    }

    pub(super) fn report_to(&self, metrics: &Metrics, role: Role) {
        let queues = self.0.clone();
        metrics.add(move |report| {
            for queue in [&queues.open, &queues.open_bulk, &queues.control, &queues.ordinary, &queues.bulk] {
                let labels = [("role", role_label(role)), ("class", queue.name)];
                let calls = queue.max_calls - queue.calls.available_permits();
                let bytes = queue.max_bytes - queue.bytes.available_permits();
                report.gauge("tidegate_server_queue_calls", "Calls in a traffic class's queue.", &labels, calls);
                report.gauge("tidegate_server_queue_bytes", "The size of their requests.", &labels, bytes);
                report.gauge("tidegate_server_queue_limit_calls", "The most calls it takes.", &labels, queue.max_calls);
            }
        });
    }
}

impl Queue {
    fn new(name: &'static str, max_calls: usize, max_bytes: usize) -> Self {
        let (calls, bytes) = (Arc::new(Semaphore::new(max_calls)), Arc::new(Semaphore::new(max_bytes)));
        Self { name, max_calls, max_bytes, calls, bytes }
    }

    fn full(&self) -> Status {
        let Self { name, max_calls, max_bytes, .. } = self;
        let mebibytes = max_bytes / MIB;
        let message =
            format!("the {name} queue is at its limit of {max_calls} calls or {mebibytes} MiB; try again later");
        Reason::Overloaded.error(message)
    }

    /// Charges the bytes of `body` to this queue, for as long as the returned value lives.
    fn meter(&self, body: &mut Body) -> Arc<Mutex<Option<OwnedSemaphorePermit>>> {
        let charged = Arc::new(Mutex::new(None::<OwnedSemaphorePermit>));
        let (queue, total) = (self.clone(), charged.clone());
        let frames = BodyStream::new(std::mem::take(body)).and_then(move |frame| {
            let size = frame.data_ref().map_or(0, |data| u32::try_from(data.len()).unwrap_or(u32::MAX));
            let permit = queue.bytes.clone().try_acquire_many_owned(size).map_err(|_| queue.full());
            std::future::ready(permit.map(|permit| {
                match &mut *total.lock() {
                    Some(total) => total.merge(permit),
                    none => *none = Some(permit),
                }
                frame
            }))
        });
        *body = Body::new(StreamBody::new(frames));
        charged
    }
}

impl Admission {
    pub(super) async fn admit(self, mut request: Request, mut next: impl Next) -> Result<Response, Status> {
        let target = Target::of(&request);
        let queue = match (target.route.access, target.class) {
            (Access::Open, Class::Bulk) => &self.0.open_bulk,
            (Access::Open, _) => &self.0.open,
            (_, Class::Control) => &self.0.control,
            (_, Class::Ordinary) => &self.0.ordinary,
            (_, Class::Bulk) => &self.0.bulk,
        };
        let place = queue.calls.clone().try_acquire_owned().map_err(|_| queue.full())?;
        // A stream's messages come and go, and flow control bounds those that wait.
        let _bytes = (!target.client_streaming).then(|| queue.meter(request.body_mut()));
        Ok(holding(next.call(request).await?, place))
    }
}
