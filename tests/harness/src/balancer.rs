//! A proxy that balances single calls, as a service mesh does.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use crate::raw;
use crate::relay::next_turn;

/// Gives each call to the next of its servers, until it is dropped.
pub struct CallBalancer {
    address: SocketAddr,
    servers: Arc<Mutex<VecDeque<SocketAddr>>>,
    task: JoinHandle<()>,
}

impl CallBalancer {
    /// Listens at `listen`.
    pub async fn start(listen: &str, servers: &[SocketAddr]) -> Self {
        let listener = TcpListener::bind(listen).await.expect("the balancer's address is free");
        let address = listener.local_addr().expect("an address");
        let servers = Arc::new(Mutex::new(VecDeque::from(servers.to_vec())));
        let shared = servers.clone();
        let pass_on = move |mut request: Request<Incoming>| {
            let server = next_turn(&shared);
            async move {
                *request.uri_mut() = request.uri().path().parse()?;
                let stream = TcpStream::connect(server).await?;
                stream.set_nodelay(true)?;
                raw::send(stream, true, &server.to_string(), request).await
            }
        };
        let task = tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).expect("an open socket");
                let (server, service) = (http2::Builder::new(TokioExecutor::new()), service_fn(pass_on.clone()));
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
            }
        });
        Self { address, servers, task }
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Changes its servers, and keeps its callers' connections.
    pub fn lead_to(&self, servers: &[SocketAddr]) {
        *self.servers.lock().expect("no panic") = servers.to_vec().into();
    }
}

impl Drop for CallBalancer {
    fn drop(&mut self) {
        self.task.abort();
    }
}
