//! A file system in memory that knows what was synced, and keeps an image of itself after every change.
//!
//! `kill -9` leaves the page cache alone, so only this shows what a power cut would do. Like Linux, it gives up on
//! bytes that it has failed to write: they can still be read, but no later sync makes them durable.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Disk, DiskFile, Mode, Space, Volume};

/// Smaller than any real sector, so that short frames are torn too.
const SECTOR_BYTES: usize = 96;

#[derive(Clone)]
pub(crate) struct Forgetful(Arc<Mutex<State>>);

struct State {
    image: Image,
    history: Vec<Image>,
    capacity: u64,
    syncs_fail: bool,
}

/// The disk at one moment. The first inode is the root.
#[derive(Clone)]
pub(crate) struct Image(Vec<Arc<Inode>>);

/// What becomes of the changes that were not synced.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Crash {
    /// They stay, and are still not durable.
    Kill,
    /// The process ends on a failed sync. The bytes stay, and become durable only if they are written again.
    FailedSync,
    PowerCut,
    /// This seed chooses the sectors and names that reached the disk.
    TornPowerCut(u64),
}

#[derive(Clone, Default)]
struct Inode {
    durable: Contents,
    unsynced: Vec<Change>,
    current: Contents,
}

/// A file has bytes, and a directory has names.
#[derive(Clone, Default)]
struct Contents {
    bytes: Vec<u8>,
    names: BTreeMap<String, usize>,
}

#[derive(Clone)]
enum Change {
    Write(usize, Vec<u8>),
    Truncate(usize),
    /// All or none, like the two halves of a rename.
    Names(Vec<(String, Option<usize>)>),
}

struct Handle {
    state: Arc<Mutex<State>>,
    inode: usize,
}

impl Contents {
    fn apply(&mut self, change: &Change) {
        match change {
            Change::Write(offset, bytes) => {
                self.bytes.resize(self.bytes.len().max(offset + bytes.len()), 0);
                self.bytes[*offset..][..bytes.len()].copy_from_slice(bytes);
            }
            Change::Truncate(len) => self.bytes.resize(*len, 0),
            Change::Names(names) => names.iter().for_each(|(name, inode)| match inode {
                Some(inode) => drop(self.names.insert(name.clone(), *inode)),
                None => drop(self.names.remove(name)),
            }),
        }
    }
}

impl Inode {
    /// Sizes and names stay pending: a file system that fails to write those stops until it is mounted again.
    fn fail_writes(&mut self) {
        for change in std::mem::take(&mut self.unsynced) {
            self.unsynced.push(match change {
                Change::Write(offset, bytes) => Change::Write(offset + bytes.len(), Vec::new()),
                other => other,
            });
        }
    }

    fn sync(&mut self) {
        for change in std::mem::take(&mut self.unsynced) {
            self.durable.apply(&change);
        }
    }
}

impl Image {
    pub(crate) fn after(&self, crash: Crash) -> Forgetful {
        let mut random = match crash {
            Crash::Kill => return Forgetful::of(self.clone()),
            Crash::FailedSync => {
                let mut image = self.clone();
                image.0.iter_mut().for_each(|inode| Arc::make_mut(inode).fail_writes());
                return Forgetful::of(image);
            }
            Crash::PowerCut => None,
            Crash::TornPowerCut(seed) => Some(fastrand::Rng::with_seed(seed)),
        };
        let inodes = self.0.iter().map(|inode| {
            let mut durable = inode.durable.clone();
            let kept = inode.unsynced.iter().filter(|_| random.as_mut().is_some_and(fastrand::Rng::bool));
            kept.for_each(|change| durable.apply(change));
            Arc::new(Inode { current: durable.clone(), durable, unsynced: Vec::new() })
        });
        Forgetful::of(Self(inodes.collect()))
    }

    fn find(&self, path: &Path) -> io::Result<usize> {
        let step = |inode: usize, name: &std::ffi::OsStr| self.0[inode].current.names.get(name.to_str()?).copied();
        path.iter().skip(1).try_fold(0, step).ok_or(ErrorKind::NotFound.into())
    }

    /// The directory that holds `path`, and the name in it.
    fn place(&self, path: &Path) -> io::Result<(usize, String)> {
        Ok((self.find(path.parent().unwrap())?, path.file_name().unwrap().to_str().unwrap().to_owned()))
    }

    fn used(&self, inode: usize) -> u64 {
        let Contents { bytes, names } = &self.0[inode].current;
        bytes.len() as u64 + names.values().map(|&inode| self.used(inode)).sum::<u64>()
    }
}

impl State {
    fn change(&mut self, inode: usize, changes: impl IntoIterator<Item = Change>) {
        let inode = Arc::make_mut(&mut self.image.0[inode]);
        for change in changes {
            inode.current.apply(&change);
            inode.unsynced.push(change);
        }
        self.history.push(self.image.clone());
    }

    fn sync(&mut self, inode: usize) -> io::Result<()> {
        let inode = Arc::make_mut(&mut self.image.0[inode]);
        if self.syncs_fail {
            inode.fail_writes();
            return Err(rustix::io::Errno::IO.into());
        }
        if !inode.unsynced.is_empty() {
            inode.sync();
            self.history.push(self.image.clone());
        }
        Ok(())
    }

    fn find_or_create(&mut self, path: &Path) -> io::Result<usize> {
        self.image.find(path).or_else(|_| {
            let ((directory, name), inode) = (self.image.place(path)?, self.image.0.len());
            self.image.0.push(Arc::default());
            self.change(directory, [Change::Names(vec![(name, Some(inode))])]);
            Ok(inode)
        })
    }

    fn free(&self) -> u64 {
        self.capacity.saturating_sub(self.image.used(0))
    }
}

impl Forgetful {
    pub(crate) fn new() -> Self {
        Self::of(Image(vec![Arc::default()]))
    }

    fn of(image: Image) -> Self {
        Self(Arc::new(Mutex::new(State { history: vec![image.clone()], image, capacity: 1 << 40, syncs_fail: false })))
    }

    pub(crate) fn volume(&self) -> Volume {
        Volume::new(Arc::new(self.clone()), Path::new("/"))
    }

    pub(crate) fn image(&self) -> Image {
        self.0.lock().image.clone()
    }

    /// The disk as it began, and after each step since.
    pub(crate) fn history(&self) -> Vec<Image> {
        self.0.lock().history.clone()
    }

    pub(crate) fn steps(&self) -> usize {
        self.0.lock().history.len() - 1
    }

    /// As if another program filled the disk up to so many free bytes, or gave space back.
    pub(crate) fn set_free(&self, bytes: u64) {
        let mut state = self.0.lock();
        state.capacity = state.image.used(0) + bytes;
    }

    pub(crate) fn set_syncs_fail(&self, fail: bool) {
        self.0.lock().syncs_fail = fail;
    }

    /// As if the kernel failed to write a closed file in the background, and then evicted it along with the error.
    pub(crate) fn lose_writes(&self, path: &str) {
        let image = &mut self.0.lock().image;
        let inode = image.find(Path::new(path)).unwrap();
        let inode = Arc::make_mut(&mut image.0[inode]);
        inode.fail_writes();
        inode.sync();
        inode.current = inode.durable.clone();
    }
}

impl Disk for Forgetful {
    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn DiskFile>> {
        let mut state = self.0.lock();
        let inode = if mode == Mode::Write { state.find_or_create(path) } else { state.image.find(path) }?;
        Ok(Box::new(Handle { state: self.0.clone(), inode }))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<String>> {
        let image = &self.0.lock().image;
        Ok(image.0[image.find(directory)?].current.names.keys().cloned().collect())
    }

    fn create_directory(&self, directory: &Path) -> io::Result<()> {
        self.0.lock().find_or_create(directory).map(drop)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        let inode = state.image.find(directory)?;
        state.sync(inode)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        let (inode, from, to) = (state.image.find(from)?, state.image.place(from)?, state.image.place(to)?);
        let (unlink, link) = ((from.1, None), (to.1, Some(inode)));
        if from.0 == to.0 {
            state.change(from.0, [Change::Names(vec![unlink, link])]);
        } else {
            state.change(to.0, [Change::Names(vec![link])]);
            state.change(from.0, [Change::Names(vec![unlink])]);
        }
        Ok(())
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut state = self.0.lock();
        let (directory, name) = state.image.find(path).and(state.image.place(path))?;
        state.change(directory, [Change::Names(vec![(name, None)])]);
        Ok(())
    }

    fn space(&self, _: &Path) -> io::Result<Space> {
        let state = self.0.lock();
        Ok(Space { free: state.free(), total: state.capacity })
    }
}

impl DiskFile for Handle {
    fn len(&self) -> io::Result<u64> {
        Ok(self.state.lock().image.0[self.inode].current.bytes.len() as u64)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let state = self.state.lock();
        io::Read::read(&mut state.image.0[self.inode].current.bytes.get(offset as usize..).unwrap_or_default(), buffer)
    }

    /// Like a real disk, it writes what fits before it fails.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (len, mut state) = (self.len()?, self.state.lock());
        let fits = bytes.len().min((len + state.free()).saturating_sub(offset) as usize);
        if fits > 0 {
            let sectors = bytes[..fits].chunks(SECTOR_BYTES).zip((offset as usize..).step_by(SECTOR_BYTES));
            state.change(self.inode, sectors.map(|(sector, offset)| Change::Write(offset, sector.to_vec())));
        }
        if fits == bytes.len() { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.state.lock().change(self.inode, [Change::Truncate(len as usize)]);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.state.lock().sync(self.inode)
    }
}

#[test]
fn a_power_cut_keeps_bytes_only_after_their_sync_and_a_name_only_after_its_directorys() {
    let disk = Forgetful::new();
    let left = |crash| disk.image().after(crash).volume().open("f").unwrap().map(|file| file.read_all().unwrap());
    let file = disk.volume().open_to_write("f").unwrap();
    file.write_at(b"one", 0).and_then(|()| file.sync()).unwrap();
    assert_eq!(left(Crash::PowerCut), None);
    disk.volume().sync_directory("").and_then(|()| file.write_at(b"two", 3)).unwrap();
    assert_eq!(left(Crash::PowerCut).unwrap(), "one");
    assert_eq!(left(Crash::Kill).unwrap(), "onetwo");
}

#[test]
fn bytes_whose_sync_failed_can_be_read_but_last_only_if_they_are_written_again() {
    let disk = Forgetful::new();
    let left = |crash| disk.image().after(crash).volume().open("f").unwrap().unwrap().read_all().unwrap();
    let file = disk.volume().open_to_write("f").unwrap();
    disk.volume().sync_directory("").and_then(|()| file.write_at(b"one two", 0)).unwrap();
    disk.set_syncs_fail(true);
    file.sync().unwrap_err();
    disk.set_syncs_fail(false);
    let file = disk.volume().open_to_write("f").unwrap();
    file.write_at(b"two", 4).and_then(|()| file.sync()).unwrap();
    assert_eq!(left(Crash::Kill), "one two");
    assert_eq!(left(Crash::PowerCut), "\0\0\0\0two");
}
