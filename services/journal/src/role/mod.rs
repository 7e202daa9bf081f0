//! Starts and stops a journal node.

#[cfg(test)]
mod tests;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tidegate_proto::handshake::v1::Role;
use tidegate_proto::internal::archive::v1::archive_service_server::{self, ArchiveServiceServer};
use tidegate_proto::internal::journal::v1::consensus_service_server::{self, ConsensusServiceServer};
use tidegate_proto::internal::journal::v1::peer_service_server::PeerServiceServer;
use tidegate_proto::internal::journal::v1::system_journal_service_server::SystemJournalServiceServer;
use tidegate_proto::journal::v1::journal_admin_service_server::JournalAdminServiceServer;
use tidegate_proto::journal::v1::journal_service_server::JournalServiceServer;
use tidegate_rpc::auth::Access;
use tidegate_rpc::{
    Address, BoxError, Class, DataDir, DataDirError, Listener, MAX_MESSAGE_BYTES, Node, Running, Server,
};
use tokio::task::JoinSet;

use crate::api::{AdminService, Journals, leader_only_methods, segment_page};
use crate::archive::Archive;
use crate::cluster::{Cluster, PeerService, format_id};
use crate::disk::{Damage, Disk, RealDisk, Volume, blocking};
use crate::limits::MAX_NODES;
use crate::raft::{Consensus, ConsensusService};
use crate::state::Owner;
use crate::store::Store;

/// The default of [`Config::heartbeat_interval`].
pub const DEFAULT_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
const HEARTBEATS: std::ops::RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_millis(500);

/// The settings of a journal node.
#[derive(Clone, Debug)]
pub struct Config {
    /// Where its files are.
    pub data_dir: PathBuf,
    /// The nodes that an empty node forms a cluster with, itself included, or finds one through. None means itself alone.
    pub peers: Vec<Address>,
    /// The free bytes at which users' appends stop. By default 256 MiB, or an eighth of a smaller disk.
    pub disk_reserve: Option<u64>,
    /// How often a leader calls its followers. They elect another after eight to ten times as long.
    pub heartbeat_interval: Duration,
}

impl Config {
    /// A cluster of one, with the default settings.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            data_dir: data_dir.into(),
            peers: Vec::new(),
            disk_reserve: None,
            heartbeat_interval: DEFAULT_HEARTBEAT_INTERVAL,
        }
    }
}

/// Why a journal node cannot start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// A setting is out of range.
    #[error("{0}")]
    Setting(String),
    /// The directory is locked or cannot be written.
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    /// A file that the node cannot do without is damaged, and it knows no other node.
    #[error(
        "{0}; this node knows no other, so start it with --peers if it is one of a cluster, or else run `tidegate journal repair`, which says what it would drop"
    )]
    Damaged(Damage),
    /// A file cannot be used.
    #[error(transparent)]
    Disk(#[from] io::Error),
}

/// Starts a node. It serves at once, and forms or joins its cluster in the background.
pub async fn start(config: Config, node: Node, listener: Listener) -> Result<Running, StartError> {
    if !HEARTBEATS.contains(&config.heartbeat_interval) {
        let (shortest, longest) = HEARTBEATS.into_inner();
        return Err(StartError::Setting(format!("--heartbeat-interval must be from {shortest:?} to {longest:?}")));
    }
    if config.peers.len() > MAX_NODES {
        return Err(StartError::Setting(format!("--peers names more than {MAX_NODES} nodes; use 1, 3 or 5")));
    }
    let lock = DataDir::lock(&config.data_dir)?;
    let running =
        start_on(Arc::new(RealDisk), Config { data_dir: lock.path().to_owned(), ..config }, node, listener).await?;
    Ok(Running::spawn(async move {
        let _lock = lock;
        running.await
    }))
}

async fn start_on(disk: Arc<dyn Disk>, config: Config, node: Node, listener: Listener) -> Result<Running, StartError> {
    let volume = Volume::new(disk, &config.data_dir);
    let has_peers = config.peers.len() > 1 || config.peers.iter().any(|peer| *peer != node.advertise);
    let store = blocking(move || open(volume, config.disk_reserve, has_peers)).await;
    let store =
        store.map_err(|error| Damage::of(&error).cloned().map_or(StartError::Disk(error), StartError::Damaged))?;
    let consensus = Consensus::start(store.clone(), node.peers.clone(), config.heartbeat_interval).await?;
    store.volume.set_patient(true);
    let (cluster, mut tasks) = Cluster::start(store, consensus, &node, config.peers);
    let archive = Archive::start(cluster.clone(), &mut tasks);
    let measured = Arc::downgrade(&cluster);
    node.metrics.add(move |report| {
        if let Some(cluster) = measured.upgrade() {
            cluster.report(report);
        }
    });
    Ok(Running::spawn(run(cluster, archive, tasks, node, listener)))
}

/// A node that has lost part of its log may have promised what it no longer knows, so it can only come back as another.
pub(crate) fn open(volume: Volume, reserve: Option<u64>, has_peers: bool) -> io::Result<Arc<Store>> {
    match Store::open(volume.clone(), reserve) {
        Err(error) if Damage::of(&error).is_some() => {
            let Some(aside) = Store::set_aside(&volume, has_peers)? else { return Err(error) };
            let aside = volume.root().join(aside);
            tracing::error!(
                "{error}; this node gets its data back from its peers, under a new id; delete {} once it votes again",
                aside.display()
            );
            Store::open(volume, reserve)
        }
        outcome => outcome,
    }
}

async fn run(
    cluster: Arc<Cluster>,
    archive: Archive,
    mut tasks: JoinSet<()>,
    node: Node,
    listener: Listener,
) -> Result<(), BoxError> {
    // The server has a token of its own, since it must still answer while the lead is handed over.
    let serving = node.sibling(node.advertise.clone());
    let server = tokio::spawn(server(&cluster, archive.clone(), &serving).serve(listener));
    let store = &cluster.store;
    let failure = tokio::select! {
        biased;
        cause = store.volume.failed() => Some(format!("{cause}; what is on this disk is in doubt, so check it before a restart")),
        cause = cluster.consensus.failed() => Some(format!("{cause}; restart the node")),
        Some(Err(panic)) = tasks.join_next() => Some(format!("{panic}; restart the node")),
        () = node.shutdown.cancelled() => None,
    };
    if failure.is_none() {
        cluster.hand_over().await;
    }
    serving.shutdown.cancel();
    server.await?;
    tasks.shutdown().await;
    store.volume.set_patient(false);
    if failure.is_none() {
        cluster.last_checkpoint().await;
        archive.close().await;
    }
    cluster.consensus.stop().await;
    let closed = store.log.close().await;
    failure.map_or(closed.map_err(Into::into), |failure| Err(failure.into()))
}

fn server(cluster: &Arc<Cluster>, archive: Archive, node: &Node) -> Server {
    let journals = |owner| Journals { cluster: cluster.clone(), owner };
    let consensus = ConsensusService::new(cluster.consensus.clone(), cluster.records.clone());
    let pages = cluster.clone();
    Server::new(node, Role::Journal, format_id(cluster.consensus.node_id()))
        .service(JournalServiceServer::new(journals(Owner::User)).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .service(SystemJournalServiceServer::new(journals(Owner::System)).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .service(JournalAdminServiceServer::new(AdminService { cluster: cluster.clone(), peers: node.peers.clone() }))
        .service(ConsensusServiceServer::new(consensus).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .service(ArchiveServiceServer::new(archive).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .service(PeerServiceServer::new(PeerService(cluster.clone())))
        .page(segment_page::PREFIX, Access::User, move |request| segment_page::serve(pages.clone(), request))
        // A flood of users' appends must not keep out votes, or the records of the resource manager.
        .class(consensus_service_server::SERVICE_NAME, Class::Control)
        .class("tidegate.internal.journal.v1.SystemJournalService", Class::Control)
        .class(archive_service_server::SERVICE_NAME, Class::Control)
        .leader_only(
            cluster.leadership(),
            leader_only_methods().into_iter().chain([archive_service_server::SERVICE_NAME]),
        )
        .ready(cluster.ready())
}
