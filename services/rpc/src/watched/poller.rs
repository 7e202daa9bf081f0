//! Checks every followed file of the process in the background, so that trouble is timed and shown even when nobody calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;

use super::Files;
use crate::metrics::Report;

/// An empty file takes two checks, and those fit in a second.
const INTERVAL: Duration = Duration::from_millis(400);

static FOLLOWED: Mutex<Vec<Weak<dyn Followed>>> = Mutex::new(Vec::new());

pub(super) trait Followed: Send + Sync {
    fn poll(&self);

    /// What is wrong, and whether the value has expired for it.
    fn problem(&self) -> Option<(String, bool)>;
}

impl<T: Send + Sync> Followed for Files<T> {
    fn poll(&self) {
        self.check(Instant::now());
    }

    fn problem(&self) -> Option<(String, bool)> {
        let (state, now) = (self.state.read(), Instant::now());
        if state.is_unchecked(now) {
            return Some((self.hang(), true));
        }
        state.problem().map(|problem| (problem, state.is_expired(now)))
    }
}

pub(super) fn follow(files: Weak<impl Followed + 'static>) -> io::Result<()> {
    static STARTED: Mutex<bool> = Mutex::new(false);
    let mut started = STARTED.lock();
    if !*started {
        thread::Builder::new().name("file-poller".to_owned()).spawn(poll)?;
        *started = true;
    }
    FOLLOWED.lock().push(files);
    Ok(())
}

/// Wakes a reader at each interval. One that is stuck in a read is left to it, and another goes on with the other files.
fn poll() {
    let mut reader = None::<mpsc::SyncSender<()>>;
    loop {
        thread::sleep(INTERVAL);
        if reader.as_ref().is_none_or(|reader| reader.try_send(()).is_err()) {
            // With no room in the channel, a send succeeds only while the reader waits for one.
            let (sender, ticks) = mpsc::sync_channel(0);
            let read = move || std::iter::once(()).chain(ticks).for_each(|()| check_all());
            reader = thread::Builder::new().name("file-reader".to_owned()).spawn(read).ok().map(|_| sender);
        }
    }
}

fn check_all() {
    for files in followed() {
        files.poll();
    }
}

fn followed() -> Vec<Arc<dyn Followed>> {
    let mut all = FOLLOWED.lock();
    all.retain(|files| files.strong_count() > 0);
    all.iter().filter_map(Weak::upgrade).collect()
}

/// Several values may be made from one file, and its problem counts once.
fn distinct_problems() -> BTreeMap<String, bool> {
    followed().iter().filter_map(|files| files.problem()).collect()
}

/// What is wrong with the files of tokens, keys and certificates that this process follows.
pub fn problems() -> Vec<String> {
    distinct_problems().into_keys().collect()
}

/// Names no file, since anyone may read the metrics.
pub(crate) fn report(report: &mut Report) {
    let problems = distinct_problems();
    let help = "Files of tokens, keys and certificates that cannot be used, by the state of what they last held.";
    for (state, is_expired) in [("stale", false), ("expired", true)] {
        let count = problems.values().filter(|expired| **expired == is_expired).count();
        report.gauge("tidegate_unusable_files", help, &[("state", state)], count);
    }
}
