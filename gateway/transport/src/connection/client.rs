//! One HTTP/2 connection to a back end.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{Builder, ResponseFuture, SendRequest};
use http::header::{CONTENT_TYPE, TE};
use http::uri::Authority;
use http::{Extensions, Request, Response};
use parking_lot::Mutex;
use tidegate_rpc::Stream;
use tokio::io::Join;
use tokio::sync::Notify;
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;

use super::buffer::Payload;
use super::cancels::Cancels;
use super::complaints::{CAREFUL_STREAMS, Complaints, RecentCancels};
use super::early_ping::{Due, EarlyPing, Traffic};
use super::keepalive::Keepalive;
use super::peer_settings::{PeerSettings, SettingsReader};
use super::{CONNECTION_WINDOW, Fault, Incoming, METADATA_CEILING, Outgoing, Pings, SEND_BUFFER, STREAM_WINDOW, Wire};
use crate::quota::Quota;

/// The most streams on one connection, whatever the back end allows.
const MAX_STREAMS: usize = 1024;
/// If a back end allows so many streams, calls leave one for [`Link::urgent_slot`].
const ENOUGH_TO_SPARE: usize = 32;
/// After this long with no answer, waiting cancellations are sent anyway.
const PROOF_LIMIT: Duration = Duration::from_secs(3);

pub struct ClientSettings {
    pub authority: Authority,
    pub pings: Pings,
    /// Shared by all connections to the replica.
    pub complaints: Arc<Complaints>,
    /// A connection closes once a whole such period has passed with no call.
    pub idle_period: Duration,
    /// Notified when a connection that was full has room, or is gone.
    pub room: Arc<Notify>,
}

impl ClientSettings {
    /// How many streams calls may take, of those that the back end has `allowed`.
    fn max_streams(&self, allowed: usize) -> usize {
        let own_limit = if self.complaints.of_cancels() { CAREFUL_STREAMS } else { MAX_STREAMS };
        own_limit.min(allowed - usize::from(allowed >= ENOUGH_TO_SPARE))
    }
}

static ABANDONED: AtomicU32 = AtomicU32::new(0);

/// How many connections this process has given up for their silence. To a call that looks as if the back end had closed
/// it, though the back end may yet wake and read what it was sent.
pub fn abandoned_connections() -> u32 {
    ABANDONED.load(Relaxed)
}

/// Dropping it closes the connection once its calls have ended.
pub struct Connection(Arc<Shared>);

struct Shared {
    settings: ClientSettings,
    /// See [`Complaints::silences`].
    silences: u32,
    state: Mutex<State>,
    retired: CancellationToken,
    /// The requests that wait for the back end to read.
    blocked: Arc<Quota>,
    peer: Arc<PeerSettings>,
    memos: Mutex<Extensions>,
}

struct State {
    /// `h2` closes the connection when this and every stream are gone.
    sender: Option<SendRequest<Payload>>,
    retired: bool,
    used: bool,
    traffic: Traffic,
    slots: usize,
    max_streams: usize,
    cancels: Cancels<ResponseFuture>,
    recent_cancels: RecentCancels,
    /// A call that is made only to get an answer, for `cancels`.
    probe: Option<(ResponseFuture, Pin<Box<Sleep>>)>,
    driver: Waker,
}

impl Connection {
    /// Returns once the back end has sent its settings, so no call is ever lost in the backlog of a dying listener.
    pub async fn open(stream: Stream, settings: ClientSettings) -> io::Result<Self> {
        let wire = Wire::new(stream);
        let reader = SettingsReader::new(wire.clone());
        let peer = reader.stated();
        let not_grpc = |cause: &dyn std::fmt::Display| {
            io::Error::other(format!("it did not answer as an HTTP/2 server ({cause})"))
        };
        let (mut sender, mut connection) = Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_max_send_streams(0)
            .max_header_list_size(METADATA_CEILING)
            .max_send_buffer_size(SEND_BUFFER)
            .enable_push(false)
            // Both guards would let one caller close a connection that many share.
            .max_local_error_reset_streams(None)
            .data_frame_budget(usize::MAX)
            .handshake(tokio::io::join(reader, wire.flushed_by_driver()))
            .await
            .map_err(|error| not_grpc(&error))?;
        let max_streams = poll_fn(|cx| {
            if let Poll::Ready(ended) = Pin::new(&mut connection).poll(cx) {
                return Poll::Ready(Err(ended.map_or_else(|error| not_grpc(&error), |()| not_grpc(&"it hung up"))));
            }
            wire.send(cx);
            ready!(sender.poll_ready(cx)).map_err(|_| io::Error::other("it is shutting down"))?;
            match connection.max_concurrent_send_streams() {
                0 => Poll::Pending,
                streams => Poll::Ready(Ok(settings.max_streams(streams))),
            }
        })
        .await?;

        let pings = Pings { interval: settings.complaints.ping_interval(settings.pings.interval), ..settings.pings };
        let state = State {
            sender: Some(sender),
            retired: false,
            used: true,
            traffic: Traffic::default(),
            slots: 0,
            max_streams,
            cancels: Cancels::new(),
            recent_cancels: RecentCancels::new(Instant::now()),
            probe: None,
            driver: Waker::noop().clone(),
        };
        let idle = Box::pin(sleep(settings.idle_period));
        let (retired, blocked) = (CancellationToken::new(), Quota::new(usize::MAX));
        let (state, memos, silences) = (Mutex::new(state), Mutex::default(), settings.complaints.silences());
        let shared = Arc::new(Shared { settings, silences, state, retired, blocked, peer, memos });
        let keepalive = Keepalive::new(pings, connection.ping_pong());
        let early_ping = EarlyPing::new(pings.timeout);
        tokio::spawn(Driver { shared: shared.clone(), connection, wire, keepalive, early_ping, idle }.run());
        Ok(Self(shared))
    }

    /// Room for one call, unless the connection is full or retired.
    pub fn slot(&self) -> Option<StreamPermit> {
        self.0.slot(false)
    }

    pub fn link(&self) -> Link {
        Link(self.0.clone())
    }

    /// The largest head of a request that the back end takes.
    pub fn max_header_list_size(&self) -> usize {
        self.0.peer.max_header_list_size.load(Relaxed) as usize
    }

    /// Whether some request waits for the back end to read. It may have used up the window that all streams share.
    pub fn is_congested(&self) -> bool {
        self.0.blocked.used() > 0
    }

    /// Whether it takes no more calls.
    pub fn is_retired(&self) -> bool {
        self.0.state.lock().retired
    }

    pub async fn retired(&self) {
        self.0.retired.cancelled().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.retire(&mut self.0.state.lock());
    }
}

/// Refers to a connection, and does not keep it open.
#[derive(Clone)]
pub struct Link(Arc<Shared>);

impl Link {
    /// As [`Connection::slot`].
    pub fn slot(&self) -> Option<StreamPermit> {
        self.0.slot(false)
    }

    /// Room for a question that only this connection can answer. If it is full, h2 holds the request until a stream
    /// ends, and no call gets ahead. The caller bounds the number of these.
    pub fn urgent_slot(&self) -> Option<StreamPermit> {
        self.0.slot(true)
    }

    /// It takes no more calls, and closes once its calls have ended.
    pub fn retire(&self) {
        self.0.retire(&mut self.0.state.lock());
    }

    pub fn is_retired(&self) -> bool {
        self.0.state.lock().retired
    }

    /// Whether its other end is gRPC's core library, as in a server in Python, C++ or Ruby.
    pub fn leads_to_grpc_core(&self) -> bool {
        self.0.peer.has_true_binary_metadata.load(Relaxed)
    }

    /// A value that lasts as long as the connection, for what has been found out about its other end.
    pub fn memo<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        self.0.memos.lock().get_or_insert_default::<Arc<T>>().clone()
    }
}

impl Shared {
    fn slot(self: &Arc<Self>, is_urgent: bool) -> Option<StreamPermit> {
        let mut state = self.state.lock();
        if self.silences != self.settings.complaints.silences() {
            self.retire(&mut state);
        }
        if state.retired || (state.is_full() && !is_urgent) {
            return None;
        }
        state.slots += 1;
        state.used = true;
        Some(StreamPermit { shared: self.clone(), response: None, is_running: false })
    }

    fn retire(&self, state: &mut State) {
        if !std::mem::replace(&mut state.retired, true) {
            state.driver.wake_by_ref();
            self.retired.cancel();
            self.settings.room.notify_one();
        }
    }

    /// Makes a `change` that may free streams or hold up cancellations, and acts on the result.
    fn update(&self, state: &mut State, change: impl FnOnce(&mut State)) {
        let was_full = state.is_full();
        change(state);
        if state.cancels.needs_proof() && state.probe.is_none() {
            state.probe = self.probe(state).map(|response| (response, Box::pin(sleep(PROOF_LIMIT))));
            if state.probe.is_none() {
                // The back end has said which streams it took, or is gone.
                state.cancels.answered(u32::MAX);
            }
            state.driver.wake_by_ref();
        }
        if was_full && !state.is_full() {
            self.settings.room.notify_one();
        }
        if state.retired && state.slots == 0 && state.cancels.parked() == 0 {
            state.sender = None;
        }
    }

    /// A health check, because any server answers one somehow, while many hang up on pings.
    fn probe(&self, state: &State) -> Option<ResponseFuture> {
        tokio::runtime::Handle::try_current().ok()?;
        let request = Request::post(format!("http://{}/grpc.health.v1.Health/Check", self.settings.authority));
        let request = request.header(CONTENT_TYPE, "application/grpc").header(TE, "trailers").body(()).ok()?;
        let (response, mut stream) = state.sender.clone()?.send_request(request, false).ok()?;
        stream.send_data(Payload(Bytes::from_static(&[0; 5])), true).ok()?;
        Some(response)
    }
}

impl State {
    fn is_full(&self) -> bool {
        self.slots + self.cancels.parked() + usize::from(self.probe.is_some()) >= self.max_streams
    }

    fn poll_probe(&mut self, cx: &mut Context<'_>) {
        let Some((response, limit)) = &mut self.probe else { return };
        let id = response.stream_id().as_u32();
        if Pin::new(response).poll(cx).is_ready() || limit.as_mut().poll(cx).is_ready() {
            self.probe = None;
            self.cancels.answered(id);
        }
    }
}

/// One stream's place on a connection. Dropping it, with the stream's halves, cancels an unfinished call.
pub struct StreamPermit {
    shared: Arc<Shared>,
    response: Option<ResponseFuture>,
    is_running: bool,
}

impl StreamPermit {
    /// As [`Connection::max_header_list_size`].
    pub fn max_header_list_size(&self) -> usize {
        self.shared.peer.max_header_list_size.load(Relaxed) as usize
    }

    pub fn link(&self) -> Link {
        Link(self.shared.clone())
    }

    /// Cancelled once its connection takes no more calls, as after GOAWAY.
    pub fn retirement(&self) -> CancellationToken {
        self.shared.retired.clone()
    }

    /// Starts the call. After an error nothing has been sent.
    pub fn send(&mut self, head: Request<()>) -> Result<Outgoing, Fault> {
        let sender = {
            let mut state = self.shared.state.lock();
            state.traffic.has_asked = true;
            // A clone, because one sender lets only one stream wait for the back end's limit.
            state.sender.clone()
        };
        let sent = sender.ok_or(h2::Reason::NO_ERROR.into()).and_then(|mut sender| sender.send_request(head, false));
        let (response, stream) = sent.map_err(Fault)?;
        (self.response, self.is_running) = (Some(response), true);
        let outgoing = Outgoing::new(stream, Some(self.shared.blocked.clone()));
        Ok(if self.shared.settings.complaints.of_small_frames() { outgoing.counting_small_frames() } else { outgoing })
    }

    /// The back end has ended the call, so dropping this cancels nothing.
    pub fn ended(&mut self) {
        self.is_running = false;
    }

    /// Ready once, after [`Self::send`].
    pub fn poll_response(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<Incoming>, Fault>> {
        let Some(pending) = &mut self.response else { return Poll::Pending };
        let response = ready!(Pin::new(pending).poll(cx));
        let id = self.response.take().map_or(0, |pending| pending.stream_id().as_u32());
        let response = response.map_err(Fault)?;
        self.shared.update(&mut self.shared.state.lock(), |state| {
            state.cancels.answered(id);
            state.traffic.was_answered = true;
        });
        Poll::Ready(Ok(response.map(Incoming::new)))
    }
}

impl Drop for StreamPermit {
    fn drop(&mut self) {
        self.shared.update(&mut self.shared.state.lock(), |state| {
            state.slots -= 1;
            if self.is_running {
                let now = Instant::now();
                state.recent_cancels.add(now);
                if self.shared.settings.complaints.of_cancels() && state.recent_cancels.count(now) >= CAREFUL_STREAMS {
                    self.shared.retire(state);
                }
            }
            if let Some(unanswered) = self.response.take() {
                state.cancels.cancel(unanswered.stream_id().as_u32(), unanswered);
            }
        });
    }
}

struct Driver {
    shared: Arc<Shared>,
    connection: h2::client::Connection<Join<SettingsReader<Wire>, Wire>, Payload>,
    wire: Wire,
    keepalive: Keepalive,
    early_ping: EarlyPing,
    idle: Pin<Box<Sleep>>,
}

impl Driver {
    async fn run(mut self) {
        let ended = poll_fn(|cx| self.poll(cx)).await;
        let Shared { settings, state, .. } = &*self.shared;
        let mut state = state.lock();
        if let Err(cause) = ended {
            settings.complaints.note(&settings.authority, &cause, state.recent_cancels.count(Instant::now()));
        }
        self.shared.retire(&mut state);
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), String>> {
        if let Poll::Ready(ended) = Pin::new(&mut self.connection).poll(cx) {
            return Poll::Ready(ended.map_err(|error| error.to_string()));
        }
        self.wire.send(cx);

        let mut state = self.shared.state.lock();
        state.driver.clone_from(cx.waker());
        while self.idle.as_mut().poll(cx).is_ready() {
            if state.slots == 0 && !std::mem::take(&mut state.used) {
                self.shared.retire(&mut state);
            }
            self.idle.as_mut().reset(Instant::now() + self.shared.settings.idle_period);
        }
        // This is how GOAWAY shows.
        if state.sender.as_mut().is_some_and(|sender| matches!(sender.poll_ready(cx), Poll::Ready(Err(_)))) {
            self.shared.retire(&mut state);
        }
        while let Poll::Ready(due) = self.early_ping.poll(cx, std::mem::take(&mut state.traffic), self.wire.last_read())
        {
            match due {
                Due::Ping => self.keepalive.ping(cx),
                Due::Retirement => {
                    self.shared.settings.complaints.note_silence(self.shared.silences);
                    self.shared.retire(&mut state);
                }
            }
        }
        self.shared.update(&mut state, |state| {
            state.max_streams = self.shared.settings.max_streams(self.connection.max_concurrent_send_streams());
            state.poll_probe(cx);
        });
        // Stock servers hang up on pings between calls, but a closing connection must not hang either.
        let may_ping = state.slots > 0 || state.retired;
        self.keepalive.poll_dead(cx, &self.wire, may_ping).map(|()| {
            ABANDONED.fetch_add(1, Relaxed);
            self.shared.settings.complaints.note_silence(self.shared.silences);
            Err("a ping went unanswered".to_owned())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_urgent_request_gets_the_next_stream_of_a_full_connection() {
        let (near, far) = tokio::io::duplex(1 << 16);
        tokio::spawn(async move {
            let mut server = h2::server::Builder::new().max_concurrent_streams(1).handshake::<_, Bytes>(far).await?;
            while let Some((_, mut respond)) = server.accept().await.transpose()? {
                respond.send_response(Response::new(()), true)?;
            }
            Ok::<_, h2::Error>(())
        });
        let (authority, hour) = (Authority::from_static("a.test"), Duration::from_secs(3600));
        let pings = Pings { interval: hour, timeout: hour };
        let settings =
            ClientSettings { authority, pings, complaints: Arc::default(), idle_period: hour, room: Arc::default() };
        let connection = Connection::open(Box::pin(near), settings).await.unwrap();
        let link = connection.link();
        let (mut call, mut urgent) = (link.slot().unwrap(), link.urgent_slot().unwrap());
        let head = || Request::post("http://a.test/a.B/C").body(()).unwrap();
        let _requests = [call.send(head()).unwrap(), urgent.send(head()).unwrap()];

        poll_fn(|cx| call.poll_response(cx)).await.unwrap();
        call.ended();
        drop(call);
        assert!(link.slot().is_none());
        assert!(poll_fn(|cx| urgent.poll_response(cx)).await.unwrap().status().is_success());
    }
}
