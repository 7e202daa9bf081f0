//! A back end that a test moves frame by frame. It has no reflection and no health service.

use std::net::SocketAddr;

use bytes::Bytes;
use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, Request, Response, StatusCode};
use tidegate_test_harness::within_patience;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::{Metadata, framed, grpc_headers, header_map, read_to_end};

pub(crate) struct Puppet {
    pub(crate) address: SocketAddr,
    calls: mpsc::UnboundedReceiver<Exchange>,
    _server: AbortOnDropHandle<()>,
}

impl Puppet {
    pub(crate) async fn start() -> Self {
        Self::with(|builder| builder).await
    }

    /// With other HTTP/2 `settings` than the lenient defaults.
    pub(crate) async fn with(settings: impl FnOnce(&mut Builder) -> &mut Builder) -> Self {
        let mut builder = Builder::new();
        builder.initial_connection_window_size(1 << 30).max_header_list_size(1 << 20);
        settings(builder.max_local_error_reset_streams(None));
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let (address, (arrived, calls)) = (listener.local_addr().expect("an address"), mpsc::unbounded_channel());
        let server = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (arrived, connection) = (arrived.clone(), CancellationToken::new());
                let serving = serve(stream, builder.clone(), arrived, connection.clone());
                connections.spawn(connection.run_until_cancelled_owned(serving));
            }
        });
        Self { address, calls, _server: AbortOnDropHandle::new(server) }
    }

    pub(crate) async fn next(&mut self) -> Exchange {
        within_patience("a call at the back end", self.calls.recv()).await.expect("the server runs")
    }

    #[track_caller]
    pub(crate) fn assert_no_more_calls(&self) {
        assert_eq!(self.calls.len(), 0);
    }
}

async fn serve(
    stream: TcpStream,
    builder: Builder,
    arrived: mpsc::UnboundedSender<Exchange>,
    connection: CancellationToken,
) {
    stream.set_nodelay(true).expect("a TCP socket");
    let Ok(mut server) = builder.handshake(stream).await else { return };
    let protest = CancellationToken::new();
    while let Some(Some(Ok((request, respond)))) = protest.run_until_cancelled(server.accept()).await {
        let (connection, protest) = (connection.clone(), protest.clone());
        let exchange = Exchange { request, respond, download: None, connection, protest };
        if exchange.request.uri().path().starts_with("/grpc.") {
            exchange.end(&[("grpc-status", "12")]);
        } else {
            let _ = arrived.send(exchange);
        }
    }
    if protest.is_cancelled() {
        server.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
        let _closed = server.accept().await;
    }
}

/// The back end's side of one attempt.
pub(crate) struct Exchange {
    pub(crate) request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
    download: Option<SendStream<Bytes>>,
    connection: CancellationToken,
    protest: CancellationToken,
}

impl Exchange {
    pub(crate) fn metadata(&self) -> &HeaderMap {
        self.request.headers()
    }

    pub(crate) fn shares_connection_with(&self, other: &Self) -> bool {
        self.connection == other.connection
    }

    pub(crate) async fn read(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        read_to_end(self.request.body_mut(), &mut bytes).await.expect("the request ends cleanly");
        bytes
    }

    pub(crate) fn begin(&mut self, metadata: Metadata<'_>) {
        self.download = Some(self.respond(StatusCode::OK, grpc_headers(metadata), false));
    }

    pub(crate) fn write(&mut self, bytes: Bytes) {
        self.download.as_mut().expect("it has begun").send_data(bytes, false).expect("an open stream");
    }

    /// Trailers, or Trailers-Only if it has not begun. A request that is still open is then reset.
    pub(crate) fn end(mut self, trailers: Metadata<'_>) {
        match &mut self.download {
            Some(download) => download.send_trailers(header_map(trailers)).expect("an open stream"),
            None => drop(self.respond(StatusCode::OK, grpc_headers(trailers), true)),
        }
    }

    /// One empty message and OK.
    pub(crate) fn succeed(mut self) {
        self.begin(&[]);
        self.write(framed(b""));
        self.end(&[("grpc-status", "0")]);
    }

    /// As a web server would.
    pub(crate) fn answer_http(mut self, status: u16) {
        self.respond(status.try_into().expect("a status"), header_map(&[("content-type", "text/html")]), true);
    }

    pub(crate) fn reset(mut self, reason: Reason) {
        self.respond.send_reset(reason);
    }

    /// Closes its connection without a word.
    pub(crate) async fn crash(mut self) {
        self.connection.cancel();
        let _lost = self.closed().await;
    }

    /// Closes its connection as a guard against abuse does.
    pub(crate) async fn protest(mut self) {
        self.protest.cancel();
        let _lost = self.closed().await;
    }

    /// Waits until the gateway cancels it.
    pub(crate) async fn cancelled(mut self) {
        assert_eq!(self.closed().await.expect("the connection lives"), Reason::CANCEL);
    }

    async fn closed(&mut self) -> Result<Reason, h2::Error> {
        let reset = std::future::poll_fn(|cx| match &mut self.download {
            Some(download) => download.poll_reset(cx),
            None => self.respond.poll_reset(cx),
        });
        within_patience("the stream to close", reset).await
    }

    fn respond(&mut self, status: StatusCode, headers: HeaderMap, last: bool) -> SendStream<Bytes> {
        let mut response = Response::new(());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        self.respond.send_response(response, last).expect("an open stream")
    }
}
