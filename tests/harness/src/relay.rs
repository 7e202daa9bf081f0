//! A network between two programs that a test can break.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast;
use tokio::task::JoinHandle;

/// Passes TCP connections on, until it is dropped.
pub struct Relay {
    address: SocketAddr,
    broken: broadcast::Sender<bool>,
    task: JoinHandle<()>,
}

impl Relay {
    /// Listens at `listen`, and leads to `target`.
    pub async fn start(listen: &str, target: SocketAddr) -> Self {
        Self::balancing(listen, vec![target]).await
    }

    /// Gives each connection to the next of `targets`.
    pub async fn balancing(listen: &str, targets: Vec<SocketAddr>) -> Self {
        let listener = TcpListener::bind(listen).await.expect("the relay's address is free");
        let (address, broken) = (listener.local_addr().expect("an address"), broadcast::Sender::new(1));
        let breaks = broken.clone();
        let task = tokio::spawn(async move {
            for target in targets.into_iter().cycle() {
                let Ok((mut near, _)) = listener.accept().await else { break };
                let (mut broken, mut far) = (breaks.subscribe(), TcpStream::connect(target).await.expect("a target"));
                tokio::spawn(async move {
                    tokio::select! {
                        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                        falls_silent = broken.recv() => if falls_silent == Ok(true) {
                            std::future::pending::<()>().await;
                        },
                    }
                });
            }
        });
        Self { address, broken, task }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Each open connection is closed, or else `falls_silent`. New ones work.
    pub fn break_connections(&self, falls_silent: bool) {
        self.broken.send(falls_silent).expect("an open connection");
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}
