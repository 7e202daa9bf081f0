//! Forms a cluster from empty nodes, joins one that exists, and tells it when this node has moved.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tidegate_proto::internal::journal::v1::{Identity, JoinRequest, Membership, ProbeRequest, ProbeResponse};
use tidegate_rpc::{Address, Backoff, Class};
use tokio::time::{Instant, sleep};
use tonic::Code;

use super::{Cluster, format_id};
use crate::peers::other_addresses;
use crate::store::identity::random_id;

const CALL_LIMIT: Duration = Duration::from_secs(2);
const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
const CHECK_PAUSE: Duration = Duration::from_millis(500);
/// Nodes are seldom started at the same instant, so a short wait is not worth a warning.
const QUIET_TIME: Duration = Duration::from_secs(2);

/// What an empty node does about the answers of its `--peers`.
#[derive(Debug, PartialEq, Eq)]
enum Plan {
    Found(BTreeMap<u64, String>),
    Join,
    Wait(String),
}

/// Only the node with the lowest id founds the cluster, and the others are taken in when it calls them by their ids.
fn plan(own: &ProbeResponse, answers: &[Result<ProbeResponse, String>]) -> Plan {
    if answers.iter().flatten().any(|peer| !peer.empty) {
        return Plan::Join;
    }
    let mut founders = BTreeMap::new();
    for answer in answers {
        let peer = match answer {
            Ok(peer) => peer,
            Err(cause) => return Plan::Wait(format!("every peer must answer first: {cause}")),
        };
        if peer.peers != own.peers {
            return Plan::Wait(format!(
                "{} has --peers {}; give every node the same",
                peer.address,
                peer.peers.join(",")
            ));
        }
        founders.insert(peer.node_id, peer.address.clone());
    }
    let mut addresses: Vec<&String> = founders.values().collect();
    addresses.sort();
    match (founders.first_key_value(), addresses.windows(2).find(|pair| pair[0] == pair[1])) {
        (None, _) => Plan::Found([(own.node_id, own.address.clone())].into()),
        (_, Some(pair)) => Plan::Wait(format!("two nodes advertise {}; give each its own --advertise", pair[0])),
        _ if founders.len() < answers.len() => Plan::Wait("--peers names one node twice; name each once".into()),
        _ if !founders.contains_key(&own.node_id) => Plan::Wait("this node is not among its --peers; add it".into()),
        (Some((&lowest, _)), _) if lowest == own.node_id => Plan::Found(founders),
        (Some((_, address)), _) => Plan::Wait(format!("{address} is about to form it")),
    }
}

impl Cluster {
    pub(super) fn describe(&self) -> ProbeResponse {
        let identity = self.store.identity.get();
        let mut peers: Vec<String> = self.clients.seeds().iter().map(Address::to_string).collect();
        peers.sort();
        let empty = identity.cluster_id == 0 && !identity.rejoining;
        ProbeResponse { node_id: identity.node_id, address: self.advertise.to_string(), empty, peers }
    }

    pub(super) async fn stay_a_member(self: Arc<Self>) {
        let (mut backoff, mut settled, mut reported) = (RETRY, Instant::now(), String::new());
        loop {
            match self.step_towards_membership().await {
                Ok(()) => {
                    sleep(CHECK_PAUSE).await;
                    (backoff, settled) = (RETRY, Instant::now());
                }
                Err(obstacle) => {
                    if obstacle != reported && settled.elapsed() > QUIET_TIME {
                        tracing::warn!("{obstacle}");
                        reported = obstacle;
                    }
                    backoff.wait().await;
                }
            }
        }
    }

    async fn step_towards_membership(&self) -> Result<(), String> {
        let own = self.describe();
        if own.empty {
            match plan(&own, &join_all(self.clients.seeds().iter().map(|peer| self.probe(peer))).await) {
                Plan::Wait(reason) => return Err(format!("waiting to form the journal's cluster: {reason}")),
                Plan::Found(addresses) => self.decide_to_found(addresses).await?,
                Plan::Join => {}
            }
        }
        let identity = self.store.identity.get();
        let is_blank = self.store.log.last().is_none();
        if let Some(founders) = identity.founders.filter(|_| is_blank) {
            return self.consensus.found(founders.addresses).await.map_err(|error| error.to_string());
        }

        let view = self.consensus.view();
        let listed = view.members.get(&own.node_id);
        if listed.is_some_and(|member| member.address == own.address)
            && (view.leader_is_live || view.members.len() == 1)
        {
            let peers: Vec<String> =
                view.voters().filter(|(id, _)| *id != own.node_id).map(|(_, peer)| peer.address.clone()).collect();
            if identity.peers != peers || identity.rejoining {
                let update =
                    self.store.update_identity(|identity| (identity.peers, identity.rejoining) = (peers, false));
                update.await.map_err(|error| error.to_string())?;
            }
            return Ok(());
        }

        let moved_from = listed.map(|member| member.address.clone()).filter(|listed| *listed != own.address);
        let (node_id, cluster_id) = (own.node_id, identity.cluster_id);
        let request = JoinRequest { node_id, address: own.address, cluster_id, empty: is_blank || identity.rejoining };
        let joined = if self.leads() {
            self.admit_node(request).await
        } else {
            let mut known = other_addresses(&view, node_id);
            known.extend(identity.peers.iter().filter_map(|peer| peer.parse().ok()));
            known.extend(self.clients.seeds().iter().cloned());
            known.retain(|address| *address != self.advertise);
            // Each try starts elsewhere, so that a frozen node cannot take all of them.
            fastrand::shuffle(&mut known);
            self.clients.to(known, Class::Ordinary, CALL_LIMIT).join(request).await.map(drop)
        };
        joined.map_err(|status| match status.code() {
            Code::FailedPrecondition | Code::Unauthenticated | Code::PermissionDenied => status.message().to_owned(),
            _ if let Some(old) = moved_from.filter(|_| view.members.len() > 1) => format!(
                "the cluster knows this node as {old}, not as {}, and only a leader can note the change; there is none \
                 while a majority has moved, so give those their old --advertise back and move one at a time, or go on \
                 from `tidegate journal backup --offline`",
                self.advertise
            ),
            _ => {
                "waiting for a leader of the journal's cluster; a majority of its nodes must be up and reach each other"
                    .into()
            }
        })
    }

    async fn probe(&self, peer: &Address) -> Result<ProbeResponse, String> {
        let answer = self.clients.to([peer.clone()], Class::Control, CALL_LIMIT).probe(ProbeRequest {}).await;
        answer.map(tonic::Response::into_inner).map_err(|status| match status.code() {
            Code::DeadlineExceeded => format!("{peer} does not answer"),
            _ => format!("{peer}: {}", status.message()),
        })
    }

    /// The founders are saved with the cluster's id, so that a crash cannot leave a cluster that has no first entry.
    async fn decide_to_found(&self, addresses: BTreeMap<u64, String>) -> Result<(), String> {
        let decide = move |identity: &mut Identity| {
            if identity.cluster_id == 0 {
                identity.cluster_id = random_id();
                tracing::info!(
                    cluster_id = format_id(identity.cluster_id),
                    nodes = addresses.len(),
                    "forming the journal's cluster"
                );
                identity.founders = Some(Membership { voters: Vec::new(), addresses });
            }
        };
        self.store.update_identity(decide).await.map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(node_id: u64) -> ProbeResponse {
        ProbeResponse { node_id, address: format!("n{node_id}:1"), empty: true, peers: vec!["same".into()] }
    }

    fn waits(own: u64, answers: &[Result<ProbeResponse, String>], reason: &str) {
        let plan = plan(&peer(own), answers);
        assert!(matches!(&plan, Plan::Wait(given) if given.contains(reason)), "{plan:?}");
    }

    #[test]
    fn only_the_lowest_of_all_the_empty_peers_founds() {
        let all = [Ok(peer(2)), Ok(peer(1)), Ok(peer(3))];
        assert!(matches!(plan(&peer(1), &all), Plan::Found(founders) if founders.len() == 3));
        waits(2, &all, "n1:1 is about to form it");
        waits(4, &all, "not among its --peers");
        assert_eq!(plan(&peer(7), &[]), Plan::Found([(7, "n7:1".into())].into()));
    }

    #[test]
    fn a_silent_peer_may_hold_a_cluster_and_one_with_data_does() {
        waits(1, &[Ok(peer(1)), Ok(peer(2)), Err("n3:1 is down".into())], "n3:1 is down");
        let with_data = ProbeResponse { empty: false, ..peer(2) };
        assert_eq!(plan(&peer(1), &[Ok(peer(1)), Err(String::new()), Ok(with_data)]), Plan::Join);
    }

    #[test]
    fn mistakes_in_the_flags_are_named() {
        waits(1, &[Ok(peer(1)), Ok(ProbeResponse { peers: vec!["other".into()], ..peer(2) })], "has --peers other");
        waits(1, &[Ok(peer(1)), Ok(ProbeResponse { node_id: 2, ..peer(1) })], "two nodes advertise n1:1");
        waits(1, &[Ok(peer(1)), Ok(peer(1))], "one node twice");
    }
}
