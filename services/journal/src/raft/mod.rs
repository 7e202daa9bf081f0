//! Consensus. This is the only module that knows openraft.

mod codec;
mod network;
mod service;
mod storage;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{ChangeMembers, Raft, ReadPolicy, SnapshotPolicy};
use tidegate_rpc::Peers;

use self::codec::{EncodedBatch, Types};
use self::network::Network;
pub(crate) use self::service::{CatchUp, ConsensusService, FULL_PAUSE};
use self::storage::Storage;
use self::view::Contact;
pub(crate) use self::view::{Member, View};
use crate::state::Answer;
use crate::store::Store;

/// A follower stands for election after the lease, which is the longer of these, and then a random time between them.
const ELECTION_HEARTBEATS: (u64, u64) = (3, 5);

#[derive(Clone)]
pub(crate) struct Consensus {
    raft: Raft<Types, Storage>,
    store: Arc<Store>,
    contact: Arc<Contact>,
    lease: Duration,
}

/// Why an entry was not seen to commit.
#[derive(Debug)]
pub(crate) enum NotCommitted {
    /// It was never put in the log.
    NotLeader,
    /// It was never put in the log, since the membership is changing.
    Busy,
    /// It may yet commit.
    Unknown,
}

impl From<RaftError<Types, ClientWriteError<Types>>> for NotCommitted {
    fn from(error: RaftError<Types, ClientWriteError<Types>>) -> Self {
        match error {
            RaftError::APIError(ClientWriteError::ForwardToLeader(_)) => Self::NotLeader,
            RaftError::APIError(ClientWriteError::LogEntryDiscarded(_)) | RaftError::Fatal(_) => Self::Unknown,
            RaftError::APIError(_) => Self::Busy,
        }
    }
}

impl Consensus {
    pub(crate) async fn start(store: Arc<Store>, peers: Peers, heartbeat: Duration) -> io::Result<Self> {
        let heartbeat = heartbeat.as_millis() as u64;
        let config = openraft::Config {
            heartbeat_interval: heartbeat,
            election_timeout_min: heartbeat * ELECTION_HEARTBEATS.0,
            election_timeout_max: heartbeat * ELECTION_HEARTBEATS.1,
            // Under load, replication says all that a heartbeat would.
            heartbeat_min_interval: Some(heartbeat / 2),
            enable_pre_vote: Some(true),
            // A restarted leader may not know how much it had committed, so it must be elected again.
            enable_leader_restore: Some(false),
            // A leader that can send but not hear must fall silent, or its followers would never replace it.
            quorum_loss_probe_interval: Some(heartbeat * ELECTION_HEARTBEATS.1 * 3),
            // Checkpoints and purges go by bytes, which openraft does not count.
            snapshot_policy: SnapshotPolicy::Never,
            max_in_snapshot_log_to_keep: u64::MAX / 2,
            ..Default::default()
        };
        let lease = Duration::from_millis(config.election_timeout_max);
        let config = Arc::new(config.validate().map_err(io::Error::other)?);
        let (contact, storage) = (Arc::<Contact>::default(), Storage(store.clone()));
        let network = Network { peers, store: store.clone(), contact: contact.clone() };
        let raft = Raft::new(store.identity.node_id(), config, network, storage.clone(), storage).await;
        Ok(Self { raft: raft.map_err(io::Error::other)?, store, contact, lease })
    }

    pub(crate) fn node_id(&self) -> u64 {
        *self.raft.node_id()
    }

    pub(crate) fn view(&self) -> View {
        View::new(&self.raft.metrics().borrow_watched(), &self.contact, self.lease)
    }

    /// Waits for the leader, the vote or the members to change.
    pub(crate) async fn changed(&self) {
        let mut metrics = self.raft.server_metrics();
        drop(metrics.borrow_and_update());
        if metrics.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Waits for consensus to stop by itself, and says why.
    pub(crate) async fn failed(&self) -> String {
        let mut server = self.raft.server_metrics();
        while server.changed().await.is_ok() {}
        self.raft
            .metrics()
            .borrow_watched()
            .running_state
            .as_ref()
            .err()
            .map_or("it panicked".into(), ToString::to_string)
    }

    pub(crate) fn note_own_disk(&self, low: bool) {
        self.contact.note_disk(self.node_id(), low);
    }

    /// Makes the first entry of a new cluster, unless this node already has a part in one.
    pub(crate) async fn found(&self, addresses: BTreeMap<u64, String>) -> io::Result<()> {
        match self.raft.initialize(codec::nodes(addresses)).await {
            Err(RaftError::Fatal(fatal)) => Err(io::Error::other(fatal)),
            _ => Ok(()),
        }
    }

    pub(crate) async fn propose(&self, batch: Bytes) -> Result<Vec<Answer>, NotCommitted> {
        Ok(self.raft.client_write(EncodedBatch(batch)).await?.data)
    }

    /// The entry that a read must wait for, once a majority has confirmed that this node still leads.
    pub(crate) async fn read_index(&self) -> Option<u64> {
        Some(self.raft.get_read_log_id(ReadPolicy::ReadIndex).await.ok()?.0.index())
    }

    /// Adds a learner, or gives a member another address.
    pub(crate) async fn put_node(&self, id: u64, address: String) -> Result<(), NotCommitted> {
        self.change(ChangeMembers::SetNodes(codec::nodes([(id, address)].into()))).await
    }

    /// Voters that are left out leave the cluster.
    pub(crate) async fn set_voters(&self, voters: BTreeSet<u64>) -> Result<(), NotCommitted> {
        self.change(ChangeMembers::ReplaceAllVoters(voters)).await
    }

    pub(crate) async fn remove_learner(&self, id: u64) -> Result<(), NotCommitted> {
        self.change(ChangeMembers::RemoveNodes([id].into())).await
    }

    async fn change(&self, change: ChangeMembers<u64, openraft::BasicNode>) -> Result<(), NotCommitted> {
        Ok(self.raft.change_membership(change, false).await.map(drop)?)
    }

    // These three only ask. They fail only once consensus has stopped, which `failed` reports.

    pub(crate) async fn hand_over(&self, successor: u64) {
        let _ = self.raft.trigger().transfer_leader(successor).await;
    }

    pub(crate) async fn checkpoint(&self) {
        let _ = self.raft.trigger().snapshot().await;
    }

    pub(crate) async fn purge_log(&self, entries: u64) {
        let _ = self.raft.trigger().purge_log(entries.saturating_sub(1)).await;
    }

    pub(crate) async fn stop(&self) {
        let _ = self.raft.shutdown().await;
    }
}
