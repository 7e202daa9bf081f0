//! One HTTP request, the gRPC call that it becomes, and that call's answer.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{Stream, TryStreamExt};
use gateway_transport::body::Body;
use gateway_transport::buffers::{Held, SMALL_BUFFER};
use gateway_transport::metadata::GRPC_ENCODING;
use gateway_transport::quota::Quota;
use gateway_transport::replies::{self, Chunks, Next, Replies};
use http::header::*;
use http::request::Parts;
use http::{Request, Response, Uri};
use tidegate_rpc::deadline::{Deadline, GRPC_TIMEOUT};
use tidegate_rpc::{Reason, catalog};
use tokio::sync::mpsc;
use tonic::{Code, Status};

use super::abandonment::Abandonment;
use super::converted::{AnsweredBy, Converted};
use super::late_types::Latest;
use super::upload::RequestBody;
use super::{HttpConfig, Transcoder, compression, connect, headers, refusal, streamed};
use crate::compression::{Encoding, Unreadable};
use crate::schema::{self, Method, Schemas};

const OVER_LIMIT: &str = "use gRPC, or raise http.max_body_size";

type Proxy = Box<dyn FnOnce(Request<Body>) -> BoxFuture<'static, Response<Body>> + Send>;

pub(super) struct Exchange {
    pub(super) head: Parts,
    pub(super) config: Arc<HttpConfig>,
    pub(super) schemas: Schemas,
    pub(super) buffered: Arc<Quota>,
    upload: RequestBody,
    /// Counts the request's body until the call is answered.
    held: Arc<OnceLock<Held>>,
    deadline: Result<Option<Deadline>, Status>,
    proxy: Proxy,
}

impl Exchange {
    pub(super) fn new(request: Request<Body>, transcoder: &Transcoder, proxy: Proxy) -> Self {
        let (head, body) = request.into_parts();
        let deadline = match head.headers.get(connect::TIMEOUT) {
            Some(timeout) => connect::parse_timeout(timeout).map(|timeout| Some(Deadline::after(timeout))),
            None => Deadline::from_headers(&head.headers),
        };
        let (config, schemas, buffered) =
            (transcoder.config.clone(), transcoder.schemas.clone(), transcoder.buffered.clone());
        Self {
            upload: RequestBody::new(&head, body, transcoder.body_timeout),
            held: Arc::default(),
            head,
            config,
            schemas,
            buffered,
            deadline,
            proxy,
        }
    }

    /// The largest body or message for the method at `path`. No stranger may fill the buffers by an open service.
    pub(super) fn size_limit(&self, path: &str) -> usize {
        let limit = self.config.max_body_size;
        if schema::needs_no_token(catalog::service_of(path)) { limit.min(SMALL_BUFFER) } else { limit }
    }

    /// Reads the whole body of a call to `path`, decompressed, within the size limit and the deadline. Nothing is read
    /// until the future is polled.
    pub(super) fn read_body(&mut self, path: &str) -> impl Future<Output = Result<Bytes, Status>> + use<> {
        let (headers, limit) = (&self.head.headers, self.size_limit(path));
        let gzip = compression::is_gzip(headers, CONTENT_ENCODING);
        let announced = headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        let (uri, deadline, kept) = (self.head.uri.clone(), self.deadline.clone(), self.held.clone());
        let (mut held, mut upload) = (Held::new(&self.buffered), self.take_upload());
        async move {
            let gzip = gzip?;
            if announced.is_some_and(|length| length > limit as u64) {
                return Err(refusal::too_large(limit));
            }
            let reading = upload.read_all(limit, &mut held);
            let body = match deadline? {
                Some(deadline) => (tokio::time::timeout_at(deadline.at(), reading).await)
                    .map_err(|_| deadline.expired(uri.path(), "the request's body"))??,
                None => reading.await?,
            };
            let body = if gzip { compression::gunzip_request(body, limit).await? } else { body };
            held.resize(body.len())?;
            kept.get_or_init(|| held);
            Ok(body)
        }
    }

    pub(super) fn take_upload(&mut self) -> RequestBody {
        std::mem::replace(&mut self.upload, RequestBody::new(&self.head, Body::empty(), Duration::ZERO))
    }

    /// Makes the gRPC call with the caller's own framing and compression.
    pub(super) async fn forward(self, path: &str, content_type: HeaderValue, requests: Requests) -> Answer {
        let Self { mut head, deadline, proxy, .. } = self;
        let Requests { body, mut fault } = requests;
        let (uri, deadline) = match (call_uri(&head, path), deadline) {
            (Ok(uri), Ok(deadline)) => (uri, deadline),
            (Err(error), _) | (_, Err(error)) => return Answer::failed(error),
        };
        (head.method, head.uri, head.version) = (http::Method::POST, uri, http::Version::HTTP_2);
        head.extensions.insert(fault.abandonment.clone());
        keep_metadata(&mut head.headers);
        if let Err(error) = headers::make_legal(&mut head.headers) {
            return Answer::failed(error);
        }
        head.headers.insert(CONTENT_TYPE, content_type);
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
        if let Some(deadline) = deadline {
            head.headers.insert(GRPC_TIMEOUT, deadline.header());
        }

        let mut response = match fault.or(proxy(Request::from_parts(head, body))).await {
            Ok(response) => response,
            Err(error) => return Answer::failed(error),
        };
        let answered_by = response.extensions_mut().remove();
        let (mut headers, chunks) = replies::split(response);
        keep_metadata(&mut headers);
        Answer { headers, chunks, fault, answered_by }
    }

    /// Makes the gRPC call with uncompressed protobuf messages, and reads the answer as messages too. `converted` says
    /// by whose types the requests are made, unless they are the caller's own bytes.
    pub(super) async fn call(
        mut self,
        path: &str,
        requests: Requests,
        converted: Option<(&Arc<Method>, &Latest)>,
    ) -> (HeaderMap, Messages) {
        if let Some((method, latest)) = converted {
            self.head.extensions.insert(Converted { by: method.clone(), whole: None, latest: latest.clone() });
        }
        self.head.headers.remove(GRPC_ENCODING);
        self.head.headers.remove("grpc-accept-encoding");
        let (limit, held) = (self.config.max_body_size, Held::new(&self.buffered));
        let content_type = HeaderValue::from_static("application/grpc");
        let Answer { mut headers, chunks, fault, answered_by } = self.forward(path, content_type, requests).await;
        headers.remove("grpc-accept-encoding");
        let encoding = Encoding::of(&headers);
        headers.remove(GRPC_ENCODING);
        let replies = Replies::new(chunks, limit).advising(OVER_LIMIT).holding(held);
        (headers, Messages { replies, fault, encoding, limit, answered_by })
    }
}

fn call_uri(head: &Parts, path: &str) -> Result<Uri, Status> {
    let host = head.headers.get(HOST).map(HeaderValue::as_bytes).filter(|host| !host.is_empty());
    let authority = head.uri.authority().map(|authority| authority.as_str().as_bytes()).or(host);
    let uri = Uri::builder().scheme(head.uri.scheme_str().unwrap_or("http")).path_and_query(path);
    // HTTP/1.0 needs no Host, but HTTP/2 needs an authority.
    let uri = uri.authority(authority.unwrap_or(b"localhost")).build();
    uri.map_err(|error| refusal::malformed(format!("the Host header or the path is malformed: {error}")))
}

/// Removes the headers that describe one connection or one body. The rest are the call's metadata.
pub(super) fn keep_metadata(headers: &mut HeaderMap) {
    let is_transport = |name: &&HeaderName| {
        matches!(
            name.as_str(),
            "accept-encoding"
                | "connect-accept-encoding"
                | "connect-content-encoding"
                | "connect-protocol-version"
                | "connect-timeout-ms"
                | "connection"
                | "content-encoding"
                | "content-length"
                | "content-type"
                | "expect"
                | "host"
                | "http2-settings"
                | "keep-alive"
                | "proxy-connection"
                | "te"
                | "trailer"
                | "transfer-encoding"
                | "upgrade"
                | "x-grpc-web"
        )
    };
    let names: Vec<_> = headers.keys().filter(is_transport).cloned().collect();
    names.iter().for_each(|name| drop(headers.remove(name)));
}

/// The framed messages of a call.
pub(super) struct Requests {
    body: Body,
    fault: Fault,
}

impl Requests {
    /// `framed` runs only if the route lets the caller in, and before any back end is called. Its error ends the call.
    pub(super) fn whole(framed: impl Future<Output = Result<Bytes, Status>> + Send + 'static) -> Self {
        Self { body: Body::deferred(framed), fault: Fault::default() }
    }

    /// An error in `framed` cancels the call, and is what the caller is told.
    pub(super) fn streamed(framed: impl Stream<Item = Result<Bytes, Status>> + Send + 'static) -> Self {
        let ((report, reports), abandonment) = (mpsc::channel(1), Abandonment::default());
        let fault = Fault { reports: Some(reports), abandonment: abandonment.clone() };
        let reported = framed.inspect_err(move |error| {
            abandonment.explain(error);
            let _ = report.try_send(error.clone());
        });
        Self { body: streamed(reported), fault }
    }
}

/// Where an error in the caller's stream turns up. The proxy could only say that the call was cancelled.
#[derive(Default)]
pub(super) struct Fault {
    reports: Option<mpsc::Receiver<Status>>,
    abandonment: Abandonment,
}

impl Fault {
    async fn or<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Status> {
        let Some(faults) = &mut self.reports else { return Ok(work.await) };
        tokio::select! {
            biased;
            Some(error) = faults.recv() => Err(error),
            // The work itself may have polled the caller's stream.
            done = work => faults.try_recv().map_or(Ok(done), Err),
        }
    }
}

/// A call's answer as bytes.
pub(super) struct Answer {
    pub(super) headers: HeaderMap,
    pub(super) chunks: Chunks,
    fault: Fault,
    answered_by: Option<AnsweredBy>,
}

impl Answer {
    fn failed(error: Status) -> Self {
        Self { headers: HeaderMap::new(), chunks: Chunks::ended(error), fault: Fault::default(), answered_by: None }
    }

    pub(super) async fn next(&mut self) -> Next<Bytes> {
        self.fault.or(self.chunks.next()).await.unwrap_or_else(Next::End)
    }
}

/// A call's answer as uncompressed messages.
pub(super) struct Messages {
    replies: Replies,
    fault: Fault,
    encoding: Encoding,
    limit: usize,
    pub(super) answered_by: Option<AnsweredBy>,
}

impl Messages {
    pub(super) async fn next(&mut self) -> Next<Bytes> {
        let next = match self.fault.or(self.replies.next()).await.unwrap_or_else(Next::End) {
            Next::Item(envelope) => match self.encoding.open(envelope, self.limit).await {
                Ok(message) => Next::Item(message),
                Err(Unreadable::TooLarge) => Next::End(replies::too_large(self.limit, OVER_LIMIT)),
                Err(fault) => Next::End(replies::malformed(format!("has a message that {fault}"))),
            },
            Next::End(ending) => Next::End(ending),
        };
        if let Next::End(error) = &next
            && error.code() != Code::Ok
        {
            self.fault.abandonment.explain(error);
        }
        next
    }

    /// Says why the rest will not be read, so that the call does not count as cancelled.
    pub(super) fn give_up(&self, error: &Status) {
        self.fault.abandonment.explain(error);
    }

    /// The one reply of a call that succeeds, with its trailers.
    pub(super) async fn single(mut self) -> Result<(Bytes, HeaderMap), Status> {
        let mut reply = None;
        loop {
            match (self.next().await, reply) {
                (Next::Item(message), None) => reply = Some(message),
                (Next::End(error), _) if error.code() != Code::Ok => return Err(error),
                (Next::End(ending), Some(message)) => return Ok((message, trailers(&ending))),
                _ => {
                    let message = "the method did not give exactly one reply; if it streams, call it as a stream";
                    let error = Reason::ReplyCountWrong.error(message);
                    self.fault.abandonment.explain(&error);
                    return Err(error);
                }
            }
        }
    }
}

/// The metadata that came with a call's status.
pub(super) fn trailers(ending: &Status) -> HeaderMap {
    let mut trailers = ending.metadata().clone().into_headers();
    keep_metadata(&mut trailers);
    trailers
}
