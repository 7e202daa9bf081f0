//! What the gateway answers itself, or passes to another role. All of it runs under the stack that every role shares.

mod forward;
mod handshake;
mod health;
mod status;
mod tap;

use std::sync::Arc;

use gateway_proxy::origin::Origin;
use gateway_proxy::security::local_user;
use gateway_spec::{Offer, Offers};
use gateway_transcode::schema::{self, Schema};
use gateway_transport::body::Body;
use gateway_transport::workers::off_the_runtime;
use http::{Request, Response, StatusCode};
use tidegate_proto::calls::v1::call_admin_service_server::{self, CallAdminServiceServer};
use tidegate_proto::calls::v1::call_service_server::{self, CallServiceServer};
use tidegate_proto::gateway::v1::gateway_service_server::{self, GatewayServiceServer};
use tidegate_proto::handshake::v1::handshake_service_server::{self, HandshakeServiceServer};
use tidegate_proto::internal::calls::v1::delivery_service_server::{self, DeliveryServiceServer};
use tidegate_proto::schedules::v1::schedule_service_server::{self, ScheduleServiceServer};
use tidegate_rpc::auth::Access;
use tidegate_rpc::deadline::{Deadline, GRPC_TIMEOUT};
use tidegate_rpc::{Class, MAX_MESSAGE_BYTES, Node, Reason, Server, catalog};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic_health::pb::health_server::{self, HealthServer};
use tower::ServiceExt;
use tower::util::BoxCloneSyncService;

use self::forward::Roles;
use crate::console;
use crate::durable::{Admin, Deliveries, Results, Schedules};
use crate::state::State;

const PAGES: &str = "/_tidegate";
const READY_PAGE: &str = "/_tidegate/ready";
const REFLECTION: [&str; 2] = ["grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection"];
pub(crate) const CALLS: &str = call_service_server::SERVICE_NAME;
const CALL_ADMIN: &str = call_admin_service_server::SERVICE_NAME;
const DELIVERIES: &str = delivery_service_server::SERVICE_NAME;
const SCHEDULES: &str = schedule_service_server::SERVICE_NAME;
/// The scope that these need depends on the schedule's job, and on whose it is.
const SCHEDULE_CHANGES: [&str; 5] = [
    "/tidegate.schedules.v1.ScheduleService/SetSchedule",
    "/tidegate.schedules.v1.ScheduleService/PauseSchedule",
    "/tidegate.schedules.v1.ScheduleService/ResumeSchedule",
    "/tidegate.schedules.v1.ScheduleService/TriggerSchedule",
    "/tidegate.schedules.v1.ScheduleService/DeleteSchedule",
];
/// What every listener serves.
const ALWAYS: [&str; 2] = [health_server::SERVICE_NAME, handshake_service_server::SERVICE_NAME];

pub(crate) struct Builtin {
    stack: BoxCloneSyncService<tidegate_rpc::Request, tidegate_rpc::Response, Status>,
    services: Arc<[&'static str]>,
    state: Arc<State>,
    /// One at a time, since each reads the machine's whole table of sockets.
    user_lookup: Mutex<()>,
}

impl Builtin {
    /// Readiness fails on the node's shutdown. Calls are ended only once the gateway is draining.
    pub(crate) fn new(state: &Arc<State>) -> Self {
        let (roles, has_token) = (Arc::new(Roles::new(state)), state.node.tokens.is_some());
        let answered = ALWAYS.into_iter().chain(REFLECTION).chain([gateway_service_server::SERVICE_NAME]);
        let durable = state.intake.iter().flat_map(|_| [CALLS, CALL_ADMIN, SCHEDULES, DELIVERIES]);
        let services: Arc<[_]> = answered.chain(roles.services()).chain(durable).collect();

        let node = Node { shutdown: state.draining.clone(), ..state.node.clone() };
        let health = health::Health { state: state.clone(), roles: roles.clone(), own: services.clone() };
        let handshakes = handshake::Handshakes { state: state.clone(), own: services.clone() };
        let mut server = Server::new(&node, state.responder.role, &state.responder.node_id)
            .ready(until_cancelled(state.node.shutdown.clone()))
            .service_for(Access::Open, HealthServer::new(health))
            .class("/grpc.health.v1.Health/Watch", Class::Bulk)
            .service_for(Access::Open, HandshakeServiceServer::new(handshakes))
            // With no token, `call` keeps it to this machine.
            .service_for(
                if has_token { Access::User } else { Access::Open },
                GatewayServiceServer::new(status::Gateway(state.clone())),
            )
            .class("/tidegate.gateway.v1.GatewayService/Tap", Class::Bulk);
        for name in REFLECTION {
            let state = state.clone();
            server = server.service_fn(name, Access::Open, move |request| reflect(state.clone(), request));
        }
        if state.intake.is_some() {
            let deliveries = DeliveryServiceServer::new(Deliveries(state.clone()));
            server = server
                .service_for(Access::Open, CallServiceServer::new(Results(state.clone())))
                .class(CALLS, Class::Bulk)
                .service(CallAdminServiceServer::new(Admin(state.clone())))
                .service(ScheduleServiceServer::new(Schedules(state.clone())))
                .service(deliveries.max_decoding_message_size(MAX_MESSAGE_BYTES))
                .class(DELIVERIES, Class::Bulk)
                // A delivery has `shutdown.grace`, like any call to a back end.
                .undrained(DELIVERIES);
            server = SCHEDULE_CHANGES.into_iter().fold(server, |server, path| server.access(path, Access::AnyToken));
        }
        Self {
            stack: roles.add_to(server, state).into_service(),
            services,
            state: state.clone(),
            user_lookup: Mutex::new(()),
        }
    }

    /// The public services that this gateway answers or forwards.
    pub(crate) fn schema(&self) -> Arc<Schema> {
        Arc::new(Schema::own().only(|service| self.services.contains(&service)))
    }

    /// Answers a call to a service that never goes to a back end.
    pub(crate) async fn call(&self, origin: Origin, mut request: Request<Body>) -> Result<Response<Body>, Status> {
        let path = request.uri().path();
        let (service, offer) = (catalog::service_of(path), offer_of(catalog::service_of(path), origin.serves));
        if let Some(offer) = offer {
            origin.require(offer, path)?;
            forward::require_role(service, &self.services)?;
        }
        if offer == Some(Offer::Tidegate) && self.state.node.tokens.is_none() && !self.is_local_operator(origin).await {
            let message = "this gateway has no token, so it answers this only to its own user and root on its own \
                           machine, and not through a proxy; start it with TIDEGATE_TOKEN";
            return Err(Reason::TokenNotSet.error(message));
        }
        self.prepare_body(&mut request).await?;
        // tonic keeps the URI from a handler.
        let uri = request.uri().clone();
        request.extensions_mut().insert(uri);
        request.extensions_mut().insert(origin);
        Ok(self.serve(request).await)
    }

    async fn is_local_operator(&self, origin: Origin) -> bool {
        let Some(peer) = origin.peer.filter(|_| origin.this_machine) else { return origin.this_machine };
        let _turn = self.user_lookup.lock().await;
        off_the_runtime(move || local_user::owns(peer)).await
    }

    /// Converts a request that came in another protocol, and bounds the wait for any other that has one message.
    async fn prepare_body(&self, request: &mut Request<Body>) -> Result<(), Status> {
        let path = request.uri().path();
        let service = catalog::service_of(path);
        if !request.body().is_deferred() {
            if !REFLECTION.contains(&service) && !catalog::method(path).is_some_and(|method| method.client_streaming) {
                *request.body_mut() = self.state.environment.limits.timed(std::mem::take(request.body_mut()));
            }
            return Ok(());
        }
        // The stack refuses a caller with no token, and so never reads the body.
        let tokens = self.state.node.tokens.as_ref().filter(|_| !schema::needs_no_token(service));
        if tokens.is_none_or(|tokens| tokens.check(request.headers(), Access::AnyToken).is_ok()) {
            let deadline = Deadline::from_headers(request.headers())?;
            request.body_mut().resolve().await?;
            if let Some(deadline) = deadline {
                request.headers_mut().insert(GRPC_TIMEOUT, deadline.header());
            }
        }
        Ok(())
    }

    /// Answers a request for which [`is_page`] holds.
    pub(crate) async fn page(&self, origin: Origin, request: Request<Body>) -> Response<Body> {
        match request.uri().path() {
            path if path != READY_PAGE
                && let Err(closed) = origin.require(Offer::Tidegate, path) =>
            {
                error_page(&closed.into())
            }
            // Proxied calls need nothing of it, so a listener that serves only back ends stays ready.
            READY_PAGE
                if origin.serves.has(Offer::Tidegate)
                    && self.state.flags.durable_side.as_ref().is_some_and(|ready| !*ready.borrow()) =>
            {
                let message = "jobs and durable calls cannot be taken; the log of this process says why";
                error_page(&Reason::NotReady.error(message))
            }
            _ if let Some(file) = console::answer(&request) => match self.state.has_console(origin.serves) {
                true => file,
                false => {
                    let message = "this listener serves a web back end's pages, which must not share an origin with \
                                   the console; `tidegate status` says where that is";
                    let mut page = error_page(&Reason::NotServedHere.error(message));
                    *page.status_mut() = StatusCode::NOT_FOUND;
                    page
                }
            },
            _ => self.serve(request).await,
        }
    }

    async fn serve(&self, request: Request<Body>) -> Response<Body> {
        let outcome = self.stack.clone().oneshot(request.map(tidegate_rpc::Body::new)).await;
        outcome.map_or_else(|error| error_page(&error), |response| response.map(Body::from))
    }
}

/// What a listener that `serves` so much must offer, for one of Tidegate's own services.
pub(crate) fn offer_of(service: &str, serves: Offers) -> Option<Offer> {
    match service {
        _ if ALWAYS.contains(&service) => None,
        _ if REFLECTION.contains(&service) => Some(Offer::Reflection),
        // Whoever can make a durable call can fetch its result in the same place.
        CALLS if serves.has(Offer::Backends) => Some(Offer::Backends),
        _ => Some(Offer::Tidegate),
    }
}

pub(crate) fn is_page(path: &str) -> bool {
    path.strip_prefix(PAGES).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub(crate) fn error_page(status: &Status) -> Response<Body> {
    tidegate_rpc::error_page(status).map(Body::from)
}

async fn reflect(state: Arc<State>, request: tidegate_rpc::Request) -> Result<tidegate_rpc::Response, Status> {
    if !schema::reflection::serves(request.uri().path()) {
        return Err(Status::unimplemented(""));
    }
    state.until_discovered(|_| false).await;
    Ok(schema::reflection::answer(state.schemas.clone(), request.map(Body::from)).await.map(tidegate_rpc::Body::new))
}

fn until_cancelled(token: CancellationToken) -> watch::Receiver<bool> {
    let (ready, receiver) = watch::channel(true);
    tokio::spawn(async move {
        token.cancelled().await;
        ready.send_replace(false);
    });
    receiver
}
