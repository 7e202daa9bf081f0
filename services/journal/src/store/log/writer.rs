//! The thread that writes the log: one frame and one sync for all that has queued.
//!
//! A frame is synced before the next is begun. So after a crash only the last can be torn, and recovery relies on it.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use prost::Message;
use tidegate_proto::internal::journal::v1::{Entry, LogFrame, LogId, Vote};
use tidegate_rpc::metrics::Histogram;

use super::index::{Index, Place};
use super::recovery::Tail;
use super::{DIRECTORY, Done, MARK, file_name, id_of};
use crate::disk::{File, Volume, frame};

const FILE_BYTES: u64 = 16 << 20;
const FRAME_BYTES: usize = 4 << 20;
/// A sync is much cheaper when it changes no file size, so small frames overwrite zeros that were written ahead.
const MAX_PADDING: u64 = 1 << 20;
const MAX_PADDED_FRAME: usize = 64 << 10;

pub(super) enum Job {
    Append(Vec<Entry>, Done),
    Vote(Vote),
    Truncate(u64),
    Purge(LogId),
    Roll,
    Notify(Done),
    Close(Done),
}

pub(in crate::store) struct LogFile {
    pub(super) number: u64,
    /// The highest that was ever written to it.
    pub(super) last_index: Option<u64>,
}

pub(super) struct Writer {
    volume: Volume,
    index: Arc<Mutex<Index>>,
    older: VecDeque<LogFile>,
    current: LogFile,
    file: Arc<File>,
    mark: File,
    end: u64,
    padded_end: u64,
    /// The next frame. Its vote and `purged` carry over, so that the newest file alone holds them.
    next: LogFrame,
    next_bytes: usize,
    changed: bool,
    waiting: Vec<Done>,
    pub(super) sync_times: Arc<Histogram>,
}

impl Job {
    pub(super) fn fail(self, error: &io::Error) {
        if let Self::Append(_, done) | Self::Notify(done) | Self::Close(done) = self {
            done(Err(copy(error)));
        }
    }
}

impl Writer {
    pub(super) fn open(
        volume: Volume,
        index: Arc<Mutex<Index>>,
        mut older: VecDeque<LogFile>,
        tail: Tail,
    ) -> io::Result<Self> {
        volume.create_directory(DIRECTORY)?;
        let current = older.pop_back().unwrap_or(LogFile { number: 1, last_index: None });
        let file = Arc::new(volume.open_to_write(&file_name(current.number))?);
        // What the last process wrote can be read back without having reached the disk. A sync alone is not enough:
        // Linux marks the pages of a failed sync as clean, and writes them only if they are written to again.
        file.write_at(&tail.frames, tail.offset)?;
        let end = tail.offset + tail.frames.len() as u64;
        file.truncate(end)?;
        file.sync()?;
        // A new file, since the kernel would report an old failure to write the last one at our own stop.
        volume.remove(MARK)?;
        let mark = volume.open_to_write(MARK)?;
        volume.sync_directory(DIRECTORY)?;
        let next = {
            let index = index.lock();
            LogFrame { vote: index.vote, purged: index.purged, ..LogFrame::default() }
        };
        let (next_bytes, changed, waiting, sync_times) = Default::default();
        let writer = Self {
            volume,
            index,
            older,
            current,
            file,
            mark,
            end,
            padded_end: end,
            next,
            next_bytes,
            changed,
            waiting,
            sync_times,
        };
        writer.write_mark();
        Ok(writer)
    }

    pub(super) fn run(mut self, queue: &mpsc::Receiver<Job>) {
        let Err(error) = self.serve(queue) else { return };
        self.waiting.drain(..).for_each(|done| done(Err(copy(&error))));
        drop(self);
        queue.iter().for_each(|job| job.fail(&error));
    }

    fn serve(&mut self, queue: &mpsc::Receiver<Job>) -> io::Result<()> {
        while let Ok(first) = queue.recv() {
            for job in [first].into_iter().chain(queue.try_iter()) {
                match job {
                    Job::Append(entries, done) => {
                        self.waiting.push(done);
                        self.next_bytes += entries.iter().map(Entry::encoded_len).sum::<usize>();
                        self.next.entries.extend(entries);
                        self.changed = true;
                    }
                    Job::Vote(vote) => (self.next.vote, self.changed) = (Some(vote), true),
                    Job::Truncate(index) => {
                        self.commit()?;
                        (self.next.truncate_from, self.changed) = (Some(index), true);
                    }
                    Job::Purge(through) => self.purge(through)?,
                    Job::Roll => self.commit().and_then(|()| self.roll())?,
                    Job::Notify(done) => self.waiting.push(done),
                    Job::Close(done) => {
                        done(self.close());
                        return Ok(());
                    }
                }
                if self.next_bytes >= FRAME_BYTES {
                    self.commit()?;
                }
            }
            self.commit()?;
        }
        Ok(())
    }

    fn commit(&mut self) -> io::Result<()> {
        if self.changed {
            if self.end >= FILE_BYTES {
                self.roll()?;
            }
            self.write_frame()?;
        }
        self.waiting.drain(..).for_each(|done| done(Ok(())));
        Ok(())
    }

    fn write_frame(&mut self) -> io::Result<()> {
        self.next.file_number = self.current.number;
        self.next.committed = self.index.lock().committed;
        let mut bytes = Vec::with_capacity(self.next_bytes + 256);
        frame::push(&mut bytes, self.end, |payload| self.next.encode(payload).expect("a vector grows"));
        self.file.write_at(&bytes, self.end)?;
        let place = Place { file: self.file.clone(), offset: self.end };
        self.end += bytes.len() as u64;
        if self.end > self.padded_end && bytes.len() <= MAX_PADDED_FRAME {
            let padding = (self.end / 4).min(MAX_PADDING);
            self.file.try_write_at(&vec![0; padding as usize], self.end);
            self.padded_end = self.end + padding;
        }
        let began = Instant::now();
        self.file.sync()?;
        self.sync_times.observe(began.elapsed());
        self.write_mark();

        self.index.lock().note_written(&self.next.entries, &place);
        self.current.last_index = self.current.last_index.max(self.next.entries.last().map(|last| id_of(last).index));
        self.next.entries.clear();
        (self.next.truncate_from, self.next_bytes, self.changed) = (None, 0, false);
        Ok(())
    }

    fn write_mark(&self) {
        let mut bytes = Vec::with_capacity(32);
        frame::push(&mut bytes, 0, |mark| {
            mark.extend([self.current.number, self.end].map(u64::to_be_bytes).as_flattened())
        });
        self.mark.try_write_at(&bytes, 0);
    }

    fn roll(&mut self) -> io::Result<()> {
        if self.end == 0 {
            return Ok(());
        }
        self.trim()?;
        let number = self.current.number + 1;
        self.file = Arc::new(self.volume.open_to_write(&file_name(number))?);
        self.volume.sync_directory(DIRECTORY)?;
        self.older.push_back(std::mem::replace(&mut self.current, LogFile { number, last_index: None }));
        (self.end, self.padded_end) = (0, 0);
        Ok(())
    }

    fn trim(&self) -> io::Result<()> {
        self.file.truncate(self.end)?;
        self.file.sync()
    }

    fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.commit()?;
        (self.next.purged, self.changed) = (Some(through), true);
        self.commit()?;
        // One at a time and oldest first, so that a crash leaves no gap between the files.
        while let Some(file) = self.older.pop_front_if(|file| file.last_index <= Some(through.index)) {
            self.volume.remove(&file_name(file.number))?;
            self.volume.sync_directory(DIRECTORY)?;
        }
        Ok(())
    }

    fn close(&mut self) -> io::Result<()> {
        self.commit()?;
        self.trim()?;
        self.mark.sync()
    }
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
