//! Retries, cancels or deletes what a filter finds.

use tidegate_proto::calls::v1::{CallCounts, CallFilter};
use tidegate_proto::internal::calls::v1::{CallAction, ChangeCallsRequest, FoundCall};
use tidegate_proto::tasks::v1::TaskState;
use tidegate_rpc::Refusal;
use tonic::Status;

use super::MAX_PAGE;
use super::fields::Verdict;
use super::names::mistake;
use super::search::Search;
use crate::intake::as_outage;
use crate::state::State;

pub(super) struct Bulk {
    pub(super) action: CallAction,
    pub(super) all: bool,
    pub(super) dry_run: bool,
}

/// Why a call that was found is left alone.
#[derive(Clone, Copy)]
enum Exception {
    InJob,
    AtMostOnce,
    Pending,
    Unreadable,
}

impl Bulk {
    /// Gives the counts, and the token of the next page.
    pub(super) async fn run(
        self,
        state: &State,
        filter: Option<CallFilter>,
        page_token: String,
    ) -> Result<(CallCounts, String), Status> {
        let mut search = Search::new(state, self.narrowed(filter.unwrap_or_default())?, page_token).await?;
        // A key's calls are revived in their order. They are cancelled from the last, or each would release the next.
        search.request.oldest_first = self.action == CallAction::Retry;
        let mut counts = CallCounts::default();
        loop {
            let from = search.request.page_token.clone();
            match self.do_page(&mut search, &mut counts).await {
                Ok(()) if search.is_over() => return Ok((counts, search.request.page_token)),
                Ok(()) => {}
                // The caller must learn what was done. Its next request meets the error again, if that lasts.
                Err(_) if counts.changed > 0 => return Ok((counts, from)),
                Err(error) => return Err(error),
            }
        }
    }

    async fn do_page(&self, search: &mut Search<'_>, counts: &mut CallCounts) -> Result<(), Status> {
        let found = search.next_page(MAX_PAGE).await?;
        let found: Vec<_> = found.into_iter().map(|(call, verdict)| (self.exception(&call, verdict), call)).collect();
        let numbers: Vec<_> = found.iter().filter(|(but, _)| but.is_none()).map(|(_, call)| call.number).collect();
        let (mut handled, mut changed) = (numbers.len() as u32, numbers.len() as u32);
        if !self.dry_run && !numbers.is_empty() {
            let request =
                ChangeCallsRequest { action: self.action.into(), numbers, filter: search.request.filter.clone() };
            let response = search.manager.change_calls(request).await.map_err(as_outage)?.into_inner();
            (handled, changed) = (response.handled, response.changed);
        }
        counts.changed += changed;
        for (exception, call) in found {
            match exception {
                Some(Exception::InJob) => counts.in_jobs += 1,
                Some(Exception::AtMostOnce) => counts.at_most_once += 1,
                Some(Exception::Pending) => counts.pending += 1,
                Some(Exception::Unreadable) => counts.unreadable += 1,
                None if handled > 0 => handled -= 1,
                None => {
                    search.request.page_token = call.page_token;
                    break;
                }
            }
        }
        Ok(())
    }

    /// The filter with only the states that the action is for.
    fn narrowed(&self, mut filter: CallFilter) -> Result<CallFilter, Refusal> {
        let method = filter.method.trim_matches(['*', '/']).to_owned();
        if !self.all && (CallFilter { method, ..filter.clone() }) == CallFilter::default() {
            return Err(mistake("this would act on every call; give a filter, or say `all`".to_owned()));
        }
        let (usual, only): (&[TaskState], _) = match self.action {
            CallAction::Retry => (&[TaskState::Failed], "only calls that failed or were cancelled can be retried"),
            CallAction::Cancel => {
                (&[TaskState::Waiting, TaskState::Running], "only waiting and running calls can be cancelled")
            }
            CallAction::Delete | CallAction::Unspecified => return Ok(filter),
        };
        if filter.states.is_empty() {
            filter.states = usual.iter().map(|state| *state as i32).collect();
        }
        let applies = |state: TaskState| match self.action {
            CallAction::Cancel => is_pending(state),
            _ => !is_pending(state) && state != TaskState::Succeeded,
        };
        filter.states.retain(|state| TaskState::try_from(*state).map_or(true, applies));
        if filter.states.is_empty() { Err(mistake(only.to_owned())) } else { Ok(filter) }
    }

    fn exception(&self, call: &FoundCall, verdict: Verdict) -> Option<Exception> {
        let Some(info) = call.info.as_ref().filter(|_| verdict == Verdict::Wanted) else {
            return Some(Exception::Unreadable);
        };
        match self.action {
            _ if info.in_job => Some(Exception::InJob),
            CallAction::Delete => is_pending(info.state()).then_some(Exception::Pending),
            _ if call.is_damaged => Some(Exception::Unreadable),
            CallAction::Retry if info.at_most_once && info.attempt_count > 0 => Some(Exception::AtMostOnce),
            _ => None,
        }
    }
}

fn is_pending(state: TaskState) -> bool {
    matches!(state, TaskState::Waiting | TaskState::Running)
}
