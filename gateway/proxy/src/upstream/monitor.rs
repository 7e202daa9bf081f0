//! Keeps a connection to each replica, and checks its health over it.
//!
//! It polls `Check` and does not hold a `Watch`, which would not notice a frozen replica, and would hold up the
//! graceful stop of a healthy one.

use std::future::poll_fn;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use gateway_transcode::compression::Encoding;
use gateway_transport::body::Body;
use gateway_transport::replies::{self, Next, Replies};
use gateway_transport::{Connection, Link, StreamPermit, envelope};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, Uri};
use prost::Message;
use tidegate_rpc::{Backoff, Reason};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tower::util::BoxService;

use super::attempt::{Attempt, Hold, Outcome};
use super::condition::{Health, MAX_REDIAL_PAUSE};
use super::lease::Lease;
use super::replica::Replica;
use super::reply::{self, ReplyOptions};
use super::upload::Upload;

const REDIAL: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(5));
/// A connection that lasted this long was sound, so the next is opened at once.
const SOUND: Duration = Duration::from_millis(500);
const NEVER_IDLE: Duration = Duration::from_secs(365 * 24 * 3600);
const MISSES_IN_A_ROW: u32 = 2;
const MAX_ANSWER_BYTES: usize = 4 << 10;

/// Makes the calls of reflection over one connection.
pub(super) type Reflection = BoxService<Request<Body>, Response<Body>, Status>;

pub(super) struct Control {
    pub(super) connection: Connection,
    pub(super) opened: Instant,
}

pub(super) async fn watch(replica: Arc<Replica>) {
    if replica.context.config.load().is_web() {
        return super::web::monitor::watch(replica).await;
    }
    let mut backoff = REDIAL;
    loop {
        if let Some(connection) = replica.dial(NEVER_IDLE, Arc::default()).await {
            let control = Arc::new(Control { connection, opened: Instant::now() });
            replica.control.store(Some(control.clone()));
            replica.context.refetch.notify_one();
            tokio::select! {
                biased;
                () = control.connection.retired() => {}
                () = replica.recheck.notified() => {}
                () = check_until_unresponsive(&replica) => {}
            }
            replica.control.store(None);
            if control.opened.elapsed() >= SOUND {
                backoff.reset();
                continue;
            }
        }
        let hurried = async {
            sleep(MAX_REDIAL_PAUSE).await;
            replica.recheck.notified().await;
        };
        let _ = timeout(backoff.next_delay(), hurried).await;
    }
}

async fn check_until_unresponsive(replica: &Arc<Replica>) {
    let found = |health, detail: &str| replica.update(|condition| condition.checked(health, detail.to_owned()));
    let mut misses = 0;
    loop {
        let config = replica.context.config.load().health.clone();
        let answer = if config.enabled { replica.check(&config.service).await } else { Err(Status::unimplemented("")) };
        let before = std::mem::take(&mut misses);
        match answer {
            Ok(true) => found(Health::Serving, ""),
            Ok(false) => found(Health::NotServing, "its health check says that it is not serving"),
            Err(status) => match status.code() {
                Code::Unimplemented => {
                    found(Health::Serving, "");
                    return std::future::pending().await;
                }
                Code::NotFound if !config.service.is_empty() => {
                    found(Health::NotServing, &format!("its health check does not know {:?}", config.service));
                }
                Code::Unavailable | Code::DeadlineExceeded if before + 1 >= MISSES_IN_A_ROW => {
                    return found(Health::Unresponsive, &format!("its health check failed: {}", status.message()));
                }
                Code::Unavailable | Code::DeadlineExceeded => misses = before + 1,
                // It is alive, and only does not tell the gateway how well.
                _ => found(Health::Serving, ""),
            },
        }
        sleep(config.interval.get()).await;
    }
}

impl Replica {
    /// Whether its health service says that it serves `service`.
    pub async fn check(self: &Arc<Self>, service: &str) -> Result<bool, Status> {
        let question = HealthCheckRequest { service: service.to_owned() }.encode_to_vec();
        let mut request = Request::new(Body::full(envelope::encode(0, &question)));
        *request.uri_mut() = Uri::from_static("/grpc.health.v1.Health/Check");
        let ask = async {
            let (headers, chunks) = replies::split(self.ask(request).await?);
            let (mut replies, mut serving) = (Replies::new(chunks, MAX_ANSWER_BYTES), None);
            loop {
                match replies.next().await {
                    Next::Item(reply) => {
                        let reply = Encoding::of(&headers).open(reply, MAX_ANSWER_BYTES).await.ok();
                        serving = reply.and_then(|it| HealthCheckResponse::decode(it).ok()).map(|it| it.status());
                    }
                    Next::End(ending) if ending.code() != Code::Ok => return Err(ending),
                    Next::End(_) => break,
                }
            }
            // A server that answers every method alike gives some other message here, which reads as UNKNOWN.
            let known = serving.filter(|status| *status != ServingStatus::Unknown);
            known.map(|status| status == ServingStatus::Serving).ok_or_else(|| Status::unknown("no status"))
        };
        let limit = self.context.config.load().health.timeout.get();
        timeout(limit, ask).await.unwrap_or_else(|_| Err(Status::deadline_exceeded("it timed out")))
    }

    pub(super) fn reflection(self: Arc<Self>, link: Link) -> Reflection {
        BoxService::new(tower::service_fn(move |request| {
            let (replica, slot) = (self.clone(), link.urgent_slot());
            async move { replica.ask_over(slot, request).await }
        }))
    }

    /// Makes a call of the gateway's own, once, over the control connection.
    async fn ask(self: &Arc<Self>, request: Request<Body>) -> Result<Response<Body>, Status> {
        let slot = self.control.load().as_ref().and_then(|control| control.connection.slot());
        self.ask_over(slot, request).await
    }

    async fn ask_over(
        self: &Arc<Self>,
        slot: Option<StreamPermit>,
        request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        let slot = slot.ok_or_else(|| Reason::NoReplica.error(format!("{self} is not connected")))?;
        let (mut head, body) = request.into_parts();
        head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        let lease = Lease::uncounted(slot, self.clone());
        let mut attempt = Attempt::start(lease, &head.uri, head.headers, &self.context.config.load())?;
        let mut upload = Upload::new(body);
        let outcome = poll_fn(|cx| {
            upload.poll(cx, slice::from_mut(&mut attempt), &self.context.environment.limits)?;
            attempt.poll(cx, head.uri.path(), Hold::default()).map(Ok::<_, Status>)
        });
        Ok(match outcome.await? {
            Outcome::Ended(response, _) => response,
            Outcome::Answered(parts, incoming) => {
                let reply_options = ReplyOptions { uri: head.uri, ..ReplyOptions::default() };
                Response::from_parts(parts, reply::body(attempt, incoming, upload, reply_options))
            }
        })
    }
}
