//! The only code on the path of a call that knows `h2` and `hyper`.
//!
//! [`serve`] turns a caller's connection into requests, and [`Connection`] carries requests to a back end. HTTP/2 uses
//! `h2` directly, because a proxy must control windows, resets and flushes, which `hyper` hides. A [`WebConnection`]
//! leads to a web back end.

mod buffer;
mod cancels;
mod client;
mod complaints;
mod early_answer;
mod early_ping;
mod frames;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod heads;
mod http1;
mod http2;
mod incoming;
mod keepalive;
mod outgoing;
mod peer_settings;
mod requests;
mod reset;
mod socket_authority;
#[cfg(test)]
mod tests;
mod tunnel;
mod web_client;
mod wire;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use tidegate_rpc::{Stream, retry, status};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::Code;

pub use self::client::{ClientSettings, Connection, Link, StreamPermit, abandoned_connections};
pub use self::complaints::Complaints;
pub use self::http2::shutting_down;
pub use self::incoming::Incoming;
pub use self::keepalive::Pings;
pub use self::outgoing::Outgoing;
pub use self::peer_settings::header_list_size;
pub use self::reset::Reset;
pub use self::socket_authority::mend_socket_authority;
pub use self::tunnel::{Tunnel, WantsWebSocket};
pub use self::web_client::{NoResponse, WebBody, WebConnection};
use self::wire::Wire;
use crate::body::Body;
use crate::quota::Quota;

/// The most metadata that is read at all. It is well above any configured limit, so that passing that limit fails one
/// call with a clear error, and not its whole connection.
pub const METADATA_CEILING: u32 = 1 << 20;
/// What a peer may send on one stream before its reader has taken any.
const STREAM_WINDOW: u32 = 1 << 20;
/// As good as none, so that stalled streams never starve their neighbours. A [`Quota`] bounds the memory.
const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// What one stream may queue for the socket.
const SEND_BUFFER: usize = 128 << 10;

/// How one caller's connection is served.
pub struct ServerSettings {
    pub max_streams: u32,
    pub pings: Pings,
    /// How long the connection may take to say what it is.
    pub greeting_limit: Duration,
    /// How long a request's head may take.
    pub head_limit: Duration,
    /// Counts the bytes that wait for a slow reader.
    pub buffered: Arc<Quota>,
    /// Tells the caller to go elsewhere, and lets its calls finish.
    pub retire: CancellationToken,
    /// Ends the calls that are left. It comes after `retire`.
    pub close: CancellationToken,
    pub reset: Reset,
}

/// Serves HTTP/2 or HTTP/1, whichever the caller speaks, until the connection ends.
pub async fn serve<A, F>(stream: Stream, settings: ServerSettings, answer: A)
where
    A: Fn(Request<Body>) -> F + Send + Sync,
    F: Future<Output = Response<Body>> + Send,
{
    let wire = Wire::new(stream);
    let greeting = settings.close.run_until_cancelled(async {
        let retired = async {
            settings.retire.cancelled().await;
            // A connection that was accepted a moment ago has its first call on the way.
            tokio::time::sleep(Duration::from_secs(1)).await;
        };
        tokio::select! {
            is_http2 = timeout(settings.greeting_limit, wire.starts_with(b"PRI * HTTP/2.0")) => is_http2.ok()?.ok(),
            () = retired => None,
        }
    });
    match greeting.await.flatten() {
        Some(true) => Box::pin(http2::serve(&wire, &settings, answer)).await,
        Some(false) => {
            let upgraded = Box::pin(http1::serve(&wire, &settings, answer)).await;
            if let Some(upgraded) = upgraded.map(Box::new) {
                Box::pin(settings.close.run_until_cancelled(upgraded.0.run(&wire, upgraded.1.clone()))).await;
            }
        }
        None => return,
    }
    if !settings.reset.is_asked_for() {
        wire.close().await;
    }
}

/// Why a stream broke.
#[derive(Debug)]
pub struct Fault(h2::Error);

impl Fault {
    /// Whether the peer has promised that it did nothing with the request.
    pub fn is_refusal(&self) -> bool {
        retry::is_refusal(&self.0)
    }

    /// Whether the peer has closed the connection over something that it was sent.
    pub fn is_protest(&self) -> bool {
        self.0.is_remote() && self.0.is_go_away() && self.0.reason() != Some(h2::Reason::NO_ERROR)
    }

    pub fn is_connection_lost(&self) -> bool {
        !self.0.is_reset()
    }

    pub fn code(&self) -> Code {
        self.0.reason().filter(|_| self.0.is_reset()).map_or(Code::Unavailable, status::from_reset)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.reason() {
            Some(reason) if self.0.is_reset() && self.0.is_remote() => write!(f, "it reset the stream with {reason:?}"),
            Some(reason) if self.0.is_remote() => write!(f, "it sent GOAWAY with {reason:?}"),
            Some(reason) => write!(f, "it broke the rules of HTTP/2 ({reason:?})"),
            None => write!(f, "the connection was lost ({})", self.0),
        }
    }
}
