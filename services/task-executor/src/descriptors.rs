//! Keeps a lack of file descriptors from costing a task its start or its output.

use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::StartError;

/// A busy slot holds its keeper's socket twice, and an output file.
const PER_SLOT: u64 = 3;
/// For all else in the process: listeners, connections, readers of output and, under `up`, the journal.
const SPARE: u64 = 64;
/// A task cannot be stopped while its thread waits, so the wait has an end.
const WAIT_LIMIT: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_millis(20);

/// Refuses more slots than the process's limit on open files can serve.
pub(crate) fn check_limit(slots: u32) -> Result<(), StartError> {
    let needed = u64::from(slots) * PER_SLOT + SPARE;
    match getrlimit(Resource::Nofile).current {
        Some(limit) if slots > 0 && limit < needed => Err(StartError::FileLimit { slots, needed, limit }),
        _ => Ok(()),
    }
}

pub(crate) fn is_shortage(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

/// Repeats `open` for a while if there is no descriptor for it, as when connections have taken them all. It blocks.
pub(crate) fn patiently<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut outcome = open();
    if outcome.as_ref().is_err_and(is_shortage) {
        tracing::warn!("a task waits for a file descriptor; raise the limit on open files");
        let began = Instant::now();
        while outcome.as_ref().is_err_and(is_shortage) && began.elapsed() < WAIT_LIMIT {
            thread::sleep(PAUSE);
            outcome = open();
        }
    }
    outcome
}
