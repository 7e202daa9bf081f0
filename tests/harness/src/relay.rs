//! A network between two programs that a test can break.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast;
use tokio::task::JoinHandle;

/// Passes TCP connections on, until it is dropped.
pub struct Relay {
    address: SocketAddr,
    targets: Arc<Mutex<VecDeque<SocketAddr>>>,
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
        let targets = Arc::new(Mutex::new(VecDeque::from(targets)));
        let (breaks, turns) = (broken.clone(), targets.clone());
        let task = tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let target = next_turn(&turns);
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
        Self { address, targets, broken, task }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// New connections go to `target`, and open ones stay.
    pub fn lead_to(&self, target: SocketAddr) {
        *self.targets.lock().expect("no panic") = [target].into();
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

/// The first of `targets`, which becomes the last.
pub(crate) fn next_turn(targets: &Mutex<VecDeque<SocketAddr>>) -> SocketAddr {
    let mut targets = targets.lock().expect("no panic");
    let first = targets[0];
    targets.rotate_left(1);
    first
}
