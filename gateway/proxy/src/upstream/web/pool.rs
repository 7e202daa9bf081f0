//! The connections to a web back end's replica that are kept for further requests.

use std::io;
use std::time::Duration;

use gateway_spec::Protocol;
use gateway_transport::{Pings, WebConnection};
use parking_lot::Mutex;
use tidegate_rpc::tls;
use tokio::time::Instant;

use crate::upstream::replica::Replica;

/// For each worker. A busier one closes the rest after their requests.
const MAX_KEPT: usize = 256;
/// Below the 60 seconds and more after which most servers close one.
const MAX_IDLE: Duration = Duration::from_secs(30);
/// A server may be closing an idle connection just as a request leaves, and then nobody knows whether that ran. None
/// that is common does so this soon.
const SURELY_OPEN: Duration = Duration::from_secs(1);

/// One worker's, each with when it was last used. The latest comes last.
#[derive(Default)]
pub(in crate::upstream) struct WebPool(Mutex<Vec<(WebConnection, Instant)>>);

impl WebPool {
    /// A request that may not `repeat` gets an HTTP/1 connection only if that was in use a moment ago.
    pub(super) fn take(&self, repeat: bool, now: Instant) -> Option<WebConnection> {
        let mut kept = self.0.lock();
        let place = kept.iter().rposition(|(connection, _)| connection.is_ready())?;
        let (connection, used) = &mut kept[place];
        if let Some(shared) = connection.share() {
            *used = now;
            return Some(shared);
        }
        (repeat || now < *used + SURELY_OPEN).then(|| kept.remove(place).0)
    }

    pub(super) fn keep(&self, connection: WebConnection) {
        let mut kept = self.0.lock();
        if kept.len() == MAX_KEPT {
            kept.remove(0);
        }
        kept.push((connection, Instant::now()));
    }

    pub(super) fn sweep(&self) {
        self.0.lock().retain(|(connection, used)| !connection.is_closed() && used.elapsed() < MAX_IDLE);
    }

    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }

    pub(in crate::upstream) fn len(&self) -> usize {
        self.0.lock().len()
    }
}

impl Replica {
    /// Opens a connection to a web back end, and notes how that went. A WebSocket always has one of HTTP/1.
    pub(super) async fn dial_web(&self, for_websocket: bool) -> Option<WebConnection> {
        let config = self.context.config.load_full();
        let is_http2 = config.protocol == Protocol::Http2 && !for_websocket;
        let opening = async {
            let mut stream = self.open_socket(&config).await?;
            if let Some((name, connector)) = self.tls(&config) {
                let protocol = if is_http2 { tls::Protocol::Http2 } else { tls::Protocol::Http1 };
                stream = connector.connect(name, stream, protocol).await?.0;
            }
            let pings = Pings { interval: config.keepalive_interval.get(), timeout: config.keepalive_timeout.get() };
            io::Result::Ok(match is_http2 {
                true => WebConnection::http2(stream, pings).await?,
                false => WebConnection::http1(stream).await?,
            })
        };
        self.noting_dial(&config, opening).await
    }
}
