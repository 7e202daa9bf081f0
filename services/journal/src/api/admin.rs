//! The calls that operate the cluster.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use tidegate_proto::journal::v1::journal_admin_service_client::JournalAdminServiceClient;
use tidegate_proto::journal::v1::journal_admin_service_server::{JournalAdminService, SERVICE_NAME};
use tidegate_proto::journal::v1::*;
use tidegate_rpc::{Leadership, Peers};
use tokio::time::{sleep, timeout};
use tonic::metadata::MetadataValue;
use tonic::{Request, Response, Result};

use crate::cluster::{Cluster, format_id};
use crate::store::backup;

/// Marks a `ListNodes` that was passed on, so that it is not passed on again.
const ASKED_BY_PEER: &str = "tidegate-asked-by-peer";
const ASK_LIMIT: Duration = Duration::from_secs(1);
/// How long a backup waits for the sound records of a damaged partition to be moved.
const MENDING_WAIT: Duration = Duration::from_secs(30);
const MENDING_POLL: Duration = Duration::from_millis(100);

pub(crate) struct AdminService {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) peers: Peers,
}

impl AdminService {
    async fn ask_leader(&self) -> Option<ListNodesResponse> {
        let Leadership::At(leader) = self.cluster.leadership().borrow().clone() else { return None };
        let mut request = Request::new(ListNodesRequest {});
        request.metadata_mut().insert(ASKED_BY_PEER, MetadataValue::from_static("1"));
        let mut client = JournalAdminServiceClient::new(self.peers.channel(SERVICE_NAME, [leader]).timeout(ASK_LIMIT));
        client.list_nodes(request).await.ok().map(Response::into_inner)
    }

    fn own_view(&self) -> ListNodesResponse {
        let view = self.cluster.consensus.view();
        let leader = view.leader.filter(|_| view.leader_is_live);
        let leads = view.leader == Some(self.cluster.consensus.node_id());
        let nodes = view.members.iter().map(|(&id, member)| {
            let role = match member.votes {
                _ if leader == Some(id) => NodeRole::Leader,
                true => NodeRole::Follower,
                false => NodeRole::Learner,
            };
            JournalNode {
                node_id: format_id(id),
                address: member.address.clone(),
                role: role.into(),
                reachable: member.reachable || leader == Some(id),
                lag_entries: if leads { view.lag_of(member) } else { 0 },
            }
        });
        let mut nodes: Vec<_> = nodes.collect();
        nodes.sort_by(|one, other| one.address.cmp(&other.address));
        ListNodesResponse { nodes, cluster_id: format_id(self.cluster.store.identity.cluster_id()), term: view.term }
    }
}

#[tonic::async_trait]
impl JournalAdminService for AdminService {
    async fn list_nodes(&self, request: Request<ListNodesRequest>) -> Result<Response<ListNodesResponse>> {
        let from_leader = if request.metadata().contains_key(ASKED_BY_PEER) { None } else { self.ask_leader().await };
        Ok(Response::new(from_leader.unwrap_or_else(|| self.own_view())))
    }

    async fn add_node(&self, request: Request<AddNodeRequest>) -> Result<Response<AddNodeResponse>> {
        let AddNodeRequest { node, replaces } = request.get_ref();
        self.cluster.add_node(node, Some(replaces.as_str()).filter(|old| !old.is_empty())).await?;
        Ok(Response::new(AddNodeResponse {}))
    }

    async fn remove_node(&self, request: Request<RemoveNodeRequest>) -> Result<Response<RemoveNodeResponse>> {
        self.cluster.remove_node(&request.get_ref().node).await.map(|()| Response::new(RemoveNodeResponse {}))
    }

    type BackupStream = BoxStream<'static, Result<BackupResponse>>;

    async fn backup(&self, _: Request<BackupRequest>) -> Result<Response<Self::BackupStream>> {
        self.cluster.catch_up_with_leader().await?;
        let records = self.cluster.records.clone();
        let mended = async {
            while self.cluster.is_alone() && records.damaged().into_iter().any(|id| records.is_in_archive(id)) {
                sleep(MENDING_POLL).await;
            }
        };
        _ = timeout(MENDING_WAIT, mended).await;
        let read = move |id, start, end| {
            let records = records.clone();
            async move { records.read(id, start, end).await }
        };
        let parts = backup::stream(self.cluster.store.hold_journals(), read);
        Ok(Response::new(parts.map_ok(|data| BackupResponse { data }).boxed()))
    }
}
