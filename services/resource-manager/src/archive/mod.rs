//! The manager's side of the archive, which has the jobs that have ended and the calls of a backlog.
//!
//! A job leaves memory only once the archive has it, and once every look into the archive that began before then has
//! been weighed against the state. So a job is never missed in both places, and a key never runs twice.

pub(crate) mod codec;
mod lookups;
pub(crate) mod stored;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use tidegate_proto::internal::archive::v1::archive_service_client::ArchiveServiceClient;
use tidegate_proto::internal::archive::v1::archive_service_server::SERVICE_NAME;
use tidegate_proto::internal::archive::v1::*;
use tidegate_rpc::{Address, Channel, Class, MAX_MESSAGE_BYTES, Peers, Reason, retry};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tonic::{Code, Status};

use self::lookups::{LargeJobs, Lookup};
use crate::journal;
use crate::time::Clock;

/// Longer than a journal node waits for its index. After this, it is taken to be frozen and another is tried.
const CALL_LIMIT: Duration = Duration::from_secs(4);
/// Covers a failover of the journal, and leaves a gateway time to pass the cause on.
const PATIENCE: Duration = Duration::from_secs(5);
const WRITE_BYTES: usize = 4 << 20;
const WAITING_LOOKUPS: usize = 4096;

pub(crate) type Client = ArchiveServiceClient<Channel>;

/// The archive, for one spell as the active manager.
#[derive(Clone)]
pub(crate) struct Archive(Arc<Shared>);

struct Shared {
    client: Client,
    epoch: u64,
    clock: Clock,
    /// It has every job that has left memory. Unset until the archive has first answered.
    version: watch::Sender<Option<u64>>,
    readers: Mutex<TaskTracker>,
    lookups: mpsc::Sender<Lookup>,
    large_jobs: LargeJobs,
}

/// What was read from the archive. Until this is dropped, no job that the read could have missed leaves memory.
pub(crate) struct Read<T> {
    found: T,
    _reader: TaskTrackerToken,
}

impl<T> Read<T> {
    /// A method, since a closure that named the field would take only that and drop the rest.
    pub(crate) fn found(&self) -> &T {
        &self.found
    }

    pub(crate) fn use_up<R>(self, act: impl FnOnce(T) -> R) -> R {
        act(self.found)
    }
}

pub(crate) fn client(peers: &Peers, journal: Vec<Address>) -> Client {
    let channel = peers.channel(SERVICE_NAME, journal).class(Class::Ordinary).timeout(CALL_LIMIT);
    ArchiveServiceClient::new(channel.without_repeats()).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

impl Archive {
    pub(crate) fn start(client: Client, epoch: u64, clock: Clock, tasks: &mut JoinSet<()>) -> Self {
        let (lookups, waiting) = mpsc::channel(WAITING_LOOKUPS);
        let (version, readers, large_jobs) = Default::default();
        let archive = Self(Arc::new(Shared { client, epoch, clock, version, readers, lookups, large_jobs }));
        tasks.spawn(archive.clone().batch_lookups(waiting));
        archive
    }

    /// Writes at `version`, or at whichever the archive turns out to have. With nothing to write it only asks for news.
    pub(crate) async fn store(
        &self,
        mut version: u64,
        records: Vec<Record>,
        mut removals: Vec<Removal>,
    ) -> Result<StoreResponse, Status> {
        let mut records = records.into_iter().peekable();
        loop {
            let (mut some, mut bytes) = (Vec::new(), 0);
            while let Some(record) = records.next_if(|_| bytes < WRITE_BYTES) {
                bytes += record.encoded_len();
                some.push(record);
            }
            let (journal, epoch, now) = (journal::NAME.to_owned(), self.0.epoch, self.0.clock.now().at);
            let request =
                StoreRequest { journal, epoch, version, now, records: some, removals: std::mem::take(&mut removals) };
            let response = self.store_at_any_version(request).await?;
            version = response.version;
            if records.peek().is_none() {
                self.0.large_jobs.forget_unused();
                return Ok(response);
            }
        }
    }

    /// Lets later reads see `version`, and waits for the reads that may have seen only an older one.
    pub(crate) async fn publish(&self, version: u64) {
        self.0.version.send_replace(Some(version));
        let earlier = std::mem::take(&mut *self.0.readers.lock());
        earlier.close();
        earlier.wait().await;
    }

    pub(crate) async fn scan(&self, request: ScanRequest) -> Result<Read<ScanResponse>, Status> {
        let _reader = self.reader();
        let request = ScanRequest { version: self.version().await?, now: self.0.clock.now().at, ..request };
        let found = self.call(request, |mut client, request| async move { client.scan(request).await }).await?;
        Ok(Read { found, _reader })
    }

    async fn store_at_any_version(&self, mut request: StoreRequest) -> Result<StoreResponse, Status> {
        loop {
            let response =
                self.call(request.clone(), |mut client, request| async move { client.store(request).await }).await?;
            if response.stored {
                return Ok(response);
            }
            request.version = response.version;
        }
    }

    /// Must be taken before the version is read.
    fn reader(&self) -> TaskTrackerToken {
        self.0.readers.lock().token()
    }

    async fn version(&self) -> Result<u64, Status> {
        let mut version = self.0.version.subscribe();
        let known = tokio::time::timeout(PATIENCE, version.wait_for(Option::is_some)).await;
        known.ok().and_then(|known| *known.ok()?).ok_or_else(|| {
            let message = "stored jobs and calls cannot be looked up yet; try again, and see `tidegate status`";
            Reason::ArchiveUnavailable.error(message)
        })
    }

    /// Repeats a call through an election.
    async fn call<Q, A, F>(&self, request: Q, send: impl Fn(Client, Q) -> F + Sync) -> Result<A, Status>
    where
        Q: Clone + Sync,
        A: Send,
        F: Future<Output = Result<tonic::Response<A>, Status>> + Send,
    {
        let attempt = || send(self.0.client.clone(), request.clone());
        let outcome = retry::persist(PATIENCE, &[Code::Unavailable, Code::DeadlineExceeded], attempt).await;
        outcome.map(tonic::Response::into_inner).map_err(|failure| explain(&failure))
    }
}

/// A failure of the archive, as a caller of the manager should hear it.
fn explain(failure: &Status) -> Status {
    if failure.code() == Code::Unimplemented || Reason::of(failure) == Some(Reason::VersionMismatch) {
        let message = "the journal's leader is older than the resource manager; finish the upgrade of the journal";
        return Reason::UpgradeUnfinished.error(message);
    }
    Reason::ArchiveUnavailable.error(match failure.code() {
        // That error would advise the caller to change a deadline that is not the caller's.
        Code::DeadlineExceeded => "the journal does not answer in time; try again, and see `tidegate status`",
        _ => failure.message(),
    })
}
