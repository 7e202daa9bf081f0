//! The manager's own journal.

mod framing;

use std::time::Duration;

use futures_util::stream::BoxStream;
use tidegate_client::journal::{Journals, SYSTEM_SERVICE};
use tidegate_proto::journal::v1::{AppendRequest, JournalInfo, NewEpochResponse, ReadRequest, Record};
use tidegate_rpc::{Address, Class, Peers, random_id, retry};
use tonic::{Code, Status};

pub(crate) use self::framing::Joiner;

pub(crate) const NAME: &str = "resource-manager";
const RECORD_BYTES: usize = 1 << 20;
const RECORDS_PER_APPEND: usize = 4;
/// After this, a node is taken to be frozen and another is tried.
const CALL_LIMIT: Duration = Duration::from_secs(2);
/// How long a write is tried before the manager stands down.
const WRITE_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub(crate) struct Journal {
    calls: Journals,
    writes: Journals,
    reads: Journals,
}

impl Journal {
    pub(crate) fn new(peers: &Peers, addresses: Vec<Address>) -> Self {
        let channel = peers.channel(SYSTEM_SERVICE, addresses);
        // The lease rides on these calls, so a flood of users' appends must not delay them.
        let calls = channel.clone().class(Class::Control).timeout(CALL_LIMIT);
        let writes = Journals::system(calls.clone().without_repeats());
        Self { calls: Journals::system(calls), writes, reads: Journals::system(channel) }
    }

    /// Makes the journal if this is the cluster's first start.
    pub(crate) async fn info(&self) -> Result<JournalInfo, Status> {
        match self.calls.get(NAME).await {
            Err(status) if status.code() == Code::NotFound => self.calls.ensure(NAME).await?,
            outcome => return outcome,
        }
        self.calls.get(NAME).await
    }

    pub(crate) fn follow(&self, from_sequence: u64) -> BoxStream<'static, Result<Vec<Record>, Status>> {
        self.reads.read(ReadRequest { journal: NAME.into(), from_sequence, follow: true, ..Default::default() })
    }

    /// Fences every other manager.
    pub(crate) async fn take(&self) -> Result<Writer, Status> {
        let NewEpochResponse { epoch, last_sequence } = self.calls.new_epoch(NAME).await?;
        Ok(Writer { journals: self.writes.clone(), epoch, last_sequence, snapshot_start: 0 })
    }
}

/// The right to append, until another manager takes it.
pub(crate) struct Writer {
    journals: Journals,
    pub(crate) epoch: u64,
    pub(crate) last_sequence: u64,
    snapshot_start: u64,
}

impl Writer {
    pub(crate) async fn append(&mut self, entry: &[u8]) -> Result<(), Status> {
        let mut records = framing::split(entry, RECORD_BYTES).peekable();
        while records.peek().is_some() {
            let request = AppendRequest {
                journal: NAME.into(),
                epoch: self.epoch,
                records: records.by_ref().take(RECORDS_PER_APPEND).collect(),
                request_id: random_id(),
                expected_sequence: self.last_sequence + 1,
            };
            self.last_sequence = persist(|| self.journals.append(request.clone())).await?.last_sequence;
        }
        Ok(())
    }

    /// Starts a segment, since only whole segments can be purged.
    pub(crate) async fn begin_snapshot(&mut self) -> Result<(), Status> {
        persist(|| self.journals.finalize(NAME, self.epoch)).await?;
        self.snapshot_start = self.last_sequence + 1;
        Ok(())
    }

    pub(crate) async fn end_snapshot(&mut self) -> Result<(), Status> {
        let first_sequence = persist(|| self.journals.purge(NAME, self.epoch, self.snapshot_start)).await?;
        tracing::info!(first_sequence, "wrote a snapshot, and purged the journal before it");
        Ok(())
    }
}

/// Repeats a write through an election or a slow disk.
async fn persist<T: Send, F: Future<Output = Result<T, Status>> + Send>(
    write: impl Fn() -> F + Clone + Send,
) -> Result<T, Status> {
    retry::persist(WRITE_PATIENCE, &[Code::Unavailable, Code::DeadlineExceeded, Code::ResourceExhausted], write).await
}
