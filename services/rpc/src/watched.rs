//! A value that is made from files, and follows them as they change.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use tokio::time::Instant;

/// A value is never staler than this.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_BYTES: u64 = 16 << 20;

/// A file that cannot be used. The message never quotes it, for it may hold secrets.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use {}: {problem}", path.display())]
pub struct FileError {
    path: PathBuf,
    problem: String,
}

impl FileError {
    /// A `problem` with the file at `path`.
    pub fn new(path: impl Into<PathBuf>, problem: impl Display) -> Self {
        Self { path: path.into(), problem: problem.to_string() }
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
            Ok(_) => Ok(Self { path: path.to_owned(), bytes }),
            Err(error) => Err(FileError::new(path, error)),
        }
    }

    /// Its bytes, without a byte order mark.
    pub fn bytes(&self) -> &[u8] {
        self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes)
    }

    /// Its text, without a byte order mark.
    pub fn text(&self) -> Result<&str, FileError> {
        str::from_utf8(self.bytes()).map_err(|_| self.error("it is not UTF-8 text"))
    }

    /// A `problem` with this file.
    pub fn error(&self, problem: impl Display) -> FileError {
        FileError::new(&self.path, problem)
    }
}

/// Compares the files' contents when it is used, so it needs no task and sees swapped symbolic links.
///
/// A change that cannot be used is logged once, and the last good value stays.
pub struct Watched<T>(Source<T>);

enum Source<T> {
    Fixed(Arc<T>),
    Files(Arc<Files<T>>),
}

type Build<T> = Box<dyn Fn(&[Contents]) -> Result<T, FileError> + Send + Sync>;

struct Files<T> {
    paths: Vec<PathBuf>,
    build: Build<T>,
    state: RwLock<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    seen: Result<Vec<Contents>, FileError>,
    checked: Instant,
}

impl<T> Watched<T> {
    /// A value that never changes.
    pub fn fixed(value: T) -> Self {
        Self(Source::Fixed(Arc::new(value)))
    }

    /// Makes the first value. `build` gets the files in the order of `paths`.
    pub fn load(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        build: impl Fn(&[Contents]) -> Result<T, FileError> + Send + Sync + 'static,
    ) -> Result<Self, FileError> {
        let paths: Vec<_> = paths.into_iter().map(Into::into).collect();
        let seen = read_all(&paths)?;
        let state = RwLock::new(State { value: Arc::new(build(&seen)?), seen: Ok(seen), checked: Instant::now() });
        Ok(Self(Source::Files(Arc::new(Files { paths, build: Box::new(build), state }))))
    }

    /// The value now.
    pub fn get(&self) -> Arc<T> {
        match &self.0 {
            Source::Fixed(value) => value.clone(),
            Source::Files(files) => files.fresh().unwrap_or_else(|| files.check()),
        }
    }
}

impl<T> Files<T> {
    fn fresh(&self) -> Option<Arc<T>> {
        let state = self.state.read();
        (state.checked.elapsed() < CHECK_INTERVAL).then(|| state.value.clone())
    }

    fn check(&self) -> Arc<T> {
        let mut state = self.state.write();
        if state.checked.elapsed() >= CHECK_INTERVAL {
            let found = read_all(&self.paths);
            if found != state.seen {
                match found.as_deref().map_err(FileError::clone).and_then(&self.build) {
                    Ok(value) => {
                        state.value = Arc::new(value);
                        tracing::info!(files = ?self.paths, "reloaded");
                    }
                    Err(error) => tracing::warn!("{error}; what was loaded before stays in use"),
                }
                state.seen = found;
            }
            state.checked = Instant::now();
        }
        state.value.clone()
    }
}

fn read_all(paths: &[PathBuf]) -> Result<Vec<Contents>, FileError> {
    paths.iter().map(|path| Contents::read(path)).collect()
}

impl<T> Clone for Watched<T> {
    fn clone(&self) -> Self {
        Self(match &self.0 {
            Source::Fixed(value) => Source::Fixed(value.clone()),
            Source::Files(files) => Source::Files(files.clone()),
        })
    }
}

impl<T> fmt::Debug for Watched<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watched(..)")
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_follows_good_changes_and_outlasts_bad_ones() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("number");
        fs::write(&path, "\u{feff}1").unwrap();
        let number = Watched::load([&path], |files| files[0].text()?.parse::<u8>().map_err(|e| files[0].error(e)));
        let number = number.unwrap();
        for (contents, expected) in [(Some("2"), 2), (Some("two"), 2), (None, 2), (Some("3"), 3)] {
            contents.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
            tokio::time::advance(CHECK_INTERVAL).await;
            assert_eq!(*number.get(), expected);
        }
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert!(Contents::read(Path::new("/dev/zero")).is_err_and(|error| error.to_string().contains("larger")));
    }
}
