//! `AssignmentService`, for executors.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::stream::BoxStream;
use prost::Message;
use tidegate_proto::internal::assignments::v1::assignment_service_server::AssignmentService;
use tidegate_proto::internal::assignments::v1::{AttachRequest, AttachResponse};
use tidegate_rpc::Reason;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Reply};
use crate::active::Handle;
use crate::scheduler::SessionId;
use crate::time::{SECOND, millis};

const HELLO_LIMIT: Duration = Duration::from_secs(10);
/// A message takes no more assignments once it is this large.
const MESSAGE_BYTES: usize = 1 << 20;

#[tonic::async_trait]
impl AssignmentService for Api {
    type AttachStream = BoxStream<'static, Result<AttachResponse, Status>>;

    async fn attach(&self, request: Request<Streaming<AttachRequest>>) -> Reply<Self::AttachStream> {
        let (active, mut reports) = (self.active()?, request.into_inner());
        let first = timeout(HELLO_LIMIT, reports.message()).await.unwrap_or(Ok(None))?;
        let hello = first.and_then(|it| it.hello).ok_or_else(|| Reason::HelloMissing.error("begin with a hello"))?;
        let info = hello.info.clone().unwrap_or_default();
        // Taken before the dial-back, so a process that passes it has a lower number than any that comes after it.
        let session = self.next_session.fetch_add(1, Ordering::Relaxed);
        self.confirm(&active, &info).await?;

        // The session is a task of its own, so that it ends properly at whatever point the executor leaves.
        let (opened, orders) = tokio::sync::oneshot::channel();
        let over = CancellationToken::new();
        let ends_the_session = over.clone().drop_guard();
        tokio::spawn(async move {
            let orders = active.attach(session, hello).await;
            if orders.is_ok() {
                tracing::info!(executor = info.executor_id, address = info.address, "an executor has registered");
            }
            _ = opened.send(orders);
            take_reports(&active, info.executor_id, session, reports, over).await
        });
        let orders = orders.await.map_err(|_| session_over())??;
        Ok(Response::new(Box::pin(async_stream::stream! {
            let _ends_the_session = ends_the_session;
            for await message in messages(orders) {
                yield message;
            }
        })))
    }
}

async fn take_reports(
    active: &Handle,
    id: String,
    session: SessionId,
    mut reports: Streaming<AttachRequest>,
    over: CancellationToken,
) -> Result<(), Status> {
    loop {
        let report = tokio::select! {
            // An executor's last words count, even once it has stopped reading.
            biased;
            report = reports.message() => report,
            () = over.cancelled() => break,
        };
        let (id, Ok(Some(report))) = (id.clone(), report) else { break };
        active.tell(move |scheduler| scheduler.report(&id, session, report)).await?;
    }
    active.tell(move |scheduler| scheduler.detach(&id, session)).await
}

/// The orders in messages of a bounded size, and empty ones in between to show that the manager is alive.
fn messages(mut orders: mpsc::Receiver<AttachResponse>) -> BoxStream<'static, Result<AttachResponse, Status>> {
    Box::pin(async_stream::stream! {
        let mut interval = SECOND;
        let quiet = |_| Some(AttachResponse::default());
        while let Some(mut next) = timeout(Duration::from_millis(interval), orders.recv()).await.unwrap_or_else(quiet) {
            if let Some(welcome) = next.welcome.take() {
                interval = millis(welcome.heartbeat_interval).unwrap_or(interval);
                yield Ok(AttachResponse { welcome: Some(welcome), ..Default::default() });
            }
            let AttachResponse { acknowledged, assignments, revoke, stop, deleted_jobs, .. } = next;
            let (mut message, mut bytes) = (AttachResponse { acknowledged, ..Default::default() }, 0);
            for assignment in assignments {
                if bytes >= MESSAGE_BYTES {
                    bytes = 0;
                    yield Ok(std::mem::take(&mut message));
                }
                bytes += assignment.encoded_len();
                message.assignments.push(assignment);
            }
            yield Ok(AttachResponse { revoke, stop, deleted_jobs, ..message });
        }
        yield Err(session_over());
    })
}

fn session_over() -> Status {
    Reason::SessionOver.error("the resource manager has ended this session; register again")
}
