//! Connections to other processes: made lazily, cached per peer and class, and redialled with backoff.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use http::HeaderValue;
use parking_lot::Mutex;
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use super::FOLLOWS_LEADER;
use super::connection::{Attempt, CONNECT_LIMIT, Connection, Keepalive};
use crate::auth::{Token, Tokens};
use crate::tls::{Connector, Protocol};
use crate::{Address, Backoff, Channel, Class, Listener, Request, Stream};

const MAX_CACHED: usize = 16_384;
const IN_PROCESS_BUFFER: usize = 256 << 10;

/// Who is calling.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    /// A role's cluster, which a handshake confirms on every connection. Outside callers have none.
    pub cluster: Option<String>,
    /// The token that calls present.
    pub token: Option<Token>,
}

/// The connections of one process. Clones share them.
#[derive(Clone)]
pub struct Peers(Arc<State>);

struct State {
    identity: Identity,
    /// A role's token comes from here, since it may be replaced.
    tokens: Option<Tokens>,
    /// With it, every TCP connection uses TLS. Otherwise only `https://` addresses do, with the system's authorities.
    connector: Option<Connector>,
    /// Connections outlive the thread that first needed them.
    runtime: Option<Handle>,
    links: Mutex<HashMap<(Address, Class), Link>>,
    in_process: Mutex<HashMap<String, mpsc::Sender<Stream>>>,
}

type Dial = Shared<BoxFuture<'static, Result<Arc<Connection>, Failure>>>;

#[derive(Clone)]
struct Failure {
    cause: Arc<str>,
    at: Instant,
}

struct Link {
    dial: Dial,
    backoff: Backoff,
    /// How long the outcome of `dial` stands if it is a failure.
    pause: Duration,
    last_used: Instant,
}

impl Peers {
    /// Opens no connection until a call needs one.
    pub fn new(identity: Identity) -> Self {
        Self::build(identity, None, None)
    }

    /// Peers that are called by TLS, whatever the scheme of their addresses.
    pub fn with_tls(identity: Identity, connector: Connector) -> Self {
        Self::build(identity, None, Some(connector))
    }

    pub(crate) fn of_role(cluster: &str, tokens: Option<Tokens>, connector: Option<Connector>) -> Self {
        Self::build(Identity { cluster: Some(cluster.to_owned()), token: None }, tokens, connector)
    }

    fn build(identity: Identity, tokens: Option<Tokens>, connector: Option<Connector>) -> Self {
        let (runtime, links, in_process) = (Handle::try_current().ok(), Mutex::default(), Mutex::default());
        Self(Arc::new(State { identity, tokens, connector, runtime, links, in_process }))
    }

    /// Calls to `service`, at whichever of `addresses` answers or leads. Pass it to a client that tonic generated.
    pub fn channel(&self, service: &'static str, addresses: impl Into<Vec<Address>>) -> Channel {
        Channel::new(self.clone(), service, addresses.into())
    }

    /// Listens at `in-process:NAME`, which only these peers can reach.
    pub fn listen(&self, name: &str) -> Listener {
        let (sender, streams) = mpsc::channel(16);
        self.0.in_process.lock().insert(name.to_owned(), sender);
        Listener::in_process(name, streams)
    }

    pub(super) fn token(&self) -> Option<Token> {
        self.0.tokens.as_ref().map(Tokens::cluster).or_else(|| self.0.identity.token.clone())
    }

    /// Sends a call once.
    pub(crate) async fn attempt(
        &self,
        address: &Address,
        class: Class,
        service: &'static str,
        mut request: Request,
    ) -> Attempt {
        let connection = match self.link(address, class).await {
            Ok(connection) => connection,
            Err(failure) => return Attempt::NeverRan(format!("{address}: {}", failure.cause)),
        };
        if let Some(cluster) = &self.0.identity.cluster {
            if let Err(failed) = connection.confirm(service, cluster).await {
                return failed;
            }
            request.headers_mut().insert(FOLLOWS_LEADER, HeaderValue::from_static("1"));
        }
        connection.send(request).await
    }

    fn link(&self, address: &Address, class: Class) -> Dial {
        let (key, now) = ((address.clone(), class), Instant::now());
        let mut links = self.0.links.lock();
        let mut backoff = Backoff::between_roles();
        if let Some(link) = links.get_mut(&key) {
            link.last_used = now;
            match link.dial.peek() {
                Some(Ok(connection)) if connection.is_closed() => {}
                Some(Err(failure)) if failure.at + link.pause <= now => backoff = link.backoff,
                _ => return link.dial.clone(),
            }
        } else if links.len() >= MAX_CACHED
            && let Some(oldest) = links.iter().min_by_key(|(_, link)| link.last_used).map(|(key, _)| key.clone())
        {
            links.remove(&oldest);
        }
        let dial = self.dial(address.clone());
        links.insert(key, Link { dial: dial.clone(), pause: backoff.next_delay(), backoff, last_used: now });
        dial
    }

    /// Dials in a task, so that it goes on for the others when the caller that began it leaves.
    fn dial(&self, address: Address) -> Dial {
        let (in_process, keepalive) = match &address {
            Address::InProcess(name) => (self.0.in_process.lock().get(name).cloned(), Keepalive::Off),
            _ if self.0.identity.cluster.is_some() => (None, Keepalive::BetweenRoles),
            _ => (None, Keepalive::Outside),
        };
        let runtime = self.0.runtime.clone().unwrap_or_else(Handle::current);
        let connector = self.0.connector.clone();
        let task = runtime.spawn(async move {
            let connecting = async { start(&address, open(&address, in_process).await?, connector, keepalive).await };
            timeout(CONNECT_LIMIT, connecting).await.map_err(|_| io::ErrorKind::TimedOut)?.map(Arc::new)
        });
        let outcome = async { task.await? }.map(|outcome: io::Result<_>| {
            outcome.map_err(|error| Failure { cause: error.to_string().into(), at: Instant::now() })
        });
        let dial = outcome.boxed().shared();
        runtime.spawn(dial.clone());
        dial
    }
}

async fn start(
    address: &Address,
    stream: Stream,
    connector: Option<Connector>,
    keepalive: Keepalive,
) -> io::Result<Connection> {
    let (host, connector) = match (address, connector) {
        (Address::Tcp { host, .. }, Some(connector)) => (host, connector),
        (Address::Tcp { host, tls: true, .. }, None) => (host, Connector::system()),
        _ => return Connection::start(address.clone(), stream, keepalive).await,
    };
    let (stream, welcome) = connector.connect(host, stream, Protocol::Http2).await?;
    let connection = Connection::start(address.with_tls(true), stream, keepalive).await?;
    welcome.wait().await.map(|()| connection)
}

async fn open(address: &Address, in_process: Option<mpsc::Sender<Stream>>) -> io::Result<Stream> {
    match address {
        Address::Tcp { host, port, .. } => {
            let stream = TcpStream::connect((host.as_str(), *port)).await?;
            stream.set_nodelay(true)?;
            Ok(Box::pin(stream))
        }
        Address::Unix(path) => Ok(Box::pin(UnixStream::connect(path).await?)),
        Address::InProcess(_) => {
            let (near, far) = tokio::io::duplex(IN_PROCESS_BUFFER);
            let listener = in_process.ok_or(io::ErrorKind::ConnectionRefused)?;
            listener.send(Box::pin(far)).await.map_err(|_| io::ErrorKind::ConnectionRefused)?;
            Ok(Box::pin(near))
        }
    }
}
