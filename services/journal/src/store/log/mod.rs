//! The replicated log, which is also the write-ahead log: the only file that is synced before an acknowledgement.
//!
//! A change shows in memory at once. One thread then writes all that has queued as one frame, with one sync.

mod index;
pub(super) mod recovery;
mod writer;

use std::io;
use std::ops::Range;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use prost::Message;
use tidegate_proto::internal::journal::v1::{Entry, LogFrame, LogId, Vote};
use tidegate_rpc::metrics::Histogram;
use tokio::sync::oneshot;

use self::index::{Found, Index, Place};
use self::recovery::Recovered;
use self::writer::{Job, Writer};
use crate::disk::{Volume, blocking, frame};

pub(super) const DIRECTORY: &str = "log";
/// Says how far the log was synced. It is itself never synced, so it may say less than is true, but never more.
pub(super) const MARK: &str = "log/synced";
/// A leader commits on its followers' syncs, so only this keeps it from running away from its own disk.
const MAX_UNWRITTEN_BYTES: usize = 32 << 20;

/// Called once everything before it is durable.
pub(crate) type Done = Box<dyn FnOnce(io::Result<()>) + Send>;

#[derive(Clone)]
pub(crate) struct Log {
    index: Arc<Mutex<Index>>,
    jobs: mpsc::Sender<Job>,
    pub(crate) sync_times: Arc<Histogram>,
}

pub(super) fn file_name(number: u64) -> String {
    format!("{DIRECTORY}/{number:020}.log")
}

pub(crate) fn id_of(entry: &Entry) -> LogId {
    entry.id.unwrap_or_default()
}

impl Log {
    pub(super) fn start(volume: &Volume, recovered: Recovered) -> io::Result<Self> {
        let Recovered { index, files, tail, torn } = recovered;
        if let Some(torn) = torn {
            let file = torn.file.display();
            tracing::warn!(%file, offset = torn.offset, "dropped the torn tail of the log, which was never acknowledged");
        }
        let index = Arc::new(Mutex::new(index));
        let writer = Writer::open(volume.clone(), index.clone(), files, tail)?;
        let ((jobs, queue), sync_times) = (mpsc::channel(), writer.sync_times.clone());
        std::thread::Builder::new().name("journal-log".into()).spawn(move || writer.run(&queue))?;
        Ok(Self { index, jobs, sync_times })
    }

    pub(crate) fn vote(&self) -> Option<Vote> {
        self.index.lock().vote
    }

    pub(crate) fn purged(&self) -> Option<LogId> {
        self.index.lock().purged
    }

    pub(crate) fn last(&self) -> Option<LogId> {
        self.index.lock().last()
    }

    pub(crate) fn committed(&self) -> Option<LogId> {
        let index = self.index.lock();
        index.committed.filter(|id| index.holds(*id))
    }

    /// It is stored with the next write.
    pub(crate) fn note_committed(&self, committed: Option<LogId>) {
        self.index.lock().committed = committed;
    }

    pub(crate) async fn save_vote(&self, vote: Vote) -> io::Result<()> {
        self.index.lock().vote = Some(vote);
        self.send(Job::Vote(vote));
        self.synced().await
    }

    pub(crate) async fn append(&self, entries: Vec<Entry>, done: Done) -> io::Result<()> {
        let backlog = {
            let mut index = self.index.lock();
            entries.iter().try_for_each(|entry| index.push_unwritten(entry.clone())).map_err(io::Error::other)?;
            index.unwritten_bytes()
        };
        self.send(Job::Append(entries, done));
        if backlog > MAX_UNWRITTEN_BYTES { self.synced().await } else { Ok(()) }
    }

    pub(crate) fn truncate_from(&self, index: u64) {
        self.index.lock().truncate_from(index);
        self.send(Job::Truncate(index));
    }

    pub(crate) fn purge(&self, through: LogId) {
        self.index.lock().purge(through);
        self.send(Job::Purge(through));
    }

    /// Starts a new file, so that the entries so far can be deleted as a whole.
    pub(super) fn roll(&self) {
        self.send(Job::Roll);
    }

    /// Waits until every change so far is durable.
    pub(crate) async fn synced(&self) -> io::Result<()> {
        self.wait_for(Job::Notify).await
    }

    /// Writes what is left, and ends the writing thread.
    pub(crate) async fn close(&self) -> io::Result<()> {
        self.wait_for(Job::Close).await
    }

    /// The first entries of `range` that the log holds: at least one, and no more once they reach `max_bytes`.
    pub(crate) async fn read(&self, mut range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        let mut loaded: Vec<Entry> = Vec::new();
        while bytes < max_bytes {
            let found = self.index.lock().first_in(&range);
            let entry = match found {
                None => break,
                Some(Found::Cached(entry)) => entry,
                Some(Found::Stored(id, place)) => {
                    if !loaded.iter().any(|entry| id_of(entry) == id) {
                        let place = place.clone();
                        loaded = blocking(move || load(&place, max_bytes)).await?;
                    }
                    let at = loaded.iter().position(|entry| id_of(entry) == id);
                    let at = at.ok_or_else(|| place.file.damage(place.offset, "the frame lacks one of its entries"))?;
                    loaded.drain(..=at).next_back().unwrap_or_default()
                }
            };
            // A purge or a truncation came in between, and the answer must have no hole.
            if !entries.is_empty() && id_of(&entry).index != range.start {
                break;
            }
            range.start = id_of(&entry).index + 1;
            bytes += entry.encoded_len();
            entries.push(entry);
        }
        Ok(entries)
    }

    async fn wait_for(&self, job: fn(Done) -> Job) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        self.send(job(Box::new(move |outcome| drop(done.send(outcome)))));
        outcome.await.unwrap_or_else(|_| Err(io::Error::other("the log is closed")))
    }

    fn send(&self, job: Job) {
        if let Err(mpsc::SendError(job)) = self.jobs.send(job) {
            job.fail(&io::Error::other("the log is closed"));
        }
    }
}

/// The entries of the frame at `place`, and of the sound frames close behind it.
fn load(place: &Place, wanted_bytes: usize) -> io::Result<Vec<Entry>> {
    let bytes = place.file.read_frames(place.offset, wanted_bytes.clamp(frame::HEADER_BYTES, 64 << 10))?;
    let (mut entries, mut at) = (Vec::new(), 0);
    loop {
        match decode(&bytes, at, place.offset + at as u64) {
            Ok((frame, length)) => {
                entries.extend(frame.entries);
                at += length;
            }
            Err(problem) if at == 0 => return Err(place.file.damage(place.offset, problem).into()),
            Err(_) => return Ok(entries),
        }
    }
}

/// The frame at `bytes[at..]`, which is `offset` in its file, and its length.
fn decode(bytes: &bytes::Bytes, at: usize, offset: u64) -> Result<(LogFrame, usize), String> {
    let payload = frame::payload(&bytes[at..], offset).map_err(|flaw| flaw.to_string())?;
    let decoded = LogFrame::decode(bytes.slice_ref(payload)).map_err(|error| error.to_string())?;
    Ok((decoded, frame::HEADER_BYTES + payload.len()))
}
