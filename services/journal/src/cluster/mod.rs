//! One node's part in its cluster: finding it, knowing its leader, writing and reading through it, and changing it.

mod formation;
mod gathering;
mod leadership;
mod membership;
mod metrics;
mod peer_service;
mod proposer;
mod upkeep;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tidegate_proto::internal::journal::v1::GetReadIndexRequest;
use tidegate_rpc::{Address, Class, Leadership, Node, Reason, status};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::Status;

pub(crate) use self::peer_service::PeerService;
use self::proposer::Proposer;
use crate::peers::PeerClients;
use crate::raft::Consensus;
use crate::records::Records;
use crate::store::Store;

/// Longer than an election, and short enough to leave a caller time to try another node.
pub(crate) const LEADER_WAIT: Duration = Duration::from_secs(3);
const READ_INDEX_LIMIT: Duration = Duration::from_secs(1);
const READ_INDEX_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Cluster {
    pub(crate) store: Arc<Store>,
    pub(crate) consensus: Consensus,
    pub(crate) records: Arc<Records>,
    pub(crate) proposer: Proposer,
    leadership: watch::Sender<Leadership>,
    ready: watch::Sender<bool>,
    /// Set once the node is stopping, when it must not claim to lead.
    leaving: watch::Sender<bool>,
    advertise: Address,
    clients: PeerClients,
    /// Held while a change of members is decided and made.
    changing: tokio::sync::Mutex<()>,
}

pub(crate) fn format_id(id: u64) -> String {
    format!("{id:016x}")
}

/// Milliseconds since 1970.
fn wall_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

impl Cluster {
    /// The tasks run until they are dropped.
    pub(crate) fn start(
        store: Arc<Store>,
        consensus: Consensus,
        node: &Node,
        seeds: Vec<Address>,
    ) -> (Arc<Self>, JoinSet<()>) {
        let clients = PeerClients::new(node.peers.clone(), seeds);
        let (proposer, queue) = Proposer::new();
        let cluster = Arc::new(Self {
            records: Arc::new(Records::new(store.clone(), consensus.clone(), clients.clone())),
            store,
            consensus,
            proposer,
            leadership: watch::Sender::new(Leadership::Unknown),
            ready: watch::Sender::new(false),
            leaving: watch::Sender::new(false),
            advertise: node.advertise.clone(),
            clients,
            changing: Default::default(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(cluster.clone().stay_a_member());
        tasks.spawn(cluster.clone().track_leadership());
        tasks.spawn(cluster.clone().watch_members());
        tasks.spawn(cluster.clone().propose_batches(queue));
        tasks.spawn(cluster.clone().tend_members());
        tasks.spawn(cluster.clone().tend_disk());
        tasks.spawn(cluster.clone().expire_records());
        tasks.spawn(cluster.records.clone().scrub());
        (cluster, tasks)
    }

    pub(crate) fn leadership(&self) -> watch::Receiver<Leadership> {
        self.leadership.subscribe()
    }

    /// True while this node is in touch with a majority or its leader.
    pub(crate) fn ready(&self) -> watch::Receiver<bool> {
        self.ready.subscribe()
    }

    /// Whether the cluster has no other node.
    pub(crate) fn is_alone(&self) -> bool {
        self.consensus.view().members.len() == 1
    }

    fn leads(&self) -> bool {
        *self.leadership.borrow() == Leadership::Here
    }

    fn not_leader(&self) -> Status {
        match &*self.leadership.borrow() {
            Leadership::At(leader) => status::not_leader(Some(leader)),
            _ => status::not_leader(None),
        }
    }

    /// Waits until this node has applied every write that was acknowledged, anywhere, before the call.
    pub(crate) async fn catch_up_with_leader(&self) -> Result<(), Status> {
        let index = timeout(LEADER_WAIT, self.read_index()).await.map_err(|_| no_majority())?;
        timeout(LEADER_WAIT, self.store.machine.wait_for_index(index))
            .await
            .map_err(|_| Reason::NodeBehind.error("this journal node is still catching up; call another"))
    }

    async fn read_index(&self) -> u64 {
        let mut leadership = self.leadership();
        loop {
            let leader = leadership.borrow_and_update().clone();
            let index = match leader {
                Leadership::Here => self.consensus.read_index().await,
                Leadership::At(leader) => {
                    let request = GetReadIndexRequest { cluster_id: self.store.identity.cluster_id() };
                    let answer =
                        self.clients.to([leader], Class::Ordinary, READ_INDEX_LIMIT).get_read_index(request).await;
                    answer.ok().map(|answer| answer.get_ref().index)
                }
                Leadership::Unknown | Leadership::Blocked(_) => None,
            };
            match index {
                Some(index) => return index,
                None => drop(timeout(READ_INDEX_PAUSE, leadership.changed()).await),
            }
        }
    }

    /// Waits until this node has been out of touch for so long that it may be missing records.
    pub(crate) async fn cut_off(&self) -> Status {
        let mut ready = self.ready();
        while ready.wait_for(|ready| !ready).await.is_ok()
            && timeout(LEADER_WAIT, ready.wait_for(|ready| *ready)).await.is_ok()
        {}
        no_majority()
    }
}

fn no_majority() -> Status {
    let message = "this journal node is not in touch with a majority; try again, and see `tidegate journal nodes`";
    Reason::NoLeader.error(message)
}
