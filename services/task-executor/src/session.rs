//! Keeps a session with the active resource manager: registration, heartbeats, epochs, and the goodbye.

use std::sync::Arc;
use std::time::Duration;

use tidegate_proto::internal::assignments::v1::assignment_service_client::AssignmentServiceClient;
use tidegate_proto::internal::assignments::v1::assignment_service_server::SERVICE_NAME;
use tidegate_proto::internal::assignments::v1::{AttachRequest, AttachResponse, Heartbeat, Hello};
use tidegate_proto::task_executor::v1::ExecutorInfo;
use tidegate_rpc::{Address, Backoff, Channel, Class, MAX_MESSAGE_BYTES, Node};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use crate::executor::Executor;
use crate::holdings::Holdings;

/// A manager that takes longer may be frozen, so the next one is tried.
const WELCOME_LIMIT: Duration = Duration::from_secs(4);
const MISSED_HEARTBEATS: u32 = 3;
/// How long the results of a stopping executor wait for a manager.
const GOODBYE_LIMIT: Duration = Duration::from_secs(3);

pub(crate) struct Sessions {
    client: AssignmentServiceClient<Channel>,
    info: ExecutorInfo,
    executor: Arc<Executor>,
    shutdown: CancellationToken,
    /// The highest that has welcomed us.
    epoch: u64,
    registered: watch::Sender<bool>,
    last_failure: watch::Sender<String>,
}

struct Session {
    reports: mpsc::Sender<AttachRequest>,
    orders: Streaming<AttachResponse>,
    heartbeat_interval: Duration,
}

impl Sessions {
    pub(crate) fn new(node: &Node, managers: Vec<Address>, info: ExecutorInfo, executor: Arc<Executor>) -> Self {
        let channel = node.peers.channel(SERVICE_NAME, managers).class(Class::Control);
        Self {
            client: AssignmentServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES),
            info,
            executor,
            shutdown: node.shutdown.clone(),
            epoch: 0,
            registered: watch::Sender::new(false),
            last_failure: watch::Sender::default(),
        }
    }

    pub(crate) fn registered(&self) -> watch::Receiver<bool> {
        self.registered.subscribe()
    }

    pub(crate) fn last_failure(&self) -> watch::Receiver<String> {
        self.last_failure.subscribe()
    }

    /// Returns after the shutdown, once the work has stopped and its results are handed over or given up.
    pub(crate) async fn run(mut self) {
        let (executor, shutdown, registered) = (self.executor.clone(), self.shutdown.clone(), self.registered());
        let patience = async {
            shutdown.cancelled().await;
            executor.leave();
            while executor.holdings(|holdings| holdings.is_working()) {
                sleep(Duration::from_millis(10)).await;
            }
            if *registered.borrow() || !executor.holdings(|holdings| holdings.held().is_empty()) {
                sleep(GOODBYE_LIMIT).await;
                tracing::warn!("no resource manager took our last report; it will count what we held as lost");
            }
        };
        tokio::select! {
            biased;
            () = patience => {}
            () = self.stay_attached() => {}
        }
    }

    async fn stay_attached(&mut self) {
        let mut backoff = Backoff::between_roles();
        loop {
            let failure = match timeout(WELCOME_LIMIT, self.attach()).await {
                Ok(Ok(session)) => {
                    tracing::info!(epoch = self.epoch, "registered with the resource manager");
                    self.last_failure.send_replace(String::new());
                    self.registered.send_replace(true);
                    let began = Instant::now();
                    let Err(failure) = self.converse(session).await else { return };
                    self.registered.send_replace(false);
                    // A manager that welcomes us only to hang up must not be called in a tight loop.
                    if began.elapsed() > Duration::from_secs(1) {
                        backoff.reset();
                    }
                    failure
                }
                Ok(Err(failure)) => failure,
                Err(_) => format!("no resource manager answered within {WELCOME_LIMIT:?}"),
            };
            if self.last_failure.send_replace(failure.clone()) != failure {
                tracing::warn!(cause = failure, "not registered with a resource manager; trying again");
            }
            if self.shutdown.is_cancelled() && self.executor.holdings(|holdings| holdings.held().is_empty()) {
                return;
            }
            backoff.wait().await;
        }
    }

    async fn attach(&mut self) -> Result<Session, String> {
        let holdings = self.executor.holdings(|holdings| holdings.hello(Instant::now()));
        let hello = Some(Hello { info: Some(self.info.clone()), epoch: self.epoch, ..holdings });
        let (reports, later) = mpsc::channel(1);
        let requests =
            tokio_stream::once(AttachRequest { hello, ..Default::default() }).chain(ReceiverStream::new(later));
        let mut orders = self.client.attach(requests).await.map_err(cause)?.into_inner();
        let first = orders.message().await.map_err(cause)?;
        let welcome = first.and_then(|first| first.welcome).ok_or("the resource manager sent no welcome")?;
        if welcome.epoch < self.epoch {
            return Err(format!("a resource manager of epoch {} answered after one of {}", welcome.epoch, self.epoch));
        }
        self.epoch = welcome.epoch;
        let interval = welcome.heartbeat_interval.and_then(|interval| Duration::try_from(interval).ok());
        let heartbeat_interval =
            interval.unwrap_or_default().clamp(Duration::from_millis(10), Duration::from_secs(3600));
        Ok(Session { reports, orders, heartbeat_interval })
    }

    /// Returns why the session broke, or ends well after a goodbye.
    async fn converse(&self, Session { reports, mut orders, heartbeat_interval }: Session) -> Result<(), String> {
        let silence_limit = heartbeat_interval * MISSED_HEARTBEATS;
        let (mut heard, mut next_heartbeat) = (Instant::now(), Instant::now() + heartbeat_interval);
        let (mut received, mut said_leaving) = (0, false);
        loop {
            let changed = self.executor.changed.notified();
            let (due, settled) = self.executor.holdings(|holdings| (holdings.report_due(), holdings.is_settled()));
            if said_leaving && settled {
                drop(reports);
                while let Ok(Some(_)) = orders.message().await {}
                return Ok(());
            }
            let room_to_report = async {
                let at = due.map_or(next_heartbeat, |due| due.min(next_heartbeat));
                // A timer takes up to a millisecond even when it is already due.
                if at > Instant::now() {
                    sleep_until(at).await;
                }
                reports.reserve().await
            };
            tokio::select! {
                biased;
                room = room_to_report => {
                    // The reason follows on the other half of the stream.
                    let Ok(room) = room else { return Err(farewell(orders, silence_limit).await) };
                    let beats = next_heartbeat <= Instant::now();
                    if beats {
                        next_heartbeat = Instant::now() + heartbeat_interval;
                    }
                    let report = self.executor.holdings(|holdings| report(holdings, beats.then_some(received)));
                    said_leaving = report.leaving;
                    room.send(report);
                }
                message = orders.message() => {
                    let message = message.map_err(cause)?.ok_or(HUNG_UP)?;
                    heard = Instant::now();
                    received += message.assignments.len() as u64;
                    self.executor.obey(message);
                }
                () = changed => {}
                () = sleep_until(heard + silence_limit) => {
                    return Err(format!("the resource manager was silent for {silence_limit:?}"));
                }
            }
        }
    }
}

const HUNG_UP: &str = "the resource manager ended the session";

fn report(holdings: &mut Holdings, heartbeat_after: Option<u64>) -> AttachRequest {
    let report = holdings.report();
    AttachRequest { heartbeat: heartbeat_after.map(|received| Heartbeat { held: holdings.held(), received }), ..report }
}

async fn farewell(orders: Streaming<AttachResponse>, limit: Duration) -> String {
    let status = timeout(limit, orders.filter_map(Result::err).next()).await;
    status.ok().flatten().map_or_else(|| HUNG_UP.to_owned(), cause)
}

fn cause(status: Status) -> String {
    status.message().to_owned()
}
