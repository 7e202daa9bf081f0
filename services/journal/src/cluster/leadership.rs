//! Tells the server who leads, and hands the lead over when this node stops.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidegate_rpc::Leadership;
use tokio::time::{sleep, timeout};

use super::{Cluster, format_id};
use crate::raft::View;

/// A lease begins and ends without an event, so it is polled: often while there is none.
const POLL_WITH_LEADER: Duration = Duration::from_millis(100);
const POLL_WITHOUT: Duration = Duration::from_millis(5);
const HAND_OVER_LIMIT: Duration = Duration::from_secs(1);
const WATCH_PAUSE: Duration = Duration::from_secs(1);

impl Cluster {
    pub(super) async fn track_leadership(self: Arc<Self>) {
        let mut leaving = self.leaving.subscribe();
        loop {
            let view = self.consensus.view();
            let leadership = self.leadership_in(&view, *leaving.borrow_and_update());
            let known = leadership != Leadership::Unknown;
            if *self.leadership.borrow() != leadership {
                match &leadership {
                    Leadership::Here => tracing::info!(term = view.term, "this node leads the journal"),
                    Leadership::At(leader) => {
                        tracing::info!(term = view.term, %leader, "following the journal's leader")
                    }
                    Leadership::Unknown if *leaving.borrow() => {}
                    Leadership::Unknown | Leadership::Blocked(_) => {
                        tracing::warn!(term = view.term, "the journal has no leader that this node can hear")
                    }
                }
                self.leadership.send_replace(leadership);
                self.ready.send_if_modified(|ready| std::mem::replace(ready, known) != known);
            }
            tokio::select! {
                () = self.consensus.changed() => {}
                _ = leaving.changed() => {}
                () = sleep(if known { POLL_WITH_LEADER } else { POLL_WITHOUT }) => {}
            }
        }
    }

    /// Logs when a member stops answering the leader, and when it is back.
    pub(super) async fn watch_members(self: Arc<Self>) {
        // How often in a row each was found silent. Once may only mean that it, or this leader, is new.
        let mut silent = BTreeMap::<u64, u8>::new();
        loop {
            sleep(WATCH_PAUSE).await;
            let (before, view) = (std::mem::take(&mut silent), self.consensus.view());
            for (&id, member) in view.members.iter().filter(|_| self.leads()) {
                let (node, address, times) = (format_id(id), &member.address, before.get(&id).copied().unwrap_or(0));
                match (member.reachable, times) {
                    (false, 1) => tracing::warn!(node, address, "a journal node does not answer the leader"),
                    (true, 2..) => tracing::info!(node, address, "a journal node answers again"),
                    _ => {}
                }
                silent.extend((!member.reachable).then_some((id, times.saturating_add(1))));
            }
        }
    }

    fn leadership_in(&self, view: &View, leaving: bool) -> Leadership {
        match view.leader.filter(|_| view.leader_is_live) {
            Some(leader) if leader != self.consensus.node_id() => {
                let address = view.members.get(&leader).and_then(|leader| leader.address.parse().ok());
                address.map_or(Leadership::Unknown, Leadership::At)
            }
            Some(_) if !leaving => Leadership::Here,
            _ => Leadership::Unknown,
        }
    }

    /// The voter that should lead next, if this node leads.
    fn successor(&self, view: &View) -> Option<u64> {
        let own_id = self.consensus.node_id();
        let others = view.voters().filter(|(id, member)| *id != own_id && member.reachable);
        let (best, _) = others.max_by_key(|(_, member)| (!member.disk_low, member.logged))?;
        (view.leader == Some(own_id)).then_some(best)
    }

    /// Gives the lead to a node whose disk has room, since a leader's full disk would stop all appends.
    pub(super) async fn make_way(&self, view: &View) {
        if let Some(successor) = self.successor(view).filter(|id| !view.members[id].disk_low) {
            tracing::warn!("this node's disk is down to its reserve, so it hands the lead over");
            self.consensus.hand_over(successor).await;
            drop(timeout(HAND_OVER_LIMIT, self.leadership().wait_for(|now| *now != Leadership::Here)).await);
        }
    }

    /// Makes another node the leader, if this one is. New calls wait for it meanwhile, and then go there.
    pub(crate) async fn hand_over(&self) {
        let Some(successor) = self.successor(&self.consensus.view()) else { return };
        self.leaving.send_replace(true);
        let mut leadership = self.leadership();
        let drained = async {
            drop(leadership.wait_for(|leadership| *leadership != Leadership::Here).await);
            self.proposer.submit(Vec::new()).await
        };
        drop(timeout(HAND_OVER_LIMIT, drained).await);
        self.consensus.hand_over(successor).await;
        match timeout(HAND_OVER_LIMIT, leadership.wait_for(|leadership| *leadership != Leadership::Unknown)).await {
            Ok(_) => tracing::info!("handed the lead over"),
            Err(_) => tracing::warn!("no node took the lead in time; the others will elect one"),
        }
    }
}
