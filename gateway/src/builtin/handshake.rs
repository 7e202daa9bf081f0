//! Answers `Handshake` for every service that the gateway routes.

use std::sync::Arc;

use gateway_proxy::routing::{Selection, Unclaimed};
use tidegate_proto::handshake::v1::handshake_service_server::{HandshakeService, SERVICE_NAME};
use tidegate_proto::handshake::v1::{HandshakeRequest, HandshakeResponse};
use tidegate_rpc::version::{self, VersionRange};
use tidegate_rpc::{Reason, catalog, handshake};
use tonic::{Code, Request, Response, Status};

use crate::state::State;

pub(super) struct Handshakes {
    pub(super) state: Arc<State>,
    pub(super) own: Arc<[&'static str]>,
}

#[tonic::async_trait]
impl HandshakeService for Handshakes {
    async fn handshake(&self, request: Request<HandshakeRequest>) -> Result<Response<HandshakeResponse>, Status> {
        let (request, responder) = (request.into_inner(), &self.state.responder);
        let service = if request.service.is_empty() { SERVICE_NAME } else { &request.service };
        let offered = handshake::offer(&request)?;
        if self.own.contains(&service) {
            let served = version::served(service);
            return Ok(Response::new(responder.agree(served.negotiate(offered, service)?, served)));
        }
        if catalog::is_reserved(service) {
            return Err(responder.not_served(Code::NotFound, service));
        }
        let snapshot = self.state.until_discovered(|snapshot| snapshot.knows(service)).await;
        let plan = snapshot.plan_for_service(service);
        let choices = plan.choices().map_err(|unclaimed| match unclaimed {
            // The handshake passes no guard, and the usual message has the back ends' addresses and errors.
            Unclaimed::Undiscovered if snapshot.settings.spec.is_guarded() => {
                let message = format!("no back end is known to serve {service} yet; `tidegate status` says why");
                Reason::BackendUndiscovered.refusal(message)
            }
            _ => unclaimed.refusal(&snapshot, service, Code::NotFound),
        })?;
        let Selection { choice, version } = Selection::among(choices.iter().copied(), offered, service)?;
        let served = choices.iter().fold(choice.versions, |all, choice| {
            let (min, max) = (all.min().min(choice.versions.min()), all.max().max(choice.versions.max()));
            VersionRange::new(min, max).unwrap_or(all)
        });
        Ok(Response::new(responder.agree(version, served)))
    }
}
