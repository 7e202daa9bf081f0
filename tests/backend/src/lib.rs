//! An ordinary gRPC server for tests and benchmarks to put behind the gateway.
//!
//! It shares no code with Tidegate. `proto/` describes its services: a scriptable echo, a mirror, and a bank.

pub mod bank;
mod echo;
mod record;
mod server;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use prost_types::{DescriptorProto, FileDescriptorSet};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Code;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

pub use self::pb::echo_service_client::EchoServiceClient;
pub use self::pb::{Call, EchoRequest, EchoResponse, Script};
use self::record::Record;

/// What tonic generates from `test.echo.v1`.
#[allow(missing_docs, unreachable_pub, clippy::all)]
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/test.echo.v1.rs"));
}

/// The echo service and the mirror with their imports, as an encoded `FileDescriptorSet`.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// The full name of the echo service.
pub const ECHO_SERVICE: &str = pb::echo_service_server::SERVICE_NAME;

/// The versions of reflection that a server offers.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
#[allow(missing_docs)]
pub enum Reflection {
    Both,
    V1,
    V1alpha,
    None,
}

/// How a server is set up.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where to listen.
    pub listen: SocketAddr,
    /// Is put in each reply.
    pub name: String,
    /// The versions of reflection to offer.
    pub reflection: Reflection,
    /// Reflection answers on only so many connections, and on later ones after [`Backend::resume_reflection`].
    pub reflects_on: Option<u32>,
    /// Reflection fails with this code.
    pub reflection_error: Option<Code>,
    /// For so long after a reflection call that it serves, it refuses others as RESOURCE_EXHAUSTED.
    pub reflection_rest: Duration,
    /// Whether to serve `grpc.health.v1.Health`.
    pub health: bool,
    /// Whether to keep a record of calls.
    pub record: bool,
    /// The limit on the streams of one connection.
    pub max_streams: Option<u32>,
    /// The age at which a connection gets GOAWAY.
    pub max_age: Option<Duration>,
    /// The `FileDescriptorSet` to serve. Every service in it but the echo service and the bank is a mirror.
    pub descriptors: Bytes,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            listen: ([127, 0, 0, 1], 0).into(),
            name: String::new(),
            reflection: Reflection::Both,
            reflects_on: None,
            reflection_error: None,
            reflection_rest: Duration::ZERO,
            health: true,
            record: true,
            max_streams: None,
            max_age: None,
            descriptors: Bytes::from_static(FILE_DESCRIPTOR_SET),
        }
    }
}

impl Options {
    /// Its reflection describes the message `name` otherwise, and loses its HTTP rules. The server itself is the same.
    pub fn describing(self, name: &str, edit: impl FnOnce(&mut DescriptorProto)) -> Self {
        let mut set = FileDescriptorSet::decode(self.descriptors).expect("a descriptor set");
        let mut messages = set.file.iter_mut().flat_map(|file| &mut file.message_type);
        edit(messages.find(|message| message.name() == name).expect("a message of that name"));
        Self { descriptors: set.encode_to_vec().into(), ..self }
    }

    /// Starts a server on the current runtime.
    pub async fn start(self) -> Backend {
        let listener = bind(self.listen).await.expect("the test back end's address is free");
        let address = listener.local_addr().expect("a bound socket has an address");
        let state = Arc::new(State { options: self, ..State::default() });
        let task = AbortOnDropHandle::new(tokio::spawn(server::serve(listener, state.clone())));
        let backend = Backend { address, state, task };
        backend.set_serving(true).await;
        backend
    }
}

/// A running server. Dropping it cuts its connections, as a crash would.
pub struct Backend {
    address: SocketAddr,
    state: Arc<State>,
    task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    options: Options,
    record: Record,
    bank: bank::Bank,
    health: HealthReporter,
    faults: Mutex<Faults>,
    connections: AtomicU32,
    reflected: Mutex<Vec<String>>,
    reflection_resumed: CancellationToken,
    draining: CancellationToken,
}

#[derive(Default)]
struct Faults {
    delay: Duration,
    failures: Option<(usize, Code)>,
    reflected_at: Option<Instant>,
}

impl Backend {
    /// Starts a server with the default [`Options`].
    pub async fn start() -> Self {
        Options::default().start().await
    }

    /// Starts a server that puts `name` in its replies.
    pub async fn named(name: &str) -> Self {
        Options { name: name.to_owned(), ..Options::default() }.start().await
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The calls to the echo service and the mirrors so far, oldest first.
    pub fn calls(&self) -> Vec<Call> {
        self.state.record.calls()
    }

    /// Waits until the calls seen meet `condition`, and returns them. Panics after 30 s.
    pub async fn wait_for_calls(&self, condition: impl Fn(&[Call]) -> bool) -> Vec<Call> {
        let calls = tokio::time::timeout(Duration::from_secs(30), self.state.record.wait_for(condition)).await;
        calls.unwrap_or_else(|_| panic!("the calls never met the condition: {:#?}", self.calls()))
    }

    /// A bank's ledger, and how many of its calls were repeats.
    pub fn books(&self) -> (Vec<bank::Entry>, usize) {
        self.state.bank.books()
    }

    /// The `:authority` of each call to reflection so far, oldest first.
    pub fn reflected(&self) -> Vec<String> {
        self.state.reflected.lock().clone()
    }

    /// The number of connections accepted so far.
    pub fn connections(&self) -> u32 {
        self.state.connections.load(Ordering::Relaxed)
    }

    /// See [`Options::reflects_on`].
    pub fn resume_reflection(&self) {
        self.state.reflection_resumed.cancel();
    }

    /// Fails the next `count` echo calls with `code`, as Trailers-Only.
    pub fn fail_next(&self, count: usize, code: Code) {
        self.state.faults.lock().failures = Some((count, code));
    }

    /// Delays the response headers of every echo call from now on.
    pub fn set_delay(&self, delay: Duration) {
        self.state.faults.lock().delay = delay;
    }

    /// Sets the health of the server and of the echo service.
    pub async fn set_serving(&self, serving: bool) {
        let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in ["", ECHO_SERVICE] {
            self.state.health.set_service_status(service, status).await;
        }
    }

    /// Stops listening, sends GOAWAY and waits for the running calls. Health watches are ended.
    pub async fn drain(self) {
        self.state.draining.cancel();
        self.task.await.expect("the server does not panic");
    }

    /// Cuts every connection, and returns once the port is free.
    pub async fn kill(self) {
        self.task.abort();
        let _cancelled = self.task.await;
    }
}

/// A process that another test is starting holds a copy of a closed listener until it runs its program.
async fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let give_up = std::time::Instant::now() + Duration::from_secs(5);
    loop {
        match TcpListener::bind(address).await {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse && std::time::Instant::now() < give_up => {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            bound => return bound,
        }
    }
}
