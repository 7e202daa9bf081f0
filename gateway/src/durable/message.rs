//! Reads the one message of a unary request or reply.

use bytes::Bytes;
use gateway_transcode::compression::{Encoding, Unreadable};
use gateway_transport::body::Body;
use gateway_transport::buffers::buffers_full;
use gateway_transport::envelope::{Decoder, Envelope, TooLarge};
use gateway_transport::quota::Share;
use http::HeaderMap;
use http_body_util::BodyExt;
use tidegate_rpc::Reason;
use tonic::Status;

use crate::state::State;

pub(super) struct Unary {
    /// "request" or "reply".
    part: &'static str,
    limit: usize,
    decoder: Decoder,
    taken: usize,
    message: Option<Envelope>,
}

impl Unary {
    pub(super) fn new(part: &'static str, limit: usize) -> Self {
        Self { part, limit, decoder: Decoder::new(limit), taken: 0, message: None }
    }

    /// Returns the bytes taken so far.
    pub(super) fn push(&mut self, chunk: &[u8]) -> Result<usize, Status> {
        self.decoder.push(chunk);
        if self.message.is_none() {
            self.message = self.decoder.pop().map_err(|TooLarge(size)| self.too_large(format!("{size} bytes")))?;
        }
        if self.message.is_some() && !self.decoder.is_empty() {
            return Err(not_unary(&format!("this call has a stream of more than one {}", self.part)));
        }
        self.taken += chunk.len();
        Ok(self.taken)
    }

    /// The message, uncompressed as `headers` say.
    pub(super) async fn finish(mut self, headers: &HeaderMap) -> Result<Bytes, Status> {
        let part = self.part;
        let malformed = |fault| Reason::MessageMalformed.error(format!("the {part} {fault}"));
        let message = match self.message.take() {
            Some(message) => message,
            None if self.decoder.is_empty() => return Err(not_unary(&format!("this call has a stream of no {part}"))),
            None => return Err(malformed("ends in the middle of its message".to_owned())),
        };
        Encoding::of(headers).open(message, self.limit).await.map_err(|fault| match fault {
            Unreadable::TooLarge => self.too_large("too many bytes once uncompressed".to_owned()),
            Unreadable::Damaged(_) => malformed(fault.to_string()),
            Unreadable::Unsupported => {
                Reason::EncodingUnsupported.error(format!("the {part} {fault}; use one, or none"))
            }
        })
    }

    fn too_large(&self, size: String) -> Status {
        let Self { part, limit, .. } = self;
        let message =
            format!("the {part} has {size}, and the limit for one that is stored is {limit}; make it smaller");
        Reason::MessageTooLarge.error(message)
    }
}

/// The one message of a request, and its share of the gateway's buffers.
pub(super) async fn read_request(
    state: &State,
    headers: &HeaderMap,
    body: Body,
    limit: usize,
) -> Result<(Bytes, Option<Share>), Status> {
    let (mut unary, mut share) = (Unary::new("request", limit), None);
    let mut hold = |bytes: usize| {
        let buffered = &state.environment.limits.buffered;
        if Share::resize(&mut share, buffered, bytes) { Ok(()) } else { Err(buffers_full(buffered)) }
    };
    let mut body = state.environment.limits.timed(body);
    while let Some(frame) = body.frame().await.transpose()? {
        hold(unary.push(frame.data_ref().map_or(&[], |chunk| chunk))?)?;
    }
    let message = unary.finish(headers).await?;
    hold(message.len())?;
    Ok((message, share))
}

pub(super) fn not_unary(fact: &str) -> Status {
    Reason::NotUnary.error(format!("{fact}, and only unary calls can be durable"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use gateway_transport::envelope::{COMPRESSED, encode};
    use gateway_transport::metadata::GRPC_ENCODING;
    use tidegate_rpc::status;

    use super::*;

    async fn read(wire: &[u8], encoding: &str) -> Result<Bytes, String> {
        let headers = HeaderMap::from_iter([(GRPC_ENCODING, encoding.parse().unwrap())]);
        let mut unary = Unary::new("request", 100);
        let pushed = wire.chunks(3).try_for_each(|chunk| unary.push(chunk).map(drop));
        async { pushed.and(unary.finish(&headers).await) }.await.map_err(|error| status::reason(&error).unwrap().into())
    }

    fn gzip(plain: &[u8]) -> Bytes {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(plain).unwrap();
        encode(COMPRESSED, &encoder.finish().unwrap())
    }

    #[tokio::test]
    async fn exactly_one_whole_message_is_taken() {
        let one = encode(0, b"one");
        assert_eq!(read(&one, "gzip").await.unwrap(), "one");
        assert_eq!(read(&encode(0, b""), "").await.unwrap(), "");
        assert_eq!(read(&gzip(b"packed"), "gzip").await.unwrap(), "packed");
        for (wire, encoding, reason) in [
            (&b""[..], "", "NOT_UNARY"),
            (&[&one[..], &one].concat(), "", "NOT_UNARY"),
            (&one[..6], "", "MESSAGE_MALFORMED"),
            (&encode(COMPRESSED, b"plain"), "gzip", "MESSAGE_MALFORMED"),
            (&gzip(b"packed"), "zstd", "ENCODING_UNSUPPORTED"),
            (&encode(0, &[0; 101]), "", "MESSAGE_TOO_LARGE"),
            (&gzip(&[0; 101]), "gzip", "MESSAGE_TOO_LARGE"),
        ] {
            assert_eq!(read(wire, encoding).await.unwrap_err(), reason);
        }
    }
}
