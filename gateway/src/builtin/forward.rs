//! Passes calls to the journal, the resource manager and the executors, with the caller's own token.

use std::sync::Arc;

use gateway_transport::metadata::EXECUTOR as EXECUTOR_ID;
use http::HeaderMap;
use tidegate_proto::journal::v1::{journal_admin_service_server, journal_service_server};
use tidegate_proto::resource_manager::v1::resource_manager_service_client::ResourceManagerServiceClient;
use tidegate_proto::resource_manager::v1::{
    ExecutorState, GetExecutorRequest, ListExecutorsRequest, resource_manager_service_server,
};
use tidegate_proto::task_executor::v1::task_executor_service_server;
use tidegate_proto::tasks::v1::task_service_server;
use tidegate_rpc::auth::Access;
use tidegate_rpc::{Address, Channel, Class, MAX_MESSAGE_BYTES, Peers, Reason, Request, Response, Server, catalog};
use tonic::Status;
use tower::ServiceExt;

use crate::durable;
use crate::state::State;

const JOURNAL: &str = journal_service_server::SERVICE_NAME;
const MANAGER: &str = resource_manager_service_server::SERVICE_NAME;
const EXECUTOR: &str = task_executor_service_server::SERVICE_NAME;
const OF_JOURNAL: [&str; 2] = [JOURNAL, journal_admin_service_server::SERVICE_NAME];
const OF_MANAGER: [&str; 2] = [MANAGER, task_service_server::SERVICE_NAME];
const JOURNAL_PAGES: &str = "/_tidegate/journal/";
/// Unary, but as long as its job.
const WAIT_JOB: &str = "/tidegate.tasks.v1.TaskService/WaitJob";

/// The other roles that this gateway was given.
pub(super) struct Roles {
    peers: Peers,
    channels: Vec<(&'static str, Channel)>,
}

impl Roles {
    pub(super) fn new(state: &State) -> Self {
        let peers = state.node.peers.clone();
        let given = [(OF_JOURNAL, &state.flags.journal), (OF_MANAGER, &state.flags.resource_manager)];
        let given = given.into_iter().filter(|(_, addresses)| !addresses.is_empty());
        let channels = given.flat_map(|(all, at)| all.map(|service| (service, peers.channel(service, at.as_slice()))));
        Self { channels: channels.collect(), peers }
    }

    pub(super) fn services(&self) -> impl Iterator<Item = &'static str> {
        self.channels.iter().map(|(service, _)| *service).chain(self.channel(MANAGER).map(|_| EXECUTOR))
    }

    /// The way to the role that answers for `service`. The resource manager does so for the executors.
    pub(super) fn channel(&self, service: &str) -> Option<&Channel> {
        let service = if service == EXECUTOR { MANAGER } else { service };
        self.channels.iter().find(|(name, _)| *name == service).map(|(_, channel)| channel)
    }

    pub(super) fn add_to(self: Arc<Self>, mut server: Server, state: &Arc<State>) -> Server {
        for (service, channel) in self.channels.clone() {
            let state = state.clone();
            let pass = move |request: Request| {
                let (state, channel) = (state.clone(), channel.clone());
                async move {
                    if ![durable::SUBMIT_JOB, durable::CHECK_JOB].contains(&request.uri().path()) {
                        return forward(channel, request).await;
                    }
                    durable::submit_job(state, request, move |request| forward(channel, request)).await
                }
            };
            if service == JOURNAL {
                server = server.page(JOURNAL_PAGES, Access::User, pass.clone());
            }
            server = server.service_fn(service, Access::User, pass);
        }
        if let Some(manager) = self.channel(MANAGER).cloned() {
            server = server.service_fn(EXECUTOR, Access::User, move |request| {
                let (manager, peers) = (manager.clone(), self.peers.clone());
                async move {
                    let address = find_executor(manager, executor_id(request.headers())?).await?;
                    forward(peers.channel(EXECUTOR, [address]), request).await
                }
            });
        }
        // The scope that a job needs depends on its tasks.
        server
            .class(WAIT_JOB, Class::Bulk)
            .access(durable::SUBMIT_JOB, Access::AnyToken)
            .access(durable::CHECK_JOB, Access::AnyToken)
    }
}

/// Explains the absence of a service that another flag would bring.
pub(super) fn require_role(service: &str, served: &[&str]) -> Result<(), Status> {
    let flag = match service {
        _ if served.contains(&service) => return Ok(()),
        _ if OF_JOURNAL.contains(&service) => "--journal",
        _ if OF_MANAGER.contains(&service)
            || [EXECUTOR, super::CALLS, super::CALL_ADMIN, super::SCHEDULES].contains(&service) =>
        {
            "--resource-manager"
        }
        _ => return Ok(()),
    };
    let message = format!("this gateway does not serve {service}; start it with {flag}, or use `tidegate up`");
    Err(Reason::ServiceUnknown.error(message))
}

async fn forward(channel: Channel, request: Request) -> Result<Response, Status> {
    let path = request.uri().path();
    let brief = catalog::method(path).is_some_and(|method| !method.client_streaming && !method.server_streaming);
    let class = if brief && path != WAIT_JOB { Class::Ordinary } else { Class::Bulk };
    channel.forwarding().class(class).oneshot(request).await
}

fn executor_id(headers: &HeaderMap) -> Result<Option<String>, Status> {
    let id = headers.get(EXECUTOR_ID).map(|id| id.to_str().map(str::to_owned)).transpose();
    id.map_err(|_| Reason::ExecutorIdMalformed.error("tidegate-executor is not ASCII; send an id"))
}

async fn find_executor(manager: Channel, id: Option<String>) -> Result<Address, Status> {
    let mut manager = ResourceManagerServiceClient::new(manager).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let executor = match id {
        Some(executor_id) => manager.get_executor(GetExecutorRequest { executor_id }).await?.into_inner().executor,
        None => {
            let mut executors = manager.list_executors(ListExecutorsRequest {}).await?.into_inner().executors;
            executors.retain(|executor| executor.state() != ExecutorState::Lost);
            if executors.len() > 1 {
                let message = format!(
                    "there are {} executors; name one in the metadata {EXECUTOR_ID} (`tidegate executor list` shows them)",
                    executors.len()
                );
                return Err(Reason::ExecutorNotNamed.error(message));
            }
            executors.pop()
        }
    };
    let address = executor.and_then(|executor| executor.info?.address.parse().ok());
    address.ok_or_else(|| Reason::NoExecutor.error("no executor has registered; start one"))
}
