//! Reads a small file that may hold secrets.

use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::text;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A file that cannot be used. The message never quotes it, for it may hold secrets.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use {}: {problem}", path.display())]
pub struct FileError {
    path: PathBuf,
    problem: String,
    /// The file is missing, or has nothing but space and comments.
    pub(super) is_gone: bool,
}

impl FileError {
    /// A `problem` with the file at `path`.
    pub fn new(path: impl Into<PathBuf>, problem: impl Display) -> Self {
        Self { path: path.into(), problem: problem.to_string(), is_gone: false }
    }
}

/// A file as it was read.
#[derive(PartialEq, Eq)]
pub struct Contents {
    path: PathBuf,
    bytes: Vec<u8>,
}

impl Contents {
    /// Reads a small file.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
            Ok(length) if length as u64 > MAX_FILE_BYTES => Err(FileError::new(path, "it is larger than 16 MiB")),
            Ok(_) => match text::decode_bytes(&bytes) {
                Ok(decoded) => Ok(Self { path: path.to_owned(), bytes: decoded.into_owned() }),
                Err(_) => Err(FileError::new(path, "it is not UTF-8 text")),
            },
            Err(error) => {
                Err(FileError { is_gone: error.kind() == ErrorKind::NotFound, ..FileError::new(path, error) })
            }
        }
    }

    /// Its bytes, without a byte order mark.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Its text, without a byte order mark.
    pub fn text(&self) -> Result<&str, FileError> {
        str::from_utf8(self.bytes()).map_err(|_| self.error("it is not UTF-8 text"))
    }

    /// A `problem` with this file.
    pub fn error(&self, problem: impl Display) -> FileError {
        let mut lines = self.bytes().split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
        FileError { is_gone: lines.all(|line| matches!(line, [] | [b'#', ..])), ..FileError::new(&self.path, problem) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_file_is_refused() {
        assert!(Contents::read(Path::new("/dev/zero")).is_err_and(|error| error.to_string().contains("larger")));
    }
}
