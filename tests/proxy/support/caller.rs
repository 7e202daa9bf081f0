//! A gRPC client that hides nothing of HTTP/2, and never retries.

use std::sync::Arc;

use bytes::Bytes;
use h2::client::{Builder, ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use prost::Message;
use tidegate_test_backend::EchoResponse;
use tidegate_test_harness::{eventually, within_patience};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::{CHAT, ECHO, Metadata, framed, grpc_headers, read_more, read_to_end, text};

/// One connection, which is cut when its last clone is dropped.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) authority: String,
    sender: SendRequest<Bytes>,
    frozen: CancellationToken,
    _connection: Arc<AbortOnDropHandle<()>>,
}

impl Caller {
    pub(crate) async fn connect(address: &str) -> Self {
        let stream = TcpStream::connect(address).await.expect("the gateway listens");
        stream.set_nodelay(true).expect("a TCP socket");
        Self::over(stream).await
    }

    pub(crate) async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        let mut builder = Builder::new();
        builder.initial_connection_window_size(1 << 30).max_header_list_size(1 << 20);
        builder.data_frame_budget(usize::MAX).max_local_error_reset_streams(None);
        let (sender, mut connection) = builder.handshake(stream).await.expect("the preface is sent");
        let frozen = CancellationToken::new();
        let freeze = frozen.clone();
        let connection = tokio::spawn(async move {
            if freeze.run_until_cancelled(&mut connection).await.is_none() {
                std::future::pending::<()>().await;
            }
        });
        Self {
            authority: "gateway.test".into(),
            sender,
            frozen,
            _connection: AbortOnDropHandle::new(connection).into(),
        }
    }

    /// Stops reading and writing, and leaves the socket open.
    pub(crate) fn freeze(&self) {
        self.frozen.cancel();
    }

    pub(crate) async fn told_to_go_away(&self) {
        eventually("GOAWAY", async || match self.sender.clone().ready().await {
            Err(error) if error.is_go_away() => Ok(()),
            other => Err(other.map(drop)),
        })
        .await;
    }

    /// Sends only the headers.
    pub(crate) fn open(&self, path: &str, metadata: Metadata<'_>) -> Call {
        let mut request = Request::post(format!("http://{}{path}", self.authority)).body(()).expect("a request");
        *request.headers_mut() = grpc_headers(metadata);
        request.headers_mut().insert("te", HeaderValue::from_static("trailers"));
        let (pending, upload) = self.sender.clone().send_request(request, false).expect("the connection takes calls");
        Call { upload, pending, response: None, unread: Vec::new() }
    }

    /// Sends a whole request.
    pub(crate) fn start(&self, path: &str, message: &impl Message, metadata: Metadata<'_>) -> Call {
        let mut call = self.open(path, metadata);
        call.write(framed(&message.encode_to_vec()), true);
        call
    }

    pub(crate) async fn call(&self, path: &str, message: &impl Message, metadata: Metadata<'_>) -> Answer {
        self.start(path, message, metadata).answer().await
    }

    /// The name of the back end that answers a call, which must succeed.
    pub(crate) async fn served_by(&self, metadata: Metadata<'_>) -> String {
        self.call(ECHO, &text("who"), metadata).await.reply().backend
    }

    /// A two-way stream that has been answered once.
    pub(crate) async fn chat(&self) -> Call {
        let mut chat = self.open(CHAT, &[]);
        chat.assert_alive().await;
        chat
    }
}

/// Dropping it cancels the call.
pub(crate) struct Call {
    upload: SendStream<Bytes>,
    pending: ResponseFuture,
    response: Option<(Response<RecvStream>, bool)>,
    unread: Vec<u8>,
}

impl Call {
    /// A stream that has been closed shows in the answer.
    pub(crate) fn write(&mut self, bytes: Bytes, last: bool) {
        let _ = self.upload.send_data(bytes, last);
    }

    pub(crate) fn send(&mut self, message: &impl Message) {
        self.write(framed(&message.encode_to_vec()), false);
    }

    pub(crate) fn half_close(&mut self) {
        self.write(Bytes::new(), true);
    }

    pub(crate) async fn headers(&mut self) -> &HeaderMap {
        if self.response.is_none() {
            let response = within_patience("headers", &mut self.pending).await.expect("response headers");
            let ended = response.body().is_end_stream();
            self.response = Some((response, ended));
        }
        self.response.as_ref().expect("it was just set").0.headers()
    }

    /// The next `count` bytes of the response.
    pub(crate) async fn read(&mut self, count: usize) -> Vec<u8> {
        self.headers().await;
        let (response, _) = self.response.as_mut().expect("the headers have come");
        while self.unread.len() < count {
            let more = read_more(response.body_mut(), &mut self.unread).await.expect("the stream is not reset");
            assert!(more, "it ended: {:?} {:?}", response.headers().clone(), response.body_mut().trailers().await);
        }
        let rest = self.unread.split_off(count);
        std::mem::replace(&mut self.unread, rest)
    }

    pub(crate) async fn reply(&mut self) -> EchoResponse {
        let length = u32::from_be_bytes(self.read(5).await[1..].try_into().expect("four bytes"));
        EchoResponse::decode(&*self.read(length as usize).await).expect("an EchoResponse")
    }

    /// For a chat.
    pub(crate) async fn assert_alive(&mut self) {
        self.send(&text("still there?"));
        assert_eq!(self.reply().await.text, "still there?");
    }

    /// All of the response that has not been read.
    pub(crate) async fn answer(mut self) -> Answer {
        self.headers().await;
        let (response, trailers_only) = self.response.take().expect("the headers have come");
        let (head, mut body) = response.into_parts();
        read_to_end(&mut body, &mut self.unread).await.expect("the stream is not reset");
        let trailers = if trailers_only { None } else { body.trailers().await.expect("the stream is not reset") };
        Answer {
            http: head.status,
            trailers: trailers.unwrap_or_else(|| head.headers.clone()),
            headers: head.headers,
            trailers_only,
            body: self.unread,
        }
    }
}

pub(crate) struct Answer {
    pub(crate) http: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
    /// The headers again, if there were none.
    pub(crate) trailers: HeaderMap,
    /// The headers ended the stream.
    pub(crate) trailers_only: bool,
}

impl Answer {
    #[track_caller]
    pub(crate) fn status(&self) -> Status {
        tidegate_rpc::status::read(&self.trailers).expect("a grpc-status")
    }

    #[track_caller]
    pub(crate) fn assert_code(&self, code: Code) -> &Self {
        assert_eq!(self.status().code(), code, "{:?}", self.status());
        self
    }

    /// For an error of the gateway's own. Returns its message.
    #[track_caller]
    pub(crate) fn assert_refused(&self, code: Code, reason: &str) -> String {
        let status = self.assert_code(code).status();
        assert_eq!(tidegate_rpc::status::reason(&status), Some(reason), "{status:?}");
        status.message().to_owned()
    }

    /// The messages of a call that must have succeeded.
    #[track_caller]
    pub(crate) fn messages<M: Message + Default>(&self) -> Vec<M> {
        let (mut rest, mut messages) = (&self.assert_code(Code::Ok).body[..], Vec::new());
        while let Some(([_, length @ ..], tail)) = rest.split_first_chunk::<5>() {
            let (message, tail) = tail.split_at(u32::from_be_bytes(*length) as usize);
            messages.push(M::decode(message).expect("a message"));
            rest = tail;
        }
        assert!(rest.is_empty());
        messages
    }

    #[track_caller]
    pub(crate) fn replies(&self) -> Vec<EchoResponse> {
        self.messages()
    }

    #[track_caller]
    pub(crate) fn reply(&self) -> EchoResponse {
        let [reply] = self.replies().try_into().expect("exactly one message");
        reply
    }
}
