//! One health service for everything behind the gateway: its own for "", and the back end's for a service.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use gateway_proxy::routing::Unclaimed;
use gateway_proxy::upstream::{self, Backend};
use tidegate_rpc::{Channel, Class, Reason, catalog};
use tokio::time::sleep;
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use super::forward::Roles;
use crate::state::State;

const WATCH_INTERVAL: Duration = Duration::from_millis(500);
const ROLE_LIMIT: Duration = Duration::from_secs(2);
/// Bounds the calls that one check causes.
const MAX_REPLICAS_ASKED: usize = 8;

#[derive(Clone)]
pub(super) struct Health {
    pub(super) state: Arc<State>,
    pub(super) roles: Arc<Roles>,
    pub(super) own: Arc<[&'static str]>,
}

impl Health {
    async fn of(&self, service: &str) -> ServingStatus {
        let status = if service.is_empty() || self.own.contains(&service) {
            match self.roles.channel(service) {
                Some(role) => of_role(role.clone()).await,
                None => ServingStatus::Serving,
            }
        } else if catalog::is_reserved(service) {
            ServingStatus::ServiceUnknown
        } else {
            self.of_backends(service).await
        };
        let stopping = status == ServingStatus::Serving && self.state.node.shutdown.is_cancelled();
        if stopping { ServingStatus::NotServing } else { status }
    }

    async fn of_backends(&self, service: &str) -> ServingStatus {
        let snapshot = self.state.until_discovered(|snapshot| snapshot.knows(service)).await;
        let plan = snapshot.plan_for_service(service);
        let mut best = match plan.choices() {
            Err(Unclaimed::Undiscovered) => ServingStatus::NotServing,
            _ => ServingStatus::ServiceUnknown,
        };
        for backend in plan.backends() {
            match of_backend(backend, service, snapshot.knows(service)).await {
                ServingStatus::Serving => return ServingStatus::Serving,
                ServingStatus::NotServing => best = ServingStatus::NotServing,
                ServingStatus::Unknown | ServingStatus::ServiceUnknown => {}
            }
        }
        best
    }
}

async fn of_role(channel: Channel) -> ServingStatus {
    let mut health = HealthClient::new(channel.class(Class::Control).timeout(ROLE_LIMIT));
    health
        .check(HealthCheckRequest::default())
        .await
        .map_or(ServingStatus::NotServing, |reply| reply.get_ref().status())
}

/// A replica that has nothing to say about a service that is `known` to be its own serves it if it serves at all.
async fn of_backend(backend: &Backend, service: &str, known: bool) -> ServingStatus {
    let mut replicas = backend.replicas().to_vec();
    replicas.retain(|replica| matches!(replica.health().0, upstream::Health::Serving | upstream::Health::Unchecked));
    fastrand::shuffle(&mut replicas);
    for replica in replicas.iter().take(MAX_REPLICAS_ASKED) {
        if !backend.config().health.enabled {
            return ServingStatus::Serving;
        }
        match replica
            .check(service)
            .await
            .map_err(|status| (status.code(), Reason::of(&status) == Some(Reason::NoReplica)))
        {
            Err((Code::NotFound, _)) if !known => return ServingStatus::ServiceUnknown,
            // Between two control connections, the last check stands.
            Err((Code::Unavailable, true)) if replica.health().0 == upstream::Health::Serving => {
                return ServingStatus::Serving;
            }
            Ok(false) | Err((Code::Unavailable | Code::DeadlineExceeded, _)) => {}
            Ok(true) | Err(_) => return ServingStatus::Serving,
        }
    }
    ServingStatus::NotServing
}

#[tonic::async_trait]
impl health_server::Health for Health {
    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        let service = request.into_inner().service;
        match self.of(&service).await {
            ServingStatus::ServiceUnknown => {
                let message =
                    format!("nothing behind this gateway serves {service:?}; `tidegate status` lists the services");
                Err(Reason::ServiceUnknown.error_with_code(Code::NotFound, message))
            }
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let (health, service) = (self.clone(), request.into_inner().service);
        let changes = async_stream::stream! {
            let (shutdown, mut told) = (health.state.node.shutdown.clone(), None);
            loop {
                let stopping = shutdown.is_cancelled();
                let status = if stopping { ServingStatus::NotServing } else { health.of(&service).await };
                if told.replace(status) != Some(status) {
                    yield Ok(HealthCheckResponse { status: status.into() });
                }
                if stopping {
                    // The shared stack ends the stream when the gateway drains.
                    std::future::pending::<()>().await;
                }
                shutdown.run_until_cancelled(sleep(WATCH_INTERVAL)).await;
            }
        };
        Ok(Response::new(changes.boxed()))
    }
}
