//! Sends openraft's messages to another node.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use openraft::BasicNode;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption, RaftNetworkFactory,
};
use openraft::raft::{
    AppendEntriesRequest, SnapshotResponse, StreamAppendError, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use prost::Message;
use tidegate_proto::internal::journal::v1::consensus_service_client::ConsensusServiceClient;
use tidegate_proto::internal::journal::v1::{self as pb, consensus_service_server};
use tidegate_rpc::{Address, Channel, Class, Peers};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_stream::wrappers::ReceiverStream;

use super::Contact;
use super::codec::{self, Types};
use crate::store::Store;
use crate::store::checkpoint::Held;

/// The requests that a follower may have unanswered, which bounds its memory.
const PIPELINE: usize = 8;
/// A follower that is silent for so long gets a new stream. It allows for a slow sync.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const CHECKPOINT_PART_BYTES: usize = 1 << 20;

pub(super) struct Network {
    pub(super) peers: Peers,
    pub(super) store: Arc<Store>,
    pub(super) contact: Arc<Contact>,
}

pub(super) struct Link {
    recipient: pb::Recipient,
    channel: Channel,
    /// That of its appends: heartbeats must not queue behind entries.
    class: Class,
    contact: Arc<Contact>,
}

impl Network {
    fn link(&self, node_id: u64, node: &BasicNode, class: Class) -> Link {
        let addresses: Vec<Address> = node.addr.parse().into_iter().collect();
        Link {
            recipient: pb::Recipient { cluster_id: self.store.identity.cluster_id(), node_id },
            channel: self.peers.channel(consensus_service_server::SERVICE_NAME, addresses),
            class,
            contact: self.contact.clone(),
        }
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: u64, node: &BasicNode) -> Link {
        self.link(target, node, Class::Ordinary)
    }

    async fn new_heartbeat_client(&mut self, target: u64, node: &BasicNode) -> Link {
        self.link(target, node, Class::Control)
    }
}

impl Link {
    fn client(&self, class: Class) -> ConsensusServiceClient<Channel> {
        ConsensusServiceClient::new(self.channel.clone().class(class))
    }

    fn unreachable(&self, cause: impl Display) -> Unreachable<Types> {
        tracing::debug!(node = %format_args!("{:016x}", self.recipient.node_id), %cause, "a call to a peer failed");
        Unreachable::from_string(cause)
    }

    async fn answer<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = tonic::Result<tonic::Response<T>>>,
    ) -> Result<T, Unreachable<Types>> {
        let answer = timeout(limit, call).await.map_err(|late| self.unreachable(late))?;
        answer.map(tonic::Response::into_inner).map_err(|status| self.unreachable(status))
    }

    fn encode(&self, request: AppendEntriesRequest<Types>) -> pb::ReplicateRequest {
        pb::ReplicateRequest {
            recipient: Some(self.recipient),
            vote: Some(codec::encode_vote(request.vote)),
            previous: request.prev_log_id.map(codec::encode_id),
            entries: request.entries.into_iter().map(codec::encode_entry).collect(),
            committed: request.leader_commit.map(codec::encode_id),
        }
    }

    fn decode(&self, response: pb::ReplicateResponse) -> StreamAppendResult<Types> {
        self.contact.note_disk(self.recipient.node_id, response.disk_low);
        match (response.higher_vote, response.conflict) {
            (Some(vote), _) => Err(StreamAppendError::HigherVote(codec::decode_vote(vote))),
            (None, Some(id)) => Err(StreamAppendError::Conflict(codec::decode_id(id))),
            (None, None) => Ok(response.matched.map(codec::decode_id)),
        }
    }

    /// `input` is polled here, and not by the connection's task, so that it is dropped with the answers: it holds a
    /// lock of openraft's while it waits.
    fn replicate(
        &self,
        mut input: impl Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    ) -> impl Stream<Item = Result<StreamAppendResult<Types>, RPCError<Types>>> + Send {
        async_stream::try_stream! {
            let Some(first) = input.next().await else { return };
            let (sender, rest) = mpsc::channel(PIPELINE);
            let requests = stream::iter([self.encode(first)]).chain(ReceiverStream::new(rest));
            let mut responses = self.answer(ANSWER_LIMIT, self.client(self.class).replicate(requests)).await?;

            let (mut sender, mut unanswered, mut due) = (Some(sender), 1_usize, Instant::now() + ANSWER_LIMIT);
            let mut timer = std::pin::pin!(sleep_until(due));
            loop {
                let response = tokio::select! {
                    biased;
                    response = responses.message() => response.map_err(|status| self.unreachable(status)),
                    request = input.next(), if sender.is_some() && unanswered < PIPELINE => {
                        if unanswered == 0 {
                            due = Instant::now() + ANSWER_LIMIT;
                        }
                        unanswered += usize::from(request.is_some());
                        let sent = sender.as_ref().zip(request).map(|(sender, request)| sender.try_send(self.encode(request)));
                        sender = sender.filter(|_| matches!(sent, Some(Ok(()))));
                        continue;
                    }
                    () = &mut timer, if unanswered > 0 || sender.is_none() => {
                        if Instant::now() < due {
                            timer.as_mut().reset(due);
                            continue;
                        }
                        Err(self.unreachable("it has stopped answering"))
                    }
                };
                match response? {
                    Some(response) => {
                        (unanswered, due) = (unanswered.saturating_sub(1), Instant::now() + ANSWER_LIMIT);
                        yield self.decode(response);
                    }
                    None if unanswered == 0 => break,
                    None => Err(self.unreachable("it ended the stream"))?,
                }
            }
        }
    }

    async fn request_vote(
        &self,
        request: VoteRequest<Types>,
        pre_vote: bool,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let request = pb::RequestVoteRequest {
            recipient: Some(self.recipient),
            vote: Some(codec::encode_vote(request.vote)),
            last: request.last_log_id.map(codec::encode_id),
            pre_vote,
            handed_over: request.leadership_transfer,
        };
        let response = self.answer(option.hard_ttl(), self.client(Class::Control).request_vote(request)).await?;
        let vote = codec::decode_vote(response.vote.unwrap_or_default());
        Ok(VoteResponse::new(vote, response.last.map(codec::decode_id), response.granted))
    }
}

impl NetBackoff<Types> for Link {
    fn backoff(&self) -> Option<Backoff> {
        // Dialling has a backoff of its own.
        Some(Backoff::new(std::iter::repeat(RETRY_PAUSE)))
    }
}

impl NetStreamAppend<Types> for Link {
    fn stream_append<'s, S>(
        &'s mut self,
        input: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<StreamAppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(std::future::ready(Ok(self.replicate(input).boxed())))
    }
}

impl NetVote<Types> for Link {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(request, false, option).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        option: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(request, true, option).await
    }
}

impl NetSnapshot<Types> for Link {
    type SnapshotData = Held;

    /// It has no time limit, since the follower may fetch any amount. The connection's keepalive notices a dead one.
    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Held>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let (mut rest, mut parts) = (Bytes::from(snapshot.snapshot.encode_to_vec()), Vec::new());
        let (recipient, vote, size) = (Some(self.recipient), Some(codec::encode_vote(vote)), rest.len() as u64);
        while !rest.is_empty() {
            let part = rest.split_to(rest.len().min(CHECKPOINT_PART_BYTES));
            parts.push(pb::InstallCheckpointRequest { recipient, vote, part, size });
        }
        let mut client = self.client(Class::Bulk);
        tokio::select! {
            closed = cancel => Err(closed.into()),
            response = client.install_checkpoint(stream::iter(parts)) => {
                let response = response.map_err(|status| self.unreachable(status))?.into_inner();
                Ok(SnapshotResponse::new(codec::decode_vote(response.vote.unwrap_or_default())))
            }
        }
    }
}

impl NetTransferLeader<Types> for Link {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        option: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let request = pb::HandOverRequest {
            recipient: Some(self.recipient),
            vote: Some(codec::encode_vote(*request.from_leader())),
            successor: *request.to_node_id(),
            last: request.last_log_id().copied().map(codec::encode_id),
        };
        self.answer(option.hard_ttl(), self.client(Class::Control).hand_over(request)).await?;
        Ok(Ok(()))
    }
}
