//! An HTTP client that adds nothing of its own, for tests about what is on the wire.

use hyper::body::{Body, Incoming};
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tower::BoxError;

/// Sends one request over a new connection, and returns at the answer's headers. The request has only a path;
/// `authority` goes where the protocol wants it.
pub async fn send<B>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    by_http2: bool,
    authority: &str,
    mut request: Request<B>,
) -> Result<Response<Incoming>, BoxError>
where
    B: Body<Data: Send, Error: Into<BoxError>> + Send + Unpin + 'static,
{
    if by_http2 {
        *request.uri_mut() = format!("http://{authority}{}", request.uri()).parse()?;
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender.send_request(request).await?)
    } else {
        request.headers_mut().entry("host").or_insert(authority.parse()?);
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender.send_request(request).await?)
    }
}
