//! Stored bytes that are not what was written.

use std::io;
use std::path::PathBuf;

/// A place where a file is not what was written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is damaged at offset {offset}: {problem}", file.display())]
pub struct Damage {
    /// The file.
    pub file: PathBuf,
    /// The start of the first frame that cannot be trusted.
    pub offset: u64,
    /// What is wrong there.
    pub problem: String,
}

impl Damage {
    /// The damage that `error` reports, if it is of that kind.
    pub(crate) fn of(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<Damage> for io::Error {
    fn from(damage: Damage) -> Self {
        Self::new(io::ErrorKind::InvalidData, damage)
    }
}
