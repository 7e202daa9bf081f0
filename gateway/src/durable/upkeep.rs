//! Keeps the resource manager's copy of each back end's limits and schema fresh, and reads the schemas back at a start.

use std::collections::HashMap;
use std::sync::Arc;

use gateway_proxy::routing::Snapshot;
use gateway_proxy::settings::Settings;
use gateway_proxy::upstream::{Backend, DiscoveredSchema};
use gateway_spec::BackendConfig;
use gateway_transport::workers::off_the_runtime;
use prost::Message;
use tidegate_proto::internal::calls::v1::{LoadSchemaRequest, SaveSchemaRequest, SetLimitsRequest};
use tidegate_rpc::{Backoff, Reason};
use tokio::time::timeout;
use tonic::Status;

use crate::intake::{Intake, MANAGER_PATIENCE, MAX_SCHEMA_BYTES};
use crate::state::State;

/// Runs for as long as the gateway does.
pub(crate) async fn keep_up(state: Arc<State>) {
    let Some(intake) = &state.intake else { return };
    let stop_waiting = async {
        let _ = timeout(MANAGER_PATIENCE, intake.schemas_loaded.wait()).await;
        let _ = intake.schemas_loaded.set(());
    };
    tokio::join!(follow_snapshots(&state, intake), stop_waiting);
}

/// Whether the gateway has just started, and may yet learn the schemas of back ends that are down.
pub(crate) fn is_loading_schemas(state: &State) -> bool {
    state.intake.as_ref().is_some_and(|intake| !intake.schemas_loaded.initialized())
}

pub(crate) async fn until_schemas_are_loaded(state: &State) {
    if let Some(intake) = &state.intake {
        intake.schemas_loaded.wait().await;
    }
}

async fn follow_snapshots(state: &State, intake: &Intake) {
    let (mut copy, mut backoff) = (ManagersCopy::default(), Backoff::between_roles());
    loop {
        let changed = state.snapshot_changed.notified();
        match copy.update(intake, &state.snapshot.load_full()).await {
            Ok(()) => {
                backoff.reset();
                changed.await;
            }
            Err(error) => {
                tracing::debug!(error = error.message(), "cannot update the resource manager");
                if Reason::of(&error) == Some(Reason::VersionMismatch) {
                    // An older manager has no schemas to wait for.
                    let _ = intake.schemas_loaded.set(());
                }
                backoff.wait().await;
            }
        }
    }
}

/// What the resource manager is known to have.
#[derive(Default)]
struct ManagersCopy {
    limits_of: Option<Arc<Settings>>,
    /// By the back end's name and source.
    schemas: HashMap<(String, String), DiscoveredSchema>,
}

impl ManagersCopy {
    async fn update(&mut self, intake: &Intake, snapshot: &Snapshot) -> Result<(), Status> {
        if self.limits_of.as_ref().is_none_or(|sent| !Arc::ptr_eq(sent, &snapshot.settings)) {
            send_limits(intake, &snapshot.settings).await?;
            intake.problems.clear();
            self.limits_of = Some(snapshot.settings.clone());
        }
        self.schemas
            .retain(|(name, source), _| snapshot.backend(name).is_some_and(|it| source_of(&it.config()) == *source));
        let mut is_outdated = false;
        for (backend, discovered) in
            snapshot.backends().filter(|(backend, _)| backend.config().schema.is_by_reflection())
        {
            let source = source_of(&backend.config());
            let key = (backend.name().to_owned(), source.clone());
            if self.schemas.get(&key).is_none_or(|known| !known.says_the_same(discovered)) {
                if discovered.wants_saved() {
                    load(intake, backend, source).await?;
                } else if !discovered.is_loaded {
                    save(intake, backend.name(), discovered, source).await?;
                }
                self.schemas.insert(key, discovered.clone());
            }
            is_outdated |= !backend.discovered().says_the_same(discovered);
        }
        // Another snapshot follows one that is outdated.
        if !is_outdated {
            let _ = intake.schemas_loaded.set(());
        }
        Ok(())
    }
}

async fn send_limits(intake: &Intake, settings: &Settings) -> Result<(), Status> {
    let limits = settings.backends.iter().map(|(name, config)| (name.clone(), config.durable.limits())).collect();
    let routes = settings.spec.routes.iter().filter_map(|route| Some((route.id, route.durable_limits()?))).collect();
    intake.client().set_limits(SetLimitsRequest { limits, routes }).await.map(drop)
}

async fn load(intake: &Intake, backend: &Arc<Backend>, source: String) -> Result<(), Status> {
    let saved = intake.client().load_schema(LoadSchemaRequest { source }).await?.into_inner().schema;
    let backend = backend.clone();
    off_the_runtime(move || backend.load_saved(saved)).await;
    Ok(())
}

async fn save(intake: &Intake, backend: &str, discovered: &DiscoveredSchema, source: String) -> Result<(), Status> {
    let discovered = discovered.clone();
    let schema = off_the_runtime(move || discovered.to_saved(source)).await;
    if schema.encoded_len() > MAX_SCHEMA_BYTES {
        tracing::warn!(backend, "its schema is too large to outlast a restart; give it a schema.descriptor_set");
        return Ok(());
    }
    intake.client().save_schema(SaveSchemaRequest { schema: Some(schema) }).await.map(drop)
}

/// Names the servers that a schema came from.
fn source_of(config: &BackendConfig) -> String {
    let mut parts: Vec<_> = config.addresses.iter().map(|address| address.to_string()).collect();
    parts.sort();
    parts.extend(config.authority.as_ref().map(|authority| format!("as {}", authority.0)));
    parts.join(" ")
}
