//! What one node knows about the cluster at one moment.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use openraft::{Instant as _, RaftMetrics, ServerState};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::codec::Types;

/// A member that has answered the leader within this time counts as reachable.
const REACHABLE: Duration = Duration::from_secs(2);

pub(crate) struct View {
    pub(crate) term: u64,
    /// Elected, though it may have lost its majority since.
    pub(crate) leader: Option<u64>,
    /// The leader has a majority, as far as this node can tell.
    pub(crate) leader_is_live: bool,
    pub(crate) members: BTreeMap<u64, Member>,
    /// The voters that a change under way leads to.
    pub(crate) next_voters: Option<BTreeSet<u64>>,
    /// Counts of entries, which are one more than the last index.
    pub(crate) committed: u64,
    pub(crate) checkpointed: u64,
    pub(crate) purged: u64,
}

pub(crate) struct Member {
    pub(crate) address: String,
    pub(crate) votes: bool,
    /// This, `silence` and `logged` are known only to the leader, and to the member itself.
    pub(crate) reachable: bool,
    /// Since the sending of the last message that it answered.
    pub(crate) silence: Duration,
    pub(crate) logged: u64,
    pub(crate) disk_low: bool,
}

/// What the messages between nodes have shown, beside what openraft keeps.
#[derive(Default)]
pub(super) struct Contact {
    leader_heard: Mutex<Option<Instant>>,
    low_disks: Mutex<HashSet<u64>>,
}

impl Contact {
    pub(super) fn note_leader(&self) {
        *self.leader_heard.lock() = Some(Instant::now());
    }

    pub(super) fn note_disk(&self, node: u64, low: bool) {
        let mut low_disks = self.low_disks.lock();
        if low {
            low_disks.insert(node)
        } else {
            low_disks.remove(&node)
        };
    }

    pub(super) fn is_disk_low(&self, node: u64) -> bool {
        self.low_disks.lock().contains(&node)
    }
}

impl View {
    pub(super) fn new(metrics: &RaftMetrics<Types>, contact: &Contact, lease: Duration) -> Self {
        let count = |index: Option<u64>| index.map_or(0, |index| index + 1);
        let (membership, logged) = (metrics.membership_config.membership(), count(metrics.last_log_index));
        let voters: BTreeSet<u64> = membership.voter_ids().collect();
        let member = |id: u64, address: &str| {
            let heard = metrics.heartbeat.as_ref().and_then(|heard| *heard.get(&id)?);
            let matched = metrics.replication.as_ref().and_then(|matched| *matched.get(&id)?);
            let silence =
                if id == metrics.id { Duration::ZERO } else { heard.map_or(Duration::MAX, |at| at.elapsed()) };
            Member {
                address: address.to_owned(),
                votes: voters.contains(&id),
                reachable: silence < REACHABLE.max(lease),
                silence,
                logged: if id == metrics.id { logged } else { count(matched.map(|id| id.index)) },
                disk_low: contact.is_disk_low(id),
            }
        };
        let leads = metrics.state == ServerState::Leader;
        let leader = metrics.current_leader.filter(|&leader| leads || leader != metrics.id);
        let leader_is_live = match leader {
            None => false,
            Some(_) if leads => {
                voters == [metrics.id].into() || metrics.last_quorum_acked.is_some_and(|at| at.elapsed() < lease)
            }
            Some(_) => contact.leader_heard.lock().is_some_and(|at| at.elapsed() < lease),
        };
        Self {
            term: metrics.current_term,
            leader,
            leader_is_live,
            members: membership.nodes().map(|(id, node)| (*id, member(*id, &node.addr))).collect(),
            next_voters: membership.get_joint_config().get(1).cloned(),
            committed: count(metrics.local_committed.map(|id| id.index)),
            checkpointed: count(metrics.snapshot.map(|id| id.index)),
            purged: count(metrics.purged.map(|id| id.index)),
        }
    }

    /// The committed entries that a member lacks. Only the leader knows.
    pub(crate) fn lag_of(&self, member: &Member) -> u64 {
        self.committed.saturating_sub(member.logged)
    }

    pub(crate) fn voters(&self) -> impl Iterator<Item = (u64, &Member)> {
        self.members.iter().filter(|(_, member)| member.votes).map(|(id, member)| (*id, member))
    }
}
