//! What a command gets of our stdin when no flag asks for it.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::Context;
use bytes::Bytes;
use bytesize::ByteSize;

use crate::commands::tasks::input::read;

/// A file that nobody has begun to read is meant for the command, as in `run -- sort <data`. Anything else may be feeding
/// a shell's loop, or may never end, so it is left alone.
pub(super) fn unasked(limit: ByteSize) -> anyhow::Result<Bytes> {
    let mut stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let kind = stdin.metadata()?.file_type();
    if kind.is_file() && stdin.stream_position()? == 0 {
        let input =
            read(Path::new("-"), limit).context("cannot pass on stdin (add </dev/null if the command needs none)")?;
        stdin.rewind()?;
        return Ok(input);
    }
    if kind.is_fifo() && rustix::io::ioctl_fionread(&stdin)? > 0 {
        eprintln!("tidegate: the command gets none of the input that waits on stdin; add --stdin, or </dev/null");
    }
    Ok(Bytes::new())
}
