//! Writes files that hold secrets. A reader, or a crash, sees the whole of a file or none of it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::NamedTempFile;
use tidegate_rpc::file::{directory_of, replace_with};

pub(crate) const OWNER_ONLY: u32 = 0o600;

/// Makes the file unless it exists, and says whether it did.
pub(crate) fn create(path: &Path, text: &str, mode: u32) -> anyhow::Result<bool> {
    let create = || match draft(path, text, mode)?.persist_noclobber(path) {
        Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(false),
        persisted => File::open(directory_of(path))?.sync_all().and(persisted.map(|_| true).map_err(io::Error::from)),
    };
    create().with_context(|| format!("cannot write {}", path.display()))
}

/// A file that exists keeps its owner and mode, so that whoever read it still can. A new one gets `mode`.
pub(crate) fn replace(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let draft = Draft::of(path, mode)?;
    draft.file().write_all(text.as_bytes()).with_context(|| format!("cannot write {}", path.display()))?;
    draft.finish()
}

/// What [`replace`] does, for contents that come in parts. Dropping it leaves the old file as it was.
pub(crate) struct Draft {
    path: PathBuf,
    draft: NamedTempFile,
}

impl Draft {
    pub(crate) fn of(path: &Path, mode: u32) -> anyhow::Result<Self> {
        let begin = || {
            let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
            let old = fs::metadata(&path).ok();
            if old.as_ref().is_some_and(|old| !old.is_file()) {
                return Err(io::Error::other("it is not a regular file"));
            }
            let draft = draft(&path, "", old.as_ref().map_or(mode, MetadataExt::mode))?;
            old.map_or(Ok(()), |old| fchown(draft.as_file(), Some(old.uid()), Some(old.gid())))?;
            Ok(Self { path, draft })
        };
        begin().with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn file(&self) -> &File {
        self.draft.as_file()
    }

    pub(crate) fn finish(self) -> anyhow::Result<()> {
        let Self { path, draft } = self;
        replace_with(draft, &path).with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Takes away whatever access its group and others have to an open file.
pub(crate) fn restrict_to_owner(file: &File) -> io::Result<()> {
    let mode = file.metadata()?.mode();
    if mode & 0o077 == 0 { Ok(()) } else { file.set_permissions(Permissions::from_mode(mode & 0o700)) }
}

/// Keeps other commands from changing the files beside `path`, until it is dropped.
pub(crate) fn lock_beside(path: &Path) -> anyhow::Result<File> {
    let lock = || File::open(made_directory(path)?).and_then(|directory| directory.lock().map(|()| directory));
    lock().with_context(|| format!("cannot write in {}", directory_of(path).display()))
}

fn draft(path: &Path, text: &str, mode: u32) -> io::Result<NamedTempFile> {
    let mut draft = NamedTempFile::new_in(made_directory(path)?)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().set_permissions(Permissions::from_mode(mode))?;
    draft.as_file().sync_all()?;
    Ok(draft)
}

fn made_directory(path: &Path) -> io::Result<&Path> {
    DirBuilder::new().recursive(true).mode(0o755).create(directory_of(path)).map(|()| directory_of(path))
}
