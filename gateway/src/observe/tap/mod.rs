//! Live calls, for an operator to watch.
//!
//! A call only copies bytes into a [`Recording`] for each tap that wants it, and gives up where a tap is full. All else
//! is done by that tap's reader. With no tap open, a call costs one load of a counter.

mod reader;
mod recording;
mod report;
mod splitter;
mod watch;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use gateway_transport::quota::Quota;
use http::HeaderName;
use parking_lot::Mutex;
use tidegate_rpc::Reason;
use tidegate_rpc::call_filter::MethodGlob;
use tonic::{Code, Status};

pub(crate) use self::reader::Reader;
use self::recording::{Recording, Side};
pub(crate) use self::watch::Watch;

const MAX_TAPS: usize = 8;
/// For each tap, the calls that are under way or wait to be shown.
const MAX_CALLS: usize = 2048;
/// For each tap, their metadata and messages.
const MAX_BYTES: usize = 16 << 20;
/// About what a call's metadata takes.
const LEAST_ROOM_BYTES: usize = 4 << 10;
/// A larger message is shown by its size alone.
const MAX_MESSAGE_BYTES: usize = 64 << 10;

pub(crate) struct Taps {
    places: Arc<Quota>,
    open: ArcSwap<Vec<Arc<Tap>>>,
    /// The metadata that the configuration makes secret.
    secrets: ArcSwap<HashSet<HeaderName>>,
}

pub(crate) struct Filter {
    pub(crate) method: MethodGlob,
    pub(crate) backend: Option<String>,
    /// Empty fits all.
    pub(crate) codes: Vec<Code>,
}

struct Tap {
    filter: Filter,
    room: Arc<Quota>,
    bytes: Arc<Quota>,
    /// What the reader has to look at. A call that is wanted only for its code comes here once it has ended.
    waiting: Mutex<Vec<Arc<Mutex<Recording>>>>,
    dropped: AtomicU64,
}

impl Taps {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { places: Quota::new(MAX_TAPS), open: ArcSwap::default(), secrets: ArcSwap::default() })
    }

    pub(crate) fn any(&self) -> bool {
        self.places.used() > 0
    }

    /// Whether some tap could take a new call. One whose reader has stalled cannot, and so costs calls next to nothing.
    pub(crate) fn have_room(&self) -> bool {
        let has_room = |tap: &Arc<Tap>| tap.room.used() < MAX_CALLS && tap.bytes.used() + LEAST_ROOM_BYTES <= MAX_BYTES;
        self.any() && self.open.load().iter().any(has_room)
    }

    /// Counts a call to `path` for which no tap had room.
    pub(crate) fn miss(&self, path: &str) {
        if self.any() {
            for tap in self.open.load().iter().filter(|tap| tap.filter.method.matches(path)) {
                tap.dropped.fetch_add(1, Relaxed);
            }
        }
    }

    pub(crate) fn keep_secret(&self, names: HashSet<HeaderName>) {
        self.secrets.store(Arc::new(names));
    }

    /// The tap closes when its reader is dropped.
    pub(crate) fn open(self: &Arc<Self>, filter: Filter) -> Result<Reader, Status> {
        let full =
            || Reason::TooManyTaps.error(format!("this gateway has its limit of {MAX_TAPS} taps open; close one"));
        let place = self.places.take(1).ok_or_else(full)?;
        let (room, bytes) = (Quota::new(MAX_CALLS), Quota::new(MAX_BYTES));
        let tap = Arc::new(Tap { filter, room, bytes, waiting: Mutex::default(), dropped: AtomicU64::new(0) });
        self.open.rcu(|open| open.iter().chain([&tap]).cloned().collect::<Vec<_>>());
        Ok(Reader::new(self.clone(), tap, place))
    }

    fn close(&self, tap: &Arc<Tap>) {
        self.open.rcu(|open| open.iter().filter(|it| !Arc::ptr_eq(it, tap)).cloned().collect::<Vec<_>>());
        // Streams that it was watching go on, and must keep nothing more.
        tap.bytes.set_limit(0);
        tap.waiting.lock().clear();
    }
}
