//! Proxies between journal nodes, which can be cut in either direction.
//!
//! A node listens on loopback, where the test calls it, and advertises its proxy's Unix socket. That kind of socket
//! tells the proxy which process has dialled it.

use std::collections::HashSet;
use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cut {
    /// What the first node sends to the second is held up, whoever dialled, and arrives once the cut heals.
    Silence(usize, usize),
    /// The connections that the first node dials to the second are closed.
    Refusal(usize, usize),
}

pub(crate) struct Network {
    cuts: watch::Sender<HashSet<Cut>>,
    _proxies: JoinSet<()>,
}

impl Network {
    /// One proxy from each of `sockets` to the address in the same place.
    pub(crate) fn new(sockets: &[String], addresses: &[String]) -> Self {
        let (cuts, mut proxies) = (watch::Sender::default(), JoinSet::new());
        for (to, socket) in sockets.iter().enumerate() {
            let (listener, addresses, cuts) = (UnixListener::bind(socket).unwrap(), addresses.to_vec(), cuts.clone());
            proxies.spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    if let Some(from) = dialler(&stream, &addresses) {
                        tokio::spawn(relay(stream, addresses[to].clone(), from, to, cuts.clone()));
                    }
                }
            });
        }
        Self { cuts, _proxies: proxies }
    }

    pub(crate) fn cut(&self, cuts: impl IntoIterator<Item = Cut>) {
        self.cuts.send_modify(|all| all.extend(cuts));
    }

    pub(crate) fn heal(&self) {
        self.cuts.send_modify(HashSet::clear);
    }
}

/// The node whose command line has its address, unless it has just died.
fn dialler(stream: &UnixStream, addresses: &[String]) -> Option<usize> {
    let command = std::fs::read_to_string(format!("/proc/{}/cmdline", stream.peer_cred().ok()?.pid()?)).ok()?;
    addresses.iter().position(|address| command.contains(&format!("--listen\0{address}\0")))
}

async fn relay(
    mut near: UnixStream,
    address: String,
    from: usize,
    to: usize,
    cuts: watch::Sender<HashSet<Cut>>,
) -> io::Result<()> {
    let mut far = TcpStream::connect(address).await?;
    far.set_nodelay(true)?;
    let ((near_in, near_out), (far_in, far_out), mut refusals) = (near.split(), far.split(), cuts.subscribe());
    tokio::select! {
        biased;
        _ = refusals.wait_for(|cuts| cuts.contains(&Cut::Refusal(from, to))) => Ok(()),
        ended = pump(near_in, far_out, Cut::Silence(from, to), cuts.subscribe()) => ended,
        ended = pump(far_in, near_out, Cut::Silence(to, from), cuts.subscribe()) => ended,
    }
}

async fn pump(
    mut source: impl AsyncRead + Unpin,
    mut sink: impl AsyncWrite + Unpin,
    cut: Cut,
    mut cuts: watch::Receiver<HashSet<Cut>>,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let count = source.read(&mut buffer).await;
        cuts.wait_for(|cuts| !cuts.contains(&cut)).await.map(drop).map_err(io::Error::other)?;
        match count? {
            0 => return Ok(()),
            count => sink.write_all(&buffer[..count]).await?,
        }
    }
}
