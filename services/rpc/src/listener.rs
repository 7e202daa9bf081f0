//! Where a role's connections come from.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::Address;

/// Any two-way stream of bytes.
pub trait Io: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Io for T {}

/// One connection.
pub type Stream = Pin<Box<dyn Io>>;

/// A bound TCP port, or a name within this process.
pub struct Listener {
    address: Address,
    source: Source,
}

enum Source {
    Tcp(TcpListener),
    InProcess(mpsc::Receiver<Stream>),
}

/// An address that cannot be listened on.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}; free it, or give another --listen")]
pub struct ListenError {
    /// The address asked for.
    pub address: Address,
    /// What the system said.
    pub cause: io::Error,
}

impl Listener {
    /// Listens on a TCP address.
    pub async fn bind(address: &Address) -> Result<Self, ListenError> {
        let bind = async {
            let Address::Tcp { host, port, .. } = address else {
                return Err(io::Error::other("this role needs host:port"));
            };
            let listener = TcpListener::bind((host.as_str(), *port)).await?;
            let address = Address::Tcp { host: host.clone(), port: listener.local_addr()?.port(), tls: false };
            Ok(Self { address, source: Source::Tcp(listener) })
        };
        bind.await.map_err(|cause| ListenError { address: address.clone(), cause })
    }

    pub(crate) fn in_process(name: &str, streams: mpsc::Receiver<Stream>) -> Self {
        Self { address: Address::InProcess(name.to_owned()), source: Source::InProcess(streams) }
    }

    /// The address listened on, with the port that was taken for port 0.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The next connection. It outlasts errors, such as a lack of file descriptors, and is safe to cancel.
    pub async fn accept(&mut self) -> Stream {
        match &mut self.source {
            Source::Tcp(listener) => loop {
                match listener.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)) {
                    Ok(stream) => return Box::pin(stream),
                    Err(error) => {
                        tracing::warn!(address = %self.address, %error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            },
            Source::InProcess(streams) => match streams.recv().await {
                Some(stream) => stream,
                None => std::future::pending().await,
            },
        }
    }
}
