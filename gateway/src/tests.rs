//! A whole gateway on the test's own runtime, for what needs control of the clock or of DNS.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use gateway_proxy::upstream::Resolver;
use gateway_transport::envelope;
use gateway_transport::workers::Workers;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use parking_lot::Mutex;
use prost::Message;
use tidegate_rpc::Node;
use tidegate_test_backend::{Backend, EchoResponse};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};

use crate::control::Control;
use crate::{Config, Handle};

const PATIENCE: Duration = Duration::from_secs(90);
const MINUTE: Duration = Duration::from_secs(60);

/// The addresses of every host name. With none, a look-up fails.
type Zone = Arc<Mutex<Vec<SocketAddr>>>;

async fn start_gateway(mut config: Config, zone: Zone) -> Handle {
    config.listen = "127.0.0.1:0".parse().ok();
    let node = Node::new("test", config.listen.clone().unwrap(), None);
    let resolver: Resolver = Arc::new(move |_: String, _: u16| std::future::ready(Ok(zone.lock().clone())).boxed());
    let (handle, _running) = Control::start(config, node, Workers::current(), resolver).await.unwrap();
    handle
}

async fn connect_to_gateway(config: Config, zone: Zone) -> SendRequest<Bytes> {
    let handle = start_gateway(config, zone).await;
    let stream = TcpStream::connect(handle.addresses()[0].to_string()).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let (sender, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

struct Chat {
    upload: SendStream<Bytes>,
    download: RecvStream,
    backend: String,
}

impl Chat {
    /// `None` if the call fails.
    async fn open(caller: &SendRequest<Bytes>) -> Option<Self> {
        let request = http::Request::post("http://gateway.test/test.echo.v1.EchoService/Chat");
        let request = request.header("content-type", "application/grpc").body(()).unwrap();
        let (response, mut upload) = caller.clone().send_request(request, false).unwrap();
        upload.send_data(envelope::encode(0, &[]), false).unwrap();
        let mut download = response.await.unwrap().into_body();
        let backend = EchoResponse::decode(&download.data().await?.unwrap()[5..]).unwrap().backend;
        Some(Self { upload, download, backend })
    }

    async fn assert_alive(&mut self) {
        self.upload.send_data(envelope::encode(0, &[]), false).unwrap();
        assert!(self.download.data().await.unwrap().is_ok());
    }
}

/// Passes connections on to `backend`, and notes when the gateway pings it.
async fn count_pings(listener: TcpListener, backend: SocketAddr, pings: Arc<Mutex<Vec<Instant>>>) {
    const PING_WITH_NO_FLAGS: [u8; 2] = [6, 0];
    while let Ok((near, _)) = listener.accept().await {
        let (far, pings) = (TcpStream::connect(backend).await.unwrap(), pings.clone());
        near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
        let ((mut from_gateway, mut to_gateway), (mut from_backend, mut to_backend)) =
            (near.into_split(), far.into_split());
        tokio::spawn(async move { tokio::io::copy(&mut from_backend, &mut to_gateway).await });
        tokio::spawn(async move {
            // First the preface, then the payload of each frame.
            let (mut length, mut head) = (24, [0; 9]);
            while tokio::io::copy(&mut (&mut from_gateway).take(length), &mut to_backend).await.is_ok()
                && from_gateway.read_exact(&mut head).await.is_ok()
                && to_backend.write_all(&head).await.is_ok()
            {
                pings.lock().extend((head[3..5] == PING_WITH_NO_FLAGS).then(Instant::now));
                length = u32::from_be_bytes([0, head[0], head[1], head[2]]).into();
            }
        });
    }
}

#[tokio::test]
async fn busy_and_silent_streams_outlive_every_default_and_pings_stay_tolerable() {
    let (backend, relay) = (Backend::start().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (backends, pings) = (vec![vec![relay.local_addr().unwrap().into()]], Arc::<Mutex<Vec<_>>>::default());
    tokio::spawn(count_pings(relay, backend.address(), pings.clone()));
    let caller = connect_to_gateway(Config { backends, ..Config::default() }, Zone::default()).await;
    let (mut busy, mut silent) = (Chat::open(&caller).await.unwrap(), Chat::open(&caller).await.unwrap());

    tokio::time::pause();
    // A paused clock leaps to the next timer while bytes are on their way, so one is always near.
    tokio::spawn(async {
        loop {
            sleep(Duration::from_millis(50)).await;
        }
    });
    for _ in 0..6 * 6 {
        sleep(MINUTE / 6).await;
        busy.assert_alive().await;
    }
    sleep(11 * MINUTE).await;
    silent.assert_alive().await;
    let pings = pings.lock();
    assert!(matches!(pings[..], [first, second] if second - first >= 5 * MINUTE), "{pings:?}");
}

#[tokio::test]
async fn a_reload_asks_only_a_changed_back_end_for_its_schema_unless_nothing_has_changed() {
    let (backend, file) = (Backend::start().await, tempfile::NamedTempFile::new().unwrap());
    // Each names itself to the server that they share.
    let write = |changed: &str| {
        let table = |number| {
            let name = if number == 7 { changed.to_owned() } else { format!("b{number}") };
            let address = backend.address();
            format!("[backends.b{number}]\naddresses = ['{address}']\nauthority = '{name}'\n{QUIET_BACKEND}")
        };
        let new = file.path().with_extension("new");
        std::fs::write(&new, (0..BACKENDS).map(table).collect::<String>()).unwrap();
        std::fs::rename(new, &file).unwrap();
    };
    const BACKENDS: usize = 1000;
    const QUIET_BACKEND: &str = "services = []\nhealth.enabled = false\nschema.interval = '1h'\n";
    let asked = async |count: usize| {
        let enough = async {
            while backend.reflected().len() < count {
                sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(PATIENCE, enough).await.expect("the schemas are asked for");
        backend.reflected()
    };
    write("b7");
    let handle = start_gateway(Config { file: Some(file.path().into()), ..<_>::default() }, Zone::default()).await;
    assert_eq!(asked(BACKENDS).await.len(), BACKENDS);

    for (changes, name) in (1..).zip(["first", "second"]) {
        // No signal: one that came after the gateway had seen the change would be for an unchanged file.
        write(name);
        assert_eq!(asked(BACKENDS + changes).await[BACKENDS..], ["first", "second"][..changes]);
    }
    handle.reload();
    asked(2 * BACKENDS + 2).await;
}

#[tokio::test]
async fn a_name_is_followed_as_its_replicas_come_and_go() {
    let (a, b, c) = (Backend::named("a").await, Backend::named("b").await, Backend::named("c").await);
    let (zone, file) = (Zone::new(vec![a.address()].into()), tempfile::NamedTempFile::new().unwrap());
    let table = "[backends.echo]\naddresses = ['echo.test:1']\ndns_interval = '20ms'\nbalance = 'round_robin'";
    std::fs::write(&file, table).unwrap();
    let caller = connect_to_gateway(Config { file: Some(file.path().into()), ..<_>::default() }, zone.clone()).await;
    let mut first = Chat::open(&caller).await.unwrap();

    for (replicas, expected) in [(vec![&a, &b], "aabb"), (vec![&c], "cccc")] {
        *zone.lock() = replicas.into_iter().map(Backend::address).collect();
        let settled = async {
            loop {
                sleep(Duration::from_millis(50)).await;
                let mut served = Vec::new();
                for _ in 0..4 {
                    served.push(Chat::open(&caller).await.expect("no call fails").backend);
                }
                served.sort();
                if served.concat() == expected {
                    break;
                }
            }
        };
        timeout(PATIENCE, settled).await.expect(expected);
    }
    first.assert_alive().await;
}

#[tokio::test]
async fn a_name_that_stops_existing_loses_its_replicas_until_it_returns() {
    let backend = Backend::start().await;
    let (zone, file) = (Zone::new(vec![backend.address()].into()), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "[backends.echo]\naddresses = ['echo.test:1']\ndns_interval = '20ms'").unwrap();
    let caller = connect_to_gateway(Config { file: Some(file.path().into()), ..<_>::default() }, zone.clone()).await;
    let mut running = Chat::open(&caller).await.unwrap();
    for (addresses, is_served) in [(vec![], false), (vec![backend.address()], true)] {
        *zone.lock() = addresses;
        let settled = async {
            while Chat::open(&caller).await.is_some() != is_served {
                sleep(Duration::from_millis(20)).await;
            }
        };
        timeout(PATIENCE, settled).await.expect("the change in DNS takes effect");
        running.assert_alive().await;
    }
}
