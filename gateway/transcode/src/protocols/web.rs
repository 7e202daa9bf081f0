//! gRPC-Web, binary and text. Messages pass through as they come, so it needs no schema and has no size limit.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use futures_util::Stream;
use gateway_transport::body::Body;
use gateway_transport::envelope::{self, Boundaries};
use gateway_transport::replies::Next;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response};
use tidegate_rpc::status;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use super::exchange::{self, Answer, Exchange, Requests};
use super::upload::RequestBody;
use super::{media, refusal, streamed};

/// The flag of the envelope that holds the trailers.
const TRAILERS: u8 = 0x80;

pub(super) async fn serve(mut exchange: Exchange, text_request: bool) -> Response<Body> {
    let headers = &exchange.head.headers;
    let text = text_request
        || media::accepts(headers, ACCEPT, "application/grpc-web-text")
        || media::accepts(headers, ACCEPT, "application/grpc-web-text+proto");
    let essence = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    let codec = essence.and_then(|essence| essence.trim().split_once('+')).map_or("proto", |(_, codec)| codec);
    let header = |text: String| HeaderValue::try_from(text).expect("it is part of a header value");
    let ours = header(format!("application/grpc-web{}+{codec}", if text { "-text" } else { "" }));
    let theirs = header(if codec == "proto" { "application/grpc".into() } else { format!("application/grpc+{codec}") });

    // Browsers' clients cannot uncompress, and some servers take silence to mean that anything will do.
    exchange.head.headers.entry("grpc-accept-encoding").or_insert(HeaderValue::from_static("identity"));
    let uri = exchange.head.uri.clone();
    let requests = Requests::streamed(requests(exchange.take_upload(), text_request));
    let mut answer = exchange.forward(uri.path(), theirs, requests).await;
    let (mut headers, body) = match answer.chunks.immediate_end() {
        Some(ending) => (trailers(ending), Body::empty()),
        None => (std::mem::take(&mut answer.headers), streamed(replies(answer, text))),
    };
    headers.insert(CONTENT_TYPE, ours);
    let mut response = Response::new(body);
    *response.headers_mut() = headers;
    response
}

/// The answer to a call that is not made.
pub(super) fn refuse(request: &HeaderMap, error: &Status) -> Response<Body> {
    let mut response = Response::new(Body::empty());
    *response.headers_mut() = trailers(error);
    response.headers_mut().extend(request.get(CONTENT_TYPE).map(|same| (CONTENT_TYPE, same.clone())));
    response
}

fn requests(mut upload: RequestBody, text: bool) -> impl Stream<Item = Result<Bytes, Status>> {
    async_stream::try_stream! {
        let (mut decoder, mut boundaries) = (TextDecoder::default(), Boundaries::default());
        while let Some(chunk) = upload.next().await? {
            let chunk = if text { decoder.decode(&chunk)?.into() } else { chunk };
            boundaries.advance(&chunk);
            if !chunk.is_empty() {
                yield chunk;
            }
        }
        if !decoder.partial.is_empty() || !boundaries.is_between_envelopes() {
            Err(refusal::truncated())?;
        }
    }
}

fn replies(mut answer: Answer, text: bool) -> impl Stream<Item = Result<Bytes, Status>> {
    let encode = move |chunk: Bytes| if text { BASE64_STANDARD.encode(chunk).into() } else { chunk };
    async_stream::stream! {
        let mut boundaries = Boundaries::default();
        loop {
            match answer.next().await {
                Next::Item(chunk) => {
                    boundaries.advance(&chunk);
                    yield Ok(encode(chunk));
                }
                Next::End(ending) if boundaries.is_between_envelopes() => {
                    break yield Ok(encode(trailer_envelope(&trailers(&ending))));
                }
                // Trailers here would be read as the rest of the message.
                Next::End(ending) => break yield Err(Status::new(Code::Internal, ending.message())),
            }
        }
    }
}

fn trailers(ending: &Status) -> HeaderMap {
    let details = Bytes::copy_from_slice(ending.details());
    let bare = Status::with_details_and_metadata(ending.code(), ending.message(), details, MetadataMap::new());
    let mut trailers = exchange::trailers(ending);
    trailers.extend(status::trailers(&bare));
    trailers
}

fn trailer_envelope(trailers: &HeaderMap) -> Bytes {
    let lines = trailers.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
    envelope::encode(TRAILERS, &lines.collect::<Vec<&[u8]>>().concat())
}

/// Decodes base64 that is cut anywhere and may have padding in the middle.
#[derive(Default)]
pub(super) struct TextDecoder {
    /// Less than one group of four.
    partial: Vec<u8>,
}

impl TextDecoder {
    pub(super) fn decode(&mut self, chunk: &[u8]) -> Result<Vec<u8>, Status> {
        let mut text = std::mem::take(&mut self.partial);
        text.extend(chunk.iter().filter(|byte| !byte.is_ascii_whitespace()));
        self.partial = text.split_off(text.len() / 4 * 4);
        let (mut decoded, mut rest) = (Vec::new(), text.as_slice());
        while !rest.is_empty() {
            let end = rest.iter().position(|byte| *byte == b'=').map_or(rest.len(), |padding| padding / 4 * 4 + 4);
            let (run, after) = rest.split_at(end);
            (BASE64_STANDARD.decode_vec(run, &mut decoded))
                .map_err(|_| refusal::malformed("the body is not base64, as application/grpc-web-text must be"))?;
            rest = after;
        }
        Ok(decoded)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn text_decodes_however_it_is_padded_and_cut(runs in vec(vec(any::<u8>(), 0..20), 0..8), cut in 1..12_usize) {
            let text: String = runs.iter().map(|run| BASE64_STANDARD.encode(run)).collect();
            let mut decoder = TextDecoder::default();
            let decoded: Vec<u8> = text.as_bytes().chunks(cut).flat_map(|chunk| decoder.decode(chunk).unwrap()).collect();
            prop_assert_eq!(decoded, runs.concat());
            prop_assert!(decoder.partial.is_empty());
        }

        #[test]
        fn noise_gets_the_same_verdict_however_it_is_cut(text in "[AQ=!\n]{0,16}", cut in 1..6_usize) {
            let mut decoder = TextDecoder::default();
            let pieces: Result<Vec<_>, _> = text.as_bytes().chunks(cut).map(|chunk| decoder.decode(chunk)).collect();
            prop_assert_eq!(pieces.ok().map(|pieces| pieces.concat()), TextDecoder::default().decode(text.as_bytes()).ok());
        }
    }
}
