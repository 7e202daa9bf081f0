//! Accepts connections, and hands each to a worker.

mod locality;
mod proxy_protocol;
mod socket;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use gateway_proxy::origin::{Origin, find_client};
use gateway_proxy::security::local_user;
use gateway_proxy::settings::{ListenerSettings, Settings};
use gateway_spec::MAX_METADATA_SIZE;
use gateway_transport::body::Body;
use gateway_transport::quota::Quota;
use gateway_transport::workers::Workers;
use gateway_transport::{Pings, Reset, ServerSettings};
use http::{Request, Response, StatusCode};
use parking_lot::Mutex;
use tidegate_rpc::tls::{self, Acceptor, ClientProof, Standing};
use tidegate_rpc::{Address, ListenError, Listener, Reason, Stream};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::socket::{Accepted, Socket};
use crate::dispatch::Dispatcher;
use crate::state::ListenerReport;

// HTTP/2 must let in more than any configuration does, so that the gateway can say what the limit is.
const _: () = assert!(2 * MAX_METADATA_SIZE <= gateway_transport::METADATA_CEILING as usize);

/// How many connections past the limit are told so at once. Any more are closed without a word.
const MAX_TURNED_AWAY: usize = 128;
/// How long the transcoder has to put a last status into the terms of its protocols.
const LAST_WORDS: Duration = Duration::from_millis(300);
const TURN_AWAY_LIMIT: Duration = Duration::from_secs(2);
/// After a failure such as a lack of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// A listener, which lives as long as its address is configured.
struct Port {
    /// With the port that was taken.
    bound: Address,
    /// A reload can change it.
    tls: AtomicBool,
    connections: Arc<Quota>,
    turned_away: Arc<Quota>,
    settings: ArcSwap<ListenerSettings>,
    /// Stops accepting, and tells the callers to go elsewhere.
    retire: CancellationToken,
    last_complaint: Mutex<Option<Instant>>,
}

impl Port {
    /// Where callers reach it now.
    fn address(&self) -> Address {
        self.bound.with_tls(self.tls.load(Relaxed))
    }

    /// Reads a trusted proxy's PROXY header. Without a good one, the connection is closed.
    async fn behind_proxy(&self, stream: Stream, limit: Duration) -> Option<(Stream, Option<SocketAddr>)> {
        let read = timeout(limit, proxy_protocol::accept(stream)).await.ok()?;
        if let Err(cause) = &read
            && cause.kind() == io::ErrorKind::InvalidData
            && let mut last = self.last_complaint.lock()
            && last.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL)
        {
            *last = Some(Instant::now());
            tracing::warn!(address = %self.address(), %cause, "closed a trusted proxy's connection for its PROXY header");
        }
        read.ok()
    }
}

pub(crate) struct Listeners {
    shared: Arc<Shared>,
    /// By the address as it is configured.
    ports: HashMap<Address, Arc<Port>>,
    draining: CancellationToken,
}

struct Shared {
    dispatcher: Arc<Dispatcher>,
    workers: Workers,
    tasks: TaskTracker,
    close: CancellationToken,
    /// That of `--tls-cert`.
    flagged: Option<Acceptor>,
}

/// Sockets that are not accepting yet, by configured address, each with the address that it took.
pub(crate) struct Bound(HashMap<Address, (Socket, Address)>);

impl Listeners {
    pub(crate) fn new(
        dispatcher: Arc<Dispatcher>,
        workers: Workers,
        draining: CancellationToken,
        flagged: Option<Acceptor>,
    ) -> Self {
        let shared =
            Shared { dispatcher, workers, tasks: TaskTracker::new(), close: CancellationToken::new(), flagged };
        Self { shared: Arc::new(shared), ports: HashMap::new(), draining }
    }

    /// Takes the addresses of `settings` that are new.
    pub(crate) async fn bind(&self, settings: &Settings) -> Result<Bound, ListenError> {
        for (address, listener) in &settings.listeners {
            if address.is_tls() && listener.acceptor(address, self.shared.flagged.as_ref()).is_none() {
                let cause = io::Error::other("https:// needs a certificate; give --tls-cert, or a `tls` table");
                return Err(ListenError { address: address.clone(), cause });
            }
        }
        let mut bound = HashMap::new();
        let port_of = |address: &Address| if let Address::Tcp { port, .. } = address { Some(*port) } else { None };
        for (address, listener) in settings.listeners.iter().filter(|(address, _)| !self.ports.contains_key(address)) {
            let only_v6 =
                settings.listeners.iter().any(|(other, _)| other != address && port_of(other) == port_of(address));
            let socket = Socket::bind(address, &listener.profile, only_v6).await;
            bound.insert(address.clone(), socket.map_err(|cause| ListenError { address: address.clone(), cause })?);
        }
        Ok(Bound(bound))
    }

    /// Serves the listeners of `settings`, and returns them. The calls of any other run on, however long they take.
    pub(crate) fn commit(&mut self, settings: &Settings, mut bound: Bound) -> Vec<ListenerReport> {
        let (mut before, mut listed) = (std::mem::take(&mut self.ports), Vec::new());
        for (address, listener) in &settings.listeners {
            let tls = listener.acceptor(address, self.shared.flagged.as_ref()).is_some();
            let port = before.remove(address).or_else(|| {
                let (socket, taken) = bound.0.remove(address)?;
                let port = self.port(taken.with_tls(tls), listener);
                tracing::info!(address = %port.address(), "listening");
                self.shared.tasks.spawn(self.shared.clone().accept(socket, port.clone()));
                Some(port)
            });
            if let Some(port) = port {
                port.connections.set_limit(listener.profile.max_connections);
                port.tls.store(tls, Relaxed);
                port.settings.store(Arc::new(listener.clone()));
                self.ports.insert(address.clone(), port.clone());
                listed.push(ListenerReport {
                    address: port.address(),
                    connections: port.connections.clone(),
                    serves: listener.profile.serves,
                });
            }
        }
        before.values().for_each(|port| port.retire.cancel());
        listed
    }

    /// Serves the other roles of this process.
    pub(crate) fn serve_in_process(&self, mut listener: Listener) {
        let (port, shared) = (self.port(listener.address().clone(), &ListenerSettings::default()), self.shared.clone());
        self.shared.tasks.spawn(async move {
            while let Some(stream) = port.retire.run_until_cancelled(listener.accept()).await {
                shared.serve(Accepted::InProcess(stream), &port);
            }
        });
    }

    /// Sends GOAWAY, waits up to `grace` for the running calls, and ends the rest.
    pub(crate) async fn drain(self, grace: Duration) {
        self.draining.cancel();
        self.shared.tasks.close();
        if timeout(grace, self.shared.tasks.wait()).await.is_err() {
            tracing::info!(
                connections = self.shared.tasks.len(),
                "the grace time is over; ending the calls that are left"
            );
            self.shared.dispatcher.grace_over().cancel();
            let _ = timeout(LAST_WORDS, self.shared.tasks.wait()).await;
            self.shared.close.cancel();
            self.shared.tasks.wait().await;
        }
    }

    fn port(&self, address: Address, listener: &ListenerSettings) -> Arc<Port> {
        Arc::new(Port {
            tls: address.is_tls().into(),
            bound: address,
            connections: Quota::new(listener.profile.max_connections),
            turned_away: Quota::new(MAX_TURNED_AWAY),
            settings: ArcSwap::from_pointee(listener.clone()),
            retire: self.draining.child_token(),
            last_complaint: Mutex::default(),
        })
    }
}

impl Shared {
    async fn accept(self: Arc<Self>, socket: Socket, port: Arc<Port>) {
        while let Some(accepted) = port.retire.run_until_cancelled(socket.accept()).await {
            match accepted {
                Ok(connection) => self.serve(connection, &port),
                Err(error) => {
                    tracing::warn!(address = %port.address(), %error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
        // Closing the socket would reset the connections that wait in its backlog.
        while let Some(Ok(connection)) = socket.accept().now_or_never() {
            self.serve(connection, &port);
        }
    }

    fn serve(&self, connection: Accepted, port: &Arc<Port>) {
        let admitted = port.connections.take(1);
        let is_admitted = admitted.is_some();
        let Some(place) = admitted.or_else(|| port.turned_away.take(1)) else { return };
        let (dispatcher, port, close) = (self.dispatcher.clone(), port.clone(), self.close.clone());
        let flagged = self.flagged.clone();
        self.workers.spawn(self.tasks.track_future(async move {
            let (_place, listener, mut peer) = (place, port.settings.load_full(), connection.peer());
            let profile = &listener.profile;
            let is_of_another_user = connection.unix_user().is_some_and(|user| !local_user::is_trusted(user));
            let is_unix = matches!(connection, Accepted::Unix(..));
            let reset = Reset::default();
            let Ok(mut stream) = connection.open(profile, &reset) else { return };
            let acceptor = listener.acceptor(&port.bound, flagged.as_ref());
            // A certificate would show a browser that this is not the site that it asked for.
            let plain_loopback = acceptor.is_none() && peer.is_some_and(|peer| peer.ip().is_loopback());
            let (is_tls, is_proxied) =
                (acceptor.is_some(), profile.proxy_protocol && profile.trusted_proxies.include(peer.map(|it| it.ip())));
            if is_proxied {
                let header = Box::pin(port.behind_proxy(stream, profile.handshake_timeout));
                let Some(Some((rest, source))) = close.run_until_cancelled(header).await else { return };
                (stream, peer) = (rest, source.or(peer));
            }
            let tls::Accepted { stream, client, proof } = match acceptor {
                Some(acceptor) => {
                    let origin = Origin { serves: profile.serves, peer, client: None, is_tls, this_machine: false };
                    let probe = |request| answer_probe(dispatcher.clone(), origin, request);
                    let handshake = Box::pin(acceptor.accept(stream, profile.handshake_timeout, probe));
                    let Some(Some(accepted)) = close.run_until_cancelled(handshake).await else { return };
                    accepted
                }
                None => tls::Accepted { stream, client: None, proof: ClientProof::default() },
            };
            let stream = if is_unix { gateway_transport::mend_socket_authority(stream) } else { stream };
            let retire = port.retire.child_token();
            let mut settings = ServerSettings {
                greeting_limit: profile.handshake_timeout,
                head_limit: profile.header_timeout,
                max_streams: profile.max_streams,
                pings: Pings { interval: profile.keepalive_interval, timeout: profile.keepalive_timeout },
                buffered: dispatcher.limits().buffered.clone(),
                retire: retire.clone(),
                close,
                reset,
            };
            if is_admitted {
                // A long connection must not keep an old configuration's certificate files followed.
                drop(listener);
                let answer = |mut request: Request<Body>| {
                    if let Some(client) = &client {
                        request.extensions_mut().insert(client.clone());
                    }
                    let listener = port.settings.load();
                    let profile = &listener.profile;
                    let standing = proof.standing(listener.acceptor(&port.bound, flagged.as_ref()));
                    if standing != Standing::Good {
                        retire.cancel();
                    }
                    if standing == Standing::Refused {
                        return dispatcher.refuse(request, Standing::refusal()).boxed().right_future();
                    }
                    let rebound = plain_loopback && locality::may_be_rebound(&request, profile);
                    if rebound && port.bound.ip().is_none_or(|ip| ip.is_loopback()) {
                        return refuse_host(&dispatcher, request).boxed().right_future();
                    }
                    let this_machine = !(rebound || is_of_another_user || is_proxied)
                        && locality::is_from_this_machine(&request, peer);
                    let client = find_client(peer, &profile.trusted_proxies, request.headers_mut());
                    let origin = Origin { serves: profile.serves, peer, client, is_tls, this_machine };
                    dispatcher.answer(origin, request).left_future()
                };
                return gateway_transport::serve(stream, settings, answer).await;
            }
            let (address, limit) = (port.address(), profile.max_connections);
            let message =
                format!("{address} has its limit of {limit} connections; try again, or raise max_connections");
            let (refusal, retire) = (Reason::TooManyConnections.error(message), CancellationToken::new());
            settings.retire = retire.clone();
            let refuse = |request| {
                retire.cancel();
                dispatcher.refuse(request, refusal.clone())
            };
            let _ = timeout(TURN_AWAY_LIMIT, Box::pin(gateway_transport::serve(stream, settings, refuse))).await;
        }));
    }
}

/// The status is 403 in every protocol, which gRPC's clients read as PERMISSION_DENIED too.
async fn refuse_host(dispatcher: &Dispatcher, request: Request<Body>) -> Response<Body> {
    let refusal = locality::host_refusal(&request);
    let mut response = dispatcher.refuse(request, refusal).await;
    *response.status_mut() = StatusCode::FORBIDDEN;
    response
}

/// Answers a plaintext request for the readiness page of a TLS port.
async fn answer_probe(dispatcher: Arc<Dispatcher>, origin: Origin, request: Request<()>) -> tidegate_rpc::Response {
    dispatcher.answer(origin, request.map(|()| Body::empty())).await.map(tidegate_rpc::Body::new)
}
