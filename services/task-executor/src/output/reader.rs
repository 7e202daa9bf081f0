//! Reads and follows an attempt's output.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::PathBuf;

use async_stream::try_stream;
use bytes::Bytes;
use futures_util::Stream;

use super::{CHECKSUM_BYTES, MAGIC, MAGIC_V1, Store, checksum};
use crate::frame::{self, HEADER_BYTES, Kind};

const BATCH_BYTES: u64 = 256 << 10;

/// A stretch of output.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Piece {
    /// [`Kind::Stdout`] or [`Kind::Stderr`], with the bytes.
    pub(crate) chunks: Vec<(Kind, Bytes)>,
    /// The bytes of both streams up to the end of this piece.
    pub(crate) next_offset: u64,
    /// Why nothing was kept after this.
    pub(crate) cut: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("it wrote none, or that was deleted under --max-total-output or --output-retention")]
    Missing,
    #[error("it ends early, after {0} bytes, because the executor or its machine stopped, or its disk was full")]
    Incomplete(u64),
    #[error("its file cannot be read: {0}")]
    Unreadable(#[from] io::Error),
}

impl Store {
    /// The output after the first `offset` bytes of both streams. Only the piece being sent is in memory.
    pub(crate) fn read(
        &self,
        name: &str,
        offset: u64,
        follow: bool,
    ) -> impl Stream<Item = Result<Piece, ReadError>> + use<> {
        let mut live = self.0.ledger.lock().live.get(name).cloned();
        let mut cursor = Cursor {
            path: self.path(name),
            file: None,
            has_checksums: true,
            position: 0,
            passed: 0,
            offset,
            ended: false,
        };
        try_stream! {
            while !cursor.ended {
                if let Some(live) = live.as_mut().filter(|_| follow) {
                    // An error means that the writer is gone, and its last word stands.
                    let _ = live.wait_for(|progress| progress.length > cursor.position).await;
                }
                let (length, cut) = live.as_ref().map_or((u64::MAX, None), |live| {
                    let progress = live.borrow();
                    (progress.length, progress.unmarked_cut.clone())
                });
                if length <= cursor.position {
                    if cut.is_some() {
                        yield Piece { chunks: Vec::new(), next_offset: cursor.passed.max(offset), cut };
                    }
                    break;
                }
                let reading = tokio::task::spawn_blocking(move || (cursor.next(length), cursor));
                let piece;
                (piece, cursor) = reading.await.map_err(io::Error::other)?;
                let piece = piece?;
                if !piece.chunks.is_empty() || piece.cut.is_some() {
                    yield piece;
                }
            }
        }
    }
}

struct Cursor {
    path: PathBuf,
    file: Option<BufReader<File>>,
    has_checksums: bool,
    /// Bytes of the file behind us.
    position: u64,
    /// Bytes of output behind us.
    passed: u64,
    offset: u64,
    ended: bool,
}

impl Cursor {
    /// Reads a batch of the frames that lie within the first `length` bytes of the file.
    fn next(&mut self, length: u64) -> Result<Piece, ReadError> {
        let mut piece = Piece::default();
        let (began, mut kept) = (self.position, 0);
        while !self.ended && self.position < length && kept < BATCH_BYTES {
            match self.read_frame(&mut piece) {
                Ok(bytes) => kept += bytes,
                // What came before the break is delivered first.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && self.position > began => break,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err(ReadError::Incomplete(self.passed));
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(ReadError::Missing),
                Err(error) => return Err(error.into()),
            }
        }
        piece.next_offset = self.passed.max(self.offset);
        Ok(piece)
    }

    /// Returns what the frame adds to the size of `piece`.
    fn read_frame(&mut self, piece: &mut Piece) -> io::Result<u64> {
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let mut file = BufReader::new(File::open(&self.path)?);
                let mut magic = [0; MAGIC.len()];
                file.read_exact(&mut magic)?;
                self.has_checksums = magic != *MAGIC_V1;
                if self.has_checksums && magic != *MAGIC {
                    return Err(io::Error::other("it is damaged, or was written by a newer Tidegate"));
                }
                self.position = MAGIC.len() as u64;
                none.insert(file)
            }
        };
        let (kind, length) = frame::read_header(file)?;
        let is_output = matches!(kind, Kind::Stdout | Kind::Stderr);
        let skipped = if is_output { self.offset.saturating_sub(self.passed).min(length as u64) as usize } else { 0 };
        let stored = length + if self.has_checksums { CHECKSUM_BYTES } else { 0 };
        let data = if is_output && skipped == length {
            file.seek_relative(stored as i64)?;
            Bytes::new()
        } else {
            let mut bytes = vec![0; stored];
            file.read_exact(&mut bytes)?;
            if self.has_checksums && bytes[length..] != checksum(kind, &bytes[..length]) {
                return Err(io::Error::other("it is damaged"));
            }
            Bytes::from(bytes).slice(skipped..length)
        };
        self.position += (HEADER_BYTES + stored) as u64;
        self.passed += if is_output { length as u64 } else { 0 };
        let size = if data.is_empty() { 0 } else { (HEADER_BYTES + data.len()) as u64 };
        match kind {
            Kind::Stdout | Kind::Stderr if data.is_empty() => {}
            Kind::Stdout | Kind::Stderr => piece.chunks.push((kind, data)),
            Kind::Cut => piece.cut = Some(String::from_utf8_lossy(&data).into_owned()),
            Kind::End => self.ended = true,
            Kind::Start | Kind::Stop => return Err(io::Error::other("it is damaged")),
        }
        Ok(size)
    }
}
