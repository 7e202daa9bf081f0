//! Fetches the ticks that are due, and submits their jobs.

use std::collections::HashSet;
use std::sync::Arc;

use tidegate_proto::internal::calls::v1::SubmitCheckedJobRequest;
use tidegate_proto::internal::schedules::v1::{Decline, DeclineTickRequest, DueTick, TakeTicksRequest};
use tidegate_rpc::auth::Holder;
use tidegate_rpc::{Backoff, Reason};
use tokio::task::JoinSet;
use tonic::{Code, Status};

use super::{check, holder};
use crate::durable::jobs;
use crate::state::State;

/// No more are fetched while this many are being submitted.
const TICKS_AT_ONCE: usize = 512;

/// Runs until the gateway begins to stop.
pub(crate) async fn run_schedules(state: Arc<State>) {
    let Some(intake) = state.intake.as_ref().filter(|_| state.node.tokens.is_some()) else { return };
    // The tokens of schedules that this gateway has known. One that it has never known may be yet to reach it.
    let mut known = HashSet::<String>::new();
    let (mut submitting, mut backoff) = (JoinSet::new(), Backoff::between_roles());
    loop {
        let is_removed = |status: Status| Reason::of(&status) == Some(Reason::ScheduleTokenRemoved);
        let removed_tokens = known.iter().filter(|name| holder(&state, name).is_err_and(is_removed)).cloned().collect();
        let mut manager = intake.schedules();
        let taken = state.node.shutdown.run_until_cancelled(manager.take_ticks(TakeTicksRequest { removed_tokens }));
        let due = match taken.await {
            None => break,
            Some(Ok(response)) => response.into_inner(),
            Some(Err(error)) => {
                tracing::debug!(error = error.message(), "cannot fetch the ticks of schedules");
                backoff.wait().await;
                continue;
            }
        };
        backoff.reset();
        known = due.tokens.into_iter().filter(|name| known.contains(name) || holder(&state, name).is_ok()).collect();
        for tick in due.ticks {
            submitting.spawn(run(state.clone(), tick));
        }
        while submitting.try_join_next().is_some() {}
        while submitting.len() >= TICKS_AT_ONCE {
            submitting.join_next().await;
        }
    }
    submitting.join_all().await;
}

async fn run(state: Arc<State>, due: DueTick) {
    let (tick, is_new) = (due.tick.clone(), due.is_new);
    let submitted = async { submit(&state, holder(&state, &due.token)?, due).await };
    let Err(refusal) = submitted.await else { return };
    let decline = match (Reason::of(&refusal), refusal.code()) {
        // The resource manager knows, and skips the tick or has moved on.
        (Some(Reason::ScheduleChanged | Reason::ScheduleOverlaps), _) => return,
        (Some(Reason::ScheduleTokenRemoved), _) if is_new => Decline::ForNow,
        (Some(Reason::ScheduleTokenRemoved | Reason::ScopeMissing), _) => Decline::Token,
        (_, Code::Unavailable | Code::ResourceExhausted | Code::DeadlineExceeded) => Decline::ForNow,
        _ => Decline::Tick,
    };
    let request = DeclineTickRequest { tick, decline: decline.into(), cause: refusal.message().to_owned() };
    if let Some(intake) = &state.intake {
        // If this is lost, the tick is offered again.
        _ = intake.schedules().decline_tick(request).await;
    }
}

/// Gives the id of the job.
pub(super) async fn submit(state: &State, token: Arc<Holder>, due: DueTick) -> Result<String, Status> {
    let checked = check(state, token, &due.authority, due.job.unwrap_or_default()).await?;
    Ok(jobs::hand_in(state, SubmitCheckedJobRequest { tick: due.tick, ..checked }).await?.job_id)
}
