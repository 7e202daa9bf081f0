//! The answering side of the stack.

mod accept;
mod access;
mod admission;
mod builtin;
mod drain;
mod leader;
mod observe;
mod outcome;
mod routes;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use tidegate_proto::handshake::v1::Role;
use tokio::sync::watch;
use tonic::Status;
use tonic::server::NamedService;
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceBuilder, ServiceExt};

pub use self::leader::Leadership;
use self::routes::{Route, Routes, Target};
use crate::auth::Access;
use crate::deadline::{Deadline, DeadlineLayer, Expiry};
use crate::handshake::Responder;
use crate::stage::stage;
use crate::version::{self, VersionLayer, VersionRange};
use crate::{Address, Class, Listener, Node, Request, Response, catalog};

/// A role's services, with health, reflection and the handshake beside them.
///
/// A handler's future is dropped when its caller leaves or its deadline passes, so work that must finish belongs in a
/// task of its own. Calls that a handler makes through a [`Channel`](crate::Channel) inherit its deadline.
pub struct Server {
    node: Node,
    responder: Responder,
    services: HashMap<&'static str, Route>,
    pages: Vec<(&'static str, Route)>,
    classes: HashMap<&'static str, Class>,
    accesses: HashMap<&'static str, Access>,
    ready: watch::Receiver<bool>,
    leadership: watch::Receiver<Leadership>,
    led: HashSet<&'static str>,
    undrained: HashSet<&'static str>,
}

impl Server {
    /// A server with no services of its own yet.
    pub fn new(node: &Node, role: Role, node_id: impl Into<String>) -> Self {
        Self {
            node: node.clone(),
            responder: Responder { role, cluster: node.cluster.clone(), node_id: node_id.into() },
            services: HashMap::new(),
            pages: Vec::new(),
            classes: HashMap::new(),
            accesses: HashMap::new(),
            ready: watch::channel(true).1,
            leadership: watch::channel(Leadership::Here).1,
            led: HashSet::new(),
            undrained: HashSet::new(),
        }
    }

    /// Adds a service that needs the token or, under `tidegate.internal`, the cluster's token.
    pub fn service<S: Handler + NamedService>(self, service: S) -> Self {
        self.service_for(if catalog::is_internal(S::NAME) { Access::Cluster } else { Access::User }, service)
    }

    /// Adds a service for callers with the given access.
    pub fn service_for<S: Handler + NamedService>(mut self, access: Access, service: S) -> Self {
        self.services
            .insert(S::NAME, Route { access, handler: BoxCloneSyncService::new(service.map_err(|e| match e {})) });
        self
    }

    /// Adds a service that one function answers, such as one that is forwarded.
    pub fn service_fn<F>(
        mut self,
        name: &'static str,
        access: Access,
        answer: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Response, Status>> + Send + 'static,
    {
        self.services.insert(name, Route { access, handler: BoxCloneSyncService::new(tower::service_fn(answer)) });
        self
    }

    /// Answers plain HTTP requests whose path starts with `prefix`, which is under `/_tidegate/`.
    pub fn page<F>(
        mut self,
        prefix: &'static str,
        access: Access,
        page: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Response, Status>> + Send + 'static,
    {
        self.pages.push((prefix, Route { access, handler: BoxCloneSyncService::new(tower::service_fn(page)) }));
        self
    }

    /// Puts a service (`package.Service`) or a method (`/package.Service/Method`) in a class. Otherwise streams and
    /// pages are bulk, and the rest is ordinary.
    pub fn class(mut self, name: &'static str, class: Class) -> Self {
        self.classes.insert(name, class);
        self
    }

    /// Gives a method (`/package.Service/Method`) another access than its service's.
    pub fn access(mut self, path: &'static str, access: Access) -> Self {
        self.accesses.insert(path, access);
        self
    }

    /// Lets a service's calls outlast [`Node::shutdown`]. Whoever serves [`Self::into_service`] must end them.
    pub fn undrained(mut self, service: &'static str) -> Self {
        self.undrained.insert(service);
        self
    }

    /// Lets `ready` decide the health checks and `/_tidegate/ready`. Otherwise the server is ready until it stops.
    pub fn ready(mut self, ready: watch::Receiver<bool>) -> Self {
        self.ready = ready;
        self
    }

    /// Gets calls to the named services and methods to the leader, wherever they arrive.
    pub fn leader_only(
        mut self,
        leadership: watch::Receiver<Leadership>,
        names: impl IntoIterator<Item = &'static str>,
    ) -> Self {
        self.leadership = leadership;
        self.led.extend(names);
        self
    }

    /// Serves connections until [`Node::shutdown`], then lets running calls finish for a short time.
    pub async fn serve(self, listener: Listener) {
        let shutdown = self.node.shutdown.clone();
        let acceptor = self.node.acceptor.clone().filter(|_| matches!(listener.address(), Address::Tcp { .. }));
        accept::serve(listener, acceptor, self.into_service(), shutdown).await;
    }

    /// The whole stack as one service. Its layers are the life of a call, from the outside in.
    ///
    /// A call that fails is still answered, so the service's error means only that it takes no more calls.
    pub fn into_service(self) -> BoxCloneSyncService<Request, Response, Status> {
        let Self { node, responder, services, pages, classes, accesses, leadership, led, undrained, .. } =
            builtin::add(self);
        let observer = observe::Observer::new(&node, responder.role, |service| services.contains_key(service));
        let admission = admission::Admission::new();
        admission.report_to(&node.metrics, responder.role);
        let routes = Arc::new(Routes { responder, services, pages, classes, accesses, led, undrained });
        let (tokens, address) = (node.tokens.map(Arc::new), Arc::new(node.advertise));
        // Each layer clones those below it for every call, and a token's own clone takes a lock.
        let shutdown = Arc::new(node.shutdown);
        let to_leader = Arc::new(leader::ToLeader { leadership, peers: node.peers });
        let stack = ServiceBuilder::new()
            // Outermost, so that it counts what the caller is told.
            .layer(stage(move |request, next| observer.clone().observe(request, next)))
            // Outside the rest, so that the errors of every layer are marked too.
            .layer(stage(outcome::settle))
            .layer(stage(move |request, next| routes.clone().find(request, next)))
            .layer(stage(move |request, next| access::check(tokens.clone(), request, next)))
            .layer(VersionLayer::new(negotiate_version))
            .layer(DeadlineLayer::new(move |request: &mut Request| begin_deadline(&address, request)))
            .layer(stage(move |request, next| drain::until_stopped(shutdown.clone(), request, next)))
            // After the token, so that strangers cannot fill a queue. Before the wait for a leader, which it bounds.
            .layer(stage(move |request, next| admission.clone().admit(request, next)))
            .layer(stage(move |request, next| to_leader.clone().route(request, next)))
            .service_fn(routes::dispatch);
        BoxCloneSyncService::new(stack)
    }
}

fn negotiate_version(request: &mut Request) -> Result<Option<u32>, Status> {
    let Some(service) = Target::of(request).service else { return Ok(None) };
    Ok(Some(version::served(service).negotiate(VersionRange::from_headers(request.headers())?, service)?))
}

/// The error at the deadline names `address`, which is this role's.
fn begin_deadline(
    address: &Arc<Address>,
    request: &mut Request,
) -> Result<Option<Expiry<impl Fn() -> Status + use<>>>, Status> {
    let Some(deadline) = Deadline::from_headers(request.headers())? else { return Ok(None) };
    request.extensions_mut().insert(deadline);
    let (uri, address) = (request.uri().clone(), address.clone());
    Ok(Some(Expiry::new(deadline, move || deadline.expired(uri.path(), &address))))
}

/// A server that tonic generated.
pub trait Handler:
    Service<Request, Response = Response, Error = Infallible, Future: Send + 'static> + Clone + Send + Sync + 'static
{
}

impl<S> Handler for S where
    S: Service<Request, Response = Response, Error = Infallible, Future: Send + 'static>
        + Clone
        + Send
        + Sync
        + 'static
{
}
