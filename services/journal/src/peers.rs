//! The way to the other nodes, for all but consensus.

use std::sync::Arc;
use std::time::Duration;

use tidegate_proto::internal::journal::v1::peer_service_client::PeerServiceClient;
use tidegate_proto::internal::journal::v1::peer_service_server;
use tidegate_rpc::{Address, Channel, Class, MAX_MESSAGE_BYTES, Peers};

use crate::raft::View;

#[derive(Clone)]
pub(crate) struct PeerClients {
    peers: Peers,
    seeds: Arc<[Address]>,
}

impl PeerClients {
    pub(crate) fn new(peers: Peers, seeds: Vec<Address>) -> Self {
        Self { peers, seeds: seeds.into() }
    }

    /// The `--peers`.
    pub(crate) fn seeds(&self) -> &[Address] {
        &self.seeds
    }

    pub(crate) fn to(
        &self,
        addresses: impl Into<Vec<Address>>,
        class: Class,
        limit: Duration,
    ) -> PeerServiceClient<Channel> {
        let channel = self.peers.channel(peer_service_server::SERVICE_NAME, addresses).class(class).timeout(limit);
        PeerServiceClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

/// The addresses of the other members, the leader's first.
pub(crate) fn other_addresses(view: &View, own_id: u64) -> Vec<Address> {
    let mut others: Vec<_> = view.members.iter().filter(|(id, _)| **id != own_id).collect();
    others.sort_by_key(|(id, _)| view.leader != Some(**id));
    others.into_iter().filter_map(|(_, member)| member.address.parse().ok()).collect()
}
