//! gzip, for bodies and for single messages.

use std::io::{Read, Write};

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use http::{HeaderMap, HeaderName, HeaderValue};
use tonic::Status;

use super::{convert, refusal};

pub(super) const GZIP: HeaderValue = HeaderValue::from_static("gzip");
/// Anything shorter fits in a packet as it is.
pub(super) const WORTH_COMPRESSING: usize = 1024;
/// How many times its size a compressed text is taken to be, in choosing a thread for it.
const TYPICAL_RATIO: usize = 32;

pub enum GunzipError {
    TooLarge,
    Damaged(std::io::Error),
}

/// Whether the header `name` says gzip. An encoding that is not supported is an error.
pub(super) fn is_gzip(headers: &HeaderMap, name: HeaderName) -> Result<bool, Status> {
    headers.get(name).map_or(Ok(false), |value| names_gzip(&String::from_utf8_lossy(value.as_bytes())))
}

pub(super) fn names_gzip(name: &str) -> Result<bool, Status> {
    match name.to_ascii_lowercase().as_str() {
        "" | "identity" => Ok(false),
        "gzip" | "x-gzip" => Ok(true),
        _ => Err(refusal::encoding(name)),
    }
}

pub(super) async fn gzip(plain: Bytes) -> Bytes {
    convert(plain.len(), move || {
        let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&plain).and_then(|()| encoder.finish()).expect("writing to memory cannot fail").into()
    })
    .await
}

/// Stops as soon as the output passes `limit`. No input gives no output.
pub async fn gunzip(compressed: Bytes, limit: usize) -> Result<Bytes, GunzipError> {
    if compressed.is_empty() {
        return Ok(compressed);
    }
    convert(compressed.len().saturating_mul(TYPICAL_RATIO), move || {
        let mut plain = Vec::new();
        MultiGzDecoder::new(&*compressed)
            .take(limit as u64 + 1)
            .read_to_end(&mut plain)
            .map_err(GunzipError::Damaged)?;
        if plain.len() > limit { Err(GunzipError::TooLarge) } else { Ok(plain.into()) }
    })
    .await
}

pub(super) async fn gunzip_request(compressed: Bytes, limit: usize) -> Result<Bytes, Status> {
    gunzip(compressed, limit).await.map_err(|error| match error {
        GunzipError::TooLarge => refusal::too_large(limit),
        GunzipError::Damaged(cause) => refusal::malformed(format!("the body is not valid gzip: {cause}")),
    })
}
