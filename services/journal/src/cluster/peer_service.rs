//! Answers what other nodes ask, apart from consensus.

use std::sync::Arc;

use tidegate_proto::internal::journal::v1::*;
use tidegate_rpc::Reason;
use tonic::{Request, Response, Result};

use super::{Cluster, no_majority};
use crate::state::SegmentId;

pub(crate) struct PeerService(pub(crate) Arc<Cluster>);

#[tonic::async_trait]
impl peer_service_server::PeerService for PeerService {
    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeResponse>> {
        Ok(Response::new(self.0.describe()))
    }

    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<JoinResponse>> {
        self.0.admit_node(request.into_inner()).await.map(|()| Response::new(JoinResponse {}))
    }

    async fn get_read_index(&self, request: Request<GetReadIndexRequest>) -> Result<Response<GetReadIndexResponse>> {
        self.0.check_cluster(request.get_ref().cluster_id)?;
        let index = self.0.consensus.read_index().await.ok_or_else(no_majority)?;
        Ok(Response::new(GetReadIndexResponse { index }))
    }

    /// It never asks a third node, so two that are damaged in the same place cannot call each other for ever.
    async fn fetch_blocks(&self, request: Request<FetchBlocksRequest>) -> Result<Response<FetchBlocksResponse>> {
        let FetchBlocksRequest { cluster_id, journal_id, first_sequence, start, end } = request.into_inner();
        self.0.check_cluster(cluster_id)?;
        let (store, id) = (&self.0.store, SegmentId { journal: journal_id, first_sequence });
        let is_held =
            || store.machine.with_state(|state| state.extent(id).is_some_and(|own| start < own.end.file_offset));
        let was_held = is_held();
        match store.segments.read(id, start, end).await {
            Ok(blocks) => Ok(Response::new(FetchBlocksResponse { blocks: blocks.bytes().clone() })),
            Err(error) => {
                // A node that is behind, or has purged them, lacks the blocks and is not damaged.
                if was_held && is_held() {
                    tracing::warn!("a peer asked for blocks that this node cannot give: {error}");
                }
                Err(Reason::BlocksMissing.error(format!("{error}; ask another node")))
            }
        }
    }
}
