//! A data directory, and the policy for its faults: a write waits for space, and a failed sync is final.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;

use super::{Damage, Disk, DiskFile, Mode, Space, frame};

const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// Names are relative to the directory. Every error names its file.
#[derive(Clone)]
pub(crate) struct Volume(Arc<Shared>);

struct Shared {
    disk: Arc<dyn Disk>,
    root: PathBuf,
    patient: AtomicBool,
    waiting_writes: AtomicUsize,
    failure: watch::Sender<Option<String>>,
}

pub(crate) struct File {
    volume: Volume,
    path: PathBuf,
    file: Box<dyn DiskFile>,
}

impl Volume {
    pub(crate) fn new(disk: Arc<dyn Disk>, root: &Path) -> Self {
        let (patient, waiting_writes, failure) = Default::default();
        Self(Arc::new(Shared { disk, root: root.to_owned(), patient, waiting_writes, failure }))
    }

    /// Makes a directory in this one, as a volume of its own.
    pub(crate) fn below(&self, name: &str) -> io::Result<Self> {
        self.create_directory(name)?;
        Ok(Self::new(self.0.disk.clone(), &self.0.root.join(name)))
    }

    /// Whether a write that lacks space or a file descriptor waits for it, as a serving node's must, or fails.
    pub(crate) fn set_patient(&self, patient: bool) {
        self.0.patient.store(patient, Ordering::Relaxed);
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.0.waiting_writes.load(Ordering::Relaxed) > 0
    }

    /// Waits for a sync to fail, and says which.
    pub(crate) async fn failed(&self) -> String {
        let mut failure = self.0.failure.subscribe();
        failure.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone()).unwrap_or_default()
    }

    /// Notes that something written has not reached the disk. No sync succeeds from then on.
    pub(crate) fn fail(&self, error: io::Error) -> io::Error {
        self.0.failure.send_replace(Some(error.to_string()));
        error
    }

    pub(crate) fn root(&self) -> &Path {
        &self.0.root
    }

    pub(crate) fn damage(&self, name: &str, offset: u64, problem: impl Into<String>) -> Damage {
        Damage { file: self.0.root.join(name), offset, problem: problem.into() }
    }

    pub(crate) fn space(&self) -> io::Result<Space> {
        self.0.disk.space(self.root()).map_err(context("measure", self.root()))
    }

    /// `None` if there is no such file.
    pub(crate) fn open(&self, name: &str) -> io::Result<Option<File>> {
        let path = self.0.root.join(name);
        match self.patiently("open", &path, || self.0.disk.open(&path, Mode::Read)) {
            Ok(file) => Ok(Some(File { volume: self.clone(), path, file })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn open_to_write(&self, name: &str) -> io::Result<File> {
        let path = self.0.root.join(name);
        let file = self.patiently("write", &path, || self.0.disk.open(&path, Mode::Write))?;
        Ok(File { volume: self.clone(), path, file })
    }

    /// In order. A directory that does not exist is empty.
    pub(crate) fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        let path = self.0.root.join(directory);
        let mut names = match self.patiently("list", &path, || self.0.disk.list(&path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            names => names?,
        };
        names.sort();
        Ok(names)
    }

    pub(crate) fn create_directory(&self, name: &str) -> io::Result<()> {
        let path = self.0.root.join(name);
        self.patiently("create", &path, || self.0.disk.create_directory(&path))?;
        self.sync_directory("")
    }

    pub(crate) fn sync_directory(&self, name: &str) -> io::Result<()> {
        let path = self.0.root.join(name);
        self.sync(&path, || self.0.disk.sync_directory(&path))
    }

    pub(crate) fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (self.0.root.join(from), self.0.root.join(to));
        self.patiently("rename", &from, || self.0.disk.rename(&from, &to))
    }

    pub(crate) fn remove(&self, name: &str) -> io::Result<()> {
        let path = self.0.root.join(name);
        match self.0.disk.remove(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(context("remove", &path)(error)),
            _ => Ok(()),
        }
    }

    /// Replaces a file with one document. After a crash it holds the old or the new.
    pub(crate) fn save(&self, name: &str, document: &[u8]) -> io::Result<()> {
        let draft = format!("{name}.new");
        let file = self.open_to_write(&draft)?;
        file.truncate(0)?;
        file.write_at(&frame::encode_document(document, 0), 0)?;
        file.sync()?;
        self.rename(&draft, name)?;
        self.sync_directory("")
    }

    /// The message that [`Self::save`] wrote, if the file exists.
    pub(crate) fn load<M: prost::Message + Default>(&self, name: &str) -> io::Result<Option<M>> {
        let Some(file) = self.open(name)? else { return Ok(None) };
        let bytes = file.read_all()?;
        let mut reader = frame::Reader::new(&bytes[..], &file.path);
        let message = reader.document()?;
        reader.end()?;
        Ok(Some(message))
    }

    fn patiently<T>(&self, action: &str, path: &Path, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let worth_a_wait = |outcome: &io::Result<T>| {
            outcome.as_ref().is_err_and(is_shortage) && self.0.patient.load(Ordering::Relaxed)
        };
        let mut outcome = attempt();
        if let (true, Err(error)) = (worth_a_wait(&outcome), &outcome) {
            tracing::error!("cannot {action} {}: {error}; writes wait until there is room", path.display());
            self.0.waiting_writes.fetch_add(1, Ordering::Relaxed);
            while worth_a_wait(&outcome) {
                std::thread::sleep(SHORTAGE_PAUSE);
                outcome = attempt();
            }
            self.0.waiting_writes.fetch_sub(1, Ordering::Relaxed);
        }
        outcome.map_err(context(action, path))
    }

    /// The kernel may drop the pages that it failed to write, so a later sync that succeeds would prove nothing.
    fn sync(&self, path: &Path, mut sync: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        if let Some(earlier) = &*self.0.failure.borrow() {
            return Err(io::Error::other(earlier.clone()));
        }
        // A directory is opened to be synced, and that alone may be tried again.
        let attempt = || match sync() {
            Err(error) if lacks_descriptor(&error) => Err(error),
            outcome => Ok(outcome),
        };
        self.patiently("open", path, attempt)?.map_err(context("sync", path)).map_err(|error| self.fail(error))
    }
}

impl File {
    pub(crate) fn damage(&self, offset: u64, problem: impl Into<String>) -> Damage {
        Damage { file: self.path.clone(), offset, problem: problem.into() }
    }

    pub(crate) fn len(&self) -> io::Result<u64> {
        self.file.len().map_err(context("measure", &self.path))
    }

    /// Fewer than `len` bytes only at the end of the file.
    pub(crate) fn read_at(&self, offset: u64, len: usize) -> io::Result<Bytes> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            match self.file.read_at(&mut bytes[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.damage(offset, format!("it cannot be read: {error}")).into()),
            }
        }
        bytes.truncate(filled);
        Ok(bytes.into())
    }

    pub(crate) fn read_all(&self) -> io::Result<Bytes> {
        self.read_at(0, self.len()? as usize)
    }

    /// The bytes from `offset`: `len` of them, or more if the frame there is longer.
    pub(crate) fn read_frames(&self, offset: u64, len: usize) -> io::Result<Bytes> {
        let bytes = self.read_at(offset, len)?;
        match frame::length(&bytes, offset) {
            Ok(needed) if needed > len => self.read_at(offset, needed),
            _ => Ok(bytes),
        }
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.volume.patiently("write", &self.path, || self.file.write_at(bytes, offset))
    }

    /// A write that is only an optimisation, and so does not wait for space. It says whether it was made.
    pub(crate) fn try_write_at(&self, bytes: &[u8], offset: u64) -> bool {
        self.file.write_at(bytes, offset).is_ok()
    }

    pub(crate) fn truncate(&self, len: u64) -> io::Result<()> {
        self.volume.patiently("truncate", &self.path, || self.file.truncate(len))
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.volume.sync(&self.path, || self.file.sync())
    }
}

pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge)
        || lacks_descriptor(error)
}

fn lacks_descriptor(error: &io::Error) -> bool {
    matches!(rustix::io::Errno::from_io_error(error), Some(rustix::io::Errno::MFILE | rustix::io::Errno::NFILE))
}

fn context(action: &str, path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}
