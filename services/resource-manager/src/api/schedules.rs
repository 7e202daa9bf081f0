//! `ScheduleStoreService`, for gateways.

use std::time::Duration;

use tidegate_proto::internal::schedules::v1::change_request::Change;
use tidegate_proto::internal::schedules::v1::schedule_store_service_server::ScheduleStoreService;
use tidegate_proto::internal::schedules::v1::*;
use tidegate_rpc::Reason;
use tokio::time::{Instant, sleep};
use tonic::{Request, Response};

use super::{Api, Reply};
use crate::scheduler::Scheduler;
use crate::submission::unpinned;
use crate::views::View;

/// A gateway then looks whether any token has been removed.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The longest pause between two looks, since a schedule may be set or the clock stepped.
const LOOK_EVERY: i64 = 500;
/// The pause while the ticks that are due are with gateways, or those of an outage are being counted.
const SHORT_PAUSE: i64 = 10;

#[tonic::async_trait]
impl ScheduleStoreService for Api {
    async fn change(&self, request: Request<ChangeRequest>) -> Reply<ChangeResponse> {
        let ChangeRequest { name, actor, change } = unpinned(request.get_ref())?;
        let (actor, upgrade) = (actor.unwrap_or_default(), "the gateway is newer; upgrade the resource manager");
        let apply = move |scheduler: &mut Scheduler| {
            match change.ok_or_else(|| Reason::UpgradeUnfinished.refusal(upgrade))? {
                Change::Set(definition) => scheduler.set_schedule(definition, &actor)?,
                Change::Paused(paused) => scheduler.pause_schedule(&name, paused, &actor)?,
                Change::Delete(_) => scheduler.delete_schedule(&name, &actor)?,
            }
            Ok(ChangeResponse { schedule: scheduler.state.schedules.get(&name).map(|it| View(scheduler).schedule(it)) })
        };
        self.active()?.transact(apply).await.map(Response::new)
    }

    async fn get(&self, request: Request<GetRequest>) -> Reply<GetResponse> {
        let look = move |view: View| {
            let schedule = view.0.schedule(&request.get_ref().name)?;
            Ok(GetResponse { schedule: Some(view.schedule(schedule)), trigger: Some(view.0.due_tick(schedule, None)) })
        };
        self.active()?.view(look).await.map(Response::new)
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<ListResponse> {
        let request = request.into_inner().request.unwrap_or_default();
        let response = self.active()?.view(move |view| Ok(view.list_schedules(&request))).await?;
        Ok(Response::new(ListResponse { response: Some(response) }))
    }

    async fn take_ticks(&self, request: Request<TakeTicksRequest>) -> Reply<TakeTicksResponse> {
        let (active, began, mut removed) = (self.active()?, Instant::now(), request.into_inner().removed_tokens);
        loop {
            let (removed, is_last) = (std::mem::take(&mut removed), began.elapsed() >= LONGEST_WAIT);
            let take = move |scheduler: &mut Scheduler| {
                removed.iter().for_each(|token| scheduler.pause_schedules_of(token));
                let ticks = scheduler.take_ticks();
                let tokens = || scheduler.state.schedules.tokens.keys().cloned().collect();
                let response = (is_last || !ticks.is_empty()).then(|| TakeTicksResponse { ticks, tokens: tokens() });
                Ok(response.ok_or_else(|| scheduler.until_next_tick().unwrap_or(LOOK_EVERY)))
            };
            match active.transact(take).await? {
                Ok(response) => return Ok(Response::new(response)),
                Err(wait) => sleep(Duration::from_millis(wait.clamp(SHORT_PAUSE, LOOK_EVERY).unsigned_abs())).await,
            }
        }
    }

    async fn decline_tick(&self, request: Request<DeclineTickRequest>) -> Reply<DeclineTickResponse> {
        let (decline, DeclineTickRequest { tick, cause, .. }) = (request.get_ref().decline(), request.into_inner());
        let decline = move |scheduler: &mut Scheduler| {
            scheduler.decline_tick(&tick.unwrap_or_default(), decline, cause);
            Ok(DeclineTickResponse {})
        };
        self.active()?.transact(decline).await.map(Response::new)
    }
}
