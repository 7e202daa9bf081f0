//! Writes one attempt's output, up to the limits.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::SystemTime;

use bytesize::ByteSize;
use tokio::sync::watch;

use super::{BLOCK_BYTES, CHECKSUM_BYTES, Finished, MAGIC, Progress, Store, checksum};
use crate::descriptors;
use crate::frame::{self, HEADER_BYTES, Kind};

/// Room that is always reserved for a cut and an end.
const CLOSING_BYTES: u64 = 256;

/// What was kept of an attempt's output.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Written {
    pub(crate) stdout_bytes: u64,
    pub(crate) stderr_bytes: u64,
    /// Why the rest was dropped.
    pub(crate) cut: Option<String>,
}

/// Its calls block. Followers wait for more until it is dropped.
pub(crate) struct Writer {
    store: Store,
    name: Arc<str>,
    file: Option<File>,
    progress: watch::Sender<Progress>,
    reserved: u64,
    written: Written,
}

impl Store {
    /// Begins the output called `name`, which is a plain file name. Nothing touches the disk until there is output.
    pub(crate) fn writer(&self, name: &str) -> Writer {
        let (name, (progress, follower)) = (Arc::<str>::from(name), watch::channel(Progress::default()));
        self.0.ledger.lock().live.insert(name.clone(), follower);
        Writer { store: self.clone(), name, file: None, progress, reserved: 0, written: Written::default() }
    }
}

impl Writer {
    /// An attempt whose start was never recorded leaves its number, and so its name, to the next.
    pub(crate) fn discard_predecessor(&self) {
        if std::fs::remove_file(self.store.path(&self.name)).is_err() {
            return;
        }
        // Left in the ledger, its eviction would delete this attempt's file.
        let mut ledger = self.store.0.ledger.lock();
        let place = ledger.finished.iter().rposition(|file| file.name == self.name);
        if let Some(stale) = place.and_then(|place| ledger.finished.remove(place)) {
            ledger.used_bytes -= stale.bytes;
        }
    }

    pub(crate) fn write(&mut self, stream: Kind, data: &[u8]) {
        if self.written.cut.is_none()
            && let Err(why) = self.keep(stream, data)
        {
            self.cut(why);
        }
    }

    /// Notes that the output is not whole, and keeps no more of it. The first cause stands.
    pub(crate) fn cut(&mut self, why: String) {
        if self.written.cut.is_some() {
            return;
        }
        if self.append(Kind::Cut, why.as_bytes()).is_err() {
            self.progress.send_modify(|progress| progress.unmarked_cut = Some(why.clone()));
        }
        self.written.cut = Some(why);
    }

    pub(crate) fn finish(mut self) -> Written {
        // Without its end, readers report the file as incomplete, as they must if it lacks the mark of its cut.
        if self.file.is_some() && self.progress.borrow().unmarked_cut.is_none() {
            let _ = self.append(Kind::End, &[]);
        }
        std::mem::take(&mut self.written)
    }

    fn keep(&mut self, stream: Kind, data: &[u8]) -> Result<(), String> {
        let limits = self.store.0.limits;
        let room = limits.task_bytes - self.written.stdout_bytes - self.written.stderr_bytes;
        let kept = &data[..data.len().min(usize::try_from(room).unwrap_or(usize::MAX))];
        let needed =
            self.progress.borrow().length + (HEADER_BYTES + kept.len() + CHECKSUM_BYTES) as u64 + CLOSING_BYTES;
        let more = needed.next_multiple_of(BLOCK_BYTES).saturating_sub(self.reserved);
        if more > 0 && !self.store.disk_has_room(more) {
            return Err(
                "the executor's disk is nearly full; free some space, or forget ended jobs with `tidegate job delete`"
                    .into(),
            );
        }
        if more > 0 && !self.store.reserve(more) {
            return Err(format!(
                "running tasks filled the executor's --max-total-output of {}",
                ByteSize(limits.total_bytes)
            ));
        }
        self.reserved += more;
        self.append(stream, kept).map_err(|error| format!("the executor cannot write to its disk: {error}"))?;
        *(if stream == Kind::Stdout { &mut self.written.stdout_bytes } else { &mut self.written.stderr_bytes }) +=
            kept.len() as u64;
        if kept.len() < data.len() {
            return Err(format!("it reached the executor's --max-task-output of {}", ByteSize(limits.task_bytes)));
        }
        Ok(())
    }

    fn append(&mut self, kind: Kind, payload: &[u8]) -> io::Result<()> {
        let length = self.progress.borrow().length;
        let mut bytes = if length == 0 { MAGIC.to_vec() } else { Vec::new() };
        frame::put(&mut bytes, kind, payload);
        bytes.extend(checksum(kind, payload));
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let path = self.store.path(&self.name);
                none.insert(descriptors::patiently(|| {
                    File::options().create_new(true).append(true).mode(0o600).open(&path)
                })?)
            }
        };
        if let Err(error) = file.write_all(&bytes) {
            // Half a frame would spoil those that follow.
            file.set_len(length)?;
            return Err(error);
        }
        self.progress.send_modify(|progress| progress.length += bytes.len() as u64);
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let bytes = self.progress.borrow().length.next_multiple_of(BLOCK_BYTES);
        let mut ledger = self.store.0.ledger.lock();
        ledger.live.remove(&self.name);
        ledger.used_bytes = ledger.used_bytes - self.reserved + bytes;
        if self.file.is_some() {
            ledger.finished.push_back(Finished { name: self.name.clone(), bytes, at: SystemTime::now() });
        }
    }
}
