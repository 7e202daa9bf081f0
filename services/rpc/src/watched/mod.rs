//! A value that is made from files, and follows them as they change.
//!
//! When its files cannot be used, the last good value stays. That is right for what a process presents, such as its
//! own certificate. But whoever deletes a file of keys means to shut their holders out, so a value that lets callers
//! in is made [`Watched::expiring`], and stays only for long enough to outlast an accident.
//!
//! Only the poller reads the files again. A call takes the last value, and never waits for a disk.

mod contents;
mod poller;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

pub use self::contents::{Contents, FileError};
pub use self::poller::problems;
pub(crate) use self::poller::report;

/// How long an expiring value outlasts a file that is missing or empty. An editor or a kubelet needs a moment only.
const LIFE_WHEN_GONE: Duration = Duration::from_secs(10);
/// How long it outlasts a file that is malformed or unreadable. That is a mistake, which a person needs time to mend.
const LIFE_WHEN_BROKEN: Duration = Duration::from_secs(300);

/// Compares the files' contents, so it sees swapped symbolic links. Clones share the value.
pub struct Watched<T>(Source<T>);

enum Source<T> {
    Fixed(Arc<T>),
    Files(Arc<Files<T>>),
}

type Build<T> = Box<dyn Fn(&[Contents]) -> Result<T, FileError> + Send + Sync>;

struct Files<T> {
    paths: Vec<PathBuf>,
    build: Build<T>,
    /// Held for a whole check, so that `state` is never locked while a file is read.
    seen: Mutex<Seen>,
    state: RwLock<State<T>>,
}

struct Seen {
    /// What `state` was made from.
    contents: Result<Vec<Contents>, FileError>,
    /// The last check found an empty file, and did not believe it yet.
    doubted: bool,
}

struct State<T> {
    /// The last good one.
    value: Arc<T>,
    expires: bool,
    failure: Option<Failure>,
    checked: Instant,
    hang_is_logged: bool,
}

struct Failure {
    error: FileError,
    /// When the value's life ends, if it is one that expires.
    deadline: Instant,
    expired: bool,
}

impl<T: Send + Sync + 'static> Watched<T> {
    /// Makes the first value. `build` gets the files in the order of `paths`.
    pub fn load(
        paths: impl IntoIterator<Item = impl Into<PathBuf>>,
        build: impl Fn(&[Contents]) -> Result<T, FileError> + Send + Sync + 'static,
    ) -> Result<Self, FileError> {
        let files = Files::load(paths.into_iter().map(Into::into).collect(), Box::new(build))?;
        // A pipe, such as the shell's `<(..)`, gives its contents only once.
        if !files.paths.iter().any(|path| path.is_file()) {
            return Ok(Self(Source::Fixed(files.state.into_inner().value)));
        }
        let files = Arc::new(files);
        poller::follow(Arc::<Files<T>>::downgrade(&files)).map_err(|cause| {
            FileError::new(&files.paths[0], format!("no thread can be started to follow it: {cause}"))
        })?;
        Ok(Self(Source::Files(files)))
    }
}

impl<T> Watched<T> {
    /// A value that never changes.
    pub fn fixed(value: T) -> Self {
        Self(Source::Fixed(Arc::new(value)))
    }

    /// Makes [`Self::trusted`] give up the value once its files have been unusable for too long.
    pub fn expiring(self) -> Self {
        if let Source::Files(files) = &self.0 {
            files.state.write().expires = true;
        }
        self
    }

    /// The last good value, even if it has expired.
    pub fn get(&self) -> Arc<T> {
        match &self.0 {
            Source::Fixed(value) => value.clone(),
            Source::Files(files) => files.state.read().value.clone(),
        }
    }

    /// The value that callers may be let in by, unless it has expired.
    pub fn trusted(&self) -> Option<Arc<T>> {
        match &self.0 {
            Source::Fixed(value) => Some(value.clone()),
            Source::Files(files) => {
                let state = files.state.read();
                (!state.is_expired(Instant::now())).then(|| state.value.clone())
            }
        }
    }
}

impl<T> Files<T> {
    fn load(paths: Vec<PathBuf>, build: Build<T>) -> Result<Self, FileError> {
        let contents = read_all(&paths)?;
        let state = State {
            value: Arc::new(build(&contents)?),
            expires: false,
            failure: None,
            checked: Instant::now(),
            hang_is_logged: false,
        };
        Ok(Self {
            paths,
            build,
            seen: Mutex::new(Seen { contents: Ok(contents), doubted: false }),
            state: state.into(),
        })
    }

    fn hang(&self) -> String {
        format!(
            "a read of {} hangs, so what was loaded before has expired, and lets nobody in",
            self.paths[0].display()
        )
    }

    /// It does nothing while an earlier check is still reading.
    fn check(&self, now: Instant) {
        let Some(mut seen) = self.seen.try_lock() else {
            let mut state = self.state.write();
            if state.is_unchecked(now) && !std::mem::replace(&mut state.hang_is_logged, true) {
                tracing::warn!("{}", self.hang());
            }
            return;
        };
        let found = read_all(&self.paths);
        let has_changed = found != seen.contents;
        // A file that is rewritten in place is empty for a moment, and that must not revoke every key.
        let has_empty = found.as_ref().is_ok_and(|files| files.iter().any(|file| file.bytes().is_empty()));
        seen.doubted = has_changed && has_empty && !seen.doubted;
        let mut change = None;
        if has_changed && !seen.doubted {
            change = Some(found.as_deref().map_err(FileError::clone).and_then(&self.build));
            seen.contents = found;
        }
        if matches!(change, Some(Ok(_))) {
            tracing::info!(files = ?self.paths, "reloaded");
        }
        let news = self.state.write().advance(change, now);
        if let Some(problem) = news {
            tracing::warn!("{problem}");
        }
    }
}

impl<T> State<T> {
    /// Takes in the outcome of a check. Gives the problem, if there is a new one.
    fn advance(&mut self, change: Option<Result<T, FileError>>, now: Instant) -> Option<String> {
        let before = self.problem();
        match change {
            None => {}
            Some(Ok(value)) => (self.value, self.failure) = (Arc::new(value), None),
            Some(Err(error)) => {
                let deadline = now + if error.is_gone { LIFE_WHEN_GONE } else { LIFE_WHEN_BROKEN };
                // Only a good file gives the value more time.
                let deadline = self.failure.as_ref().map_or(deadline, |earlier| earlier.deadline.min(deadline));
                self.failure = Some(Failure { error, deadline, expired: false });
            }
        }
        (self.checked, self.hang_is_logged) = (self.checked.max(now), false);
        if let Some(failure) = &mut self.failure {
            failure.expired = self.expires && self.checked >= failure.deadline;
        }
        self.problem().filter(|problem| before.as_ref() != Some(problem))
    }

    /// A read that hangs, as on a lost network disk, hides a withdrawn key as well as a broken file does.
    fn is_unchecked(&self, now: Instant) -> bool {
        self.expires && now.saturating_duration_since(self.checked) >= LIFE_WHEN_BROKEN
    }

    fn is_expired(&self, now: Instant) -> bool {
        self.is_unchecked(now) || self.failure.as_ref().is_some_and(|failure| failure.expired)
    }

    fn problem(&self) -> Option<String> {
        let Failure { error, expired, .. } = self.failure.as_ref()?;
        let life = if error.is_gone { LIFE_WHEN_GONE } else { LIFE_WHEN_BROKEN }.as_secs();
        Some(match (self.expires, expired) {
            (false, _) => format!("{error}; what was loaded before stays in use"),
            (true, false) => format!("{error}; what was loaded before stays in use for at most {life} s"),
            (true, true) => format!("{error}; what was loaded before has expired, and lets nobody in"),
        })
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
