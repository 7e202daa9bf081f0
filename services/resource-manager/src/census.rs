//! Counts the work in a manager's journal, with nothing running.

use std::io;

use crate::journal::{self, Joiner};
use crate::state::State;

/// The state that the records so far amount to.
#[derive(Default)]
pub struct Census {
    joiner: Joiner,
    state: State,
}

impl Census {
    /// The name of the journal to read.
    pub const JOURNAL: &str = journal::NAME;

    /// Takes in the journal's next record.
    pub fn read(&mut self, record: &[u8]) -> io::Result<()> {
        let entry = self.joiner.push(record).map_err(io::Error::other)?;
        entry.map_or(Ok(()), |entry| self.state.replay(entry).map_err(io::Error::other))
    }

    /// Leaves out the ended jobs that `is_archived`, since a job is in both places for a moment.
    pub fn skip_archived(&mut self, is_archived: impl Fn(u64) -> io::Result<bool>) -> io::Result<()> {
        for number in &self.state.index.ended {
            if is_archived(*number)? {
                self.state.jobs.remove(number);
            }
        }
        Ok(())
    }

    /// The durable calls that have not ended, and those that have but are not yet in the archive.
    pub fn calls(&self) -> (u64, u64) {
        let (pending, ended) = self.count(true);
        (pending + self.state.index.parked.len(), ended)
    }

    /// The same for other jobs.
    pub fn jobs(&self) -> (u64, u64) {
        self.count(false)
    }

    fn count(&self, calls: bool) -> (u64, u64) {
        let jobs = || self.state.jobs.values().filter(|job| job.is_durable_call() == calls);
        let ended = jobs().filter(|job| job.has_ended()).count() as u64;
        (jobs().count() as u64 - ended, ended)
    }
}
