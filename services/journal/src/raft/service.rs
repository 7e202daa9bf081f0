//! Receives openraft's messages from other nodes.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use openraft::raft::{AppendEntriesRequest, StreamAppendError, TransferLeaderRequest, VoteRequest};
use prost::Message;
use tidegate_proto::internal::journal::v1::{self as pb, consensus_service_server};
use tidegate_rpc::Reason;
use tokio::time::sleep;
use tonic::{Request, Response, Result, Status, Streaming};

use super::codec::{self, Types};
use super::{Consensus, storage};
use crate::store::checkpoint::Held;

/// Slows the leader's tries at a node that has no room, and lets a write that was waiting for some go on.
pub(crate) const FULL_PAUSE: Duration = Duration::from_secs(1);
/// Far above a checkpoint of as many segments and request ids as the limits allow.
const MAX_CHECKPOINT_BYTES: usize = 1 << 30;

/// Gets the segments that a leader's checkpoint names, before it is installed.
#[tonic::async_trait]
pub(crate) trait CatchUp: Send + Sync {
    async fn catch_up(&self, checkpoint: &Held) -> Result<()>;
}

pub(crate) struct ConsensusService {
    consensus: Consensus,
    records: Arc<dyn CatchUp>,
    installing: tokio::sync::Mutex<()>,
}

impl ConsensusService {
    pub(crate) fn new(consensus: Consensus, records: Arc<dyn CatchUp>) -> Self {
        Self { consensus, records, installing: Default::default() }
    }

    /// Ids are random, so a cluster that calls this node by its id is the one that it was put in.
    async fn admit(&self, recipient: Option<pb::Recipient>) -> Result<()> {
        let (pb::Recipient { cluster_id, node_id }, store) = (recipient.unwrap_or_default(), &self.consensus.store);
        let is_for_us = node_id == store.identity.node_id() && cluster_id != 0;
        if is_for_us && store.identity.cluster_id() == 0 {
            let adopt = move |identity: &mut pb::Identity| {
                if identity.cluster_id == 0 {
                    identity.cluster_id = cluster_id;
                }
            };
            store.update_identity(adopt).await.map_err(failed)?;
        }
        if is_for_us && store.identity.cluster_id() == cluster_id {
            return Ok(());
        }
        let message =
            format!("this is not node {node_id:016x} of cluster {cluster_id:016x}; replace or remove that node");
        Err(Reason::WrongNode.error(message))
    }
}

fn failed(cause: impl Display) -> Status {
    Reason::NodeFailed.error(format!("{cause}; see this node's log"))
}

fn decode(request: pb::ReplicateRequest) -> Option<AppendEntriesRequest<Types>> {
    Some(AppendEntriesRequest {
        vote: codec::decode_vote(request.vote?),
        prev_log_id: request.previous.map(codec::decode_id),
        entries: request.entries.into_iter().map(codec::decode_entry).collect::<Result<_, _>>().ok()?,
        leader_commit: request.committed.map(codec::decode_id),
    })
}

#[tonic::async_trait]
impl consensus_service_server::ConsensusService for ConsensusService {
    type ReplicateStream = BoxStream<'static, Result<pb::ReplicateResponse>>;

    async fn replicate(
        &self,
        request: Request<Streaming<pb::ReplicateRequest>>,
    ) -> Result<Response<Self::ReplicateStream>> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.unwrap_or_default();
        self.admit(first.recipient).await?;
        let requests = stream::iter([Ok(first)]).chain(requests);
        let store = self.consensus.store.clone();
        let requests = Box::pin(async_stream::stream! {
            for await request in requests {
                let Ok(request) = request else { break };
                // Entries that filled the last byte would leave this node unable to take any that free some.
                if !request.entries.is_empty() && !store.can_take(request.encoded_len() as u64) {
                    store.note_lack(2 * request.encoded_len() as u64);
                    sleep(FULL_PAUSE).await;
                    break;
                }
                let Some(request) = decode(request) else { break };
                yield request;
            }
        });

        let (contact, node_id) = (self.consensus.contact.clone(), self.consensus.node_id());
        let responses = self.consensus.raft.stream_append(requests).map_err(failed).map_ok(move |outcome| {
            let mut response = pb::ReplicateResponse { disk_low: contact.is_disk_low(node_id), ..Default::default() };
            match outcome {
                Ok(matched) => response.matched = matched.map(codec::encode_id),
                Err(StreamAppendError::Conflict(id)) => response.conflict = Some(codec::encode_id(id)),
                Err(StreamAppendError::HigherVote(vote)) => response.higher_vote = Some(codec::encode_vote(vote)),
            }
            if response.higher_vote.is_none() {
                contact.note_leader();
            }
            response
        });
        Ok(Response::new(responses.boxed()))
    }

    async fn request_vote(
        &self,
        request: Request<pb::RequestVoteRequest>,
    ) -> Result<Response<pb::RequestVoteResponse>> {
        let pb::RequestVoteRequest { recipient, vote, last, pre_vote, handed_over } = request.into_inner();
        self.admit(recipient).await?;
        let vote = codec::decode_vote(vote.unwrap_or_default());
        let request = VoteRequest { vote, last_log_id: last.map(codec::decode_id), leadership_transfer: handed_over };
        let raft = &self.consensus.raft;
        let response =
            if pre_vote { raft.pre_vote(request).await } else { raft.vote(request).await }.map_err(failed)?;
        Ok(Response::new(pb::RequestVoteResponse {
            vote: Some(codec::encode_vote(response.vote)),
            last: response.last_log_id.map(codec::encode_id),
            granted: response.vote_granted,
        }))
    }

    async fn install_checkpoint(
        &self,
        request: Request<Streaming<pb::InstallCheckpointRequest>>,
    ) -> Result<Response<pb::InstallCheckpointResponse>> {
        let mut parts = request.into_inner();
        let pb::InstallCheckpointRequest { recipient, vote, part, size } = parts.message().await?.unwrap_or_default();
        self.admit(recipient).await?;
        let _one_at_a_time = self.installing.lock().await;
        let mut encoded = part.to_vec();
        while let Some(next) = parts.message().await?.filter(|_| encoded.len() < MAX_CHECKPOINT_BYTES) {
            encoded.extend_from_slice(&next.part);
        }
        if encoded.len() as u64 != size {
            return Err(Reason::CheckpointCut.error("the checkpoint is not whole; send it again"));
        }
        let checkpoint = pb::Checkpoint::decode(bytes::Bytes::from(encoded)).map_err(failed)?;
        let checkpoint = self.consensus.store.hold_incoming(checkpoint).await.map_err(failed)?;
        self.records.catch_up(&checkpoint).await?;

        let (vote, snapshot) =
            (codec::decode_vote(vote.unwrap_or_default()), storage::snapshot(checkpoint).map_err(failed)?);
        let response = self.consensus.raft.install_full_snapshot(vote, snapshot).await.map_err(failed)?;
        Ok(Response::new(pb::InstallCheckpointResponse { vote: Some(codec::encode_vote(response.vote)) }))
    }

    async fn hand_over(&self, request: Request<pb::HandOverRequest>) -> Result<Response<pb::HandOverResponse>> {
        let pb::HandOverRequest { recipient, vote, successor, last } = request.into_inner();
        self.admit(recipient).await?;
        let request = TransferLeaderRequest::new(
            codec::decode_vote(vote.unwrap_or_default()),
            successor,
            last.map(codec::decode_id),
        );
        self.consensus.raft.handle_transfer_leader(request).await.map_err(failed)?.map_err(failed)?;
        Ok(Response::new(pb::HandOverResponse {}))
    }
}
