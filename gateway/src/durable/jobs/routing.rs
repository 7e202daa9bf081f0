//! Routes and checks the calls of a job.

use std::sync::Arc;

use gateway_proxy::routing::{Snapshot, decide_in_job, split_path};
use gateway_proxy::security::Caller;
use gateway_proxy::upstream::{Backend, SchemaSource};
use gateway_transcode::schema::Schema;
use gateway_transport::metadata;
use http::request::Parts;
use http::{Request, Uri};
use prost::Message;
use tidegate_proto::internal::calls::v1::{Destination, SubmitCheckedJobRequest};
use tidegate_proto::tasks::v1::task_spec::Work;
use tidegate_proto::tasks::v1::{Call, SubmitJobRequest, TaskSpec, undo};
use tidegate_rpc::auth::{Holder, Scope};
use tidegate_rpc::version::VersionRange;
use tidegate_rpc::{Reason, Refusal, catalog};
use tonic::Status;

use super::bodies::{self, Place, RoutedCall};
use crate::durable::storable::Storable;
use crate::durable::{held_types, placement, until_schemas_are_loaded};
use crate::state::State;

/// Makes `job` fit for the resource manager, as `token` has submitted it by the request `submitter`.
pub(in crate::durable) async fn check(
    state: &State,
    submitter: &Parts,
    token: &Holder,
    mut job: SubmitJobRequest,
) -> Result<SubmitCheckedJobRequest, Status> {
    require_scopes(token, &job)?;
    let (mut calls, mut verified) = (Vec::new(), None);
    for place in calls_of(&job).map(|(place, _)| place).collect::<Vec<_>>() {
        let Some(call) = place.call(&mut job) else { continue };
        until_schemas_are_loaded(state).await;
        calls.push(route(state, submitter, place, call, &mut verified).await.map_err(|it| place.refuse(&job, &it))?);
    }
    let (job, destinations) = gateway_transcode::convert(job.encoded_len(), || bodies::make(job, calls)).await?;
    let caller = verified.unwrap_or_else(|| Caller::holding(token)).as_str().to_owned();
    let job_id = tidegate_rpc::random_id();
    Ok(SubmitCheckedJobRequest { job_id, job: Some(job), caller, destinations, dry_run: false, tick: None })
}

pub(in crate::durable) fn require_scopes(token: &Holder, job: &SubmitJobRequest) -> Result<(), Refusal> {
    let undos = job.tasks.iter().flat_map(|task| &task.undo).map(|it| matches!(it.work, Some(undo::Work::Call(_))));
    let mut are_calls = job.tasks.iter().map(|task| matches!(task.work, Some(Work::Call(_)))).chain(undos);
    are_calls.try_for_each(|is_call| token.require(if is_call { Scope::SubmitCalls } else { Scope::SubmitCommands }))
}

/// The tasks that are calls, and then the undos that are.
pub(in crate::durable) fn calls_of(job: &SubmitJobRequest) -> impl Iterator<Item = (Place, &Call)> {
    fn call_of((position, task): (usize, &TaskSpec), is_undo: bool) -> Option<(Place, &Call)> {
        match (is_undo, &task.work, task.undo.as_ref().and_then(|undo| undo.work.as_ref())) {
            (false, Some(Work::Call(call)), _) | (true, _, Some(undo::Work::Call(call))) => {
                Some((Place { position, is_undo }, call))
            }
            _ => None,
        }
    }
    [false, true]
        .into_iter()
        .flat_map(|is_undo| job.tasks.iter().enumerate().filter_map(move |it| call_of(it, is_undo)))
}

/// Routes and checks `call` as if the submitter had made it, and leaves in it only what may be stored. `verified` is
/// the job's one caller, once some route has asked who that is.
async fn route(
    state: &State,
    submitter: &Parts,
    place: Place,
    call: &mut Call,
    verified: &mut Option<Caller>,
) -> Result<RoutedCall, Status> {
    let mut request = Request::new(());
    *request.headers_mut() = metadata::from_stored(&call.metadata).map_err(invalid)?;
    state.environment.limits.check_metadata(metadata::size(request.headers()), "its metadata")?;
    metadata::refuse_unknown(request.headers())?;
    for (name, field) in [(metadata::DELAY, "delay"), (metadata::ATTEMPTS, "attempts")] {
        if request.headers().contains_key(&name) {
            return Err(invalid(format!("{name} has no effect in a job; set the task's `{field}`")));
        }
    }
    let uri = address(&submitter.uri, &call.method)
        .ok_or_else(|| invalid(format!("its method {:?} is not of the form /package.Service/Method", call.method)))?;
    *request.uri_mut() = uri.clone();
    let (service, method) = split_path(&uri).map_err(|error| invalid(error.message().to_owned()))?;
    if catalog::is_reserved(service) {
        return Err(invalid(format!("{service} is Tidegate's own, and a call must go to a back end")));
    }

    let offered = VersionRange::from_headers(request.headers())?;
    let plan_in = |snapshot: &Snapshot| snapshot.plan(uri.path(), service, method);
    let snapshot = state.until_discovered(|snapshot| plan_in(snapshot).is_certain_of(&request, offered)).await;
    let plan = plan_in(&snapshot);
    let routed = decide_in_job(&snapshot, &plan, &mut request, offered, submitter, state.node.tokens.as_ref()).await?;
    if let Some(caller) = &routed.forward.caller
        && let Some(earlier) = verified.replace(caller.clone()).filter(|earlier| earlier != caller)
    {
        let (caller, earlier) = (caller.as_str(), earlier.as_str());
        return Err(invalid(format!("its caller is {caller}, and an earlier task's is {earlier}; split the job")));
    }
    let Storable { call: stored, destination, .. } = Storable::of(&routed, uri.path(), request.into_parts().0.headers)?;
    (call.method, call.metadata) = (stored.method, stored.metadata);
    let (backend, route) = (routed.forward.choice.backend.clone(), routed.forward.route.clone());
    let mut destination = Destination { notice: placement::notice(&snapshot, &route), ..destination };
    if backend.schema().is_some() {
        held_types::learn(&backend, [&*call.json_body]).await.map_err(|why| Reason::SchemaPending.error(why))?;
    }
    let schema = schema_for(&backend, call)?;
    if let Some((method, context)) =
        schema.as_ref().and_then(|it| it.method(&call.method)).zip(destination.context.as_mut())
    {
        context.revision = state.require_intake()?.keep_revision(method).await?;
    }
    Ok(RoutedCall { place, backend, route, schema, destination })
}

/// A call that is already encoded needs none. But a schema that has its service must have its method.
fn schema_for(backend: &Backend, call: &Call) -> Result<Option<Arc<Schema>>, Status> {
    let (name, discovered, service) = (backend.name(), backend.discovered(), catalog::service_of(&call.method));
    let methods: Vec<_> = discovered.schema.iter().flat_map(|schema| schema.method_names(service)).collect();
    let method = discovered.schema.as_ref().and_then(|schema| schema.method(&call.method));
    let need = || format!("a JSON body needs the schema of {}, and back end {name}", call.method);
    match method.map(|method| &method.types) {
        None if !methods.is_empty() => Err(invalid(format!(
            "back end {name} has no method {}; {}",
            call.method,
            gateway_spec::suggest(call.method.rsplit('/').next().unwrap_or_default(), methods)
        ))),
        _ if call.json_body.is_empty() => Ok(discovered.schema.clone()),
        Some(Ok(_)) => Ok(discovered.schema.clone()),
        Some(Err(why)) => Err(invalid(format!("{} has none, because {why}", need()))),
        None if discovered.source == SchemaSource::Unknown => {
            Err(Reason::SchemaPending.error(format!("{} has not answered yet; try again", need())))
        }
        None => Err(invalid(format!("{} has none; check the name, or give it reflection or a `schema`", need()))),
    }
}

/// `method` at the authority that the submitter called.
fn address(submitted_to: &Uri, method: &str) -> Option<Uri> {
    let mut parts = submitted_to.clone().into_parts();
    parts.path_and_query = Some(method.parse().ok().filter(|_| method.starts_with('/'))?);
    Uri::from_parts(parts).ok()
}

fn invalid(message: String) -> Status {
    Reason::TaskInvalid.error(message)
}
