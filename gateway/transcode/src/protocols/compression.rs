//! gzip, for HTTP bodies and for the messages of Connect.

use std::io::Write;

use bytes::Bytes;
use flate2::write::GzEncoder;
use gateway_transport::envelope::{COMPRESSED, Envelope};
use http::{HeaderMap, HeaderName, HeaderValue};
use tonic::Status;

use super::{convert, refusal};
use crate::compression::{Encoding, Unreadable};

pub(super) const GZIP: HeaderValue = HeaderValue::from_static("gzip");
/// Anything shorter fits in a packet as it is.
pub(super) const WORTH_COMPRESSING: usize = 1024;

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

pub(super) async fn gunzip_request(payload: Bytes, limit: usize) -> Result<Bytes, Status> {
    Encoding::Gzip.open(Envelope { flags: COMPRESSED, payload }, limit).await.map_err(|error| match error {
        Unreadable::Damaged(cause) => refusal::malformed(format!("the body is not valid gzip: {cause}")),
        _ => refusal::too_large(limit),
    })
}
