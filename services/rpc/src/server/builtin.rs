//! What every role serves without a token: the handshake, health, reflection, metrics and the readiness page.

use tidegate_proto::handshake::v1::handshake_service_server::{HandshakeService, HandshakeServiceServer, SERVICE_NAME};
use tidegate_proto::handshake::v1::{HandshakeRequest, HandshakeResponse};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::Server;
use crate::auth::Access;
use crate::handshake::{self, Responder};
use crate::page::text_page;
use crate::{Body, Reason, catalog, metrics, version};

const REFLECTION: &str = "grpc.reflection.v1.ServerReflection";
const STANDARD_SERVICES: [&str; 4] =
    [SERVICE_NAME, "grpc.health.v1.Health", REFLECTION, "grpc.reflection.v1alpha.ServerReflection"];

/// A role that has its own version of one of these keeps that.
pub(super) fn add(mut server: Server) -> Server {
    let own = server.services.clone();
    let names: Vec<_> = server.services.keys().copied().chain(STANDARD_SERVICES).collect();
    let (ready, shutdown) = (server.ready.clone(), server.node.shutdown.clone());

    let (reporter, health) = tonic_health::server::health_reporter();
    let mut reporting = Box::pin(report_health(reporter, names.clone(), ready.clone(), shutdown.clone()));
    // The first report is made now, because tonic-health starts as SERVING.
    if futures_util::FutureExt::now_or_never(tokio::task::unconstrained(&mut reporting)).is_none() {
        tokio::spawn(reporting);
    }

    // Its two copies of every descriptor take memory that a role with its own reflection would waste.
    if !own.contains_key(REFLECTION) {
        server = add_reflection(server, &names);
    }

    let handshake = Handshakes { responder: server.responder.clone(), services: names.clone() };
    let metrics = server.node.metrics.clone();
    server = server
        .service_for(Access::Open, HandshakeServiceServer::new(handshake))
        .service_for(Access::Open, health)
        .page(metrics::PAGE, Access::Open, move |_| std::future::ready(Ok(metrics.page().map(Body::new))))
        .page("/_tidegate/ready", Access::Open, move |_| {
            std::future::ready(if *ready.borrow() && !shutdown.is_cancelled() {
                Ok(text_page("ready".to_owned()))
            } else {
                Err(Reason::NotReady.error("not ready; the log of this process says why"))
            })
        });
    server.services.extend(own);
    server
}

fn add_reflection(server: Server, services: &[&'static str]) -> Server {
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(tidegate_proto::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET);
        let public = services.iter().filter(|name| !catalog::is_internal(name));
        public.fold(builder, |builder, name| builder.with_service_name(*name))
    };
    server
        .service_for(Access::Open, reflection().build_v1().expect("the descriptors were built with this program"))
        .service_for(Access::Open, reflection().build_v1alpha().expect("the descriptors were built with this program"))
}

async fn report_health(
    reporter: HealthReporter,
    services: Vec<&'static str>,
    mut ready: watch::Receiver<bool>,
    shutdown: CancellationToken,
) {
    let mut reported = None;
    loop {
        let stopping = shutdown.is_cancelled();
        let serving = *ready.borrow_and_update() && !stopping;
        if reported.replace(serving) != Some(serving) {
            let status = if serving { ServingStatus::Serving } else { ServingStatus::NotServing };
            for service in services.iter().chain([&""]) {
                reporter.set_service_status(service, status).await;
            }
        }
        if stopping {
            return;
        }
        tokio::select! {
            Ok(()) = ready.changed() => {}
            () = shutdown.cancelled() => {}
        }
    }
}

struct Handshakes {
    responder: Responder,
    services: Vec<&'static str>,
}

#[tonic::async_trait]
impl HandshakeService for Handshakes {
    async fn handshake(
        &self,
        request: tonic::Request<HandshakeRequest>,
    ) -> Result<tonic::Response<HandshakeResponse>, Status> {
        let request = request.into_inner();
        let service = if request.service.is_empty() { SERVICE_NAME } else { &request.service };
        if !self.services.contains(&service) {
            return Err(self.responder.not_served(Code::NotFound, service));
        }
        let served = version::served(service);
        let version = served.negotiate(handshake::offer(&request)?, service)?;
        Ok(tonic::Response::new(self.responder.agree(version, served)))
    }
}
