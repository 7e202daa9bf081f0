//! Undoes the compression of a gRPC message. Stock servers may compress whatever their caller says that it accepts.

use std::io::Read;

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use gateway_transport::envelope::{COMPRESSED, Envelope};
use gateway_transport::metadata::GRPC_ENCODING;
use http::HeaderMap;

use crate::convert::convert;

/// How many times its size a compressed text is taken to be, in choosing a thread for it.
const TYPICAL_RATIO: usize = 32;

/// How those messages of one side of a call are compressed that say that they are.
#[derive(Clone, Copy, Default)]
pub enum Encoding {
    Gzip,
    /// The zlib format, as in HTTP.
    Deflate,
    /// None is named, or one that the gateway does not know.
    #[default]
    Other,
}

/// Each goes on from "the message".
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("has too many bytes once uncompressed")]
    TooLarge,
    #[error("cannot be uncompressed: {0}")]
    Damaged(std::io::Error),
    #[error("is compressed by something other than gzip or deflate")]
    Unsupported,
}

impl Encoding {
    pub fn of(headers: &HeaderMap) -> Self {
        match headers.get(GRPC_ENCODING).map(|name| name.as_bytes()) {
            Some(b"gzip") => Self::Gzip,
            Some(b"deflate") => Self::Deflate,
            _ => Self::Other,
        }
    }

    /// The message in `envelope`, of up to `limit` bytes.
    pub async fn open(self, envelope: Envelope, limit: usize) -> Result<Bytes, Unreadable> {
        if envelope.flags == 0 {
            return Ok(envelope.payload);
        }
        let weight = envelope.payload.len().saturating_mul(TYPICAL_RATIO);
        convert(weight, move || self.open_blocking(envelope, limit)).await
    }

    /// Stops as soon as the output passes `limit`. No input gives no output.
    pub fn open_blocking(self, Envelope { flags, payload }: Envelope, limit: usize) -> Result<Bytes, Unreadable> {
        let reader: Box<dyn Read> = match (flags, self) {
            (0, _) => return Ok(payload),
            (COMPRESSED, Self::Gzip | Self::Deflate) if payload.is_empty() => return Ok(payload),
            (COMPRESSED, Self::Gzip) => Box::new(MultiGzDecoder::new(&*payload)),
            (COMPRESSED, Self::Deflate) => Box::new(ZlibDecoder::new(&*payload)),
            _ => return Err(Unreadable::Unsupported),
        };
        let mut plain = Vec::new();
        reader.take(limit as u64 + 1).read_to_end(&mut plain).map_err(Unreadable::Damaged)?;
        if plain.len() > limit { Err(Unreadable::TooLarge) } else { Ok(plain.into()) }
    }
}
