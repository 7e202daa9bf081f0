//! The archive: the jobs and durable calls that have left the resource manager's memory.
//!
//! Its records are in hidden journals, so they are replicated, backed up and mended like any others. `indexer` keeps
//! this node's `index` of them up to date. On the leader, `reads` answers from it, and `writes` adds to the partitions.

mod compaction;
mod index;
mod indexer;
pub(crate) mod offline;
mod partition;
mod reads;
mod record;
mod scan;
#[cfg(test)]
mod tests;
mod totals;
mod tree;
mod writes;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tidegate_proto::internal::archive::v1::archive_service_server::ArchiveService;
use tidegate_proto::internal::archive::v1::*;
use tidegate_rpc::Reason;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use self::compaction::Compaction;
use self::index::Index;
use self::partition::Layout;
use crate::cluster::Cluster;
use crate::disk::blocking;

/// How long a call waits for the index to catch up.
const INDEX_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Archive {
    cluster: Arc<Cluster>,
    index: Arc<RwLock<Index>>,
    progress: watch::Sender<Progress>,
    /// Set by whoever finds the index unreadable, with the cause. The indexer then builds it anew.
    fault: watch::Sender<Option<String>>,
    /// Held during a write.
    compaction: Arc<Mutex<Compaction>>,
}

/// How far the index has got.
enum Progress {
    /// It answers for this version.
    At(u64),
    /// Why it answers nothing for now.
    Behind(String),
}

impl Archive {
    pub(crate) fn start(cluster: Arc<Cluster>, tasks: &mut JoinSet<()>) -> Self {
        let archive = Self {
            index: Arc::new(RwLock::new(Index::new(cluster.store.volume.root()))),
            progress: watch::Sender::new(Progress::Behind("the journal node has just started".into())),
            fault: watch::Sender::new(None),
            compaction: Arc::default(),
            cluster,
        };
        tasks.spawn(archive.clone().follow());
        tasks.spawn(archive.clone().compact_index());
        archive
    }

    fn layout(&self) -> Layout {
        self.cluster.store.machine.with_state(Layout::of)
    }

    fn version(&self) -> u64 {
        self.cluster.store.machine.with_state(partition::version)
    }

    /// Runs `look` on the index, once that has `version` or a later one.
    async fn with_index<T: Send + 'static>(
        &self,
        version: u64,
        look: impl Fn(&Index) -> io::Result<T> + Send + Sync + 'static,
    ) -> Result<T, Status> {
        let (mut progress, look) = (self.progress.subscribe(), Arc::new(look));
        let answer = async {
            loop {
                if matches!(*progress.borrow_and_update(), Progress::At(reached) if reached >= version) {
                    let (index, look) = (self.index.clone(), look.clone());
                    let look = move || Some(index.read()).filter(|it| it.is_whole).map(|it| look(&it)).transpose();
                    match blocking(look).await {
                        Ok(Some(answer)) => return answer,
                        Ok(None) => {}
                        Err(error) => self.note_fault(&error),
                    }
                }
                _ = progress.changed().await;
            }
        };
        timeout(INDEX_WAIT, answer).await.map_err(|_| {
            let message = match &*self.progress.borrow() {
                Progress::At(_) => "the index of stored jobs and calls is catching up; try again".to_owned(),
                Progress::Behind(cause) => format!("stored jobs and calls cannot be looked up: {cause}"),
            };
            Reason::IndexBehind.error(message)
        })
    }

    /// A lack of space or of file descriptors passes, and is no reason to build the index anew.
    fn note_fault(&self, error: &io::Error) {
        if !crate::disk::is_shortage(error) {
            self.fault.send_replace(Some(error.to_string()));
        }
    }
}

#[tonic::async_trait]
impl ArchiveService for Archive {
    async fn store(&self, request: Request<StoreRequest>) -> Result<Response<StoreResponse>, Status> {
        self.write(request.into_inner()).await.map(Response::new)
    }

    async fn find(&self, request: Request<FindRequest>) -> Result<Response<FindResponse>, Status> {
        self.look_up(request.into_inner()).await.map(Response::new)
    }

    async fn scan(&self, request: Request<ScanRequest>) -> Result<Response<ScanResponse>, Status> {
        self.list(request.into_inner()).await.map(Response::new)
    }
}
