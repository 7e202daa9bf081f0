//! `ScheduleService`. The resource manager keeps the schedules, and the gateway knows the tokens and the routes.

mod ticks;

use std::sync::Arc;

use gateway_proxy::security::ActingAs;
use gateway_transport::metadata::IDEMPOTENCY_KEY;
use http::uri::Authority;
use http::{HeaderName, Uri};
use tidegate_proto::internal::calls::v1::SubmitCheckedJobRequest;
use tidegate_proto::internal::schedules::v1::change_request::Change;
use tidegate_proto::internal::schedules::v1::{Actor, ChangeRequest, Definition, GetRequest, GetResponse, ListRequest};
use tidegate_proto::schedules::v1::schedule_service_server::ScheduleService;
use tidegate_proto::schedules::v1::*;
use tidegate_proto::tasks::v1::SubmitJobRequest;
use tidegate_rpc::auth::{Holder, Named, Scope, require_owner};
use tidegate_rpc::{Reason, credentials};
use tonic::{Request, Response, Status};

pub(crate) use self::ticks::run_schedules;
use super::jobs;
use crate::intake::as_outage;
use crate::state::State;

type Reply<T> = Result<Response<T>, Status>;

pub(crate) struct Schedules(pub(crate) Arc<State>);

#[tonic::async_trait]
impl ScheduleService for Schedules {
    async fn set_schedule(&self, request: Request<SetScheduleRequest>) -> Reply<SetScheduleResponse> {
        let (token, actor) = self.caller(&request)?;
        let authority = request.extensions().get::<Uri>().and_then(Uri::authority);
        let (authority, request) = (authority.map(Authority::to_string).unwrap_or_default(), request.into_inner());
        let job = request.job.clone().unwrap_or_default();
        self.refuse_unfit_metadata(&job, |_| false)?;
        let checked = check(&self.0, token, &authority, job.clone()).await?;
        let contexts: Vec<_> = checked.destinations.iter().flat_map(|destination| &destination.context).collect();
        self.refuse_unfit_metadata(&job, |name| {
            contexts.iter().any(|it| {
                it.credentials.iter().map(|it| &it.name).chain(&it.dropped_credentials).any(|it| it == name.as_str())
            })
        })?;
        jobs::hand_in(&self.0, SubmitCheckedJobRequest { dry_run: true, ..checked }).await?;

        let name = request.name.clone();
        let definition = Definition { request: Some(request), token: actor.token.clone(), authority };
        Ok(Response::new(SetScheduleResponse { schedule: self.change(name, actor, Change::Set(definition)).await? }))
    }

    async fn get_schedule(&self, request: Request<GetScheduleRequest>) -> Reply<GetScheduleResponse> {
        Ok(Response::new(GetScheduleResponse { schedule: self.get(&request.get_ref().name).await?.schedule }))
    }

    async fn list_schedules(&self, request: Request<ListSchedulesRequest>) -> Reply<ListSchedulesResponse> {
        let listed =
            self.0.require_intake()?.schedules().list(ListRequest { request: Some(request.into_inner()) }).await;
        Ok(Response::new(listed.map_err(as_outage)?.into_inner().response.unwrap_or_default()))
    }

    async fn pause_schedule(&self, request: Request<PauseScheduleRequest>) -> Reply<PauseScheduleResponse> {
        let (_, actor) = self.caller(&request)?;
        let schedule = self.change(request.into_inner().name, actor, Change::Paused(true)).await?;
        Ok(Response::new(PauseScheduleResponse { schedule }))
    }

    async fn resume_schedule(&self, request: Request<ResumeScheduleRequest>) -> Reply<ResumeScheduleResponse> {
        let ((_, actor), name) = (self.caller(&request)?, request.into_inner().name);
        let trigger = self.get(&name).await?.trigger.unwrap_or_default();
        require_owner(&name, &trigger.token, &actor)?;
        jobs::require_scopes(&*holder(&self.0, &trigger.token)?, &trigger.job.unwrap_or_default())?;
        Ok(Response::new(ResumeScheduleResponse { schedule: self.change(name, actor, Change::Paused(false)).await? }))
    }

    async fn trigger_schedule(&self, request: Request<TriggerScheduleRequest>) -> Reply<TriggerScheduleResponse> {
        let ((_, actor), name) = (self.caller(&request)?, request.into_inner().name);
        let trigger = self.get(&name).await?.trigger.unwrap_or_default();
        require_owner(&name, &trigger.token, &actor)?;
        let job_id = ticks::submit(&self.0, holder(&self.0, &trigger.token)?, trigger).await?;
        Ok(Response::new(TriggerScheduleResponse { job_id }))
    }

    async fn delete_schedule(&self, request: Request<DeleteScheduleRequest>) -> Reply<DeleteScheduleResponse> {
        let (_, actor) = self.caller(&request)?;
        self.change(request.into_inner().name, actor, Change::Delete(true)).await?;
        Ok(Response::new(DeleteScheduleResponse {}))
    }
}

impl Schedules {
    fn caller<T>(&self, request: &Request<T>) -> Result<(Arc<Holder>, Actor), Status> {
        let token = jobs::submitter(&self.0, request.metadata().as_ref())?;
        let actor = Actor { token: token.name().to_owned(), is_admin: token.require(Scope::Admin).is_ok() };
        Ok((token, actor))
    }

    async fn get(&self, name: &str) -> Result<GetResponse, Status> {
        let found = self.0.require_intake()?.schedules().get(GetRequest { name: name.to_owned() }).await;
        Ok(found.map_err(as_outage)?.into_inner())
    }

    async fn change(&self, name: String, actor: Actor, change: Change) -> Result<Option<Schedule>, Status> {
        let verb = match &change {
            Change::Set(_) => "set",
            Change::Paused(true) => "paused",
            Change::Paused(false) => "resumed",
            Change::Delete(_) => "deleted",
        };
        let token = actor.token.clone();
        let request = ChangeRequest { name: name.clone(), actor: Some(actor), change: Some(change) };
        let changed = self.0.require_intake()?.schedules().change(request).await.map_err(as_outage)?;
        tracing::info!(schedule = name, token, "a schedule was {verb}");
        Ok(changed.into_inner().schedule)
    }

    /// A schedule is stored and shown as it was given, and all of its jobs have the same metadata.
    fn refuse_unfit_metadata(
        &self,
        job: &SubmitJobRequest,
        is_secret: impl Fn(&HeaderName) -> bool,
    ) -> Result<(), Status> {
        let snapshot = self.0.snapshot.load();
        for (place, call) in jobs::calls_of(job) {
            for name in call.metadata.iter().filter_map(|header| HeaderName::try_from(&header.name).ok()) {
                let fault = if name == IDEMPOTENCY_KEY {
                    "would make every run a repeat of the first; leave it out, and each run gets its own"
                } else if credentials::is_well_known(name.as_str())
                    || snapshot.settings.providers.reads(&name)
                    || is_secret(&name)
                {
                    "is a credential, which a schedule never keeps; let its route take `auth = [\"token\"]`, or give the \
                     back end a `credential`"
                } else {
                    continue;
                };
                return Err(place.refuse(job, &Reason::ScheduleInvalid.error(format!("its metadata {name} {fault}"))));
            }
        }
        Ok(())
    }
}

/// The token that a schedule acts as.
fn holder(state: &State, name: &str) -> Result<Arc<Holder>, Status> {
    match state.node.tokens.as_ref().map_or(Named::Unknown, |tokens| tokens.named(name)) {
        Named::Holder(holder) => Ok(holder),
        Named::Nobody => Err(Reason::ScheduleTokenRemoved.error(format!("its token {name:?} has been removed"))),
        Named::Unknown => {
            Err(Reason::KeysExpired
                .error_with_code(tonic::Code::Unavailable, "the gateway's file of tokens is unusable"))
        }
    }
}

/// Routes a schedule's job as if `token` had submitted it at `authority`, with no other credential.
async fn check(
    state: &State,
    token: Arc<Holder>,
    authority: &str,
    job: SubmitJobRequest,
) -> Result<SubmitCheckedJobRequest, Status> {
    let (mut submitter, ()) = http::Request::new(()).into_parts();
    submitter.uri = gateway_proxy::routing::stored_uri(authority, jobs::SUBMIT_JOB).unwrap_or_default();
    submitter.extensions.insert(ActingAs(token.clone()));
    jobs::check(state, &submitter, &token, job).await
}
