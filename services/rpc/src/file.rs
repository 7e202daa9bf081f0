//! Replaces a file so that a reader, or a crash, sees all of the old contents or all of the new.

use std::fs::File;
use std::io;
use std::path::Path;

use tempfile::NamedTempFile;

/// Puts `draft`, which must be in the same directory, in the place of `path`.
pub fn replace_with(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    File::open(directory_of(path))?.sync_all()
}

/// The directory that holds `path`, which may be a bare name.
pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
