//! `GatewayService`: what is in force, and how the back ends are.

use std::sync::Arc;

use futures_util::future::join_all;
use gateway_proxy::routing::Snapshot;
use gateway_proxy::upstream::{Backend, Description, DiscoveredSchema, Health, Replica, SchemaSource};
use gateway_spec::RouteConfig;
use gateway_transport::workers::off_the_runtime;
use tidegate_proto::gateway::v1::gateway_service_server::GatewayService;
use tidegate_proto::gateway::v1::{
    self as api, GetStatusRequest, GetStatusResponse, GetTrafficRequest, GetTrafficResponse, ReplicaState,
};
use tidegate_rpc::watched;
use tonic::{Request, Response, Status};

use super::tap;
use crate::state::State;

const MOST_SILENT_SHOWN: usize = 5;

pub(super) struct Gateway(pub(super) Arc<State>);

#[tonic::async_trait]
impl GatewayService for Gateway {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<GetStatusResponse>, Status> {
        let state = &*self.0;
        let snapshot = state.until_discovered(|_| true).await;
        let conflicts = join_all(Vec::from_iter(snapshot.backends().map(|(backend, _)| disagreements(backend)))).await;
        let (report, limits) = (state.report.lock(), &state.environment.limits);
        let listeners = report.listeners.iter().map(|port| api::Listener {
            address: port.address.to_string(),
            connections: port.connections.used() as u32,
        });
        let mut all_problems =
            [snapshot.problems(), watched::problems(), snapshot.settings.providers.problems()].concat();
        all_problems.extend(snapshot.backends().flat_map(|(backend, discovered)| problems(backend, discovered)));
        all_problems.extend(conflicts.into_iter().flatten());
        all_problems.extend(state.schemas.current().problems());
        all_problems.extend(report.exposed_secret.clone());
        all_problems.extend(state.intake.iter().flat_map(|intake| intake.problems.current()));
        Ok(Response::new(GetStatusResponse {
            node_id: state.responder.node_id.clone(),
            cluster_name: state.node.cluster.clone(),
            release: env!("CARGO_PKG_VERSION").to_owned(),
            config_file: state.flags.file.as_ref().map(|file| file.display().to_string()).unwrap_or_default(),
            config_generation: report.generation,
            config_error: report.error.clone().unwrap_or_default(),
            listeners: listeners.collect(),
            console_note: state.console_note(&report.listeners).unwrap_or_default(),
            backends: snapshot.backends().map(|(one, discovered)| backend(&snapshot, one, discovered)).collect(),
            routes: snapshot.settings.spec.routes.iter().map(|one| route(one)).collect(),
            guarded: snapshot.settings.spec.is_guarded(),
            problems: all_problems,
            journal_addresses: state.flags.journal.iter().map(ToString::to_string).collect(),
            resource_manager_addresses: state.flags.resource_manager.iter().map(ToString::to_string).collect(),
            buffered_bytes: limits.buffered.used() as u64,
            replay_bytes: limits.replay.used() as u64,
        }))
    }

    async fn get_traffic(&self, _: Request<GetTrafficRequest>) -> Result<Response<GetTrafficResponse>, Status> {
        Ok(Response::new(self.0.history.lock().report()))
    }

    type TapStream = tap::Responses;

    async fn tap(&self, request: Request<api::TapRequest>) -> Result<Response<Self::TapStream>, Status> {
        tap::open(&self.0, request).map(Response::new)
    }
}

fn problems(backend: &Backend, discovered: &DiscoveredSchema) -> Vec<String> {
    let stale = discovered.error.as_ref().filter(|_| discovered.schema.is_some());
    let stale = stale.map(|error| format!("its last good schema is in use: {error}"));
    let pending = discovered.error.as_ref().filter(|_| discovered.source == SchemaSource::Unknown);
    let pending = pending.map(|error| format!("it has not given its schema yet: {error}"));
    let all = backend.unresolved().into_iter().chain(stale).chain(pending);
    all.map(|problem| format!("back end {}: {problem}", backend.name())).collect()
}

/// Replicas that would misread each other's messages, or of which nobody can tell.
async fn disagreements(backend: &Arc<Backend>) -> Vec<String> {
    let described = if backend.replicas().len() > 1 { backend.describe_each_replica().await } else { Vec::new() };
    let mut schemas = backend.schemas().into_iter();
    let Some(newest) = schemas.next() else { return Vec::new() };
    let compare = move || schemas.find_map(|other| other.conflicts_with(&newest).next());
    let conflict = off_the_runtime(compare).await.map(|(_, name)| {
        let backend = backend.name();
        format!(
            "back end {backend}: its replicas disagree about {name}, so some may misread binary messages; finish or \
             undo its release"
        )
    });
    let silent = described.iter().filter_map(|(replica, description)| match description {
        Description::Known(_) | Description::None => None,
        Description::Pending(cause) | Description::Withheld(cause) => {
            Some(format!("{replica} gets no JSON until it gives its schema: {cause}"))
        }
    });
    let disputes = Vec::from_iter(backend.replicas().iter().filter_map(|replica| replica.dispute(None)));
    // Of a lone replica, its dispute says the same more exactly.
    let conflict = conflict.filter(|_| disputes.is_empty() || backend.replicas().len() > 1);
    conflict.into_iter().chain(disputes.into_iter().chain(silent).take(MOST_SILENT_SHOWN)).collect()
}

fn backend(snapshot: &Snapshot, backend: &Backend, discovered: &DiscoveredSchema) -> api::Backend {
    let config = backend.config();
    let source = match discovered.source {
        SchemaSource::Unknown => api::SchemaSource::Pending,
        SchemaSource::None => api::SchemaSource::None,
        SchemaSource::Reflection => api::SchemaSource::Reflection,
        SchemaSource::DescriptorSet => api::SchemaSource::DescriptorSet,
        SchemaSource::ProtoFiles => api::SchemaSource::ProtoFiles,
    };
    api::Backend {
        name: backend.name().to_owned(),
        addresses: config.addresses.iter().map(|address| address.to_string()).collect(),
        replicas: backend.replicas().iter().map(|one| replica(one)).collect(),
        schema_source: source.into(),
        schema_error: discovered.error.clone().unwrap_or_default(),
        services: match &config.services {
            Some(listed) => listed.iter().map(|glob| glob.as_str().to_owned()).collect(),
            None => discovered.schema.iter().flat_map(|schema| schema.services()).map(str::to_owned).collect(),
        },
        fallback: snapshot.is_fallback(backend.name()),
        versions: config.versions.map(|versions| versions.0.to_string()).unwrap_or_default(),
        calls: backend.calls() as u32,
        web: config.is_web(),
        queued_calls: backend.queued() as u32,
    }
}

fn replica(replica: &Replica) -> api::Replica {
    let (health, detail) = replica.health();
    let state = match health {
        Health::Serving if replica.is_ejected() => ReplicaState::Ejected,
        Health::Serving => ReplicaState::Serving,
        Health::Unchecked => ReplicaState::Unchecked,
        Health::NotServing => ReplicaState::NotServing,
        Health::Unresponsive => ReplicaState::Unresponsive,
        Health::Refusing | Health::Silent => ReplicaState::Unreachable,
    };
    api::Replica {
        address: replica.address.to_string(),
        state: state.into(),
        detail,
        calls: replica.calls() as u32,
        connections: replica.connections() as u32,
    }
}

fn route(route: &RouteConfig) -> api::Route {
    let [service, method, authority] = [&route.service, &route.method, &route.authority]
        .map(|glob| glob.as_ref().map_or("*", |glob| glob.as_str()).to_owned());
    api::Route {
        service,
        method,
        authority,
        metadata_names: route.metadata.keys().map(|name| name.header().to_string()).collect(),
        backends: route.backend.iter().map(|name| (name.clone(), 1)).chain(route.split.clone()).collect(),
        mirror: route.mirror.as_ref().map(|mirror| mirror.backend.clone()).unwrap_or_default(),
        path: route.path.as_ref().map(|path| path.as_str().to_owned()).unwrap_or_default(),
        guard: route.describe_guard(),
    }
}
