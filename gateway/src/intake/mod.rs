//! The gateway's client of the resource managers.

mod problems;
mod revisions;

use std::time::Duration;

use tidegate_proto::calls::v1::DurableCall;
use tidegate_proto::internal::calls::v1::intake_service_client::IntakeServiceClient;
use tidegate_proto::internal::calls::v1::operations_service_client::OperationsServiceClient;
use tidegate_proto::internal::calls::v1::{
    FetchCallRequest, FetchCallResponse, intake_service_server, operations_service_server,
};
use tidegate_proto::internal::schedules::v1::schedule_store_service_client::ScheduleStoreServiceClient;
use tidegate_proto::internal::schedules::v1::schedule_store_service_server;
use tidegate_rpc::{Address, Backoff, Channel, Class, MAX_MESSAGE_BYTES, Peers, Reason, version};
use tokio::sync::SetOnce;
use tonic::{Code, Status};

use self::problems::Problems;
use self::revisions::Revisions;

/// Covers a failover of the journal followed by one of the resource manager.
pub(crate) const MANAGER_PATIENCE: Duration = Duration::from_secs(12);
/// Leaves room in a message between roles.
pub(crate) const MAX_SCHEMA_BYTES: usize = 8 << 20;
/// A longer wait is made of several, so that a manager that has frozen is noticed.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

pub(crate) struct Intake {
    channel: Channel,
    operations: Channel,
    schedules: Channel,
    /// Set once the schemas that were saved before this gateway started are in force, or are past waiting for.
    pub(crate) schemas_loaded: SetOnce<()>,
    pub(crate) problems: Problems,
    revisions: Revisions,
}

impl Intake {
    pub(crate) fn new(peers: &Peers, managers: &[Address]) -> Option<Self> {
        (!managers.is_empty()).then(|| Self {
            channel: peers.channel(intake_service_server::SERVICE_NAME, managers),
            operations: peers.channel(operations_service_server::SERVICE_NAME, managers),
            schedules: peers.channel(schedule_store_service_server::SERVICE_NAME, managers),
            schemas_loaded: SetOnce::new(),
            problems: Problems::default(),
            revisions: Revisions::default(),
        })
    }

    /// Outlasts any outage of the resource managers, since the call does.
    pub(crate) async fn until_ended(&self, job_id: &str) -> Result<DurableCall, Status> {
        let (channel, mut backoff) = (self.channel.clone().without_repeats(), Backoff::between_roles());
        loop {
            match fetch(channel.clone(), job_id, LONGEST_WAIT).await.map(|fetched| fetched.call.unwrap_or_default()) {
                Ok(call) if call.end_time.is_some() => return Ok(call),
                Ok(_) => backoff.reset(),
                Err(status) if matches!(status.code(), Code::Unavailable | Code::ResourceExhausted) => {
                    backoff.wait().await;
                }
                Err(status) => return Err(status),
            }
        }
    }

    /// The call once it has ended, or after `wait`.
    pub(crate) async fn fetch(&self, job_id: &str, wait: Duration) -> Result<FetchCallResponse, Status> {
        fetch(self.channel.clone(), job_id, wait).await
    }

    pub(crate) fn client(&self) -> IntakeServiceClient<Channel> {
        client(self.channel.clone(), Duration::ZERO)
    }

    pub(crate) fn schedules(&self) -> ScheduleStoreServiceClient<Channel> {
        let channel = self.schedules.clone().wait_for_ready().timeout(MANAGER_PATIENCE);
        ScheduleStoreServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) fn operations(&self) -> OperationsServiceClient<Channel> {
        let channel = self.operations.clone().wait_for_ready().timeout(MANAGER_PATIENCE);
        OperationsServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

async fn fetch(channel: Channel, job_id: &str, wait: Duration) -> Result<FetchCallResponse, Status> {
    let request = FetchCallRequest { job_id: job_id.to_owned(), wait: Some(to_proto(wait)) };
    Ok(client(channel.class(Class::Bulk), wait).fetch_call(request).await.map_err(as_outage)?.into_inner())
}

fn client(channel: Channel, wait: Duration) -> IntakeServiceClient<Channel> {
    let channel = channel.wait_for_ready().timeout(MANAGER_PATIENCE + wait);
    IntakeServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// Our own patience is not the caller's deadline, nor our version the caller's, so to a caller both are outages.
pub(crate) fn as_outage(mut status: Status) -> Status {
    let cause = status.message();
    if status.code() == Code::DeadlineExceeded {
        let message = format!("no resource manager answered; repeat the call with the same key ({cause})");
        Reason::ManagerUnreachable.error(message)
    } else if Reason::of(&status) == Some(Reason::VersionMismatch) {
        let message = format!("the resource manager is older than this gateway, so durable calls wait ({cause})");
        Reason::UpgradeUnfinished.error(message)
    } else {
        // It is the version of the manager's service, which a caller would take for its own.
        status.metadata_mut().as_mut().remove(version::VERSION);
        status
    }
}

/// A time as the resource manager's messages carry it.
pub(crate) fn to_proto(time: Duration) -> prost_types::Duration {
    time.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}
