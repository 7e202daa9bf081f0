//! Takes back what was printed, where stdout is a file that allows it.

use std::fs::{self, File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::fs::{OFlags, fcntl_getfl};
use tidegate_proto::tasks::v1::OutputStream;

pub(super) enum Redirect {
    /// Nothing that is printed stays.
    Null,
    File {
        file: File,
        /// Where our output begins.
        start: u64,
        /// How much we have written since, to tell whether anyone else has.
        written: u64,
        has_stderr: bool,
    },
    /// A pipe, a terminal, or a file that is appended to, as a log is that many write at once.
    Permanent,
}

impl Redirect {
    pub(super) fn of_stdout() -> Self {
        Self::examine().unwrap_or(Self::Permanent)
    }

    fn examine() -> io::Result<Self> {
        let mut file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let stdout = file.metadata()?;
        if stdout.file_type().is_char_device() && stdout.rdev() == fs::metadata("/dev/null")?.rdev() {
            return Ok(Self::Null);
        }
        if !stdout.is_file() || fcntl_getfl(&file)?.contains(OFlags::APPEND) {
            return Ok(Self::Permanent);
        }
        let stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?).metadata()?;
        let id = |file: &Metadata| (file.dev(), file.ino());
        Ok(Self::File { start: file.stream_position()?, file, written: 0, has_stderr: id(&stdout) == id(&stderr) })
    }

    pub(super) fn note_written(&mut self, stream: OutputStream, bytes: usize) {
        if let Self::File { written, has_stderr, .. } = self
            && (stream == OutputStream::Stdout || *has_stderr)
        {
            *written += bytes as u64;
        }
    }

    pub(super) fn has_stderr(&self) -> bool {
        matches!(self, Self::File { has_stderr: true, .. })
    }

    /// Returns whether stdout is now as it was before we printed anything. Others' bytes are never removed.
    pub(super) fn take_back(&mut self) -> io::Result<bool> {
        let Self::File { file, start, written, .. } = self else { return Ok(matches!(self, Self::Null)) };
        let end = *start + *written;
        if file.metadata()?.len() != end || file.stream_position()? != end {
            return Ok(false);
        }
        file.set_len(*start)?;
        file.seek(SeekFrom::Start(*start))?;
        *written = 0;
        Ok(true)
    }
}
