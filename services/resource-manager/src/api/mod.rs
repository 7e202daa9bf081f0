//! The manager's services.

mod assignments;
mod batch;
mod cluster;
mod dial_back;
mod intake;
mod operations;
mod output;
mod schedules;
mod tasks;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tidegate_proto::handshake::v1::Role as RoleName;
use tidegate_proto::internal::assignments::v1::assignment_service_server::{self, AssignmentServiceServer};
use tidegate_proto::internal::calls::v1::intake_service_server::{self, IntakeServiceServer};
use tidegate_proto::internal::calls::v1::operations_service_server::{self, OperationsServiceServer};
use tidegate_proto::internal::schedules::v1::schedule_store_service_server::{self, ScheduleStoreServiceServer};
use tidegate_proto::resource_manager::v1::resource_manager_service_server::{self, ResourceManagerServiceServer};
use tidegate_proto::task_executor::v1::task_executor_service_client::TaskExecutorServiceClient;
use tidegate_proto::task_executor::v1::task_executor_service_server;
use tidegate_proto::tasks::v1::task_service_server::{self, TaskServiceServer};
use tidegate_rpc::{Address, Channel, Class, MAX_MESSAGE_BYTES, Node, Server, status};
use tokio::sync::{Mutex, watch};
use tonic::{Response, Status};

use crate::Role;
use crate::active::Handle;

type Reply<T> = Result<Response<T>, Status>;

struct Api {
    node: Node,
    active: watch::Receiver<Option<Handle>>,
    next_session: AtomicU64,
    /// One at a time, since each takes memory for every key.
    counting_backlogs: Mutex<()>,
}

pub(crate) fn server(role: &Role) -> Server {
    let api = Arc::new(Api {
        node: role.node.clone(),
        active: role.active.subscribe(),
        next_session: 0.into(),
        counting_backlogs: Mutex::new(()),
    });
    let services = [
        task_service_server::SERVICE_NAME,
        resource_manager_service_server::SERVICE_NAME,
        intake_service_server::SERVICE_NAME,
        operations_service_server::SERVICE_NAME,
        schedule_store_service_server::SERVICE_NAME,
        assignment_service_server::SERVICE_NAME,
    ];
    Server::new(&role.node, RoleName::ResourceManager, role.me.node_id.clone())
        .service(TaskServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .service(ResourceManagerServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .service(IntakeServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .service(OperationsServiceServer::from_arc(api.clone()))
        .service(ScheduleStoreServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .service(AssignmentServiceServer::from_arc(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .class(assignment_service_server::SERVICE_NAME, Class::Control)
        // These can wait for as long as a job takes.
        .class("/tidegate.internal.calls.v1.IntakeService/FetchCall", Class::Bulk)
        .class("/tidegate.tasks.v1.TaskService/WaitJob", Class::Bulk)
        .ready(role.ready.subscribe())
        .leader_only(role.leadership.subscribe(), services)
}

impl Api {
    fn active(&self) -> Result<Handle, Status> {
        self.active.borrow().clone().ok_or_else(|| status::not_leader(None))
    }

    fn channel_to_executor(&self, address: Address) -> Channel {
        self.node.peers.channel(task_executor_service_server::SERVICE_NAME, [address])
    }
}

fn executor_client(channel: Channel) -> TaskExecutorServiceClient<Channel> {
    TaskExecutorServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
}
