//! One address of a back end.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{fmt, io};

use arc_swap::ArcSwapOption;
use futures_util::FutureExt;
use gateway_spec::BackendConfig;
use gateway_transport::workers::PerWorker;
use gateway_transport::{ClientSettings, Complaints, Connection, Link, Pings};
use http::uri::Authority;
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tidegate_rpc::tls::{Connector, Protocol};
use tidegate_rpc::{Address, Stream};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use xxhash_rust::xxh64::xxh64;

use super::backend::Context;
use super::balance::{self, Candidate};
use super::class::ConnectionClass;
use super::condition::{Condition, Health, Standing};
use super::dispute::Dispute;
use super::monitor::Control;
use super::pool::ConnectionPool;
use super::sampling::Sampling;
use super::settings::BackendSettings;
use super::web::pool::WebPool;

/// Finds a dead host between calls, when HTTP/2 pings are not allowed.
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);
/// A replica that has sent no message for this long is quiet.
const QUIET_MILLIS: u64 = 20;

pub struct Replica {
    /// An IP address and port, or a Unix socket.
    pub address: Address,
    /// The authority of the configured address that it was resolved from.
    pub(super) authority: Authority,
    pub(super) context: Arc<Context>,
    pub(super) pools: PerWorker<[ConnectionPool; ConnectionClass::COUNT]>,
    pub(super) web_pools: PerWorker<WebPool>,
    pub(super) dialling: Mutex<()>,
    /// The connection for health checks and reflection, which calls never fill.
    pub(super) control: ArcSwapOption<Control>,
    /// Tells the monitor to connect afresh.
    pub(super) recheck: Notify,
    pub(super) dispute: Mutex<Dispute>,
    pub(super) sampling: Mutex<Sampling>,
    pub(super) calls: AtomicUsize,
    pub(super) failures_in_a_row: AtomicU32,
    identity: u64,
    added: Instant,
    /// When a call last got its first message, counted from `added`.
    last_message_millis: AtomicU64,
    /// What its newest connection stated, or 0 before the first.
    max_header_list_size: AtomicUsize,
    latency_micros: AtomicU64,
    complaints: Arc<Complaints>,
    condition: Mutex<Condition>,
    /// Spares calls the lock on `condition` while all is well.
    good: AtomicBool,
}

impl Replica {
    pub(super) fn new(address: Address, authority: Authority, context: Arc<Context>) -> Self {
        Self {
            identity: xxh64(address.to_string().as_bytes(), 0),
            pools: PerWorker::new(context.environment.workers),
            web_pools: PerWorker::new(context.environment.workers),
            address,
            authority,
            context,
            dialling: Mutex::default(),
            control: ArcSwapOption::empty(),
            recheck: Notify::new(),
            dispute: Mutex::default(),
            sampling: Mutex::default(),
            calls: AtomicUsize::new(0),
            failures_in_a_row: AtomicU32::new(0),
            added: Instant::now(),
            last_message_millis: AtomicU64::new(0),
            max_header_list_size: AtomicUsize::new(0),
            latency_micros: AtomicU64::new(0),
            complaints: Arc::default(),
            condition: Mutex::default(),
            good: AtomicBool::new(false),
        }
    }

    pub(super) fn control_link(&self) -> Option<Link> {
        self.control.load().as_ref().map(|control| control.connection.link())
    }

    pub(super) fn standing(&self) -> Standing {
        if self.good.load(Relaxed) {
            return Standing::Good;
        }
        let (standing, health) = {
            let condition = self.condition.lock();
            let standing = condition.standing(Instant::now());
            self.good.store(standing == Standing::Good, Relaxed);
            (standing, condition.health)
        };
        // The fault may be ours, such as a lack of file descriptors, and then the open connections still work.
        if health == Health::Refusing && self.pools.here()[0].live() > 0 { Standing::Redial } else { standing }
    }

    /// Its health, and the reason if that is not good.
    pub fn health(&self) -> (Health, String) {
        let condition = self.condition.lock();
        (condition.health, condition.detail.clone())
    }

    pub fn is_ejected(&self) -> bool {
        self.condition.lock().is_ejected(Instant::now())
    }

    pub(super) fn is_resting(&self) -> bool {
        self.condition.lock().is_resting(Instant::now())
    }

    /// The largest head of a request that it takes, once it has been connected.
    pub(super) fn max_header_list_size(&self) -> Option<usize> {
        Some(self.max_header_list_size.load(Relaxed)).filter(|size| *size > 0)
    }

    pub(super) fn note_message(&self, now: Instant) {
        let millis = (now - self.added).as_millis() as u64;
        // Most calls only read, so that the threads can share the cache line.
        if self.last_message_millis.load(Relaxed) < millis {
            self.last_message_millis.store(millis, Relaxed);
        }
    }

    pub(super) fn is_quiet(&self, now: Instant) -> bool {
        (now - self.added).as_millis() as u64 >= self.last_message_millis.load(Relaxed) + QUIET_MILLIS
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Relaxed)
    }

    pub(super) fn is_down(&self) -> bool {
        self.condition.lock().is_down()
    }

    pub(super) fn is_hopeless(&self, wanted: Instant) -> bool {
        self.condition.lock().is_hopeless(wanted)
    }

    /// Changes its condition, and tells the log and the waiting calls.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Condition) -> T) -> T {
        let mut condition = self.condition.lock();
        let (before, result) = (condition.health, change(&mut condition));
        self.good.store(condition.standing(Instant::now()) == Standing::Good, Relaxed);
        if condition.health != before {
            let (backend, replica) = (&self.context.name, &self.address);
            match condition.health {
                Health::Unchecked => {}
                Health::Serving => tracing::info!(backend, %replica, "replica is serving"),
                _ => tracing::warn!(backend, %replica, cause = condition.detail, "replica is not serving"),
            }
            self.context.changed.notify_waiters();
        }
        result
    }

    /// A call that was not `answered` took at least `latency`, so it can only raise the average.
    pub(super) fn record_latency(&self, latency: Duration, answered: bool) {
        let known = Duration::from_micros(self.latency_micros.load(Relaxed));
        if answered || latency > known {
            self.latency_micros.store(balance::average(known, latency).as_micros() as u64, Relaxed);
        }
    }

    /// Opens a connection, and notes how that went.
    pub(super) async fn dial(&self, idle_period: Duration, room: Arc<Notify>) -> Option<Connection> {
        let config = self.context.config.load_full();
        let settings = ClientSettings {
            authority: self.authority.clone(),
            pings: Pings { interval: config.keepalive_interval.get(), timeout: config.keepalive_timeout.get() },
            complaints: self.complaints.clone(),
            idle_period,
            room,
        };
        let connection = self.noting_dial(&config, self.connect(&config, settings)).await?;
        self.max_header_list_size.store(connection.max_header_list_size(), Relaxed);
        Some(connection)
    }

    pub(super) async fn noting_dial<C>(
        &self,
        config: &BackendConfig,
        opening: impl Future<Output = io::Result<C>>,
    ) -> Option<C> {
        let limit = config.connect_timeout.get();
        let (timed_out, cause) = match timeout(limit, Box::pin(opening)).await {
            Ok(Ok(connection)) => {
                self.update(Condition::dial_succeeded);
                return Some(connection);
            }
            Ok(Err(error)) => (false, error.to_string()),
            Err(_) => (true, format!("no answer within {}", humantime::format_duration(limit))),
        };
        if timed_out {
            self.pools.iter().flatten().for_each(ConnectionPool::clear);
        }
        self.failures_in_a_row.store(0, Relaxed);
        self.update(|condition| condition.dial_failed(timed_out, cause, Instant::now()));
        self.context.lost.notify_one();
        None
    }

    async fn connect(&self, config: &BackendSettings, settings: ClientSettings) -> io::Result<Connection> {
        let stream = self.open_socket(config).await?;
        let Some((name, connector)) = self.tls(config) else {
            let advise = |error| match self.max_header_list_size() {
                // It has spoken plaintext before.
                Some(_) => error,
                None => io::Error::other(format!("{error}; if it speaks TLS, write https:// in its address")),
            };
            return Connection::open(stream, settings).await.map_err(advise);
        };
        let (stream, welcome) = connector.connect(name, stream, Protocol::Http2).await?;
        // A refusal of our certificate comes only now, and says more than the failure that it causes.
        let explain = |error| welcome.wait().now_or_never().and_then(Result::err).unwrap_or(error);
        Connection::open(stream, settings).await.map_err(explain)
    }

    /// The name that its certificate must have, and what checks that. `None` in plaintext.
    pub(super) fn tls<'a>(&'a self, config: &'a BackendSettings) -> Option<(&'a str, &'a Connector)> {
        let name = config.tls.as_ref()?.server_name.as_deref();
        Some((name.unwrap_or(self.authority.host().trim_matches(['[', ']'])), config.connector.as_ref()?))
    }

    pub(super) async fn open_socket(&self, config: &BackendConfig) -> io::Result<Stream> {
        match &self.address {
            Address::Tcp { host, port, .. } => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                let socket = SockRef::from(&stream);
                let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(TCP_KEEPALIVE));
                #[cfg(target_os = "linux")]
                // The kernel also counts the time for which a server, busy with an upload, reads none of it.
                let _ = socket.set_tcp_user_timeout((!config.is_web()).then(|| config.keepalive_timeout.get()));
                #[cfg(not(target_os = "linux"))]
                let _ = config;
                Ok(Box::pin(stream))
            }
            Address::Unix(path) => Ok(Box::pin(UnixStream::connect(path).await?)),
            Address::InProcess(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

impl fmt::Display for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "back end {} ({})", self.context.name, self.address)
    }
}

impl Candidate for Arc<Replica> {
    fn load(&self) -> usize {
        self.calls()
    }

    fn latency(&self) -> Duration {
        Duration::from_micros(self.latency_micros.load(Relaxed))
    }

    fn identity(&self) -> u64 {
        self.identity
    }
}
