//! The files that a job is made from.

use std::io::{self, Read};
use std::path::Path;

use anyhow::ensure;
use bytes::Bytes;
use bytesize::ByteSize;

/// Reads a file, or stdin for `-`.
pub(crate) fn read(path: &Path, limit: ByteSize) -> anyhow::Result<Bytes> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut bytes = Vec::new();
    ensure!(
        source.take(limit.as_u64() + 1).read_to_end(&mut bytes)? as u64 <= limit.as_u64(),
        "it is over the limit of {limit}"
    );
    Ok(bytes.into())
}
