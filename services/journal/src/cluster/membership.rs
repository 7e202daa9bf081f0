//! The leader's changes of who is a member and who votes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tidegate_proto::internal::journal::v1::JoinRequest;
use tidegate_rpc::{Address, Reason};
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::{Cluster, format_id};
use crate::limits::MAX_NODES;
use crate::raft::{Member, NotCommitted, View};

const TEND_PAUSE: Duration = Duration::from_millis(200);
const ANSWER_PAUSE: Duration = Duration::from_millis(20);
/// How long a node that is to be added may be unknown or silent, since it may only just have been started.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(5);

impl Cluster {
    /// Takes in an empty node as a learner, or notes a member's new address.
    pub(super) async fn admit_node(&self, request: JoinRequest) -> Result<(), Status> {
        let JoinRequest { node_id, address, cluster_id, empty } = request;
        let _changing = self.changing.lock().await;
        if !(empty && cluster_id == 0) {
            self.check_cluster(cluster_id)?;
        }
        let (view, node) = (self.consensus.view(), format_id(node_id));
        match view.members.get(&node_id) {
            Some(member) if member.address == address => return Ok(()),
            Some(_) => tracing::info!(node, address, "a journal node has a new address"),
            None if !empty => {
                let message = format!(
                    "node {node} was removed from the cluster; stop it, and empty its data directory to add it again"
                );
                return Err(Reason::NodeRemoved.error(message));
            }
            None => {
                // A node that was wiped again before it had caught up has left a learner behind.
                let stale = view
                    .members
                    .iter()
                    .find(|(_, member)| !member.votes && !member.reachable && member.address == address);
                if let Some((&stale, _)) = stale {
                    self.change(self.consensus.remove_learner(stale)).await?;
                } else if view.members.len() >= MAX_NODES {
                    return Err(Reason::TooManyNodes
                        .error(format!("the cluster has its limit of {MAX_NODES} nodes; remove one")));
                }
                tracing::info!(node, address, "a journal node joins as a learner");
            }
        }
        self.change(self.consensus.put_node(node_id, address)).await
    }

    pub(super) fn check_cluster(&self, cluster_id: u64) -> Result<(), Status> {
        let own = self.store.identity.cluster_id();
        if cluster_id == own {
            return Ok(());
        }
        let (theirs, own, here) = (format_id(cluster_id), format_id(own), &self.advertise);
        let message =
            format!("the node's data is of cluster {theirs}, and {here} is of {own}; check --peers and --data-dir");
        Err(Reason::WrongCluster.error(message))
    }

    /// Gives a learner a vote once it has caught up, and takes the node that it `replaces` out in the same step.
    pub(crate) async fn add_node(&self, node: &str, replaces: Option<&str>) -> Result<(), Status> {
        let (mut last_seen, mut target) = (Instant::now(), self.consensus.view().committed);
        loop {
            let changing = self.changing.lock().await;
            let view = self.leading_view()?;
            let patient = last_seen.elapsed() < ARRIVAL_LIMIT;
            match find(&view, node, |member| (member.reachable, !member.votes)) {
                Ok((id, member)) if member.reachable && (member.votes || member.logged >= target) => {
                    let old = replaces.map(|old| find(&view, old, |member| (!member.reachable, member.votes)));
                    // A repeated call finds the old node gone, or only the new one at its address.
                    let old = if member.votes { old.and_then(Result::ok) } else { old.transpose()? };
                    return self.swap(&view, Some(id), old.map(|(old, _)| old).filter(|&old| old != id)).await;
                }
                Ok((_, member)) if member.reachable => last_seen = Instant::now(),
                _ if patient => {}
                Ok(_) => {
                    return Err(Reason::NodeUnreachable
                        .error(format!("{node} does not answer the leader; start it, or check its --advertise")));
                }
                Err(unknown) => return Err(unknown),
            }
            target = view.committed;
            drop(changing);
            sleep(TEND_PAUSE).await;
        }
    }

    pub(crate) async fn remove_node(&self, node: &str) -> Result<(), Status> {
        let _changing = self.changing.lock().await;
        let view = self.leading_view()?;
        let (id, _) = find(&view, node, |member| (!member.reachable, member.votes))?;
        self.swap(&view, None, Some(id)).await
    }

    async fn swap(&self, view: &View, new: Option<u64>, old: Option<u64>) -> Result<(), Status> {
        let before: BTreeSet<u64> = view.voters().map(|(id, _)| id).collect();
        let voters: BTreeSet<u64> = before.iter().copied().chain(new).filter(|&id| Some(id) != old).collect();
        if voters != before {
            self.hear_from_majority(&voters).await?;
            self.change(self.consensus.set_voters(voters)).await?;
            tracing::info!(
                added = new.map(format_id),
                removed = old.map(format_id),
                "the journal's voters have changed"
            );
        }
        match old.filter(|old| !before.contains(old)) {
            Some(learner) => self.change(self.consensus.remove_learner(learner)).await,
            None => Ok(()),
        }
    }

    /// Only answers from now on count, since a node that has just died passes for reachable a little longer.
    async fn hear_from_majority(&self, voters: &BTreeSet<u64>) -> Result<(), Status> {
        let began = Instant::now();
        loop {
            let (waited, view) = (began.elapsed(), self.leading_view()?);
            let members = || voters.iter().filter_map(|id| view.members.get(id));
            if 2 * members().filter(|member| member.silence <= waited).count() > voters.len() {
                return Ok(());
            }
            let live = members().filter(|member| member.reachable).count();
            if 2 * live <= voters.len() {
                let message = format!(
                    "that would leave {live} of {} voters reachable, which is no majority; start or add a node first",
                    voters.len()
                );
                return Err(Reason::MajorityNeeded.error(message));
            }
            sleep(ANSWER_PAUSE).await;
        }
    }

    /// Finishes a change that an earlier leader began, and lets a wiped node take the place of its old self.
    pub(super) async fn tend_members(self: Arc<Self>) {
        let mut target = u64::MAX;
        loop {
            sleep(TEND_PAUSE).await;
            let _changing = self.changing.lock().await;
            let view = self.consensus.view();
            let target = std::mem::replace(&mut target, view.committed);
            let outcome = match (&view.next_voters, successor(&view, target)) {
                _ if !self.leads() => continue,
                (Some(voters), _) => self.change(self.consensus.set_voters(voters.clone())).await,
                (None, Some((new, old))) => self.swap(&view, Some(new), Some(old)).await,
                (None, None) => continue,
            };
            if let Err(status) = outcome {
                tracing::debug!(cause = status.message(), "a change of members will be tried again");
            }
        }
    }

    fn leading_view(&self) -> Result<View, Status> {
        let view = self.consensus.view();
        match (self.leads(), &view.next_voters) {
            (false, _) => Err(self.not_leader()),
            (true, Some(_)) => Err(changing()),
            (true, None) => Ok(view),
        }
    }

    async fn change(&self, change: impl Future<Output = Result<(), NotCommitted>>) -> Result<(), Status> {
        let unknown = || {
            let message = "the leader changed, so the change may or may not take effect; see `tidegate journal nodes`";
            Reason::OutcomeUnknown.error(message)
        };
        match self.while_leading(change).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(NotCommitted::Busy)) => Err(changing()),
            // A change has two steps, and the first may have been made.
            Ok(Err(NotCommitted::NotLeader | NotCommitted::Unknown)) | Err(_) => Err(unknown()),
        }
    }
}

/// A learner that has `target` entries, and the silent voter whose address it has.
fn successor(view: &View, target: u64) -> Option<(u64, u64)> {
    let mut ready = view.members.iter().filter(|(_, new)| !new.votes && new.reachable && new.logged >= target);
    ready.find_map(|(id, new)| {
        Some((*id, view.voters().find(|(_, old)| !old.reachable && old.address == new.address)?.0))
    })
}

/// The member with this id or address. A wiped node shares its address with its old self, and `rank` chooses.
fn find<'a, R: Ord>(view: &'a View, node: &str, rank: impl Fn(&Member) -> R) -> Result<(u64, &'a Member), Status> {
    let address = node.parse::<Address>().map(|address| address.to_string()).ok();
    let named =
        view.members.iter().filter(|(id, member)| format_id(**id) == node || Some(&member.address) == address.as_ref());
    named.max_by_key(|(_, member)| rank(member)).map(|(id, member)| (*id, member)).ok_or_else(|| {
        let message = format!("the cluster has no node {node:?}; see `tidegate journal nodes`, and start a new node with --peers naming the others");
        Reason::NodeUnknown.error(message)
    })
}

fn changing() -> Status {
    Reason::MembersChanging.error("another change of members is under way; try again shortly")
}
