//! Converts between openraft's types and our own, which alone are stored and sent.

use std::collections::BTreeMap;
use std::{fmt, io};

use bytes::Bytes;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use openraft::{BasicNode, EntryPayload, LogId, Membership, SnapshotMeta, Vote};
use tidegate_proto::internal::journal::v1 as pb;
use tidegate_proto::internal::journal::v1::entry::Payload;

use crate::state::Answer;

openraft::declare_raft_types!(pub(super) Types: D = EncodedBatch, R = Vec<Answer>);

/// Consensus never looks inside a batch, so it is encoded once and then shared.
#[derive(Clone)]
pub(super) struct EncodedBatch(pub(super) Bytes);

impl fmt::Display for EncodedBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a batch of {} bytes", self.0.len())
    }
}

/// Users' records stay out of logs.
impl fmt::Debug for EncodedBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(super) fn encode_id(id: LogIdOf<Types>) -> pb::LogId {
    pb::LogId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

pub(super) fn decode_id(id: pb::LogId) -> LogIdOf<Types> {
    LogId::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
}

pub(super) fn encode_vote(vote: VoteOf<Types>) -> pb::Vote {
    pb::Vote { term: vote.leader_id.term, candidate: vote.leader_id.node_id, committed: vote.committed }
}

pub(super) fn decode_vote(vote: pb::Vote) -> VoteOf<Types> {
    Vote { leader_id: LeaderId { term: vote.term, node_id: vote.candidate }, committed: vote.committed }
}

pub(super) fn encode_entry(entry: EntryOf<Types>) -> pb::Entry {
    let payload = match entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(batch) => Some(Payload::Batch(batch.0)),
        EntryPayload::Membership(membership) => Some(Payload::Membership(encode_membership(&membership))),
    };
    pb::Entry { id: Some(encode_id(entry.log_id)), payload }
}

pub(super) fn decode_entry(entry: pb::Entry) -> io::Result<EntryOf<Types>> {
    let payload = match entry.payload {
        None => EntryPayload::Blank,
        Some(Payload::Batch(batch)) => EntryPayload::Normal(EncodedBatch(batch)),
        Some(Payload::Membership(membership)) => EntryPayload::Membership(decode_membership(membership)?),
    };
    Ok(openraft::Entry { log_id: decode_id(entry.id.unwrap_or_default()), payload })
}

pub(super) fn decode_stored_membership(
    id: Option<pb::LogId>,
    membership: Option<pb::Membership>,
) -> io::Result<StoredMembershipOf<Types>> {
    let membership = membership.map(decode_membership).transpose()?.unwrap_or_default();
    Ok(StoredMembershipOf::<Types>::new(id.map(decode_id), membership))
}

pub(super) fn snapshot_meta(checkpoint: &pb::Checkpoint) -> io::Result<SnapshotMetaOf<Types>> {
    let last_membership = decode_stored_membership(checkpoint.membership_id, checkpoint.membership.clone())?;
    Ok(SnapshotMeta { last_log_id: checkpoint.applied.map(decode_id), last_membership })
}

pub(super) fn nodes(addresses: BTreeMap<u64, String>) -> BTreeMap<u64, BasicNode> {
    addresses.into_iter().map(|(id, addr)| (id, BasicNode { addr })).collect()
}

fn encode_membership(membership: &Membership<u64, BasicNode>) -> pb::Membership {
    let voters = membership.get_joint_config().iter();
    pb::Membership {
        voters: voters.map(|ids| pb::Voters { node_ids: ids.iter().copied().collect() }).collect(),
        addresses: membership.nodes().map(|(id, node)| (*id, node.addr.clone())).collect(),
    }
}

fn decode_membership(membership: pb::Membership) -> io::Result<Membership<u64, BasicNode>> {
    let voters = membership.voters.into_iter().map(|voters| voters.node_ids.into_iter().collect()).collect();
    Membership::new(voters, nodes(membership.addresses)).map_err(io::Error::other)
}
