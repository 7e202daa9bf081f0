//! Calls and replies as the journal keeps them.

use base64::Engine;
use bytes::Bytes;
use gateway_transport::body::Body;
use gateway_transport::{envelope, metadata};
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, HOST, RETRY_AFTER, TE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Message;
use tidegate_proto::tasks::v1::{Call, Header, Reply};
use tidegate_rpc::status;
use tonic::{Code, Status};

const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

/// What describes one hop, and would be wrong on another.
const OF_A_HOP: [HeaderName; 14] = [
    CONNECTION,
    CONTENT_LENGTH,
    HOST,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("grpc-accept-encoding"),
    HeaderName::from_static("grpc-timeout"),
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    metadata::DURABLE,
    metadata::GRPC_ENCODING,
    metadata::PREVIOUS_ATTEMPTS,
    metadata::REPLAYED,
];

/// A call with no body yet, whose credentials have been taken out, with only the metadata that its deliveries need.
pub(super) fn call(method: &str, mut headers: HeaderMap) -> Call {
    for name in [metadata::DELAY, metadata::ATTEMPTS, metadata::ORDER_KEY] {
        headers.remove(name);
    }
    Call { method: method.to_owned(), metadata: list(&headers), ..Call::default() }
}

/// A back end's answer, without the metadata that is `hidden`.
pub(super) fn reply(headers: &HeaderMap, body: Bytes, ending: &Status, hidden: &[String]) -> Reply {
    let mut trailers = status::trailers(ending);
    for name in [Status::GRPC_STATUS, Status::GRPC_MESSAGE, CONTENT_TYPE] {
        trailers.remove(name);
    }
    let [headers, trailers] = [headers, &trailers].map(|part| {
        let mut part = list(part);
        part.retain(|header| !hidden.contains(&header.name));
        part
    });
    Reply { code: ending.code().into(), message: ending.message().to_owned(), body, headers, trailers, revision: 0 }
}

/// A call that has ended gives the same answer to every repeat, so that answer must not ask for one.
pub(super) fn without_retry_advice(mut reply: Reply) -> Reply {
    for part in [&mut reply.headers, &mut reply.trailers] {
        part.retain(|header| header.name != metadata::PUSHBACK && header.name != RETRY_AFTER.as_str());
    }
    for details in reply.trailers.iter_mut().filter(|header| header.name == Status::GRPC_STATUS_DETAILS.as_str()) {
        if let Some(rest) = without_retry_info(&details.value) {
            details.value = rest.into();
        }
    }
    reply
}

/// `None` if the encoded status has no `RetryInfo`.
fn without_retry_info(details: &[u8]) -> Option<String> {
    let mut status = tonic_types::pb::Status::decode(status::BASE64.decode(details).ok()?.as_slice()).ok()?;
    let removed = status.details.extract_if(.., |detail| detail.type_url.ends_with("/google.rpc.RetryInfo")).count();
    (removed > 0).then(|| status::BASE64.encode(status.encode_to_vec()))
}

/// The response that gives `reply` to a caller.
pub(super) fn response(reply: Reply) -> Response<Body> {
    let code = Code::from(reply.code);
    let mut trailers = status::trailers(&Status::new(code, reply.message));
    trailers.extend(metadata::from_stored(&reply.trailers).unwrap_or_default());
    let mut headers = metadata::from_stored(&reply.headers).unwrap_or_default();
    let body = if code != Code::Ok && headers.is_empty() {
        headers = trailers;
        Body::empty()
    } else {
        let message = (code == Code::Ok).then(|| Frame::data(envelope::encode(0, &reply.body)));
        Body::new(StreamBody::new(tokio_stream::iter(message.into_iter().chain([Frame::trailers(trailers)]).map(Ok))))
    };
    let mut response = Response::new(body);
    *response.headers_mut() = with_content_type(headers);
    response
}

pub(super) fn with_content_type(mut headers: HeaderMap) -> HeaderMap {
    if !metadata::is_grpc(&headers) {
        headers.insert(CONTENT_TYPE, GRPC);
    }
    headers
}

fn list(headers: &HeaderMap) -> Vec<Header> {
    let kept = headers.iter().filter(|(name, value)| {
        // Each delivery is told the others anew.
        let is_vouched = metadata::VOUCHED.contains(name) && *name != metadata::CLIENT_ADDRESS;
        !(OF_A_HOP.contains(name) || is_vouched || (*name == CONTENT_TYPE && *value == GRPC))
    });
    kept.map(|(name, value)| metadata::to_stored(name, value)).collect()
}
