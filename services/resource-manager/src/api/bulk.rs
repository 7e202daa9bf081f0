//! `CancelCalls` and `DeleteCalls`. Each call does one page, so that none runs for long or takes much memory.

use std::time::Duration;

use tidegate_proto::internal::archive::v1::{Filter, ScanRequest};
use tidegate_proto::tasks::v1::*;
use tidegate_rpc::Reason;
use tokio::time::sleep;
use tonic::Status;

use crate::active::Handle;
use crate::scheduler::Scheduler;
use crate::views::page_token;

const DELETE_PAGE: u32 = 5000;
/// How long a page waits before it tells its caller to ask again, while earlier ones are being written.
const BUSY_PAUSE: Duration = Duration::from_millis(100);

pub(super) async fn cancel(active: &Handle, request: CancelCallsRequest) -> Result<CancelCallsResponse, Status> {
    let (filter, from) = (checked(request.filter)?, page_token(&request.page_token, 1)?);
    let dry_run = request.dry_run;
    // Those in memory go at once, since they may be parked by the time that the others have been read.
    let begin = move |scheduler: &mut Scheduler| {
        let Some(page) = scheduler.calls_to_cancel(&filter, from) else { return Ok(None) };
        let count = if dry_run { page.in_memory.len() as u32 } else { scheduler.cancel_calls(page.in_memory) };
        Ok(Some((count, page.parked, page.next)))
    };
    let Some((mut cancelled, parked, next)) = active.transact(begin).await? else {
        sleep(BUSY_PAUSE).await;
        return Ok(CancelCallsResponse { cancelled: 0, next_page_token: token(from) });
    };
    let numbers: Vec<_> = parked.iter().map(|(_, number)| *number).collect();
    if dry_run {
        cancelled += numbers.len() as u32;
    } else if !parked.is_empty() {
        cancelled += active.unpark(parked, |scheduler, _| scheduler.cancel_calls(numbers)).await?;
    }
    Ok(CancelCallsResponse { cancelled, next_page_token: token(next) })
}

pub(super) async fn delete(active: &Handle, request: DeleteCallsRequest) -> Result<DeleteCallsResponse, Status> {
    let (filter, from) = (checked(request.filter)?, page_token(&request.page_token, u64::MAX)?);
    let (backend, states, dry_run) = (filter.backend.clone(), filter.states.clone(), request.dry_run);
    let stored = Some(Filter { kind: JobKind::DurableCall.into(), states, backend, queue: None });
    let scan = ScanRequest { from, limit: DELETE_PAGE, filter: stored, summaries_only: true, ..Default::default() };
    let read = active.archive.scan(scan).await?;
    let delete = move |scheduler: &mut Scheduler| {
        let pending = scheduler.state.line(&filter.backend).map_or(0, |line| line.unfinished);
        if !scheduler.can_discard_more() {
            return Ok(DeleteCallsResponse { deleted: 0, next_page_token: token(from), pending });
        }
        let numbers = scheduler.calls_to_delete(&filter, from, read.found());
        let deleted = numbers.len() as u32;
        if !dry_run {
            scheduler.discard(numbers);
        }
        Ok(DeleteCallsResponse { deleted, next_page_token: token(read.found().next), pending })
    };
    let response = active.transact(delete).await?;
    if response.next_page_token == token(from) {
        sleep(BUSY_PAUSE).await;
    }
    Ok(response)
}

fn checked(filter: Option<CallFilter>) -> Result<CallFilter, Status> {
    let refuse = || Reason::FilterInvalid.error("the filter names no back end; `tidegate status` shows their names");
    filter.filter(|filter| !filter.backend.is_empty()).ok_or_else(refuse)
}

fn token(number: u64) -> String {
    if number == 0 { String::new() } else { number.to_string() }
}
